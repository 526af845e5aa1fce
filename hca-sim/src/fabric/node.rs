//! One node: its chip, and from the first time that it is needed, its device and MAD layer.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use mad_core::cm::{Cm, CmSlot};
use mad_core::sa::{SaClient, SaSlot};
use mad_core::{Instant, Limits, PortConfig, Stack, StackPort};
use smallvec::SmallVec;

use super::DriverKind;
use crate::arena::Arena;
use crate::deadline::earliest;
use crate::device::chip::{Arrival, Chip};
use crate::device::sim_hca::SimHca;
use crate::device::tavor_model::Bus;
use crate::device::tavor_mthca::{Setup, Tavor};
use crate::device::tavor_pci::{CardConfig, PciCard};
use crate::device::{Device, FaultyDriver};
use crate::task::Task;

/// What a node needs for its SMA and PMA alone, which is room for a reply and a trap at once, since it
/// runs after every packet. A port grows when an agent moves in.
const IDLE_LIMITS: Limits =
    Limits::SMALL.with_agents(2).with_sends(0).with_receives(4).with_replies(2);
const POLL_BUDGET: usize = 64;
/// A node that is still busy after so many rounds at one instant is made to let time pass.
const MAX_ROUNDS: usize = 10_000;
const BUSY_PAUSE: Duration = Duration::from_millis(10);

pub(crate) struct Node {
    /// Only while the node has not been started.
    dormant: Option<Box<Chip>>,
    running: Option<Box<Running>>,
    /// In place of both, once another machine drives the node.
    card: Option<Box<PciCard>>,
    pub(super) driver: DriverKind,
    pub(super) setup: Setup,
    /// Its `Wake` events in the schedule, the latest first, so that none is added twice.
    pub(super) wakes: SmallVec<[Instant; 2]>,
}

pub(crate) struct Running {
    pub(crate) driver: FaultyDriver,
    pub(crate) stack: Stack<Arena, Vec<StackPort<Arena>>, Vec<SaSlot>, Vec<CmSlot>>,
    pub(crate) tasks: Vec<(u8, Rc<RefCell<dyn Task>>)>,
    /// The ports whose room for RMPP grows on demand, and how far.
    pub(super) long_bytes_limits: BTreeMap<u8, usize>,
    /// All the work that the polls have reported.
    pub(super) activity: u64,
}

impl Node {
    pub(super) fn new(chip: Chip) -> Self {
        Self {
            dormant: Some(Box::new(chip)),
            running: None,
            card: None,
            driver: DriverKind::Sim,
            setup: Setup::default(),
            wakes: SmallVec::new(),
        }
    }

    pub(crate) fn chip(&self) -> &Chip {
        match (&self.running, &self.card) {
            (Some(running), _) => running.driver.device.chip(),
            (_, Some(card)) => card.chip(),
            _ => self.dormant.as_ref().expect("a node is dormant, running or a card"),
        }
    }

    pub(crate) fn chip_mut(&mut self) -> &mut Chip {
        match (&mut self.running, &mut self.card) {
            (Some(running), _) => running.driver.device.chip_mut(),
            (_, Some(card)) => card.chip_mut(),
            _ => self.dormant.as_mut().expect("a node is dormant, running or a card"),
        }
    }

    pub(crate) fn running(&self) -> Option<&Running> {
        self.running.as_deref()
    }

    pub(super) fn card(&self) -> Option<&PciCard> {
        self.card.as_deref()
    }

    pub(super) fn card_at(&mut self, now: Instant) -> Option<&mut PciCard> {
        let card = self.card.as_deref_mut()?;
        card.set_time(now);
        Some(card)
    }

    /// `fresh` is the node's chip as it was built. The card keeps the present one, for its cables,
    /// counters and faults.
    pub(super) fn become_card(&mut self, fresh: Chip, config: CardConfig, bus: Box<dyn Bus>) {
        let mut chip = std::mem::replace(self.chip_mut(), fresh);
        for number in chip.end_ports() {
            // What the old software advertised goes with it.
            chip.port_mut(number)
                .info
                .set_capabilities(self.chip().port(number).info.capabilities());
        }
        (self.dormant, self.running) = (None, None);
        self.card = Some(Box::new(PciCard::new(chip, config, bus)));
    }

