//! A client that says and writes anything, on a server of the fuzzer's own.

use std::fs::File;
use std::io::{IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use arbitrary::Arbitrary;
use hca_sim::Fabric;
use hca_sim::topology::Topology;
use hca_sim_cli::__private::{Listener, Server};
use mad_core::wire::{AttributeId, Class, DirectedPath, Mad, Method};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};

use crate::Edits;

pub(crate) const PROTOCOL: &str = "hca-sim/2";
/// Where the ring to the server has its slots, after words on lines of their own.
const RING: u64 = 1024;
const SLOTS: u64 = 256;
const SLOT_LEN: usize = 320;
const DOORBELL: u64 = 0;
const WRITE: u64 = 2;
const IOCTL: u64 = 3;
const MAP: u64 = 4;
const SEND_LONG: u64 = 5;
const REGISTER_AGENT2: u64 = 4;
const WORDS: [&str; 27] = [
    "node",
    "host",
    "umad0",
    "ctl",
    "open",
    "try-open",
    "issm0",
    "umad1",
    "stats",
    "clients",
    "listeners",
    "reboot",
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
    Call { operation: u8, argument: u8, bytes: Vec<u8> },
    Command { is_cm: bool, number: u8, has_response: bool, words: [u8; 32] },
    Register { class: u8, version: u8, rmpp: bool, flags: u8, methods: u8 },
    Send { kind: u8, extra: u8, header: Edits, mad: Edits },
    Scribble { word: u8, value: u32 },
}

/// The descriptors that come with the server's next answer.
pub(crate) fn hear(socket: &impl AsFd) -> Vec<File> {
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

/// Makes a call as the preloaded library does, and gives the socket for its answer.
fn call(device: &File, header: [u64; 2], bytes: &[u8], given: Option<&File>) -> UnixStream {
    let (own, theirs) = UnixStream::pair().unwrap();
    let passed: Vec<_> = [theirs.as_fd()].into_iter().chain(given.map(AsFd::as_fd)).collect();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&passed));
    let packet = [header.map(u64::to_ne_bytes).as_flattened(), bytes].concat();
    // It fails once the server has dropped the client.
    let _ =
        rustix::net::sendmsg(device, &[IoSlice::new(&packet)], &mut control, SendFlags::NOSIGNAL);
    own
}

fn register(
    device: &File,
    class: u8,
    version: u8,
    rmpp: bool,
    flags: u8,
    methods: u8,
) -> UnixStream {
    let mut request = [0; 40];
    (request[4], request[8], request[9]) = (u8::from(class & 0x7f != 1), class, version);
    (request[12], request[16], request[32], request[36]) = (flags, methods, 1, rmpp.into());
    call(device, [IOCTL, REGISTER_AGENT2], &request, None)
}

/// A command of verbs or of the CM. Its words are small numbers, or handles that the server has given.
fn command(number: u8, has_response: bool, words: [u8; 32], handles: &[u32]) -> Vec<u8> {
    let word = |byte: u8| match byte {
        0..96 => 0,
        96..160 => u32::from(byte % 4),
        160..224 => handles[usize::from(byte) % handles.len()],
        _ => [0x106, 0x111, 0x200, 0x400, 0x39, 0x100_0000, 0x200_807f, u32::MAX]
            [usize::from(byte % 8)],
    };
    let header = [u32::from(number % 40), u32::from(has_response) << 22];
    header.into_iter().chain(words.map(word)).chain([0; 64]).flat_map(u32::to_ne_bytes).collect()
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
    let mut server = Server::new(&mut fabric, listener, directory.path()).unwrap();
    let mut turn = || (0..2).for_each(|_| drop(server.turn(Some(Duration::ZERO)).unwrap()));
    let open = |turn: &mut dyn FnMut()| {
        let mut socket = UnixStream::connect(&path).unwrap();
        writeln!(socket, "{PROTOCOL}\topen\tumad0\thost2").unwrap();
        turn();
        let [device] = hear(&socket).try_into().expect("a new client is served");
        let answer = call(&device, [MAP, 0], &[], None);
        turn();
        let [rings] = hear(&answer).try_into().expect("it has rings");
        (socket, device, rings)
    };

    let ((mut socket, device, rings), mut sent) = (open(&mut turn), 0);
    let others = ["uverbs0", "rdma_cm"].map(|name| {
        writeln!(socket, "{PROTOCOL}\topen\t{name}\thost2").unwrap();
        turn();
        hear(&socket).pop().expect("the host has it")
    });
    let (mut handles, mut answers) = (vec![0], Vec::new());
    register(&device, 129, 1, false, 0, 0);
    register(&device, 3, 2, true, 0, 0);
    for step in script {
        // Writes fail once the server has dropped the client.
        match step {
            Step::Say { len, words } => {
                let words = words.map(|word| WORDS[usize::from(word) % WORDS.len()]);
                let _ =
                    writeln!(socket, "{PROTOCOL}\t{}", words[..usize::from(len % 9)].join("\t"));
            }
            Step::Babble(bytes) => drop(socket.write_all(&bytes)),
            Step::Call { operation, argument, bytes } => {
                let header = [operation % 7, argument % 6].map(u64::from);
                call(&device, header, &bytes, Some(&rings));
            }
            Step::Command { is_cm, number, has_response, words } => {
                let (file, bytes) =
                    (&others[usize::from(is_cm)], command(number, has_response, words, &handles));
                let answer =
                    call(file, [WRITE, 0], &bytes, Some(if is_cm { file } else { &rings }));
                turn();
                let mut start = [0; 20];
                let _ =
                    rustix::net::recv(&answer, &mut start, RecvFlags::PEEK | RecvFlags::DONTWAIT);
                handles.push(u32::from_ne_bytes([start[16], start[17], start[18], start[19]]));
                // libFuzzer's `main` does not ignore the SIGPIPE of an event pipe that has been closed.
                answers.extend(hear(&answer));
            }
            Step::Register { class, version, rmpp, flags, methods } => {
                register(&device, class, version % 3, rmpp, flags % 4, methods);
            }
            Step::Send { kind, extra, header, mad } => {
                let bytes = message(kind, extra, header, mad);
                if bytes.len() > SLOT_LEN {
                    let mut file = tempfile::tempfile().unwrap();
                    file.write_all(&bytes[64..]).unwrap();
                    call(&device, [SEND_LONG, 0], &bytes[..64], Some(&file));
                } else {
                    rings.write_all_at(&bytes, RING + sent % SLOTS * SLOT_LEN as u64).unwrap();
                    sent += 1;
                    rings.write_all_at(&(sent as u32 * 2).to_ne_bytes(), 0).unwrap();
                }
            }
            Step::Scribble { word, value } => {
                let place = u64::from(word % 4) * 128 + u64::from(word / 128) * 4;
                rings.write_all_at(&value.to_ne_bytes(), place).unwrap();
            }
        }
        call(&device, [DOORBELL, 0], &[], None);
        turn();
        hear(&socket);
    }
    drop((socket, device, rings, others));
    turn();
    open(&mut turn);
}
