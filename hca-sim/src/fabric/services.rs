//! A host's SA client and connection manager, which it gets when they are first asked for.

use std::time::Duration;

use mad_core::cm::{Cm, CmEvent, CmSlot};
use mad_core::driver::Driver;
use mad_core::sa::{SaClient, SaEvent, SaFailure, SaSlot};
use mad_core::wire::{AttributeId, Class, Mad, Method, PathRecord, Status};
use mad_core::{Address, Event, Registration, SendFailure, SendOptions};

use super::Fabric;
use super::node::Running;
use crate::manager::{DESTINATION_GID, SOURCE_GID};
use crate::topology::PortId;

const DEFAULT_SLOTS: usize = 256;

impl Fabric {
    /// The SA client of the node that has this port, with 256 slots. The fabric polls it.
    ///
    /// # Panics
    ///
    /// If a port has no room for it, or the node has more than four ports.
    #[track_caller]
    pub fn sa(&mut self, port: PortId) -> &mut SaClient<Vec<SaSlot>> {
        if self.touch(port).stack().sa().capacity() == 0 {
            *self.touch(port).stack().sa() = SaClient::new(vec![SaSlot::EMPTY; DEFAULT_SLOTS]);
            self.attach_services(port);
        }
        self.touch(port).stack().sa()
    }

    /// The connection manager of the node that has this port, with 256 slots. The fabric polls it.
    ///
    /// A node has none until it is asked for. A connection to such a node times out, where one to
    /// a node that has a CM and no listener is rejected.
    ///
    /// # Panics
    ///
    /// As [`sa`](Self::sa).
    #[track_caller]
    pub fn cm(&mut self, port: PortId) -> &mut Cm<Vec<CmSlot>> {
        let slots = match self.touch(port).stack().cm().capacity() {
            0 => DEFAULT_SLOTS,
            has => has,
        };
        self.cm_with(port, slots)
    }

    /// [`cm`](Self::cm), with this many slots.
    ///
    /// # Panics
    ///
    /// Also if `slots` is 0 or more than there is memory for, or the node's CM has been started
    /// with another number.
    #[track_caller]
    pub fn cm_with(&mut self, port: PortId, slots: usize) -> &mut Cm<Vec<CmSlot>> {
        assert_ne!(slots, 0, "a CM needs at least one slot");
        match self.touch(port).stack().cm().capacity() {
            0 => {
                let seed = self.nodes[port.node()].seed(self.seed);
                let mut table = Vec::new();
                assert!(
                    table.try_reserve_exact(slots).is_ok(),
                    "there is no memory for a CM of {slots} slots"
                );
                table.resize(slots, CmSlot::EMPTY);
                *self.touch(port).stack().cm() = Cm::new(table, seed);
                // It passes the SA's notices on.
                self.sa(port);
                self.attach_services(port);
            }
            has => assert_eq!(has, slots, "choose the size of a node's CM before it is used"),
        }
        self.touch(port).stack().cm()
    }

    /// [`cm`](Self::cm), and the driver that calls such as [`Cm::connect`] take.
    ///
    /// # Panics
    ///
    /// As [`sa`](Self::sa).
    #[track_caller]
    pub fn cm_and_driver(&mut self, port: PortId) -> (&mut Cm<Vec<CmSlot>>, &mut dyn Driver) {
        self.cm(port);
        let Running { layer, driver, .. } = self.touch(port);
        (layer.stack().cm(), driver)
    }

    /// Gives a node that has none an SA client and a CM, each with this many slots.
    ///
    /// # Errors
    ///
    /// They cannot be attached to every port. The next call tries again.
    // Not API: it is for `hca-sim-cli`, which pins this crate's version.
    #[doc(hidden)]
    pub fn start_services(&mut self, port: PortId, slots: usize) -> Result<(), mad_core::Error> {
        let seed = self.seed ^ self.chip_with(port).node.node_guid().get() ^ self.now.as_nanos();
        let stack = self.touch(port).stack();
        if stack.sa().capacity() == 0 {
            *stack.sa() = SaClient::new(vec![SaSlot::EMPTY; slots]);
        }
        if stack.cm().capacity() == 0 {
            *stack.cm() = Cm::new(vec![CmSlot::EMPTY; slots], seed);
        }
        self.try_attach_services(port)
    }

