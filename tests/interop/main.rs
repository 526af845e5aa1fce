//! tshark reads what the simulator writes, and Linux's header has our CM messages' fields.

mod cm_layout;

use std::fs::{self, File};
use std::time::Duration;

use hca_sim::Fabric;
use hca_sim::topology::Topology;
use mad_core::driver::WorkId;
use mad_core::qp::{Access, AckTimeout, Psn, QpType, RetryCount, RnrRetryCount, RnrTimer, rc};
use mad_core::verbs::{QpConfig, SendWork};
use mad_core::wire::Mtu;
use stack_tests::{hca_sim, packets_in, tshark_fields};

/// Asserts that tshark sees InfiniBand in every packet, and has nothing to say against any.
fn assert_well_formed(capture: &str) -> usize {
    let rows =
        tshark_fields(capture, &["infiniband.bth.opcode", "_ws.malformed", "_ws.expert.message"]);
    for (frame, row) in (1..).zip(&rows) {
        assert!(!row[0].is_empty() && row[1..] == ["", ""], "frame {frame}: {row:?}");
    }
    rows.len()
}

#[test]
fn the_648_host_tree_under_faults_is_recovered_repeatably_and_decodes() {
    let folder = tempfile::tempdir().unwrap();
    let [tree, first, second, stats] = ["tree", "1.pcap", "2.pcap", "stats"]
        .map(|name| folder.path().join(name).display().to_string());
    let source = hca_sim(&["generate", "fat-tree", "--hosts", "648"]);
    fs::write(&tree, &source).unwrap();
    for driver in ["sim", "mthca"] {
        for capture in [&first, &second] {
            let faults = ["--send-error-rate", "0.05", "--drop-rate", "0.01", "--seed", "5"];
            let files =
                ["discover", &tree, "--driver", driver, "--pcap", capture, "--stats", &stats];
            let found: Topology = hca_sim(&[&files[..], &faults].concat()).parse().unwrap();
            assert_eq!(found.differences(&source.parse().unwrap()), [""; 0]);
        }
        let bytes = fs::read(&first).unwrap();
        assert!(bytes == fs::read(&second).unwrap());
        let stats: serde_json::Value = serde_json::from_slice(&fs::read(&stats).unwrap()).unwrap();
        assert!(
            stats["sqe_recoveries"].as_u64() > Some(0)
                && stats["flushed_reposts"].as_u64() > Some(0)
        );
        assert_eq!(stats["packets_sent"], assert_well_formed(&first));
        assert!(packets_in(&bytes).iter().all(|packet| packet.has_valid_crcs()));

        // tshark finds each GUID where NodeInfo has it. The walker's own never reaches the wire.
        let guids: std::collections::BTreeSet<_> =
            tshark_fields(&first, &["infiniband.nodeinfo.nodeguid"]).concat().into_iter().collect();
        let tree: Topology = source.parse().unwrap();
        let unseen = tree.nodes().iter().filter(|node| !guids.contains(&node.guid().to_string()));
        assert_eq!(
            unseen.map(|node| node.description().to_string()).collect::<Vec<_>>(),
            ["host1"]
        );
    }
}

#[test]
fn the_demo_decodes_with_its_sets_and_traps() {
    let capture = tempfile::NamedTempFile::new().unwrap();
    let capture = capture.path().to_str().unwrap();
    for driver in ["sim", "mthca"] {
        hca_sim(&["demo", "--driver", driver, "--pcap", capture]);
        assert_well_formed(capture);
        let values = tshark_fields(
            capture,
            &["infiniband.notice.trapnumberdeviceid", "infiniband.portinfo.portstate"],
        );
        assert!(
            values.iter().any(|row| row[0] == "0x0080")
                && values.iter().any(|row| row[1] == "0x04")
        );
    }
}

