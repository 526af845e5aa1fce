//! A port on the mock, with a stepped clock.

use std::time::Duration;

pub(crate) use mad_core::driver::Interface::{Gsi, Smi};
use mad_core::driver::{Completions, Interface, ReceiveInfo};
use mad_core::wire::{AttributeId, Class, Lid, Mad, Method, Status};
use mad_core::*;

use crate::mock::Mock;

pub(crate) const PEER: Lid = Lid::new(9);
/// A class whose requests no limit holds back.
pub(crate) const VENDOR: Class = Class::new(0x09);

pub(crate) struct Rig {
    pub port: Port<Vec<u8>>,
    pub mock: Mock,
    pub now: Instant,
}

pub(crate) fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// Storage that has been used for something else.
pub(crate) fn arena(limits: Limits) -> Vec<u8> {
    vec![0xa5; limits.arena_len()]
}

pub(crate) fn mad(class: Class, method: Method) -> Mad {
    Mad::new(class, 1, method, AttributeId::new(0x10))
}

pub(crate) fn get() -> Mad {
    mad(VENDOR, Method::GET)
}

pub(crate) fn to_peer() -> SendOptions {
    SendOptions::to(Address::gsi(PEER))
}

pub(crate) fn from_peer(interface: Interface) -> ReceiveInfo {
    ReceiveInfo::new(Completions::BUFFER_LEN as u32, PEER, interface.qpn())
}

pub(crate) fn server(class: Class, methods: &[Method]) -> Registration {
    let base = if class.is_subnet_management() { Registration::smi() } else { Registration::gsi() };
    base.class(class, 1).methods(methods.iter().copied())
}

impl Rig {
    pub(crate) fn new() -> Self {
        Self::with(Mock::default(), PortConfig::new(1, Limits::DEFAULT.with_sends(2000)))
    }

    pub(crate) fn with(mut mock: Mock, config: PortConfig) -> Self {
        let port = Port::open(Instant::ZERO, &mut mock, config, arena(config.limits())).unwrap();
        Self { port, mock, now: Instant::ZERO }
    }

    pub(crate) fn client(&mut self) -> AgentId {
        self.port.register(Registration::gsi()).unwrap()
    }

    /// Sends a numbered Get. The number is its context and its modifier.
    pub(crate) fn send(&mut self, agent: AgentId, number: u32, options: SendOptions) -> SendId {
        self.port.send(agent, get().set_modifier(number), options.context(number.into())).unwrap()
    }

    /// Polls until the port has no more to do now. The hardware sends nothing.
    pub(crate) fn poll(&mut self) {
        for _ in 0..100_000 {
            self.port.poll(self.now, &mut self.mock, 64);
            if self.port.next_deadline().is_none_or(|deadline| deadline > self.now) {
                return;
            }
        }
        panic!("the port never goes idle");
    }

    /// Polls and transmits until neither has more to do now.
    pub(crate) fn run(&mut self) {
        self.poll();
        while self.mock.transmit_all() {
            self.poll();
        }
    }

    /// Lets time pass, running at each deadline that the port names and at no other time.
    pub(crate) fn run_for(&mut self, duration: Duration) {
        let end = self.now + duration;
        self.run();
        while let Some(deadline) = self.port.next_deadline().filter(|&deadline| deadline <= end) {
            self.now = deadline;
            self.run();
        }
        self.now = end;
    }

    /// Has a MAD arrive from the peer on its class's QP, and polls.
    pub(crate) fn arrive(&mut self, mad: &Mad) {
        let interface = Interface::of(mad.class());
        self.mock.receive(interface, from_peer(interface), None, mad);
        self.poll();
    }

    pub(crate) fn answer(&mut self, request: &Mad) {
        self.arrive(&request.response(Status::OK));
    }

    pub(crate) fn events(&mut self, agent: AgentId) -> Vec<Event> {
        std::iter::from_fn(|| self.port.next_event(agent)).collect()
    }

    /// The context and the result of each send that has ended. Other events are dropped.
    pub(crate) fn ends(&mut self, agent: AgentId) -> Vec<(u64, Result<(), SendFailure>)> {
        self.dones(agent).iter().map(|done| (done.context(), done.result())).collect()
    }

    pub(crate) fn dones(&mut self, agent: AgentId) -> Vec<SendDone> {
        let done = |event| if let Event::SendDone(done) = event { Some(done) } else { None };
        self.events(agent).into_iter().filter_map(done).collect()
    }

    pub(crate) fn received(&mut self, agent: AgentId) -> Vec<Received> {
        let received = |event| if let Event::Received(mad) = event { Some(mad) } else { None };
        self.events(agent).into_iter().filter_map(received).collect()
    }

    /// The numbers of the MADs that have been transmitted.
    pub(crate) fn wire(&self) -> Vec<u32> {
        self.mock.wire.iter().map(|sent| sent.mad.modifier()).collect()
    }

    pub(crate) fn last_sent(&self) -> Mad {
        self.mock.wire.last().expect("something has been transmitted").mad
    }
}