    #[track_caller]
    fn attach_services(&mut self, port: PortId) {
        if let Err(error) = self.try_attach_services(port) {
            panic!("the service cannot be attached: {error}");
        }
    }

    #[track_caller]
    fn try_attach_services(&mut self, port: PortId) -> Result<(), mad_core::Error> {
        let numbers: Vec<u8> = self.touch(port).stack().ports().map(|port| port.number()).collect();
        for number in numbers {
            self.port(PortId::new(port.node(), number));
        }
        let now = self.now;
        let Running { layer, driver, .. } = self.touch(port);
        layer.stack().open(now, driver)
    }

    /// Lets time pass until the node's SA client has an event, and takes it; `None` if `limit`
    /// passes first.
    #[track_caller]
    pub fn next_sa_event(&mut self, port: PortId, limit: Duration) -> Option<SaEvent> {
        self.sa(port);
        self.wait_on(port, limit, |node| node.stack().sa().next_event())
    }

    /// [`next_sa_event`](Self::next_sa_event) for the node's connection manager.
    #[track_caller]
    pub fn next_cm_event(&mut self, port: PortId, limit: Duration) -> Option<CmEvent> {
        self.cm(port);
        self.wait_on(port, limit, |node| node.stack().cm().next_event())
    }

    fn wait_on<T>(
        &mut self,
        port: PortId,
        limit: Duration,
        take: impl Fn(&mut Running) -> Option<T>,
    ) -> Option<T> {
        let mut taken = None;
        self.run_until(limit, |fabric| {
            taken = take(fabric.nodes[port.node()].start(fabric.now, fabric.seed));
            taken.is_some()
        });
        // Taking an event can give the node more to do.
        self.touch(port);
        taken
    }

    /// Has one end port ask the SA for the path to another, and lets time pass until it answers.
    ///
    /// # Errors
    ///
    /// The SA has no such path, or did not answer.
    ///
    /// # Panics
    ///
    /// If either is not an end port, or the first has no room for an agent and a send.
    #[track_caller]
    pub fn path(&mut self, from: PortId, to: PortId) -> Result<PathRecord, SaFailure> {
        let sm_lid = self.port(from).attributes().sm_lid();
        if !sm_lid.is_unicast() {
            return Err(SaFailure::NoSubnetManager);
        }
        let [source, destination] =
            [from, to].map(|end| self.gid(end, 0).expect("it is an end port"));
        let mut get = Mad::new(
            Class::SUBNET_ADMINISTRATION,
            Mad::SA_CLASS_VERSION,
            Method::GET,
            AttributeId::PATH_RECORD,
        );
        get.set_attribute(
            PathRecord::default().set_source_gid(source).set_destination_gid(destination),
        );
        get.sa_mut().expect("it is of that class").set_component_mask(SOURCE_GID | DESTINATION_GID);
        let options = SendOptions::to(Address::gsi(sm_lid)).timeout(Duration::from_millis(100));

        // An agent of its own leaves the events of the node's SA client to their owner.
        let port = self.port(from);
        let agent = port.register(Registration::gsi()).expect("the port has room for an agent");
        let options = options.retries(30).retry_on_send_error();
        port.send(agent, &get, options).expect("the port has room for a send");
        let mut outcome = Err(SaFailure::TimedOut);
        while let Some(event) = self.next_event(from, agent, Duration::from_secs(3600)) {
            match event {
                Event::Received(answer) if answer.mad().status() == Status::OK => {
                    outcome = Ok(answer.mad().attribute());
                }
                Event::Received(answer) => outcome = Err(SaFailure::Refused(answer.mad().status())),
                Event::SendDone(done) => {
                    if let Some(failure) =
                        done.result().err().filter(|&f| f != SendFailure::TimedOut)
                    {
                        outcome = Err(SaFailure::Send(failure));
                    }
                    self.port(from).unregister(agent).expect("it is registered");
                }
                Event::Closed => break,
                _ => {}
            }
        }
        outcome
    }
}
