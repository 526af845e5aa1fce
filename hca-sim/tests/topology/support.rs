//! What ports are taken to support.

use hca_sim::Fabric;

use crate::*;

/// The best rate of a host's link in a dump, beside a 4xEDR link of the same switch.
fn best(device: u16, switch_ports: u8, rate: &str) -> String {
    let text = format!(
        "vendid=0x2c9\ndevid={device}\nHca 1 \"a\"\ndevid=0\nHca 1 \"b\"\n\
         Switch {switch_ports} \"s\"\n[1] \"a\"[1] {rate}\n[2] \"b\"[1] 4xEDR\n"
    );
    let best_in = |text: &str| {
        let fabric = Fabric::new(read(text), 1);
        fabric.best_rate(fabric.find("a").unwrap()).to_string()
    };
    let [dump, json] = [Format::Ibnetdiscover, Format::Json].map(|it| written(&read(&text), it));
    assert_eq!([&text, &dump, &json].map(|text| best_in(text)), [rate; 3], "a design is exact");
    best_in(&dump.replace("# Rates are exact\n", ""))
}

#[test]
fn a_measured_link_may_be_degraded() {
    assert_eq!(best(0, 36, "1xEDR"), "4xEDR");
    assert_eq!(best(0, 36, "4xSDR"), "4xSDR");
    assert_eq!(best(0x1003, 36, "4xSDR"), "4xFDR");
    assert_eq!(best(0x1021, 36, "4xSDR"), "4xEDR");
    assert_eq!(best(0x1003, 36, "4xFDR10"), "4xFDR10");
    assert_eq!(best(0x1021, 65, "2xNDR"), "4xNDR");
    assert_eq!(best(0x1021, 129, "2xNDR"), "2xNDR");
}
