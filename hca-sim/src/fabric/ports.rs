//! Reaches the MAD layer and the data queue pairs of an end port.

use std::any::Any;
use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use mad_core::driver::{Driver, DriverError};
use mad_core::qp::Access;
use mad_core::verbs::{Pd, Region, Verbs};
use mad_core::wire::NodeType;
use mad_core::{AgentId, Handler, Instant, Limits, Port};

use super::{DriverKind, Fabric};
use crate::arena::Arena;
use crate::device::Device;
use crate::device::sim_hca::{ForeignMemory, SimHca};
use crate::task::Task;
use crate::topology::PortId;

const NOT_AN_END_PORT: &str = "this is not an end port; a switch has only port 0";

impl Fabric {
    /// The MAD layer of an end port, with at least [`Limits::DEFAULT`]. The fabric polls it, so
    /// all that is left to do is to register, send and take events.
    ///
    /// # Panics
    ///
    /// If it is not an end port: a switch has only port 0.
    #[track_caller]
    pub fn port(&mut self, port: PortId) -> &mut Port<Arena> {
        self.port_with(port, Limits::DEFAULT)
    }

    /// [`port`](Self::port), grown to at least these limits.
    ///
    /// # Panics
    ///
    /// If it is not an end port, or there is no memory for such limits.
    #[inline]
    #[track_caller]
    pub fn port_with(&mut self, port: PortId, limits: Limits) -> &mut Port<Arena> {
        match self.try_port_with(port, limits) {
            Some(port) => port,
            None => panic!("there is no memory for a port of {} MiB", limits.arena_len() >> 20),
        }
    }

    /// [`port_with`](Self::port_with), but `None` if there is no memory.
    // Not API: it is for `hca-sim-cli`, which pins this crate's version.
    #[doc(hidden)]
    #[inline]
    #[track_caller]
    pub fn try_port_with(&mut self, port: PortId, limits: Limits) -> Option<&mut Port<Arena>> {
        let port = self.touch(port).stack().port(port.number()).expect(NOT_AN_END_PORT);
        let limits = limits.max(port.limits());
        if limits != port.limits() {
            port.grow(limits, Arena::try_new(limits)?).expect("the arena is made for these limits");
        }
        Some(port)
    }

    /// The data queue pairs of the host that has this port.
    ///
    /// # Panics
    ///
    /// If it is a switch.
    #[track_caller]
    pub fn verbs(&mut self, port: PortId) -> &mut dyn Verbs {
        self.touch(port).driver.verbs().expect("a switch has no data queue pairs")
    }

    /// Whether [`register_foreign`](Self::register_foreign) works on this port's node.
    // Not API: these two are for `hca-sim-cli`, which pins this crate's version.
    #[doc(hidden)]
    pub fn takes_foreign_memory(&self, port: PortId) -> bool {
        let node = &self.nodes[port.node()];
        let is_host = node.chip().node.node_type() == NodeType::CHANNEL_ADAPTER;
        let is_sim = |device: &dyn Device| (device as &dyn Any).is::<SimHca>();
        is_host
            && self.has_stack(port)
            && node.device().map_or(node.driver == DriverKind::Sim, is_sim)
    }

    /// Makes a region of another process's memory, which peers know by these addresses.
    #[doc(hidden)]
    pub fn register_foreign(
        &mut self,
        port: PortId,
        pd: Pd,
        addresses: Range<u64>,
        access: Access,
        memory: Rc<dyn ForeignMemory>,
    ) -> Result<Region, DriverError> {
        let hca = self.device_mut::<SimHca>(port);
        hca.ok_or(DriverError::Unsupported("another process's memory"))?
            .register_foreign(pd, addresses, access, memory)
    }

    /// Has the fabric give the agent's events to a handler as they come, so that it can answer
    /// while time passes. The fabric keeps the handler until its agent closes, so share
    /// what it records through an `Rc`.
    ///
    /// ```
    /// use std::time::Duration;
    /// use hca_sim::mad_core::{wire::*, *};
    /// use hca_sim::{Arena, Fabric, Topology};
    ///
    /// struct Echo;
    ///
    /// impl Handler<Arena> for Echo {
    ///     fn on_receive(&mut self, port: &mut Port<Arena>, agent: AgentId, request: &Received) {
    ///         port.send(agent, &request.mad().response(Status::OK), request.source()).unwrap();
    ///     }
    /// }
    ///
    /// let mut fabric = Fabric::new(Topology::fat_tree(2)?, 1);
    /// fabric.bring_up()?;
    /// let (client, server, class) = (fabric.find("host1")?, fabric.find("host2")?, Class::new(9));
    /// let echo = Registration::gsi().class(class, 1).methods([Method::GET]);
    /// let echo = fabric.port(server).register(echo)?;
    /// fabric.attach(server, echo, Echo);
    ///
    /// let agent = fabric.port(client).register(Registration::gsi())?;
    /// let options = SendOptions::to(Address::gsi(fabric.lid(server))).timeout(Duration::from_secs(1));
    /// fabric.port(client).send(agent, &Mad::new(class, 1, Method::GET, AttributeId::new(0x10)), options)?;
    /// let event = fabric.next_event(client, agent, Duration::from_secs(1));
    /// assert!(matches!(event, Some(Event::Received(answer)) if answer.mad().status() == Status::OK));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Panics
    ///
    /// As [`port`](Self::port).
    #[track_caller]
    pub fn attach(&mut self, port: PortId, agent: AgentId, handler: impl Handler<Arena> + 'static) {
        self.port(port);
        self.spawn(port, Rc::new(RefCell::new(Attached { agent, handler, is_closed: false })));
    }

    #[track_caller]
    pub(super) fn open_port(&mut self, port: PortId) -> &mut Port<Arena> {
        let running = self.nodes[port.node()].start(self.now, self.seed);
        running.stack().port(port.number()).expect(NOT_AN_END_PORT)
    }

    pub(super) fn spawn(&mut self, port: PortId, task: Rc<RefCell<dyn Task>>) {
        self.touch(port).tasks.push((port.number(), task));
    }
}

struct Attached<H> {
    agent: AgentId,
    handler: H,
    is_closed: bool,
}

impl<H: Handler<Arena>> Task for Attached<H> {
    fn poll(&mut self, _: Instant, port: &mut Port<Arena>, _: &mut dyn Driver) -> usize {
        let events = port.dispatch(self.agent, &mut self.handler, 64);
        // An agent's id is stale once its last event has been taken.
        self.is_closed = events != 0 && port.dropped_requests(self.agent).is_err();
        events
    }

    fn is_finished(&self) -> bool {
        self.is_closed
    }
}
