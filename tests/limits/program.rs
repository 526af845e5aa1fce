//! The options of `hca-sim`, and the size of the subnet that it brings up.

use crate::cap::Cap;

const HUGE: &str = "99999999999999999999999";

#[test]
fn the_hosts_of_a_fat_tree() {
    let generate =
        |hosts: &str| Cap::new().run(&format!("hca-sim generate fat-tree --hosts={hosts}"));
    assert!(generate("47339").succeeded().out.contains("\"host47339\""));
    for hosts in ["0", "-1", "47340", "18446744073709551615", HUGE] {
        generate(hosts).ended(2, "1 to 47339");
    }
}

#[test]
fn the_sizes_of_the_other_shapes() {
    let generate = |shape: &str| Cap::new().run(&format!("hca-sim generate {shape} >/dev/null"));
    let torus = |size, hosts| generate(&format!("torus --size {size} --hosts-per-switch {hosts}"));
    let dragonfly = |groups, switches, hosts| {
        generate(&format!(
            "dragonfly --groups {groups} --switches {switches} --hosts-per-switch {hosts}"
        ))
    };
    torus("25x5x3", 130).succeeded();
    torus("16x16x12", 15).ended(2, "49152 nodes need more than a subnet's 49151 LIDs");
    torus("255x255x255", 248).ended(2, "more than a subnet's");
    torus("256", 1).ended(2, "at most 255");
    dragonfly(2, 1, 253).succeeded();
    dragonfly(2, 1, 254).ended(2, "at most 254");
    dragonfly(65_535, 255, 255).ended(2, "more than a subnet's");
    generate("rails --hosts 5000 --rails 8").succeeded();
    for shape in ["rails --hosts 5918 --rails 8", "rails --hosts 47339 --rails 255"] {
        generate(shape).ended(2, "do not fit");
    }
}

#[test]
fn the_adapters_of_a_machine() {
    let listed = |count: usize| {
        let cap = Cap::new();
        let adapter = |index| format!("Hca 1 \"m mlx5_{index}\"\n");
        cap.write("fabric", (0..count).map(adapter).collect::<String>());
        let run = cap.run("hca-sim run fabric --sm none -- ls /sys/class/infiniband").succeeded();
        run.out.matches("mlx5").count()
    };
    assert_eq!([31, 32, 60_000].map(listed), [31, 1, 1]);
}

#[test]
fn the_time_that_opensm_has_to_start() {
    let cap = Cap::new();
    cap.run("hca-sim generate fat-tree --hosts 2 >fabric").succeeded();
    // An inactive manager never sweeps.
    cap.run("hca-sim run fabric --sm opensm --opensm-options --inactive -- true")
        .ended(1, "OpenSM has not logged SUBNET UP in 60 s");
}

#[test]
fn rates_and_seeds() {
    let cap = Cap::new();
    cap.run("hca-sim generate fat-tree --hosts 2 >fabric").succeeded();
    for option in ["--drop-rate", "--send-error-rate"] {
        cap.run(&format!("hca-sim discover fabric {option} 1")).ended(1, "1 of 3 nodes answered");
        cap.run(&format!("hca-sim run fabric {option} 1 -- true")).ended(0, "is not wholly up");
        cap.run(&format!("hca-sim demo {option} 1")).ended(1, "the subnet did not come up");
        for rate in ["1.0000001", "-0.0000001", "1e999", "nan", "5%"] {
            cap.run(&format!("hca-sim discover fabric {option}={rate}")).ended(2, "from 0 to 1");
        }
    }
    cap.run("hca-sim demo --seed 18446744073709551615").succeeded();
    cap.run("hca-sim demo --seed 18446744073709551616").ended(2, "--seed");
}

