//! The card and the stack on its ports: their memory, their polling and their recovery.
//!
//! Everything here may sleep, and runs under the adapter's mutex or before anyone else can.

use core::fmt;
use core::time::Duration;

use embed_services::{write_port_counters, EchoServer};
use hca_mthca::{InterruptStatus, Mthca, Profile, PAGE_LEN};
use kernel::prelude::*;
use kernel::sync::Arc;
use kernel::time::Ktime;
use mad_core::cm::{Cm, CmSlot};
use mad_core::driver::{Driver, DriverError, QueueDepths};
use mad_core::sa::{SaClient, SaSlot};
use mad_core::verbs::Verbs;
use mad_core::{Instant, Limits, PortConfig, Stack, StackPort};

use crate::os::irq::Handler;
use crate::os::{self, pci};
use crate::platform::LinuxPlatform;
use crate::services::{fail, NodeStack, Services};
use crate::table::Table;

const DEPTHS: QueueDepths = QueueDepths::new(32, 64);
const LIMITS: Limits = Limits::DEFAULT.with_sends(64).with_receives(128).with_long_bytes(0);
const CONNECTIONS: u32 = EchoServer::CONNECTIONS as u32;
const PROFILE: Profile = Profile::new(DEPTHS)
    .with_pds(CONNECTIONS)
    .with_regions(CONNECTIONS)
    .with_region_pages(CONNECTIONS * EchoServer::REGION_LEN.div_ceil(PAGE_LEN) as u32)
    .with_cqs(CONNECTIONS)
    .with_qps(CONNECTIONS)
    .with_work_requests(CONNECTIONS * EchoServer::WORK_REQUESTS as u32)
    .with_queue_pages(CONNECTIONS * 2);
const SA_SLOTS: usize = 4;
/// The listener, the connections, and as many again that are being refused or wound up.
const CM_SLOTS: usize = 1 + 2 * EchoServer::CONNECTIONS;

/// The most of each kind of work in one run, after which the mutex and the CPU are let go.
const BUDGET: usize = 64;
/// How often the card's health is checked. One that has vanished raises no interrupt.
const CHECK_PERIOD: Duration = Duration::from_secs(5);
/// The pause between polls without an interrupt. The work queue rounds it up to a tick.
const POLL_PERIOD: Duration = Duration::from_millis(1);

type Card<H> = Mthca<LinuxPlatform<H>, Table<u8>>;

/// The large parts are boxed one by one, so that no frame holds them all.
pub(crate) struct Node<H: Handler> {
    /// They run while the stack is open.
    services: Option<KBox<Services>>,
    stack: KBox<NodeStack>,
    card: KBox<Card<H>>,
    device: Arc<pci::Device>,
    next_check: Instant,
    restarts: u64,
    /// The card's count at the last check.
    ecc_errors: u32,
}

fn now() -> Instant {
    Instant::from_nanos(Ktime::ktime_get().to_ns() as u64)
}

#[inline(never)]
fn start_card<H: Handler>(
    device: &pci::Device,
    platform: LinuxPlatform<H>,
) -> Result<KBox<Card<H>>> {
    let tables = Table::zeros(PROFILE.arena_len())?;
    // SAFETY: A `Table` is a vector that is never resized, so it keeps its bytes.
    let started = unsafe { Mthca::start(platform, PROFILE, tables) };
    let card = started.map_err(|failure| fail(device, &failure, failure.error().errno()))?;
    let (guid, (major, minor, patch)) = (card.node_guid(), card.firmware_version());
    device.info(format_args!("node {guid}, firmware {major}.{minor}.{patch}"));
    Ok(KBox::new(card, GFP_KERNEL)?)
}

#[inline(never)]
fn make_port(index: usize) -> Result<StackPort<Table<u8>>> {
    let config = PortConfig::new(index as u8 + 1, LIMITS).with_depths(DEPTHS);
    Ok(StackPort::new(config.with_seed(os::random()), Table::zeros(LIMITS.arena_len())?))
}

#[inline(never)]
fn make_stack(port_count: u8) -> Result<KBox<NodeStack>> {
    let stack = Stack::new(Table::from_fn(port_count.into(), make_port)?)
        .with_sa(SaClient::new(Table::from_fn(SA_SLOTS, |_| Ok(SaSlot::EMPTY))?))
        .with_cm(Cm::new(Table::from_fn(CM_SLOTS, |_| Ok(CmSlot::EMPTY))?, os::random()));
    Ok(KBox::new(stack, GFP_KERNEL)?)
}

