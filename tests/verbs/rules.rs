//! What no stock program tries. `probe.c` makes the checks, between the two adapters of one machine.

use crate::lab::Lab;

#[test]
fn the_probe_passes_each_check() {
    let lab = Lab::serve("");
    lab.build("cc", "probe", "-pthread -ldl -libverbs -lrdmacm");
    for check in [
        "provider",
        "keys",
        "memory",
        "lacking",
        "events",
        "overrun",
        "limits",
        "listeners",
        "closing",
        "scribble",
        "migrate",
    ] {
        lab.run("duo mlx5_0", &format!("./probe {check}"));
    }
}
