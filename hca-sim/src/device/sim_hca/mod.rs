//! The simulated HCA, which is also a switch's port 0: a driver and its hardware in one.
//!
//! It is as strict as a card. Its queues are finite and a work request keeps its place until its
//! completion is polled. The driver's record of a QP's state changes only when it is told to, so
//! it still says RTS when the hardware has gone to SQE.

mod host;
mod mad;
mod mad_port;
mod objects;
mod posting;
mod transition;
mod verbs;

pub use self::objects::ForeignMemory;
use mad_core::Instant;
use mad_core::driver::{Driver, Interface};
use mad_core::wire::Qpn;

use self::host::Resources;
use self::mad_port::MadPort;
use crate::device::Device;
use crate::device::chip::Chip;
use crate::device::transport::{Engine, Env};
use crate::packet::Packet;

pub(crate) struct SimHca {
    chip: Chip,
    now: Instant,
    mad_ports: Vec<MadPort>,
    /// From the first call of verbs, which few nodes of a large fabric have.
    data: Option<Box<DataQps>>,
}

struct DataQps {
    engine: Engine,
    resources: Resources,
}

impl SimHca {
    pub(crate) fn new(chip: Chip) -> Self {
        Self { chip, now: Instant::ZERO, mad_ports: Vec::new(), data: None }
    }

    fn data_and_chip(&mut self) -> (&mut DataQps, &mut Chip) {
        let new =
            || DataQps { engine: Engine::default(), resources: Resources::new(&self.chip.node) };
        (self.data.get_or_insert_with(|| Box::new(new())), &mut self.chip)
    }

    fn data(&mut self) -> &mut DataQps {
        self.data_and_chip().0
    }

    /// Calls the engine, and then fails the QPs whose CQs it has overrun.
    fn with_engine<R>(&mut self, action: impl FnOnce(&mut Engine, &mut Env<'_>) -> R) -> R {
        let now = self.now;
        let (DataQps { engine, resources }, chip) = self.data_and_chip();
        let result = action(engine, &mut Env { now, chip, host: resources });
        while let Some(qpn) = resources.doomed.pop() {
            engine.fail(&mut Env { now, chip, host: resources }, qpn);
        }
        result
    }
}

impl Device for SimHca {
    fn driver(&mut self) -> Option<&mut dyn Driver> {
        Some(self)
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

    fn receive(&mut self, port: u8, packet: Packet) {
        let arrival = self.chip.arrival(port, packet);
        let interface = match self.chip.destination(&arrival) {
            Some(Qpn::SMI) => Interface::Smi,
            Some(Qpn::GSI) => Interface::Gsi,
            _ if self.data.is_none() => return,
            _ => return self.with_engine(|engine, env| engine.receive(env, &arrival)),
        };
        if let Ok((open, chip)) = self.mad_port(arrival.end_port) {
            open.receive(chip, (interface, port), arrival.packet);
        }
    }

    fn run(&mut self) -> bool {
        self.data.as_ref().is_some_and(|data| data.engine.has_work(self.now))
            && self.with_engine(Engine::run)
    }

    fn has_pending_events(&self) -> bool {
        self.mad_ports.iter().any(MadPort::has_pending_events)
            || self.chip.has_pending_events()
            || self.data.as_ref().is_some_and(|it| it.resources.tables.state.has_connection_event())
    }

    fn next_deadline(&self) -> Option<Instant> {
        self.data.as_ref()?.engine.next_deadline()
    }
}