#[test]
fn the_failover_demo_decodes_with_its_laps_and_probes() {
    let capture = tempfile::NamedTempFile::new().unwrap();
    let capture = capture.path().to_str().unwrap();
    for driver in ["sim", "mthca"] {
        hca_sim(&["demo", "failover", "--driver", driver, "--pcap", capture]);
        assert_well_formed(capture);
        let fields = ["infiniband.mad.attributeid", "infiniband.reth.dmalen", "infiniband.bth.m"];
        let rows = tshark_fields(capture, &fields);
        // REQ, REP, RTU, DREQ, DREP, LAP and APR.
        for id in ["0x0010", "0x0013", "0x0014", "0x0015", "0x0016", "0x0019", "0x001a"] {
            assert!(rows.iter().any(|row| row[0] == id), "{id}");
        }
        // A write of no bytes arms a QP, and one with MigReq takes the idle peer along.
        let probes = rows.iter().filter(|row| row[1] == "0").map(|row| &row[2]);
        assert_eq!(probes.collect::<std::collections::BTreeSet<_>>().len(), 2);
    }
}

#[test]
fn rc_packets_decode_to_what_was_posted() {
    let capture = tempfile::NamedTempFile::new().unwrap();
    let mut fabric = Fabric::new(Topology::fat_tree(1).unwrap(), 1);
    fabric.bring_up().unwrap();
    fabric.run_for(Duration::from_secs(1));
    fabric.capture(File::create(&capture).unwrap());

    let host = fabric.first_host();
    let (route, verbs) = (fabric.lid(host).into(), fabric.verbs(host));
    let (pd, cq) = (verbs.alloc_pd().unwrap(), verbs.create_cq(8).unwrap());
    let access = Access::REMOTE_READ | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
    let region = verbs.alloc_region(pd, 600, access | Access::LOCAL_WRITE).unwrap();
    let qp = verbs.create_qp(&QpConfig::new(QpType::Rc, pd, cq)).unwrap();
    for step in [
        rc::ResetToInit::new(1, 0, access).into(),
        rc::InitToRtr::new(route, Mtu::BYTES_256, qp.number(), Psn::new(1), 4, RnrTimer::new(9))
            .into(),
        rc::RtrToRts::new(
            Psn::new(1),
            AckTimeout::new(9),
            RetryCount::new(0),
            RnrRetryCount::new(0),
            4,
        )
        .into(),
    ] {
        verbs.modify_qp(qp, &step).unwrap();
    }
    let (id, all, word) = (WorkId::new(0), [region.all()], region.segment(0, 8));
    for work in [
        SendWork::write(id, &all, region.remote()),
        SendWork::read(id, &all, region.remote()),
        SendWork::compare_swap(id, &word, region.remote(), 0, 0x1234),
        SendWork::send(id, &[]).with_immediate(7),
    ] {
        fabric.verbs(host).post_send(qp, &[work]).unwrap();
        fabric.run_for(Duration::from_millis(1));
    }
    fabric.finish_capture().unwrap();

    let fields = ["bth.opcode", "bth.psn", "reth.dmalen", "atomiceth.swapdt", "aeth.syndrome"]
        .map(|field| format!("infiniband.{field}"));
    let rows =
        tshark_fields(capture.path().to_str().unwrap(), &fields.each_ref().map(String::as_str));
    assert_eq!(
        rows.iter().map(|row| row.join(",")).collect::<Vec<_>>(),
        [
            "6,1,600,,",
            "7,2,,,",
            "8,3,,,",
            "17,3,,,31",
            "12,4,600,,",
            "13,4,,,31",
            "14,5,,,",
            "15,6,,,31",
            "19,7,,4660,",
            "18,7,,,31",
            "5,8,,,",
            "17,8,,,41",
        ]
    );
}

#[test]
fn saquery_reads_the_built_in_managers_paths_and_nodes() {
    let tree = tempfile::NamedTempFile::new().unwrap();
    fs::write(&tree, hca_sim(&["generate", "fat-tree", "--hosts", "4"])).unwrap();
    let saquery = |arguments: &[&str]| {
        let start = ["run", tree.path().to_str().unwrap(), "--", "/usr/sbin/saquery"];
        hca_sim(&[&start, arguments].concat())
    };
    let nodes = saquery(&["NR"]);
    assert!(nodes.matches("NodeRecord dump").count() == 5 && nodes.contains("host4"), "{nodes}");
    assert_eq!(saquery(&["PR"]).matches("PathRecord dump").count(), 5 * 5);
    let path = saquery(&["--src-to-dst", "1:3"]).replace('.', "");
    assert!(path.contains("dlid3\n") && path.contains("slid1\n"), "{path}");
}
