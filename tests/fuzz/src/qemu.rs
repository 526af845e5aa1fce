//! A QEMU that says anything on its two sockets, to a server of the fuzzer's own.

use std::fs::File;
use std::io::{IoSlice, Write};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use arbitrary::Arbitrary;
use hca_sim::{Fabric, Topology};
use hca_sim_cli::__private::{Listener, Server};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};

use crate::link::{PROTOCOL, hear};

const SYNC_MEMORY: u32 = 0;
const CONFIG_WRITE: u32 = 2;
const BAR_WRITE: u32 = 4;
const BARS: [u32; 3] = [0xc880_0000, 0xc800_0000, 0xc000_0000];
const HCR: u32 = 0x8_0680;
const RAM_LEN: u64 = 0x1_0000;

#[derive(Arbitrary, Debug)]
pub(crate) enum Step {
    Config {
        is_read: bool,
        offset: u8,
        value: u32,
        len: u8,
    },
    Access {
        is_read: bool,
        bar: u8,
        offset: u32,
        value: u64,
        len: u8,
    },
    /// A command of the firmware, whose mailboxes are at address 0.
    Command {
        opcode: u8,
        modifier: u8,
        has_event: bool,
    },
    Poke {
        address: u8,
        value: u32,
    },
    /// Each region's address, length and offset.
    Memory(Vec<[i16; 3]>),
    Message {
        command: u8,
        body: Vec<u8>,
    },
    Babble(Vec<u8>),
    Qtest(Option<Vec<u8>>),
}

/// It fails once the server has dropped the guest.
fn send(socket: &File, bytes: &[u8], files: &[&File]) {
    let passed: Vec<_> = files.iter().map(AsFd::as_fd).collect();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(9))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&passed));
    let flags = SendFlags::NOSIGNAL | SendFlags::DONTWAIT;
    let _ = rustix::net::sendmsg(socket, &[IoSlice::new(bytes)], &mut control, flags);
}

fn message(command: u32, body: &[u8]) -> Vec<u8> {
    [&command.to_ne_bytes()[..], &[0; 4], &(body.len() as u64).to_ne_bytes(), body].concat()
}

fn config(is_read: bool, words: [u32; 3]) -> Vec<u8> {
    message(CONFIG_WRITE + u32::from(is_read), words.map(u32::to_ne_bytes).as_flattened())
}

fn access(is_read: bool, address: u32, value: u64, len: u8) -> Vec<u8> {
    let words = [address.into(), value, len.into()];
    message(BAR_WRITE + u32::from(is_read), words.map(u64::to_ne_bytes).as_flattened())
}

fn memory_map(regions: &[[u64; 3]]) -> Vec<u8> {
    let words: [u64; 24] = std::array::from_fn(|at| regions.get(at % 8).map_or(0, |it| it[at / 8]));
    message(SYNC_MEMORY, words.map(u64::to_ne_bytes).as_flattened())
}

pub(crate) fn run(script: Vec<Step>) {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("socket");
    let mut fabric = Fabric::new(Topology::fat_tree(2).unwrap(), 1);
    let listener = Listener::bind(&path).unwrap();
    let mut server = Server::new(&mut fabric, listener, directory.path()).unwrap();
    let mut turn = || (0..2).for_each(|_| drop(server.turn(Some(Duration::ZERO)).unwrap()));
    let attach = |turn: &mut dyn FnMut()| -> [File; 2] {
        let mut socket = UnixStream::connect(&path).unwrap();
        writeln!(socket, "{PROTOCOL}\tguest\t1\t/apic\t12\thost2").unwrap();
        turn();
        hear(&socket).try_into().expect("a new guest gets the card")
    };

    let ([proxy, qtest], ram) = (attach(&mut turn), tempfile::tempfile().unwrap());
    ram.set_len(RAM_LEN).unwrap();
    let mut say = |socket: &File, bytes: &[u8], files: usize| {
        send(socket, bytes, &vec![&ram; files]);
        turn();
        hear(&proxy);
    };
    say(&proxy, &memory_map(&[[0, RAM_LEN, 0]]), 1);
    for (offset, value) in [(0x10, BARS[0]), (0x18, BARS[1]), (0x20, BARS[2]), (4, 6)] {
        say(&proxy, &config(false, [offset, value, 4]), 0);
    }
    for step in script {
        match step {
            Step::Config { is_read, offset, value, len } => {
                say(&proxy, &config(is_read, [offset.into(), value, (len % 6).into()]), 0);
            }
            Step::Access { is_read, bar, offset, value, len } => {
                let address = BARS[usize::from(bar % 3)].wrapping_add(offset);
                say(&proxy, &access(is_read, address, value, len % 10), 0);
            }
            Step::Command { opcode, modifier, has_event } => {
                let go = 1 << 23 | u32::from(has_event) << 22 | u32::from(opcode % 0x40);
                for (offset, word) in [(8, modifier.into()), (24, go)] {
                    let word = u32::swap_bytes(word).into();
                    say(&proxy, &access(false, BARS[0] + HCR + offset, word, 4), 0);
                }
            }
            Step::Poke { address, value } => {
                ram.write_all_at(&value.to_be_bytes(), 4 * u64::from(address)).unwrap();
            }
            Step::Memory(regions) => {
                let regions = Vec::from_iter(regions.iter().map(|it| it.map(|word| word as u64)));
                say(&proxy, &memory_map(&regions), regions.len().min(9));
            }
            Step::Message { command, body } => {
                say(&proxy, &message((command % 9).into(), &body), 0);
            }
            Step::Babble(bytes) => say(&proxy, &bytes, 0),
            Step::Qtest(answer) => say(&qtest, answer.as_deref().unwrap_or(b"OK\n"), 0),
        }
    }
    drop((proxy, qtest));
    turn();
    attach(&mut turn);
}