#[test]
fn the_operands_of_ctl() {
    let cap = Cap::new();
    let name = "n".repeat(255);
    cap.write(
        "fabric",
        format!(
            "module=\"{name}\"\nSwitch 254 \"{name}\" # \"s\"\n[254] \"a\"\nHca 1 \"a\" # \"a\"\n"
        ),
    );
    let ctl = |words: &str| cap.run(&format!("hca-sim run fabric -- hca-sim ctl {words}"));
    ctl(&format!("link-down {name}#{name} 254")).succeeded();
    ctl("link-down s 255").refused("its ports are 0 to 254");
    ctl("link-down s 256").ended(2, "expected a port's number");
    ctl("link-down '' 1").ended(2, "expected a node's description");
    for bytes in [512, 100_000] {
        ctl(&format!("link-down {} 1", "n".repeat(bytes))).ended(2, "at most 511 bytes");
    }
    ctl("flap s 254 --down 8760h --up 31536000").succeeded();
    for time in ["31536001", "1e300h"] {
        ctl(&format!("flap s 254 --down {time}")).ended(2, "up to a year");
    }
    for rate in ["1k", "9999999T"] {
        ctl(&format!("traffic s 254 {rate}")).succeeded();
    }
    for rate in ["999", "1e99"] {
        ctl(&format!("traffic s 254 {rate}")).ended(2, "from 1k");
    }
    ctl("drop s 254 1").succeeded();
    ctl("drop s 254 1.01").ended(2, "from 0 to 1");
    ctl("counter s 254 PortXmitData 18446744073709551615").succeeded();
    ctl("counter s 254 PortXmitData 18446744073709551616").ended(2, "<VALUE>");
}

#[test]
fn the_path_of_a_socket() {
    let cap = Cap::new();
    cap.write("fabric", "Hca 1 \"a\"\n");
    let path = "s".repeat(200);
    cap.run(&format!("hca-sim serve fabric --socket {path}")).refused("must be a short path");
    cap.run(&format!("hca-sim ctl --socket {path} stats")).refused("must be shorter");
}

#[test]
fn the_hops_of_a_directed_route() {
    let cap = Cap::new();
    let chain = |switches: usize| {
        let link = |index| format!("Switch 2 \"s{index}\"\n[1] \"s{}\"[2]\n", index - 1);
        cap.write(
            "fabric",
            "Hca 2 \"s0\"\n".to_owned() + &(1..=switches).map(link).collect::<String>(),
        );
    };
    chain(63);
    assert_eq!(
        cap.run("hca-sim discover fabric && hca-sim run fabric -- true").succeeded().err,
        ""
    );
    for switches in [64, 60_000] {
        chain(switches);
        cap.run("hca-sim discover fabric").ended(1, "beyond the 63 hops");
        cap.run("hca-sim run fabric -- true").ended(0, "beyond the 63 hops");
    }
}

#[test]
fn the_lids_of_a_subnet() {
    let cap = Cap::new();
    // 383 hosts with 128 LIDs each leave LIDs 1 to 127, of which the three switches take three.
    let subnet = |more_hosts: usize| {
        let host = |index: usize| {
            let address =
                if index < 383 { format!("lid {} lmc 7", 128 * (index + 1)) } else { "".into() };
            format!("Hca 1 \"h{index}\"\n[1] \"s{}\"[{}] # {address}\n", index % 3, index / 3 + 1)
        };
        let switches = "Switch 254 \"s0\"\n[253] \"s1\"[254]\n[254] \"s2\"[254]\n\
                        Switch 254 \"s1\"\nSwitch 254 \"s2\"\n";
        cap.write("fabric", (0..383 + more_hosts).map(host).collect::<String>() + switches);
        cap.run("hca-sim run fabric -- true")
    };
    assert_eq!(subnet(124).succeeded().err, "");
    subnet(125).ended(0, "its 49,151 LIDs have run out");

    let host = |index: usize| {
        format!("Hca 1 \"h{index}\"\n[1] \"l{}\"[{}]\n", index / 250, index % 250 + 1)
    };
    let leaf = |index: usize| format!("Switch 254 \"l{index}\"\n[254] \"top\"[{}]\n", index + 1);
    let nodes: String = (0..60_000).map(host).chain((0..240).map(leaf)).collect();
    cap.write("fabric", nodes + "Switch 254 \"top\"\n");
    cap.run("hca-sim run fabric -- true")
        .ended(0, "60241 end ports, and its 49,151 LIDs have run out");
}
