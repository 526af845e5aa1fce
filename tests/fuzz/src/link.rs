//! A client that says and writes anything, on a server of the fuzzer's own.

use std::fs::File;
use std::io::{IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use arbitrary::Arbitrary;
use hca_sim::Fabric;
use hca_sim::topology::Topology;
use hca_sim_cli::__private::{Listener, Server};
use mad_core::wire::{AttributeId, Class, DirectedPath, Mad, Method};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};

use crate::Edits;

const PROTOCOL: &str = "hca-sim/1";
/// Where the ring to the server has its bytes, after three words on lines of their own.
const RING: u64 = 3 * 128;
const RING_LEN: u64 = 128 * 1024;
const WORDS: [&str; 24] = [
    "node",
    "device",
    "port",
    "ctl",
    "open",
    "register",
    "unregister",
    "flush",
    "stats",
    "drop",
    "link-down",
    "counter",
    "card",
    "host1",
    "host2",
    "leaf1",
    "",
    "0",
    "1",
    "2",
    "3",
    "129",
    "-1",
    "18446744073709551615",
];

#[derive(Arbitrary, Debug)]
pub(crate) enum Step {
    Say { len: u8, words: [u8; 8] },
    Babble([u8; 4]),
    Register { class: u8, version: u8, rmpp: bool, flags: u8, methods: u8 },
    Send { kind: u8, extra: u8, header: Edits, mad: Edits },
    Scribble { word: u8, value: u32 },
}

/// The descriptors that come with the server's next answer.
fn hear(socket: &UnixStream) -> Vec<File> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let (mut control, mut text) = (RecvAncillaryBuffer::new(&mut space), [0; 8192]);
    let _ = rustix::net::recvmsg(
        socket,
        &mut [IoSliceMut::new(&mut text)],
        &mut control,
        RecvFlags::DONTWAIT,
    );
    let descriptors = |message| match message {
        RecvAncillaryMessage::ScmRights(descriptors) => descriptors.map(File::from).collect(),
        _ => Vec::new(),
    };
    control.drain().flat_map(descriptors).collect()
}

fn message(kind: u8, extra: u8, header_edits: Edits, mad_edits: Edits) -> Vec<u8> {
    let mut mad = match kind % 3 {
        0 => Mad::directed_smp(
            Method::GET,
            AttributeId::NODE_INFO,
            0,
            &DirectedPath::from_ports(&[1]).unwrap(),
        ),
        1 => Mad::new(Class::PERFORMANCE, 1, Method::GET, AttributeId::PORT_COUNTERS),
        _ => Mad::new(Class::SUBNET_ADMINISTRATION, 2, Method::GET_TABLE, AttributeId::NODE_RECORD),
    };
    mad_edits.apply(mad.set_tid(extra.into()).as_bytes_mut());
    let mut bytes =
        [&[0; 64], mad.as_bytes(), &vec![0; usize::from(extra / 128) * usize::from(extra)]]
            .concat();
    let len = bytes.len() as u32;
    for (place, word) in
        [(0, u32::from(!kind.is_multiple_of(3)) + u32::from(kind / 200)), (8, 1), (16, len)]
    {
        bytes[place..place + 4].copy_from_slice(&word.to_ne_bytes());
    }
    (bytes[23], bytes[29]) = (u8::from(!kind.is_multiple_of(3)), 1);
    header_edits.apply(&mut bytes[..64]);
    bytes
}

pub(crate) fn run(script: Vec<Step>) {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("socket");
    let mut fabric = Fabric::new(Topology::fat_tree(2).unwrap(), 1);
    fabric.bring_up().unwrap();
    let listener = Listener::bind(&path).unwrap();
    let mut server = Server::new(&mut fabric, listener, directory.path(), false).unwrap();
    let mut turn = || (0..2).for_each(|_| drop(server.turn(Some(Duration::ZERO)).unwrap()));
    let open = |turn: &mut dyn FnMut()| {
        let mut socket = UnixStream::connect(&path).unwrap();
        writeln!(socket, "{PROTOCOL}\topen\t1\thost2").unwrap();
        turn();
        let [rings, bell] = hear(&socket).try_into().expect("a new client is served");
        // libFuzzer's `main` does not ignore SIGPIPE, which a write to a `File` would raise.
        (socket, rings, UnixStream::from(OwnedFd::from(bell)))
    };

    let ((mut socket, rings, mut bell), mut written) = (open(&mut turn), 0);
    for agent in ["129\t1\t0\t0", "3\t2\t0\t1"] {
        writeln!(socket, "{PROTOCOL}\tregister\t{agent}\t0\t0\t0").unwrap();
        turn();
        hear(&socket);
    }
    for step in script {
        // Writes fail once the server has dropped the client.
        let _ = match step {
            Step::Say { len, words } => {
                let words = words.map(|word| WORDS[usize::from(word) % WORDS.len()]);
                writeln!(socket, "{PROTOCOL}\t{}", words[..usize::from(len % 9)].join("\t"))
            }
            Step::Babble(bytes) => socket.write_all(&bytes),
            Step::Register { class, version, rmpp, flags, methods } => {
                writeln!(
                    socket,
                    "{PROTOCOL}\tregister\t{class}\t{}\t1\t{}\t{}\t{methods}\t0",
                    version % 3,
                    u8::from(rmpp),
                    flags % 4
                )
            }
            Step::Send { kind, extra, header, mad } => {
                let bytes = message(kind, extra, header, mad);
                if written + bytes.len() as u64 <= RING_LEN {
                    rings.write_all_at(&bytes, RING + written).unwrap();
                    written += bytes.len() as u64;
                    rings.write_all_at(&(written << 1).to_ne_bytes(), 0).unwrap();
                }
                bell.write_all(&[0])
            }
            Step::Scribble { word, value } => {
                let place = u64::from(word % 3) * 128 + u64::from(word / 128) * (RING + RING_LEN);
                rings.write_all_at(&u64::from(value).to_ne_bytes(), place).unwrap();
                bell.write_all(&[0])
            }
        };
        turn();
        hear(&socket);
    }
    drop((socket, rings, bell));
    turn();
    open(&mut turn);
}
