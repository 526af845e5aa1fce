//! OpenSM's engine for each generated shape.

use stack_tests::hca_sim;

use crate::lab::Lab;

#[test]
fn the_matching_engine_routes_each_shape() {
    for (shape, engine) in [
        ("fat-tree --hosts 48 --radix 8 --oversubscription 3 --rate 4xHDR", "ftree"),
        ("fat-tree --hosts 30 --radix 16 --oversubscription 2:1", "ftree"),
        ("rails --hosts 16 --rails 4 --radix 8 --rate 4xNDR", "ftree"),
        ("rails --hosts 5", "ftree"),
        ("dragonfly --groups 5", "dfsssp"),
        ("torus --size 4x3x2", "torus-2QoS"),
        ("torus --size 5x5 --hosts-per-switch 1", "torus-2QoS"),
    ] {
        let generate = |more: &str| {
            hca_sim(&format!("generate {shape} {more}").split_whitespace().collect::<Vec<_>>())
        };
        let lab = Lab::serve_file(&generate(""), "--sm none");
        if shape.starts_with("torus") {
            lab.write("torus.conf", &generate("--opensm-config"));
        }
        let opensm =
            lab.bring_up("", &format!("-Q -R {engine},no_fallback --torus_config torus.conf"));
        assert!(
            opensm.log().contains(&format!("{engine} tables configured on all switches")),
            "{shape}"
        );
        opensm.assert_no_errors();
    }
}
