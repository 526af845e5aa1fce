//! The simulated HCA, which is also a switch's port 0: a driver and its hardware in one.
//!
//! It is as strict as a card. Its queues are finite and a work request keeps its place until its
//! completion is polled. The driver's record of a QP's state changes only when it is told to, so
//! it still says RTS when the hardware has gone to SQE.

mod host;
mod mad;
mod objects;
mod posting;
mod transition;
mod verbs;

use mad_core::Instant;
use mad_core::driver::Driver;

use self::host::Resources;
use self::mad::MadPort;
use crate::device::Device;
use crate::device::chip::{Arrival, Chip};
use crate::device::transport::{Engine, Env};

pub(crate) struct SimHca {
    chip: Chip,
    engine: Engine,
    now: Instant,
    resources: Resources,
}

impl SimHca {
    pub(crate) fn new(chip: Chip) -> Self {
        let resources = Resources::new(&chip.node);
        Self { chip, engine: Engine::default(), now: Instant::ZERO, resources }
    }

    /// Calls the engine, and then hands on what it completed.
    fn with_engine<R>(&mut self, action: impl FnOnce(&mut Engine, &mut Env<'_>) -> R) -> R {
        let mut env = Env { now: self.now, chip: &mut self.chip, host: &mut self.resources };
        let result = action(&mut self.engine, &mut env);
        while let Some(qpn) = self.resources.doomed.pop() {
            let mut env = Env { now: self.now, chip: &mut self.chip, host: &mut self.resources };
            self.engine.fail(&mut env, qpn);
        }
        self.resources.mad_ports.iter_mut().for_each(|port| port.publish(&mut self.chip));
        result
    }
}

impl Device for SimHca {
    fn driver(&mut self) -> &mut dyn Driver {
        self
    }

    fn chip(&self) -> &Chip {
        &self.chip
    }

    fn chip_mut(&mut self) -> &mut Chip {
        &mut self.chip
    }

    fn set_time(&mut self, now: Instant) {
        self.now = now;
    }

    fn receive(&mut self, mut arrival: Arrival) {
        self.with_engine(|engine, env| engine.receive(env, &mut arrival));
    }

    fn run(&mut self) -> bool {
        self.engine.has_work(self.now) && self.with_engine(Engine::run)
    }

    fn has_pending_events(&self) -> bool {
        self.chip.has_pending_events()
            || self.resources.tables.state.has_connection_event()
            || self.resources.mad_ports.iter().any(MadPort::has_pending_events)
    }

    fn next_deadline(&self) -> Option<Instant> {
        self.engine.next_deadline()
    }
}
