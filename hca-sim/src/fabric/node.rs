//! One node: its chip, and from the first time that it is needed, its device and MAD layer.

use std::any::Any;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use mad_core::driver::DriverError;
use mad_core::wire::{Mad, Method};
use mad_core::{Error, Instant, Limits, PortConfig, StackPort};
use smallvec::SmallVec;

use super::DriverKind;
use super::firmware::{Firmware, MainLoop, NodeStack};
use super::mad_layer::MadLayer;
use super::registers::copy_registers;
use crate::arena::Arena;
use crate::deadline::earliest;
use crate::device::chip::Chip;
use crate::device::sim_hca::SimHca;
use crate::device::tavor_mthca::{Setup, Tavor};
use crate::device::{Device, FaultyDriver};
use crate::packet::Packet;
use crate::task::Task;

/// What a node needs for its SMA and PMA alone, which is room for a reply and a trap at once, since it
/// runs after every packet. A port grows when an agent moves in.
const IDLE_LIMITS: Limits =
    Limits::SMALL.with_agents(2).with_sends(0).with_receives(4).with_replies(2);
/// The simulated HCA is polled after every request, so its SMA and PMA never hold two.
const SIM_IDLE_LIMITS: Limits = IDLE_LIMITS.with_receives(2);
const POLL_BUDGET: usize = 64;
/// The most packets that wait for one poll, which is an agent's usual quota.
const MAX_BURST: u32 = 31;
/// A node that is still busy after so many rounds at one instant is made to let time pass.
const MAX_ROUNDS: usize = 10_000;
const BUSY_PAUSE: Duration = Duration::from_millis(10);

const IN_ONE_PLACE: &str = "a node's chip is dormant or in its device";

pub(super) type MakeDevice = Box<dyn FnMut(Chip) -> Box<dyn Device>>;

pub(crate) struct Node {
    /// Only while the node has not been started.
    dormant: Option<Box<Chip>>,
    running: Option<Box<Running>>,
    pub(super) custom: Option<Box<Custom>>,
    pub(super) driver: DriverKind,
    pub(super) setup: Setup,
    pub(super) is_off: bool,
    /// How often it has been stopped.
    stops: u32,
    /// Its `Wake` events in the schedule, the latest first, so that none is added twice.
    pub(super) wakes: SmallVec<[Instant; 2]>,
    /// How often it has lost its device.
    pub(super) generation: u32,
    /// Whether it is in the fabric's list of active nodes.
    pub(super) is_active: bool,
    /// Whether it is in that of touched ones.
    pub(super) is_touched: bool,
}

/// What the user has given a node, which few have.
#[derive(Default)]
pub(super) struct Custom {
    pub(super) make_device: Option<MakeDevice>,
    /// The device, if it runs with no stack.
    bare: Option<Box<dyn Device>>,
    pub(super) firmware: Option<Firmware>,
}

pub(crate) struct Running {
    pub(crate) driver: FaultyDriver,
    pub(crate) layer: MadLayer,
    pub(crate) tasks: Vec<(u8, Rc<RefCell<dyn Task>>)>,
    /// The ports whose room for RMPP grows on demand, and how far.
    pub(super) long_bytes_limits: BTreeMap<u8, usize>,
    /// All the work that the polls have reported.
    pub(super) activity: u64,
    /// The packets that it has had since it last settled.
    unsettled: u32,
}

impl Node {
    pub(super) fn new(chip: Chip) -> Self {
        Self {
            dormant: Some(Box::new(chip)),
            running: None,
            custom: None,
            driver: DriverKind::Sim,
            setup: Setup::default(),
            is_off: false,
            stops: 0,
            wakes: SmallVec::new(),
            generation: 0,
            is_active: false,
            is_touched: false,
        }
    }

    pub(super) fn device(&self) -> Option<&dyn Device> {
        match &self.running {
            Some(running) => Some(&*running.driver.device),
            None => self.custom.as_ref()?.bare.as_deref(),
        }
    }

    pub(super) fn device_mut(&mut self) -> Option<&mut dyn Device> {
        match &mut self.running {
            Some(running) => Some(&mut *running.driver.device),
            None => self.custom.as_mut()?.bare.as_deref_mut(),
        }
    }

    pub(crate) fn chip(&self) -> &Chip {
        self.device().map(Device::chip).or(self.dormant.as_deref()).expect(IN_ONE_PLACE)
    }

