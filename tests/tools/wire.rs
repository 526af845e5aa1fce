//! The minimal driver's example on a wire, under OpenSM.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::process::Command;

use crate::lab::{Lab, field};
use crate::process::{Process, hca_sim, wait_for};
use crate::{SMALL, small_subnet};

fn wire(lab: &Lab) -> Process {
    let mut wire = Process::start(lab.hca_sim().args(["wire", "--node", "delta", "wire"]));
    wire.await_output("ready");
    wire
}

fn minimal_driver(lab: &Lab) -> Process {
    let mut example = Command::new(hca_sim().with_file_name("examples").join("wire"));
    Process::start(example.arg(lab.directory.path().join("wire")))
}

#[test]
fn the_minimal_driver_goes_active_and_the_tools_see_it() {
    let lab = Lab::serve(SMALL.parse().unwrap(), "");
    let _wire = wire(&lab);
    let mut driver = minimal_driver(&lab);
    let opensm = lab.bring_up("sweep_interval 3600", "");
    driver.await_output("the port is Active");

    let nodes = lab.run("", "ibnetdiscover");
    assert!(nodes.contains("\"H-0200000000000001\"\t\t# \"minimal device\""), "{nodes}");
    let counters = lab.run("", "perfquery -G 0x0200000000000001");
    assert!(field(&counters, "PortRcvPkts").parse::<u32>().unwrap() > 5, "{counters}");
    assert_eq!(field(&counters, "PortRcvErrors"), "0");
    opensm.assert_no_errors();

    // It is not told of the cable, and is still Active when that returns.
    let links = lab.topology.links().count();
    lab.ctl("link-down delta 1");
    lab.await_active(links - 1, "");
    lab.ctl("link-up delta 1");
    lab.await_active(links, "");

    drop(driver);
    lab.await_active(links - 1, "");
    minimal_driver(&lab).await_output("the port is Active");
}

#[test]
fn a_peers_bad_packets_are_counted_at_the_switch() {
    let (lab, _opensm) = small_subnet("");
    let (_wire, switch) = (wire(&lab), lab.lid("leaf2"));
    let mut peer = UnixStream::connect(lab.directory.path().join("wire")).unwrap();
    // An LRH and a BTH with CRCs of zeros, and then too few bytes for an LRH.
    let packet = [&[0, 0, 0, 26, 0xf0, 2, 0xff, 0xff, 0, 6][..], &[0; 20]].concat();
    peer.write_all(&[&packet[..], &[0, 0, 0, 1, 0]].concat()).unwrap();
    wait_for("two errors", || {
        let counters = lab.run("", &format!("perfquery {switch} 3"));
        (field(&counters, "PortRcvErrors") == "2").then_some(())
    });
}