impl<H: Handler> Node<H> {
    /// Resets the card, which takes a second, and opens its ports.
    pub(crate) fn start(device: Arc<pci::Device>, platform: LinuxPlatform<H>) -> Result<Self> {
        let card = start_card(&device, platform)?;
        let stack = make_stack(card.limits().port_count())?;
        let mut node = Self {
            services: None,
            stack,
            card,
            device,
            next_check: now(),
            restarts: 0,
            ecc_errors: 0,
        };
        node.open()?;
        Ok(node)
    }

    fn open(&mut self) -> Result {
        let opened = self.stack.open(now(), &mut *self.card);
        opened.map_err(|error| fail(&self.device, error, error.errno()))?;
        self.services = Some(Services::start(&self.device, &mut self.stack)?);
        Ok(())
    }

    fn close(&mut self) {
        if let Some(services) = self.services.take() {
            Services::stop(services, &mut self.stack, &mut *self.card);
            // The CM hands its DREQs to the port in one poll, and the port posts them in the next.
            // A peer that misses one times out.
            for _ in 0..3 {
                self.stack.poll(now(), &mut *self.card, BUDGET);
                os::sleep(POLL_PERIOD);
            }
        }
        self.stack.close(&mut *self.card, |_, _, _| {});
    }

    /// Does what there is to do, and says how long it can wait if no interrupt comes.
    pub(crate) fn run(&mut self, was_interrupted: bool) -> Duration {
        let was_running = self.card.fault().is_none();
        if was_interrupted {
            self.card.handle_interrupt();
        }
        if now() >= self.next_check || (was_running && self.card.fault().is_some()) {
            self.check();
            self.next_check = now() + CHECK_PERIOD;
        }
        self.stack.poll(now(), &mut *self.card, BUDGET);
        if let Some(services) = &mut self.services {
            services.poll(now(), &self.device, &mut self.stack, &mut *self.card);
        }
        // MSI-X can be set up and yet never arrive, so polling goes on until it has.
        let will_interrupt =
            self.arm().is_ok() && self.card.interrupt_status() == InterruptStatus::Working;
        let is_failed = self.services.is_none() || self.card.fault().is_some();
        let wake = if will_interrupt || is_failed { self.next_check } else { now() + POLL_PERIOD };
        self.stack.next_deadline().map_or(wake, |deadline| deadline.min(wake)).since(now())
    }

    /// A queue that got a completion after the poll interrupts at once, so none is missed.
    fn arm(&mut self) -> Result<(), DriverError> {
        self.stack.ports().try_for_each(|port| self.card.arm(port.number()))?;
        self.services.as_ref().map_or(Ok(()), |services| services.arm(&mut *self.card))
    }

    /// Mends what the ports cannot. Whatever fails here is tried again at the next check.
    fn check(&mut self) {
        let was_missing = self.is_interrupt_missing();
        let health = self.card.check_health();
        if self.is_interrupt_missing() && !was_missing {
            self.device
                .error(format_args!("MSI-X interrupts do not arrive; polling at every tick"));
        }
        let ecc_errors = self.card.ecc_errors();
        if core::mem::replace(&mut self.ecc_errors, ecc_errors) != ecc_errors {
            self.device.error(format_args!("the card's memory has had {ecc_errors} ECC errors"));
        }
        if let Err(fault) = health {
            self.device.error(format_args!("restarting the card: {fault}"));
            self.restarts += 1;
            self.close();
            if self.card.restart().is_err() {
                return;
            }
        }
        if self.services.is_none() && self.open().is_err() {
            self.close();
        }
        for number in 1..=self.card.limits().port_count() {
            if let Some(port) = self.stack.port(number) {
                port.rebuild();
            }
        }
    }

    fn is_interrupt_missing(&self) -> bool {
        self.card.interrupt_status() == InterruptStatus::Missing
    }

    pub(crate) fn write_counters(&self, out: &mut dyn fmt::Write) -> fmt::Result {
        writeln!(out, "card.restarts {}", self.restarts)?;
        writeln!(out, "card.ecc_errors {}", self.card.ecc_errors())?;
        writeln!(out, "card.ignored_events {}", self.card.ignored_events())?;
        writeln!(out, "card.interrupts_missing {}", u8::from(self.is_interrupt_missing()))?;
        self.services.as_ref().map_or(Ok(()), |services| services.write_counters(out))?;
        self.stack.ports().try_for_each(|port| write_port_counters(out, port))
    }
}

impl<H: Handler> Drop for Node<H> {
    /// The card's own drop follows. It stops DMA and frees the interrupt, and only then the memory.
    fn drop(&mut self) {
        self.close();
    }
}