    pub(crate) fn chip_mut(&mut self) -> &mut Chip {
        match (&mut self.running, &mut self.dormant) {
            (Some(running), _) => running.driver.device.chip_mut(),
            (_, Some(chip)) => chip,
            _ => {
                self.custom.as_mut().and_then(|it| it.bare.as_mut()).expect(IN_ONE_PLACE).chip_mut()
            }
        }
    }

    pub(crate) fn running(&self) -> Option<&Running> {
        self.running.as_deref()
    }

    pub(super) fn has_stack(&self) -> bool {
        self.running.is_some() || self.dormant.is_some() && !self.is_off
    }

    /// Another for each life, so that its TIDs and connection ids are not those of the last.
    pub(super) fn seed(&self, of_fabric: u64) -> u64 {
        of_fabric
            ^ self.chip().node.node_guid().get()
            ^ u64::from(self.stops).wrapping_mul(0x9e37_79b9_7f4a_7c15)
    }

    /// Drops all that runs on the node, and leaves it this chip.
    pub(super) fn stop(&mut self, chip: Chip) {
        if let Some(custom) = &mut self.custom {
            custom.firmware.iter_mut().for_each(|firmware| firmware.main_loop = None);
            custom.bare = None;
        }
        (self.dormant, self.running) = (Some(Box::new(chip)), None);
        (self.is_off, self.stops) = (true, self.stops.wrapping_add(1));
    }

    /// Builds the device of a dormant node, and opens a stack on its driver if it has one.
    #[cold]
    #[inline(never)]
    pub(super) fn boot(&mut self, now: Instant, seed: u64) -> Result<(), Error> {
        let seed = self.seed(seed);
        self.is_off = false;
        let mut chip = *self.dormant.take().expect("only a dormant node boots");
        // Faults are for a running node, and must not depend on when it is first needed.
        let faults = std::mem::take(&mut chip.faults);
        let make = self.custom.as_mut().and_then(|custom| custom.make_device.as_mut());
        let mut driver = FaultyDriver::new(match (make, self.driver) {
            (Some(make), _) => make(chip),
            (None, DriverKind::Sim) => Box::new(SimHca::new(chip)),
            (None, DriverKind::Mthca) => Box::new(Tavor::new(chip, self.setup)),
        });
        driver.set_time(now);
        let layer = open_layer(&mut *driver.device, now, seed);
        driver.device.chip_mut().faults = faults;
        let Ok(Some(layer)) = layer else {
            self.custom.get_or_insert_default().bare = Some(driver.device);
            return layer.map(drop);
        };
        copy_registers(&mut *driver.device);
        let (tasks, long_bytes_limits) = Default::default();
        self.running = Some(Box::new(Running {
            driver,
            layer,
            tasks,
            long_bytes_limits,
            activity: 0,
            unsettled: 0,
        }));
        Ok(())
    }

    /// The device and the MAD layer, which are started if they have not been.
    #[inline]
    #[track_caller]
    pub(crate) fn start(&mut self, now: Instant, seed: u64) -> &mut Running {
        if self.running.is_none() && self.dormant.is_some() {
            assert!(!self.is_off, "the node is powered off");
            self.boot(now, seed).expect("a fresh device with no faults opens");
        }
        let running = self.running.as_mut();
        let running = running.expect("the node's device has no driver here, and so no MAD layer");
        running.driver.set_time(now);
        running
    }

    /// Gives the device a packet, and says whether the node must [settle](Self::settle) at once. In a
    /// burst, the simulated HCA's may wait for the last packet.
    #[inline]
    pub(super) fn receive(
        &mut self,
        now: Instant,
        seed: u64,
        port: u8,
        packet: Packet,
        is_in_burst: bool,
    ) -> bool {
        if let Some(device) = self.custom.as_mut().and_then(|custom| custom.bare.as_mut()) {
            device.set_time(now);
            device.receive(port, packet);
            return true;
        }
        let may_wait = is_in_burst && self.custom.is_none() && self.driver == DriverKind::Sim;
        let running = self.start(now, seed);
        running.reserve_long_bytes(port, &packet);
        // These take an agent's room for requests, or the port's for long messages.
        let needs_room = |mad: &Mad| {
            !mad.is_response() || mad.method() == Method::TRAP_REPRESS || mad.rmpp().is_some()
        };
        let is_urgent = may_wait && packet.frame().mad().is_some_and(needs_room);
        running.driver.device.receive(port, packet);
        running.unsettled += 1;
        if !may_wait || running.unsettled > MAX_BURST || !running.driver.is_sound() {
            return true;
        }
        if is_urgent {
            running.activity +=
                running.layer.poll(now, running.driver.for_poll(), POLL_BUDGET) as u64;
        }
        is_urgent && !running.tasks.is_empty()
    }

