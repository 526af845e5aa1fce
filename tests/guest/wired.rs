//! `hca-soft` as a host of two ports, each on a socket of `hca-sim wire`, with a thread of its own.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, Thread};
use std::time::Duration;

use hca_soft::packet::MAX_LEN;
use hca_soft::{Hca, InfiniBand, Phy, Tables};
use mad_core::cm::{Cm, CmSlot};
use mad_core::sa::{SaClient, SaSlot};
use mad_core::wire::{Gid, Guid, PortState};
use mad_core::{Instant, Limits, PortConfig, Stack, StackPort};
use stack_tests::rig::{Lab, Process};

const GUID: u64 = 0x0200_0000_0000_0100;
/// How soon the thread sees a deadline, or what the test has posted.
const TICK: Duration = Duration::from_millis(2);

pub(crate) struct Wire {
    socket: UnixStream,
    arrivals: Receiver<Vec<u8>>,
    incoming: Option<Vec<u8>>,
    outgoing: Vec<u8>,
}

fn read_packet(mut socket: &UnixStream) -> io::Result<Vec<u8>> {
    let (mut len, mut packet) = ([0; 4], Vec::new());
    socket.read_exact(&mut len)?;
    socket.take(u32::from_be_bytes(len).into()).read_to_end(&mut packet)?;
    Ok(packet)
}

impl Wire {
    fn new(socket: UnixStream, to_wake: Thread) -> Self {
        let (reader, (queue, arrivals)) = (socket.try_clone().unwrap(), mpsc::channel());
        thread::spawn(move || {
            while read_packet(&reader).is_ok_and(|packet| queue.send(packet).is_ok()) {
                to_wake.unpark();
            }
        });
        Self { socket, arrivals, incoming: None, outgoing: vec![0; MAX_LEN] }
    }
}

impl Phy for Wire {
    fn is_up(&self) -> bool {
        true
    }

    fn buffer(&mut self, len: usize) -> Option<&mut [u8]> {
        self.outgoing.get_mut(..len)
    }

    fn transmit(&mut self, len: usize) -> bool {
        self.socket
            .write_all(&[&(len as u32).to_be_bytes(), &self.outgoing[..len]].concat())
            .is_ok()
    }

    fn receive(&mut self) -> Option<&[u8]> {
        self.incoming = self.arrivals.try_recv().ok();
        self.incoming.as_deref()
    }
}

type Ports = Vec<StackPort<Vec<u8>>>;

pub(crate) struct Firmware {
    pub(crate) hca: Hca<InfiniBand<[Wire; 2]>, Box<Tables<8, 512, 32>>, Vec<u8>>,
    pub(crate) stack: Stack<Vec<u8>, Ports, Vec<SaSlot>, Vec<CmSlot>>,
}

pub(crate) struct WiredHost {
    pub(crate) node: &'static str,
    firmware: Arc<Mutex<Firmware>>,
    _wires: [Process; 2],
}

impl WiredHost {
    /// Waits until both ports are Active.
    pub(crate) fn start(lab: &Lab, node: &'static str) -> Self {
        let wires = ["1", "2"].map(|port| {
            let mut wire = Process::start(
                lab,
                lab.hca_sim().args(["wire", "--node", node, "--port", port, port]),
            );
            wire.read_until("ready");
            wire
        });
        let sockets = ["1", "2"].map(|port| UnixStream::connect(lab.path(port)).unwrap());
        let (give, firmware) = mpsc::channel();
        thread::spawn(move || {
            let start = std::time::Instant::now();
            let link = InfiniBand::new(
                sockets.map(|it| Wire::new(it, thread::current())),
                Guid::new(GUID),
            );
            let mut hca = Hca::new(link, Box::new(Tables::EMPTY), vec![0; 1 << 20], 1);
            let port = |it| {
                StackPort::new(
                    PortConfig::new(it, Limits::DEFAULT),
                    vec![0; Limits::DEFAULT.arena_len()],
                )
            };
            let mut stack = Stack::new(vec![port(1), port(2)])
                .with_sa(SaClient::new(vec![SaSlot::EMPTY; 16]))
                .with_cm(Cm::new(vec![CmSlot::EMPTY; 16], 1));
            stack.open(Instant::ZERO, &mut hca).unwrap();
            let shared = Arc::new(Mutex::new(Firmware { hca, stack }));
            give.send(Arc::clone(&shared)).unwrap();
            while Arc::strong_count(&shared) > 1
                && let Ok(mut firmware) = shared.lock()
            {
                let (Firmware { hca, stack }, now) =
                    (&mut *firmware, Instant::ZERO + start.elapsed());
                while hca.poll(now) + stack.poll(now, hca, 16) != 0 {}
                drop(firmware);
                thread::park_timeout(TICK);
            }
        });
        let host = Self { node, firmware: firmware.recv().unwrap(), _wires: wires };
        let is_active =
            || host.lock().stack.ports().all(|it| it.attributes().state() == PortState::ACTIVE);
        lab.wait_for("the wired host's ports", || is_active().then_some(()));
        host
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, Firmware> {
        self.firmware.lock().unwrap()
    }

    pub(crate) fn gid(&self, port: u8) -> Gid {
        Gid::new(Gid::DEFAULT_PREFIX, Guid::new(GUID + u64::from(port)))
    }
}
