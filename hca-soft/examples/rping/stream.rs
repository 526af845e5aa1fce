//! QEMU's stream of frames on a Unix socket.

use std::collections::VecDeque;
use std::io::{ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hca_soft::ethernet::smoltcp::phy::{self, Device, DeviceCapabilities};
use hca_soft::ethernet::smoltcp::time::Instant;

use crate::interface::{Frame, Nic};

const FRAME_LEN: usize = 1514;

/// Each frame follows its length, in four big-endian bytes.
pub(crate) struct Stream {
    socket: UnixStream,
    input: VecDeque<u8>,
    is_closed: bool,
}

impl Stream {
    pub(crate) fn accept(path: &Path) -> Result<Self> {
        let listener = UnixListener::bind(path);
        let listener = listener.with_context(|| format!("cannot listen on {}", path.display()))?;
        println!("ready");
        let (socket, _) = listener.accept()?;
        std::fs::remove_file(path)?;
        Ok(Self { socket, input: VecDeque::new(), is_closed: false })
    }

    fn take_frame(&mut self) -> Option<Vec<u8>> {
        let (&len, rest) = self.input.make_contiguous().split_first_chunk()?;
        let frame = rest.get(..u32::from_be_bytes(len) as usize)?.to_vec();
        self.input.drain(..4 + frame.len());
        Some(frame)
    }

    fn read_more(&mut self) {
        let mut bytes = [0; 16 << 10];
        // Only reading is not to block.
        let read = self.socket.set_nonblocking(true).and_then(|()| self.socket.read(&mut bytes));
        match self.socket.set_nonblocking(false).and(read) {
            Ok(len @ 1..) => self.input.extend(&bytes[..len]),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            _ => self.is_closed = true,
        }
    }
}

impl Nic for Stream {
    fn wait(&self, pause: Option<Duration>) -> Result<()> {
        ensure!(!self.is_closed, "the other end has closed the socket");
        Ok(phy::wait(self.socket.as_raw_fd(), pause.map(Into::into))?)
    }
}

impl Device for Stream {
    type RxToken<'a> = Frame;
    type TxToken<'a> = Sender<'a>;

    fn receive(&mut self, _: Instant) -> Option<(Frame, Sender<'_>)> {
        let frame = self.take_frame().or_else(|| {
            self.read_more();
            self.take_frame()
        })?;
        Some((Frame(frame), Sender(self)))
    }

    fn transmit(&mut self, _: Instant) -> Option<Sender<'_>> {
        Some(Sender(self))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.max_transmission_unit = FRAME_LEN;
        capabilities
    }
}

pub(crate) struct Sender<'a>(&'a mut Stream);

impl phy::TxToken for Sender<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, build: F) -> R {
        let mut bytes = (len as u32).to_be_bytes().to_vec();
        bytes.resize(4 + len, 0);
        let result = build(&mut bytes[4..]);
        self.0.is_closed |= self.0.socket.write_all(&bytes).is_err();
        result
    }
}