    /// Does all that there is to do now, and says when to come back.
    #[inline]
    pub(super) fn settle(&mut self, now: Instant, seed: u64) -> Option<Instant> {
        match self.custom {
            _ if self.is_off => None,
            None => self.start(now, seed).settle(now, None),
            Some(_) => self.settle_custom(now),
        }
    }

    #[inline(never)]
    fn settle_custom(&mut self, now: Instant) -> Option<Instant> {
        let Custom { bare, firmware, .. } = &mut **self.custom.as_mut()?;
        let deadline = match (&mut self.running, bare) {
            (Some(running), _) => {
                running.driver.set_time(now);
                let main_loop = firmware.as_mut().and_then(|it| it.main_loop.as_mut());
                let deadline = running.settle(now, main_loop);
                copy_registers(&mut *running.driver.device);
                deadline
            }
            (None, device) => {
                let device = device.as_mut()?;
                device.set_time(now);
                let is_idle = |_| !device.run() && device.next_deadline().is_none_or(|at| at > now);
                match (0..MAX_ROUNDS).any(is_idle) {
                    true => device.next_deadline(),
                    false => Some(now + BUSY_PAUSE),
                }
            }
        };
        // The device has seen these links down, and must see those that are up again.
        let latched = self.chip_mut().raw.as_mut().map(|raw| std::mem::take(&mut raw.latched_down));
        if latched.is_some_and(|ports| !ports.is_empty()) { Some(now) } else { deadline }
    }
}

/// `None` if the device has no driver.
fn open_layer(device: &mut dyn Device, now: Instant, seed: u64) -> Result<Option<MadLayer>, Error> {
    let mut ports = Vec::with_capacity(device.chip().end_ports().len());
    for number in device.chip().end_ports() {
        // A user's driver may have fewer ports than the topology gives its node.
        let is_users = device.chip().raw.is_some();
        let Some(driver) = device.driver() else { return Ok(None) };
        if is_users && matches!(driver.query_port(number), Err(DriverError::NoSuchPort(_))) {
            device.chip_mut().port_mut(number).is_powered = false;
        } else {
            let is_sim = (&*device as &dyn Any).is::<SimHca>();
            let limits = if is_sim { SIM_IDLE_LIMITS } else { IDLE_LIMITS };
            let config = PortConfig::new(number, limits).with_seed(seed);
            ports.push(StackPort::new(config, Arena::new(limits)));
        }
    }
    device.driver().map(|driver| MadLayer::open(now, driver, ports)).transpose()
}

impl Running {
    #[inline]
    pub(super) fn stack(&mut self) -> &mut NodeStack {
        self.layer.stack()
    }

    /// Runs the software and the hardware in turn until neither has more to do now, and says when
    /// to come back.
    #[inline(always)]
    fn settle(&mut self, now: Instant, mut firmware: Option<&mut MainLoop>) -> Option<Instant> {
        self.unsettled = 0;
        for _ in 0..MAX_ROUNDS {
            let by_stack = self.layer.poll(now, self.driver.for_poll(), POLL_BUDGET);
            let mut by_tasks = 0;
            for (number, task) in &self.tasks {
                if let Some(port) = self.layer.stack().port(*number) {
                    by_tasks += task.borrow_mut().poll(now, port, &mut self.driver);
                }
            }
            if by_tasks != 0 {
                self.tasks.retain(|(_, task)| !task.borrow().is_finished());
            }
            self.activity += (by_stack + by_tasks) as u64;
            let alarm =
                firmware.as_mut().and_then(|it| it(now, self.layer.stack(), &mut self.driver));
            let is_hardware_busy = self.driver.device.run();
            // As on a real host, the stack is polled again only for an interrupt or a deadline.
            let is_interrupted = by_stack != 0 && self.driver.device.has_pending_events();
            if by_tasks == 0 && !is_hardware_busy && !is_interrupted {
                match earliest(self.next_deadline(), alarm) {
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

    #[inline(always)]
    fn next_deadline(&mut self) -> Option<Instant> {
        let own = earliest(self.layer.next_deadline(), self.driver.device.next_deadline());
        let tasks = self.tasks.iter().map(|(_, task)| task.borrow().next_deadline());
        tasks.fold(own, earliest)
    }
}
