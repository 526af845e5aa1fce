//! The programs that people run, each on its default settings but for its count.

use std::fs::{self, Permissions};
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;

use crate::lab::Lab;
use crate::process::wait_for;

/// A program whose client is given the server's address last.
#[track_caller]
fn both(lab: &Lab, line: &str, packets: u64) -> String {
    lab.pair(line, &format!("{line} $A"), packets)
}

fn devices_and_diags(lab: &Lab) {
    assert!(lab.run("server", "ibv_devices").contains("hcasim0"));
    let info = lab.run("server", "ibv_devinfo -v");
    for fact in ["PORT_ACTIVE", "InfiniBand", "4X", "25.0 Gbps", "fe80:0000", "AUTO_PATH_MIG"] {
        assert!(info.contains(fact), "no {fact} in {info}");
    }
    assert!(lab.run("server", "ibstatus").contains("100 Gb/sec (4X EDR)"));
    assert!(lab.run("server", "ibstat").contains("State: Active"));
    assert_eq!(lab.run("server", "ibnetdiscover").matches("\nCa\t").count(), 5);
    assert!(lab.run("server", "iblinkinfo").contains("\"client\""));
    assert!(lab.run("server", "perfquery -x").contains("PortXmitData"));
    assert!(lab.run("server", "saquery NR").contains("duo mlx5_1"));

    // The first device is the one that was asked for.
    for node in ["duo mlx5_0", "duo mlx5_1"] {
        let list = lab.run(node, "ibv_devinfo -l");
        assert_eq!(
            list.split_whitespace().take(4).collect::<Vec<_>>(),
            ["3", "HCAs", "found:", "hcasim0"]
        );
    }
}

fn pingpongs(lab: &Lab) {
    for kind in ["rc", "uc", "ud", "srq"] {
        assert!(
            !both(lab, &format!("ibv_{kind}_pingpong -c -n 200"), 400).contains("invalid data")
        );
    }
    both(lab, "ibv_rc_pingpong -e -n 200", 400);
    both(lab, "ibv_rc_pingpong -N -g 0 -n 50", 100);
}

fn rping(lab: &Lab) {
    for options in ["", "-q"] {
        let output = lab.pair(
            &format!("rping -s -a $A -V -v -C 10 {options}"),
            "rping -c -a $A -V -C 10",
            80,
        );
        assert!(output.contains("rdma-ping-9") && !output.contains("mismatch"), "{output}");
    }
}

#[test]
fn rdma_cores_own_programs() {
    let lab = Lab::serve("");
    devices_and_diags(&lab);
    pingpongs(&lab);
    rping(&lab);
    for line in ["ucmatose -c 4", "ucmatose -m", "udaddy"] {
        assert_eq!(
            lab.pair(line, &format!("{line} -s $A"), 20).matches("return status 0").count(),
            2
        );
    }
    lab.pair("rdma_server", "rdma_client -s $A", 4);
}

#[test]
fn the_newest_rdma_core() {
    let mut lab = Lab::serve("");
    lab.prefix = std::env::var_os("NEWEST_RDMA_CORE").expect("`make test-verbs` sets it").into();
    assert!(lab.run("server", "which rping").starts_with(lab.prefix.to_str().unwrap()));
    devices_and_diags(&lab);
    pingpongs(&lab);
    rping(&lab);
}

#[test]
fn multicast_and_connections_under_each_manager() {
    for manager in ["builtin", "none"] {
        let lab = Lab::serve(&format!("--sm {manager}"));
        let opensm = "env OSM_TMP_DIR=. OSM_CACHE_DIR=. opensm -f opensm.log";
        let _opensm = (manager == "none").then(|| lab.start("admin", opensm));
        for node in ["server", "client"] {
            wait_for("the subnet", || lab.run(node, "ibstatus").contains("ACTIVE").then_some(()));
        }
        let mut receiver = lab.start("server", "stdbuf -oL mckey -m 239.1.1.1 -b $A");
        receiver.await_output("joined dgid: ff12:4001:ffff::f01:101");
        lab.run("client", "mckey -m 239.1.1.1 -b $B -s");
        assert!(receiver.succeed().contains("return status 0"));
        assert_eq!(lab.received("multicast_rcv_packets")[0], 10);
        rping(&lab);
    }
}

