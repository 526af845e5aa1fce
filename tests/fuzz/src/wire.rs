//! A peer that sends anything on a wire, to a server of the fuzzer's own.

use std::io::{IoSlice, Read};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use arbitrary::Arbitrary;
use hca_sim::{DriverKind, Fabric, Topology};
use hca_sim_cli::__private::{Listener, Server};
use hca_soft::packet::{Headers, MAX_LEN, Packet, SoftCrc};
use mad_core::Route;
use mad_core::wire::*;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};

use crate::Edits;
use crate::link::PROTOCOL;

#[derive(Arbitrary, Debug)]
pub(crate) enum Step {
    /// A packet that is changed before its CRCs are computed, so that it gets past the link.
    Packet {
        kind: u8,
        lid: u8,
        len: Option<u16>,
        headers: Edits,
        payload: Edits,
    },
    Frame(Vec<u8>),
    Babble([u8; 5]),
    Read,
    Reconnect,
}

fn packet(kind: u8, lid: u8, len: Option<u16>, edits: [Edits; 2]) -> Vec<u8> {
    let path = DirectedPath::from_ports(&[1, lid % 4]).unwrap();
    let mut lid = Lid::new((lid % 6).into());
    let mad = match kind % 4 {
        0 => {
            lid = Lid::PERMISSIVE;
            Mad::directed_smp(Method::GET, AttributeId::NODE_INFO, 0, &path)
        }
        1 => Mad::lid_routed_smp(Method::GET, AttributeId::PORT_INFO, 0),
        2 => Mad::new(Class::PERFORMANCE, 1, Method::GET, AttributeId::PORT_COUNTERS),
        _ => Mad::new(Class::SUBNET_ADMINISTRATION, 2, Method::GET_TABLE, AttributeId::NODE_RECORD),
    };
    let qpn = if kind % 4 < 2 { Qpn::SMI } else { Qpn::GSI };
    let (mut payload, mut buffer) = (mad.as_bytes().to_vec(), [0; MAX_LEN]);
    payload.resize(len.map_or(Mad::LEN, |len| usize::from(len) % 4097), 0);
    edits[1].apply(&mut payload);
    let headers = Headers::datagram(qpn, qpn, PKey::DEFAULT, QKey::GSI);
    let mut packet = Packet::build(&mut buffer, lid, &Route::to(lid), &headers, &payload).unwrap();
    // The LRH, the BTH and the DETH.
    let in_headers = edits[0].0.map(|edit| edit.map(|(place, value)| (place % 28, value)));
    Edits(in_headers).apply(packet.as_bytes_mut());
    packet.seal(&mut SoftCrc);
    packet.as_bytes().into()
}

fn framed(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes(), bytes].concat()
}

/// libFuzzer's `main` does not ignore SIGPIPE.
fn send(peer: &UnixStream, bytes: &[u8]) -> bool {
    rustix::net::send(peer, bytes, SendFlags::NOSIGNAL).is_ok()
}

pub(crate) fn run(script: Vec<Step>) {
    let directory = tempfile::tempdir().unwrap();
    let [socket, file] = ["socket", "wire"].map(|name| directory.path().join(name));
    let fabric = Fabric::new(Topology::fat_tree(3).unwrap(), 1);
    let tavor = fabric.find("host3").unwrap();
    let mut fabric = fabric.with_driver_on(tavor, DriverKind::Mthca);
    fabric.bring_up().unwrap();
    let listener = Listener::bind(&socket).unwrap();
    let mut server = Server::new(&mut fabric, listener, directory.path()).unwrap();
    let mut turn = || (0..3).for_each(|_| drop(server.turn(Some(Duration::ZERO)).unwrap()));

    let (owner, wire) = (UnixStream::connect(socket).unwrap(), UnixListener::bind(&file).unwrap());
    let (mut space, given) =
        ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [wire.as_fd()]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&given));
    let request = format!("{PROTOCOL}\twire\t1\thost2\n");
    rustix::net::sendmsg(
        &owner,
        &[IoSlice::new(request.as_bytes())],
        &mut control,
        SendFlags::empty(),
    )
    .unwrap();
    let connect = |turn: &mut dyn FnMut()| {
        let peer = UnixStream::connect(&file).unwrap();
        peer.set_nonblocking(true).unwrap();
        turn();
        peer
    };

    let mut peer = connect(&mut turn);
    for step in script {
        // Writes fail once the server has dropped the peer.
        match step {
            Step::Packet { kind, lid, len, headers, payload } => {
                send(&peer, &framed(&packet(kind, lid, len, [headers, payload])))
            }
            Step::Frame(bytes) => send(&peer, &framed(&bytes)),
            Step::Babble(bytes) => send(&peer, &bytes),
            Step::Read => peer.read(&mut [0; 1000]).is_ok(),
            Step::Reconnect => {
                drop(peer);
                peer = connect(&mut turn);
                true
            }
        };
        turn();
    }

    drop(peer);
    turn();
    let next = connect(&mut turn);
    assert!(send(&next, &framed(&[])), "the next peer is kept");
    let is_wired = |fabric: &Fabric| !fabric.has_stack(fabric.find("host2").unwrap());
    assert!(is_wired(server.fabric()));
}
