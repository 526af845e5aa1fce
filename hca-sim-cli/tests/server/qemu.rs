//! Stands in for QEMU and a small driver. Its numbers are written out, and not the server's own.

use std::fs::File;
use std::io::{BufRead, BufReader, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};

use crate::rig::{Rig, TIMEOUT};

/// The guest's memory is the middle third of its file.
pub(crate) const RAM: u64 = 0x10_0000;
pub(crate) const RAM_LEN: u64 = 0x1_0000;
pub(crate) const BAR0: u64 = 0xc880_0000;
const BAR4: u32 = 0xc000_0000;
const HCR: u64 = BAR0 + 0x8_0680;
const GO: u32 = 1 << 23;
const NOP_BY_EVENT: u32 = 1 << 22 | 0x31;

pub(crate) struct Qemu {
    pub(crate) proxy: UnixStream,
    pub(crate) qtest: BufReader<UnixStream>,
    pub(crate) file: File,
}

impl Drop for Qemu {
    /// Closing is not enough: another test's child may hold the socket between fork and exec.
    fn drop(&mut self) {
        let _ = self.proxy.shutdown(std::net::Shutdown::Both);
    }
}

impl Qemu {
    /// Takes a node, shares memory and assigns the BARs.
    pub(crate) fn attach(rig: &Rig, node: &str) -> Self {
        let mut server = UnixStream::connect(rig.socket()).unwrap();
        writeln!(server, "hca-sim/2\tguest\t1\t/apic\t12\t{node}").unwrap();
        let (mut answer, mut space) = ([0; 200], [MaybeUninit::uninit(); 64]);
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let parts = &mut [IoSliceMut::new(&mut answer)];
        rustix::net::recvmsg(&server, parts, &mut control, RecvFlags::CMSG_CLOEXEC).unwrap();
        let Some(RecvAncillaryMessage::ScmRights(mut passed)) = control.drain().next() else {
            panic!("{}", String::from_utf8_lossy(&answer));
        };
        let [proxy, qtest] = [(); 2].map(|()| UnixStream::from(passed.next().unwrap()));
        [&proxy, &qtest].iter().for_each(|socket| socket.set_read_timeout(Some(TIMEOUT)).unwrap());
        let file = tempfile::tempfile().unwrap();
        file.set_len(3 * RAM_LEN).unwrap();

        let mut qemu = Self { proxy, qtest: BufReader::new(qtest), file };
        qemu.share(RAM_LEN);
        for (offset, value) in [(0x10, BAR0 as u32), (0x18, 0xc800_0000), (0x20, BAR4), (4, 6)] {
            qemu.config_write(offset, value);
        }
        qemu
    }

    pub(crate) fn share(&mut self, len: u64) {
        let mut map = [0; 24];
        (map[0], map[8], map[16]) = (RAM, len, RAM_LEN);
        let bytes = message(0, map.map(u64::to_ne_bytes).as_flattened());
        let (files, mut space) = ([self.file.as_fd()], [MaybeUninit::uninit(); 64]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        rustix::net::sendmsg(
            &self.proxy,
            &[IoSlice::new(&bytes)],
            &mut control,
            SendFlags::empty(),
        )
        .unwrap();
    }

    pub(crate) fn send(&mut self, command: u64, body: &[u8]) {
        self.proxy.write_all(&message(command, body)).unwrap();
    }

    pub(crate) fn reply(&mut self) -> u64 {
        let mut bytes = [0; 24];
        self.proxy.read_exact(&mut bytes).unwrap();
        assert_eq!(bytes[..16], message(1, &[0; 8])[..16]);
        u64::from_ne_bytes(*bytes.last_chunk().unwrap())
    }

    pub(crate) fn config_read(&mut self, offset: u32) -> u64 {
        self.send(3, [offset, 0, 4].map(u32::to_ne_bytes).as_flattened());
        self.reply()
    }

    pub(crate) fn config_write(&mut self, offset: u32, value: u32) {
        self.send(2, [offset, value, 4].map(u32::to_ne_bytes).as_flattened());
        self.reply();
    }

    /// Starts a write of a big-endian word.
    pub(crate) fn start_write(&mut self, address: u64, value: u32) {
        self.send(4, [address, value.swap_bytes().into(), 4].map(u64::to_ne_bytes).as_flattened());
    }

    pub(crate) fn write(&mut self, address: u64, value: u32) {
        self.start_write(address, value);
        self.reply();
    }

    pub(crate) fn read(&mut self, address: u64) -> u32 {
        self.send(5, [address, 0, 4].map(u64::to_ne_bytes).as_flattened());
        (self.reply() as u32).swap_bytes()
    }

    /// A polled command, whose input and output are at `mailbox`. It gives the status.
    pub(crate) fn command(&mut self, opcode: u32, modifier: u32, mailbox: u64) -> u32 {
        let (high, low) = ((mailbox >> 32) as u32, mailbox as u32);
        for (at, word) in (HCR..).step_by(4).zip([high, low, modifier, high, low, 0, GO | opcode]) {
            self.write(at, word);
        }
        self.read(HCR + 24) >> 24
    }

    #[track_caller]
    fn must(&mut self, opcode: u32, modifier: u32, fields: &[(usize, u32)]) {
        let mut inbox = [0; 512];
        fields
            .iter()
            .for_each(|&(at, word)| inbox[at..at + 4].copy_from_slice(&word.to_be_bytes()));
        self.file.write_all_at(&inbox, RAM_LEN).unwrap();
        assert_eq!(self.command(opcode, modifier, RAM), 0, "command {opcode:#x}");
    }

    /// SYS_EN, INIT_HCA with small tables, and INIT_IB for port 1.
    pub(crate) fn open_port(&mut self) {
        self.must(1, 0, &[]);
        let tables = [0x34, 0x54, 0x64, 0x84, 0xf4, 0x104].into_iter().zip(1..);
        let tables: Vec<_> = tables.map(|(at, index)| (at, BAR4 + (index << 16) + 2)).collect();
        self.must(7, 0, &tables);
        self.must(9, 1, &[(0, 4 << 12)]);
    }

    /// Starts a command that ends with this interrupt, and leaves its last write unanswered.
    pub(crate) fn start_interrupt(&mut self, interrupt: u32) {
        self.must(
            0x13,
            1,
            &[(0, 1 << 8), (8, RAM as u32 + 0x1000), (0x0c, 4 << 24), (0x14, interrupt)],
        );
        assert_eq!(self.command(0x12, 1, 1 << 0x0a), 0);
        self.start_write(HCR + 24, GO | NOP_BY_EVENT);
    }

    pub(crate) fn qtest_command(&mut self) -> String {
        let mut line = String::new();
        self.qtest.read_line(&mut line).unwrap();
        line
    }

    pub(crate) fn qtest_answer(&mut self, line: &str) {
        self.qtest.get_mut().write_all(format!("{line}\n").as_bytes()).unwrap();
    }
}

fn message(command: u64, body: &[u8]) -> Vec<u8> {
    [&(command as u32).to_ne_bytes()[..], &[0; 4], &(body.len() as u64).to_ne_bytes(), body]
        .concat()
}
