//! `hca-sim wire`, and peers that stall, die or send rubbish.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::mpsc;

use hca_sim::{Fabric, Packet, Topology};
use mad_core::wire::{AttributeId, PortState};
use rustix::process::Signal;

use crate::rig::{Process, Rig, TIMEOUT, wait_for};

/// `alpha` has the manager. `left` has a cable to `right`, and one to a host that a test can look at.
const FABRIC: &str = r#"
Hca 1 "alpha"
[1] "edge"[1]

Hca 2 "bravo"
[2] "edge"[2]

Hca 1 "charlie"
[1] "edge"[3]

Hca 2 "left"
[1] "right"[1]
[2] "witness"[1]

Hca 1 "right"

Hca 1 "witness"

Switch 8 "edge"
"#;

fn serve() -> (Rig, Process) {
    let rig = Rig::with(FABRIC);
    let server = rig.serve("");
    (rig, server)
}

fn wire(rig: &Rig, options: &str) -> Process {
    rig.start(&format!("wire {options}")).await_output("ready")
}

fn connect(rig: &Rig, file: &str) -> UnixStream {
    let peer = UnixStream::connect(rig.path(file)).unwrap();
    peer.set_read_timeout(Some(TIMEOUT)).unwrap();
    peer
}

#[track_caller]
fn await_state(rig: &Rig, node: &str, state: PortState) {
    wait_for(&format!("{state:?}"), || (rig.port_state(node, 1) == state).then_some(()));
}

fn framed(packet: &[u8]) -> Vec<u8> {
    [&(packet.len() as u32).to_be_bytes(), packet].concat()
}

fn read_packet(peer: &mut UnixStream) -> Option<Vec<u8>> {
    let mut len = [0; 4];
    peer.read_exact(&mut len).ok()?;
    let mut packet = vec![0; u32::from_be_bytes(len) as usize];
    peer.read_exact(&mut packet).unwrap();
    Some(packet)
}

fn any_packet() -> Vec<u8> {
    let mut fabric = Fabric::new(Topology::fat_tree(1).unwrap(), 1);
    let (log, packets) = mpsc::channel();
    fabric.on_packet(move |_, _, packet| log.send(packet.as_bytes().to_vec()).unwrap());
    fabric.bring_up().unwrap();
    packets.recv().unwrap()
}

#[test]
fn the_link_is_up_while_a_peer_is_connected() {
    let (rig, server) = serve();
    let wire = wire(&rig, "--node left --port 2 w");
    for _ in 0..2 {
        await_state(&rig, "witness", PortState::DOWN);
        let _peer = connect(&rig, "w");
        await_state(&rig, "witness", PortState::INITIALIZE);
        assert_eq!(read_packet(&mut connect(&rig, "w")), None);
        wait_for("the reason", || server.output().contains("it has one already").then_some(()));
        assert_eq!(rig.port_state("witness", 1), PortState::INITIALIZE);
        assert_eq!(rig.port_state("right", 1), PortState::DOWN);
    }
    await_state(&rig, "witness", PortState::DOWN);

    let mut peer = connect(&rig, "w");
    await_state(&rig, "witness", PortState::INITIALIZE);
    wire.signal(Signal::TERM);
    wire.succeed();
    assert_eq!(read_packet(&mut peer), None);
    await_state(&rig, "witness", PortState::DOWN);
    assert!(!rig.path("w").exists());
}

#[test]
fn a_silent_peer_is_asked_who_it_is_and_holds_up_no_other_host() {
    let (rig, server) = serve();
    let wire = wire(&rig, "--node bravo w");
    let mut peer = connect(&rig, "w");
    let packet = Packet::from_bytes(read_packet(&mut peer).unwrap()).unwrap();
    assert!(packet.has_valid_crcs());
    assert_eq!(packet.mad().unwrap().attribute_id(), AttributeId::NODE_INFO);

    rig.start("ctl link-down charlie 1").succeed();
    rig.start("ctl link-up charlie 1").succeed();
    await_state(&rig, "charlie", PortState::ACTIVE);

    drop(server);
    assert!(wire.exit_with(1).contains("has ended"));
    assert!(!rig.path("w").exists());
}

#[test]
fn a_peer_that_stalls_loses_whole_packets_and_can_go_on() {
    const SENT: usize = 20_000;
    let (rig, _server) = serve();
    let _wires = ["left l", "right r"].map(|words| wire(&rig, &format!("--node {words}")));
    let (mut left, mut right) = (connect(&rig, "l"), connect(&rig, "r"));
    let (packet, before) = (any_packet(), rig.statistic("packets_sent"));
    // In pieces that end anywhere.
    framed(&packet).repeat(SENT).chunks(1001).for_each(|piece| left.write_all(piece).unwrap());
    wait_for("the flood", || (rig.statistic("packets_sent") - before == SENT as u64).then_some(()));

    for _ in 0..4096 {
        assert_eq!(read_packet(&mut right).unwrap(), packet);
    }
    left.write_all(&framed(&[&packet[..100], &[0xff], &packet[101..]].concat())).unwrap();
    let rest = std::iter::from_fn(|| read_packet(&mut right)).position(|next| next != packet);
    assert!(rest.unwrap() < SENT / 4, "{rest:?}");
}

#[test]
fn a_peer_that_loses_the_framing_is_dropped() {
    let (rig, server) = serve();
    let _wire = wire(&rig, "--node left --port 2 w");
    let mut peer = connect(&rig, "w");
    await_state(&rig, "witness", PortState::INITIALIZE);
    for len in [0, 1, 26, 8190] {
        peer.write_all(&framed(&vec![0xa5; len])).unwrap();
    }
    // The link is still good for a request, which the witness answers.
    peer.write_all(&framed(&any_packet())).unwrap();
    assert!(read_packet(&mut peer).is_some());

    peer.write_all(&8191u32.to_be_bytes()).unwrap();
    await_state(&rig, "witness", PortState::DOWN);
    assert!(server.output().contains("four big-endian bytes"), "{}", server.output());
    let mut next = connect(&rig, "w");
    await_state(&rig, "witness", PortState::INITIALIZE);
    next.write_all(&framed(&any_packet())).unwrap();
    assert!(read_packet(&mut next).is_some());
}

#[test]
fn what_cannot_go_on_a_wire_is_refused() {
    let (rig, _server) = serve();
    let _wire = wire(&rig, "--node bravo w");
    for (line, complaint) in [
        ("wire --node alpha x", "subnet manager"),
        ("wire --node edge x", "it is a switch"),
        ("wire --node nobody x", "nobody"),
        ("wire --node bravo x", "it is on a wire"),
        ("wire --node bravo --port 1 x", "has no cable"),
        ("wire --node bravo --port 3 x", "has no port 3"),
        ("wire --node charlie fabric", "is not a socket; name another FILE"),
        ("guest --node bravo -- true", "it is on a wire"),
        ("exec --node bravo -- true", "is on a wire"),
        ("ctl counter bravo 2 PortXmitWait 1", "keeps its own counters"),
    ] {
        let output = rig.start(line).exit_with(1);
        assert!(output.contains(complaint), "{line}: {output}");
    }
    assert!(!rig.path("x").exists());
    assert_eq!(rig.port_state("charlie", 1), PortState::ACTIVE);
}
