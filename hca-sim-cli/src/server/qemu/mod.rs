//! The connection to one QEMU.
//!
//! Its `x-pci-proxy-dev` passes on the guest's accesses and shares the guest's memory. That
//! device's own interrupts need KVM, so they go through a qtest socket instead.

mod interrupts;
mod memory;
mod proxy;
mod socket;

use std::cell::RefCell;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use hca_sim::Fabric;
use hca_sim::card::{Bus, PciCard};
use hca_sim::topology::PortId;

use self::interrupts::Interrupts;
use self::memory::Memory;
use self::proxy::{Proxy, Request};
use self::socket::{is_hang_up, send};
use crate::output::report;

/// How long a reply waits for QEMU to take the interrupts before it (policy). QEMU takes none
/// while it stops or resets the machine, and it does those only once the access has ended.
const MAX_HOLD: Duration = Duration::from_secs(1);
/// The requests that are taken before others get a turn (policy).
const BATCH: usize = 64;

const BARS: std::ops::Range<u16> = 0x10..0x28;
const BAR_IS_64_BIT: u32 = 1 << 2;

/// What the card reaches of the guest.
#[derive(Default)]
struct Machine {
    memory: Memory,
    interrupts: Interrupts,
}

struct GuestBus(Rc<RefCell<Machine>>);

impl Bus for GuestBus {
    fn read(&mut self, address: u64, into: &mut [u8]) -> bool {
        self.0.borrow().memory.read(address, into)
    }

    fn write(&mut self, address: u64, from: &[u8]) -> bool {
        let machine = &mut *self.0.borrow_mut();
        machine.interrupts.take_message(address, from) || machine.memory.write(address, from)
    }

    fn set_intx(&mut self, is_asserted: bool) {
        self.0.borrow_mut().interrupts.intx = is_asserted;
    }
}

pub(super) struct Guest {
    port: PortId,
    proxy: Proxy,
    qtest: UnixStream,
    intx_line: String,
    machine: Rc<RefCell<Machine>>,
    /// The reply to the last request, and until when it may wait. It waits so that the guest
    /// finds the pin as its access left it, and a command's interrupt is never late.
    reply: Option<(u64, Instant)>,
    breaches_reported: usize,
}

impl Guest {
    /// Also gives the card's bus, and QEMU's ends of the two sockets.
    pub(super) fn new(
        port: PortId,
        intx_line: String,
    ) -> io::Result<(Self, impl Bus + use<>, [OwnedFd; 2])> {
        let ((proxy, far_proxy), (qtest, far_qtest)) = (UnixStream::pair()?, UnixStream::pair()?);
        proxy.set_nonblocking(true)?;
        qtest.set_nonblocking(true)?;
        let machine = Rc::default();
        let bus = GuestBus(Rc::clone(&machine));
        let proxy = Proxy::new(proxy);
        let guest =
            Self { port, proxy, qtest, intx_line, machine, reply: None, breaches_reported: 0 };
        Ok((guest, bus, [far_proxy.into(), far_qtest.into()]))
    }

    pub(super) fn sockets(&self) -> [&UnixStream; 2] {
        [&self.proxy.socket, &self.qtest]
    }

    /// How long until [`answer`](Self::answer) must be called, if a reply waits.
    pub(super) fn reply_timeout(&self) -> Option<Duration> {
        self.reply.map(|(_, limit)| limit.saturating_duration_since(Instant::now()))
    }

    fn card<'a>(&self, fabric: &'a mut Fabric) -> &'a mut PciCard {
        fabric.card_mut(self.port).expect("a node stays a card")
    }

    /// Carries out what QEMU has sent, and says whether it is still there.
    pub(super) fn read_input(&mut self, fabric: &mut Fabric) -> Result<bool> {
        match self.take_input(fabric) {
            Err(error) if error.downcast_ref().is_some_and(is_hang_up) => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    fn take_input(&mut self, fabric: &mut Fabric) -> Result<()> {
        self.machine.borrow_mut().interrupts.read_answers(&self.qtest)?;
        for _ in 0..BATCH {
            let Some(request) = self.proxy.next_request()? else { break };
            // A reset comes from the thread that would have to take the interrupts.
            let hold = if matches!(request, Request::Reset) { Duration::ZERO } else { MAX_HOLD };
            if let Some(value) = self.handle(fabric, request)? {
                ensure!(self.reply.is_none(), "it does not wait for its replies");
                self.reply = Some((value, Instant::now() + hold));
            }
        }
        Ok(())
    }

    /// Gives the reply, if the request has one.
    fn handle(&mut self, fabric: &mut Fabric, request: Request) -> Result<Option<u64>> {
        let mut bytes = [0; 8];
        match request {
            Request::Memory(regions) => {
                self.machine.borrow_mut().memory = Memory::new(regions)?;
                return Ok(None);
            }
            Request::KvmInterrupts => return Ok(None),
            Request::ConfigRead { offset, len } => {
                let value = self.card(fabric).config_read(offset, len);
                return Ok(Some((value & !hidden_bits(offset)).into()));
            }
            Request::ConfigWrite { offset, .. } if hidden_bits(offset) == u32::MAX => {}
            Request::ConfigWrite { offset, len, value } => {
                self.card(fabric).config_write(offset, len, value);
            }
            Request::Read { address, len } => {
                self.card(fabric).mmio_read(address, &mut bytes[..len]);
            }
            Request::Write { address, len, value } => {
                self.card(fabric).mmio_write(address, &value.to_le_bytes()[..len]);
            }
            Request::Reset => self.card(fabric).reset(),
        }
        Ok(Some(u64::from_le_bytes(bytes)))
    }

    /// Passes on the card's interrupts, and then the reply that waits for them.
    pub(super) fn answer(&mut self, fabric: &Fabric) -> Result<()> {
        self.report_breaches(fabric);
        let interrupts = &mut self.machine.borrow_mut().interrupts;
        send(&self.qtest, interrupts.next_commands(&self.intx_line).as_bytes())?;
        let is_due = |(_, limit): &mut _| interrupts.are_delivered() || *limit <= Instant::now();
        match self.reply.take_if(is_due) {
            Some((value, _)) => send(&self.proxy.socket, &proxy::reply(value)),
            None => Ok(()),
        }
    }

    fn report_breaches(&mut self, fabric: &Fabric) {
        let breaches = fabric.card(self.port).map_or(&[][..], PciCard::breaches);
        for breach in &breaches[self.breaches_reported..] {
            let name = fabric.topology().nodes()[self.port.node()].description();
            report(format_args!("hca-sim: the driver of \"{name}\": {breach}"));
        }
        self.breaches_reported = breaches.len();
    }

    /// Takes the links down, and lets go of the guest's memory.
    pub(super) fn unplug(mut self, fabric: &mut Fabric) {
        self.report_breaches(fabric);
        self.card(fabric).reset();
        self.machine.take();
    }
}

/// The bits of a config access that the guest is not shown. The proxy maps BARs below 4 GiB only,
/// so each 64-bit BAR passes for a 32-bit one and an absent one.
fn hidden_bits(offset: u16) -> u32 {
    match offset % 8 {
        0 if BARS.contains(&offset) => BAR_IS_64_BIT,
        4.. if BARS.contains(&offset) => u32::MAX,
        _ => 0,
    }
}
