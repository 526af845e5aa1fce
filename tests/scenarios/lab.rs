//! What the scenarios share.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use hca_sim::topology::{PortId, Topology};
use hca_sim::{DriverKind, Fabric, Packet};
use mad_core::wire::*;
use mad_core::*;
use proptest::strategy::Strategy;
use proptest::test_runner::{Config, RngSeed, TestRunner};

/// A class that no firmware takes and no limit holds back.
pub(crate) const ECHO: Class = Class::new(0x0b);

pub(crate) fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// Checks a property on seeded cases. `SEED=n` runs others, and `CASES=n` more of them.
pub(crate) fn for_seeded_cases<S: Strategy>(cases: u64, strategy: &S, check: impl Fn(S::Value)) {
    let setting =
        |name, default| std::env::var(name).map_or(default, |value| value.parse().unwrap());
    let seed = setting("SEED", 1);
    let config = Config {
        cases: setting("CASES", cases) as u32,
        rng_seed: RngSeed::Fixed(seed),
        failure_persistence: None,
        max_shrink_iters: 100,
        ..Config::default()
    };
    let result = TestRunner::new(config).run(strategy, |case| {
        check(case);
        Ok(())
    });
    result.unwrap_or_else(|failure| panic!("with SEED={seed}: {failure}"));
}

pub(crate) struct Echo;

impl<S: Storage> Handler<S> for Echo {
    fn on_receive(&mut self, port: &mut Port<S>, agent: AgentId, request: &Received) {
        let _ = port.send(agent, &request.mad().response(Status::OK), request.source());
    }
}

/// A subnet that is up, with an idle client host and a server host that echoes. It fails the test
/// if either host's card saw a breach of its contract.
pub(crate) struct Lab {
    pub fabric: Fabric,
    pub client: PortId,
    pub server: PortId,
    pub agent: AgentId,
    /// The breach that the test brings about on purpose.
    pub provoked: Option<&'static str>,
}

impl Lab {
    pub(crate) fn new(driver: DriverKind) -> Self {
        Self::on(
            Fabric::new(Topology::fat_tree(3).unwrap(), 1).with_driver(driver),
            "host2",
            "host3",
        )
    }

    pub(crate) fn on(mut fabric: Fabric, client: &str, server: &str) -> Self {
        fabric.bring_up().unwrap();
        fabric.run_for(ms(1));
        let (client, server) = (fabric.find(client).unwrap(), fabric.find(server).unwrap());
        let echo = fabric
            .port(server)
            .register(Registration::gsi().class(ECHO, 1).methods([Method::GET]))
            .unwrap();
        fabric.attach(server, echo, Echo);
        let agent = fabric.port(client).register(Registration::gsi()).unwrap();
        Self { fabric, client, server, agent, provoked: None }
    }

    pub(crate) fn options(&self) -> SendOptions {
        SendOptions::to(Address::gsi(self.fabric.lid(self.server))).timeout(ms(10))
    }

    /// Sends Gets whose numbers are their contexts and their modifiers.
    pub(crate) fn ping(&mut self, numbers: std::ops::Range<u32>, options: SendOptions) {
        for number in numbers {
            let mut get = Mad::new(ECHO, 1, Method::GET, AttributeId::new(1));
            let port = self.fabric.port(self.client);
            port.send(self.agent, get.set_modifier(number), options.context(number.into()))
                .unwrap();
        }
    }

    /// Lets a second pass, and gives the client's events.
    pub(crate) fn events(&mut self) -> Vec<Event> {
        self.fabric.run_for(ms(1000));
        std::iter::from_fn(|| self.fabric.port(self.client).next_event(self.agent)).collect()
    }

    /// Lets a second pass, and gives each send's number, whether it succeeded, and its retries.
    pub(crate) fn ends(&mut self) -> Vec<(u64, bool, u32)> {
        let end = |event| match event {
            Event::SendDone(done) => Some((done.context(), done.result().is_ok(), done.retries())),
            _ => None,
        };
        self.events().into_iter().filter_map(end).collect()
    }

    pub(crate) fn counter(&mut self, counter: Counter) -> u64 {
        self.fabric.port(self.client).counter(counter)
    }

    /// Sends one request from the client host, and gives its answer if one comes.
    pub(crate) fn ask(&mut self, request: &Mad, to: Address) -> Option<Mad> {
        ask(&mut self.fabric, self.client, request, to)
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        for host in [self.client, self.server] {
            let breaches = self.fabric.tavor(host).map(|card| card.breaches()).unwrap_or_default();
            let is_clean = breaches.iter().all(|breach| Some(breach.name()) == self.provoked);
            assert!(is_clean || std::thread::panicking(), "{breaches:?}");
        }
    }
}

pub(crate) fn ask(fabric: &mut Fabric, from: PortId, request: &Mad, to: Address) -> Option<Mad> {
    let registration = if request.class().is_subnet_management() {
        Registration::smi()
    } else {
        Registration::gsi()
    };
    let agent = fabric.port(from).register(registration).unwrap();
    fabric.port(from).send(agent, request, SendOptions::to(to).timeout(ms(5))).unwrap();
    let mut answer = None;
    loop {
        match fabric.next_event(from, agent, ms(1000)).expect("the send ends, and then the agent") {
            Event::Received(received) => answer = Some(*received.mad()),
            Event::SendDone(_) => fabric.port(from).unregister(agent).unwrap(),
            Event::Closed => return answer,
            _ => {}
        }
    }
}

pub(crate) type Tap = Rc<RefCell<Vec<(Instant, PortId, Packet)>>>;

/// Records every packet from now on.
pub(crate) fn tap(fabric: &mut Fabric) -> Tap {
    let packets = Tap::default();
    let sink = Rc::clone(&packets);
    fabric
        .on_packet(move |time, from, packet| sink.borrow_mut().push((time, from, packet.clone())));
    packets
}

pub(crate) fn path(ports: &[u8]) -> DirectedPath {
    DirectedPath::from_ports(ports).unwrap()
}

pub(crate) fn assert_all_active(fabric: &Fabric) {
    for end in fabric.topology().links().flat_map(|link| link.ends()) {
        assert_eq!(fabric.port_info(end).state(), PortState::ACTIVE, "{end:?}");
    }
}