#[test]
fn perftest() {
    let lab = Lab::serve("");
    for operation in ["send", "write", "read", "atomic"] {
        for measure in ["bw", "lat"] {
            both(&lab, &format!("ib_{operation}_{measure} -F -n 200"), 200);
        }
    }
    for option in ["-R", "-e", "-c UD", "-c UC", "--use-srq"] {
        both(&lab, &format!("ib_send_bw -F -n 200 {option}"), 200);
    }
}

#[test]
fn ucx() {
    let (lab, program) = (Lab::serve(""), "env UCX_TLS=rc_verbs,ud_verbs ucx_perftest");
    for test in ["tag_bw", "ucp_put_bw"] {
        lab.pair(program, &format!("{program} $A -t {test} -s 65536 -n 100 -w 10"), 1600);
    }
}

#[test]
fn libfabric() {
    let lab = Lab::serve("");
    for endpoint in ["-p verbs -e msg", "-p verbs -e dgram", "-p 'verbs;ofi_rxm' -e rdm"] {
        both(&lab, &format!("fi_pingpong {endpoint} -I 20 -S 1024 -c"), 40);
    }
}

#[test]
fn open_mpi() {
    let lab = Lab::serve("");
    lab.build("mpicc", "allreduce", "");
    for transport in [
        "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any --mca btl self -x UCX_TLS=rc_verbs,ud_verbs,self",
        "--mca pml ob1 --mca btl openib,self --mca btl_openib_allow_ib 1",
    ] {
        let before = lab.received("port_rcv_data");
        let ranks = "-n 1 env SIM_HOST=server ./allreduce : -n 1 env SIM_HOST=client ./allreduce";
        let output = lab.run("admin", &format!("mpirun --oversubscribe {transport} {ranks}"));
        assert_eq!(output.matches("of 2 has the sums").count(), 2, "{output}");
        // The counter is in words, and each rank gets at least half of the other's 800,000 bytes.
        let after = lab.received("port_rcv_data");
        assert!((0..2).all(|rank| after[rank] - before[rank] >= 100_000), "{before:?} {after:?}");
    }
}

#[test]
fn rdma_cores_python_suite() {
    let lab = Lab::serve("");
    lab.shell(
        "cp -r /usr/share/doc/rdma-core/tests . && find tests -name '*.gz' -exec gunzip {} +",
    )
    .succeed();
    // The suite asks `ip` for the address of the device's interface.
    let ip = r#"#!/bin/sh
echo "[{\"address\": \"\", \"addr_info\": [{\"family\": \"inet\", \"local\": \"$A\"}]}]"
"#;
    fs::write(lab.path("ip"), ip).unwrap();
    fs::set_permissions(lab.path("ip"), Permissions::from_mode(0o755)).unwrap();
    let mut suite = lab.start("server", "/usr/bin/python3 tests/run_tests.py --dev hcasim0 -v");
    suite.wait();
    let output = suite.output();
    let passed = output.lines().filter(|line| line.ends_with(" ok") || *line == "ok").count();
    let failed = output
        .lines()
        .filter_map(|line| line.strip_prefix("ERROR: ").or(line.strip_prefix("FAIL: ")));
    let failed: Vec<_> = failed.filter_map(|line| line.split(' ').next()).collect();
    // The provider offers that operation on any device.
    assert_eq!(failed, ["test_qp_ex_rc_atomic_write"], "{output}");
    assert!(passed >= 85, "only {passed} passed: {output}");
}

#[test]
fn node_exporter() {
    let lab = Lab::serve("");
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let options = "--collector.disable-defaults --collector.infiniband --path.sysfs=$HCA_SIM_SYSFS";
    let mut exporter = lab.start(
        "server",
        &format!("prometheus-node-exporter {options} --web.listen-address={address}"),
    );
    exporter.await_output("Listening on");
    let shows = |line: &str| {
        wait_for(line, || {
            let (mut stream, mut page) = (TcpStream::connect(address).ok()?, String::new());
            stream
                .write_all(b"GET /metrics HTTP/1.0\r\n\r\n")
                .and_then(|()| stream.read_to_string(&mut page))
                .unwrap();
            page.contains(line).then_some(())
        });
    };
    shows("node_infiniband_rate_bytes_per_second{device=\"hcasim0\",port=\"1\"} 1.25e+10");
    shows("node_infiniband_state_id{device=\"hcasim0\",port=\"1\"} 4");
    lab.ctl("link-down server 1");
    shows("node_infiniband_link_downed_total{device=\"hcasim0\",port=\"1\"} 1");
}