    pub(super) fn receive(&mut self, now: Instant, seed: u64, arrival: Arrival) {
        match self.card_at(now) {
            Some(card) => card.receive(arrival),
            None => {
                let running = self.start(now, seed);
                running.reserve_long_bytes(&arrival);
                running.driver.device.receive(arrival);
            }
        }
    }

    /// Does all that there is to do now, and says when to come back.
    pub(super) fn settle(&mut self, now: Instant, seed: u64) -> Option<Instant> {
        match self.card_at(now) {
            Some(card) => card.settle(),
            None => self.start(now, seed).settle(now),
        }
    }

    /// The device and the MAD layer, which are started if they have not been.
    #[inline]
    #[track_caller]
    pub(crate) fn start(&mut self, now: Instant, seed: u64) -> &mut Running {
        assert!(self.card.is_none(), "the node is another machine's card, and has no MAD layer");
        let running = self.running.get_or_insert_with(|| {
            let chip = self.dormant.take().expect("a node is dormant or running");
            Running::boot(chip, self.driver, self.setup, now, seed)
        });
        running.driver.set_time(now);
        running
    }
}

impl Running {
    #[cold]
    #[inline(never)]
    fn boot(
        mut chip: Box<Chip>,
        kind: DriverKind,
        setup: Setup,
        now: Instant,
        seed: u64,
    ) -> Box<Self> {
        // Faults are for a running node, and must not depend on when it is first needed.
        let faults = std::mem::take(&mut chip.faults);
        let (ports, seed) = (chip.end_ports(), seed ^ chip.node.node_guid().get());
        let device: Box<dyn Device> = match kind {
            DriverKind::Sim => Box::new(SimHca::new(*chip)),
            DriverKind::Mthca => Box::new(Tavor::new(*chip, setup)),
        };
        let mut driver = FaultyDriver::new(device);
        driver.set_time(now);
        let port = |number| {
            StackPort::new(
                PortConfig::new(number, IDLE_LIMITS).with_seed(seed),
                Arena::new(IDLE_LIMITS),
            )
        };
        let mut stack = Stack::new(ports.map(port).collect::<Vec<_>>())
            .with_sa(SaClient::new(Vec::new()))
            .with_cm(Cm::new(Vec::new(), 0));
        stack.open(now, &mut driver).expect("a fresh device with no faults opens");
        driver.device.chip_mut().faults = faults;
        Box::new(Self {
            driver,
            stack,
            tasks: Vec::new(),
            long_bytes_limits: BTreeMap::new(),
            activity: 0,
        })
    }

    /// Runs the software and the hardware in turn until neither has more to do now, and says when
    /// to come back.
    fn settle(&mut self, now: Instant) -> Option<Instant> {
        for _ in 0..MAX_ROUNDS {
            let by_stack = self.stack.poll(now, self.driver.for_poll(), POLL_BUDGET);
            let mut by_tasks = 0;
            for (number, task) in &self.tasks {
                if let Some(port) = self.stack.port(*number) {
                    by_tasks += task.borrow_mut().poll(now, port);
                }
            }
            if by_tasks != 0 {
                self.tasks.retain(|(_, task)| !task.borrow().is_finished());
            }
            self.activity += (by_stack + by_tasks) as u64;
            let is_hardware_busy = self.driver.device.run();
            // As on a real host, the stack is polled again only for an interrupt or a deadline.
            let is_interrupted = by_stack != 0 && self.driver.device.has_pending_events();
            if by_tasks == 0 && !is_hardware_busy && !is_interrupted {
                match self.next_deadline() {
                    Some(deadline) if deadline <= now => {}
                    later => {
                        self.release_long_bytes();
                        return later;
                    }
                }
            }
        }
        Some(now + BUSY_PAUSE)
    }

    fn next_deadline(&self) -> Option<Instant> {
        let own = earliest(self.stack.next_deadline(), self.driver.device.next_deadline());
        let tasks = self.tasks.iter().map(|(_, task)| task.borrow().next_deadline());
        tasks.fold(own, earliest)
    }
}
