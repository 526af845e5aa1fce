//! Under any mix of operations and faults, every accepted send ends exactly once and nothing leaks.
//!
//! `SEED=n cargo test` runs other mixes, and `CASES=n` more of them.

use std::collections::HashMap;

use mad_core::driver::{DeviceEvent, DriverError, Interface, PortEvent, QueueDepths};
use mad_core::wire::{AttributeId, Class, DirectedPath, Mad, Method, RmppStatus, RmppType, Status};
use mad_core::*;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::mock::{BROKEN, Mock};
use crate::rig::*;

#[derive(Clone, Debug)]
enum Step {
    Register(u8),
    Unregister(Index),
    Send {
        agent: Index,
        kind: u8,
        timeout: u64,
        retries: u16,
        retry_on_error: bool,
    },
    Cancel(Index),
    SetTimeout(Index, u64),
    TakeEvents(Index, usize),
    Poll(usize),
    Wait(u64),
    Transmit(Interface),
    /// Answers something that has left, or that is still in the hardware.
    Answer(Index, bool),
    Request(u8),
    SendLong {
        agent: Index,
        len: usize,
        timeout: u64,
    },
    /// An RMPP packet about something that has left, or of a request of the peer's.
    Rmpp {
        about: Option<Index>,
        kind: u8,
        segment: u32,
        number: u32,
        is_last: bool,
    },
    SendError(Interface),
    StrayFlush(Interface),
    ReceiveError(Interface),
    Device(DeviceEvent),
    FailCq,
    /// The next calls of one kind are refused.
    Refuse {
        call: u8,
        error: DriverError,
        times: usize,
    },
    Rebuild,
    Grow,
}

fn step() -> impl Strategy<Value = Step> {
    let interface = || select(&[Smi, Gsi][..]);
    let send = (any::<Index>(), 0..4u8, 0..4u64, 0..3u16, any::<bool>()).prop_map(
        |(agent, kind, timeout, retries, retry_on_error)| Step::Send {
            agent,
            kind,
            timeout,
            retries,
            retry_on_error,
        },
    );
    let events = [
        DeviceEvent::QpFailed(Smi),
        DeviceEvent::QpFailed(Gsi),
        DeviceEvent::Port(PortEvent::Down),
    ];
    let refuse = (0..5u8, select(&[BROKEN, DriverError::Again][..]), 1..5usize)
        .prop_map(|(call, error, times)| Step::Refuse { call, error, times });
    let rmpp = (
        prop::option::weighted(0.7, any::<Index>()),
        select(&[1, 1, 1, 2, 2, 2, 3, 4][..]),
        0..4u32,
        0..5u32,
        any::<bool>(),
    )
        .prop_map(|(about, kind, segment, number, is_last)| Step::Rmpp {
            about,
            kind,
            segment,
            number,
            is_last,
        });
    prop_oneof![
        6 => (0..4u8).prop_map(Step::Register),
        2 => any::<Index>().prop_map(Step::Unregister),
        40 => send,
        6 => any::<Index>().prop_map(Step::Cancel),
        3 => (any::<Index>(), 0..4u64).prop_map(|(send, timeout)| Step::SetTimeout(send, timeout)),
        25 => (any::<Index>(), 1..6usize).prop_map(|(agent, count)| Step::TakeEvents(agent, count)),
        40 => (1..8usize).prop_map(Step::Poll),
        10 => (1..4u64).prop_map(Step::Wait),
        30 => interface().prop_map(Step::Transmit),
        15 => (any::<Index>(), any::<bool>()).prop_map(|(which, early)| Step::Answer(which, early)),
        8 => (0..4u8).prop_map(Step::Request),
        8 => (any::<Index>(), 0..700usize, 0..4u64).prop_map(|(agent, len, timeout)| Step::SendLong { agent, len, timeout }),
        25 => rmpp,
        8 => interface().prop_map(Step::SendError),
        1 => interface().prop_map(Step::StrayFlush),
        2 => interface().prop_map(Step::ReceiveError),
        2 => select(events.to_vec()).prop_map(Step::Device),
        1 => Just(Step::FailCq),
        5 => refuse,
        1 => Just(Step::Rebuild),
        1 => Just(Step::Grow),
    ]
}

fn directed(ports: &[u8]) -> Mad {
    Mad::directed_smp(
        Method::GET,
        AttributeId::NODE_INFO,
        0,
        &DirectedPath::from_ports(ports).unwrap(),
    )
}

fn request(kind: u8) -> Mad {
    [get(), mad(Class::SUBNET_ADMINISTRATION, Method::GET), directed(&[]), directed(&[1])]
        [usize::from(kind)]
}

/// What the agents have been promised, and what they have heard.
#[derive(Default)]
struct Ledger {
    agents: Vec<AgentId>,
    handles: Vec<SendId>,
    /// For each open send: its agent, whether it awaits a response, and whether it has had one.
    open: HashMap<SendId, (AgentId, bool, bool)>,
}

impl Ledger {
    fn open(&mut self, id: SendId, agent: AgentId, timeout: u64) {
        assert!(!self.handles.contains(&id), "a handle was given out twice");
        self.handles.push(id);
        self.open.insert(id, (agent, timeout != 0, false));
    }

    fn hear(&mut self, agent: AgentId, event: &Event) {
        assert!(self.agents.contains(&agent), "an event came after Closed");
        match event {
            Event::Received(received) => {
                if let Some(id) = received.request() {
                    let (owner, awaits, is_answered) =
                        self.open.get_mut(&id).expect("a response to an ended send");
                    assert!(*owner == agent && *awaits && !std::mem::replace(is_answered, true));
                }
            }
            Event::SendDone(done) => {
                let (owner, awaits, is_answered) =
                    self.open.remove(&done.id()).expect("a send ended twice");
                assert_eq!(owner, agent);
                assert!(!awaits || is_answered == done.result().is_ok(), "{done:?}");
            }
            Event::Closed => {
                assert!(
                    self.open.values().all(|(owner, ..)| *owner != agent),
                    "closed with sends open"
                );
                self.agents.retain(|&other| other != agent);
            }
            _ => {}
        }
    }

    fn take(&mut self, rig: &mut Rig, agent: AgentId, most: usize) {
        for event in std::iter::from_fn(|| rig.port.next_event(agent)).take(most) {
            self.hear(agent, &event);
        }
    }

    fn take_all(&mut self, rig: &mut Rig) {
        self.agents.clone().into_iter().for_each(|agent| self.take(rig, agent, usize::MAX));
    }
}

fn pick<T: Copy>(index: Index, from: &[T]) -> Option<T> {
    (!from.is_empty()).then(|| *index.get(from))
}

fn apply(step: &Step, rig: &mut Rig, ledger: &mut Ledger) -> Option<()> {
    let recent = &ledger.handles[ledger.handles.len().saturating_sub(8)..];
    match *step {
        Step::Register(kind) => {
            let class = request(kind).class();
            let methods: &[_] = if kind < 3 { &[Method::GET] } else { &[] };
            let rmpp = u8::from(class == Class::SUBNET_ADMINISTRATION);
            ledger.agents.push(
                rig.port.register(server(class, methods).open_request_limit(2).rmpp(rmpp)).ok()?,
            );
        }
        Step::Unregister(agent) => rig.port.unregister(pick(agent, &ledger.agents)?).ok()?,
        Step::Send { agent, kind, timeout, retries, retry_on_error } => {
            let agent = pick(agent, &ledger.agents)?;
            let options = to_peer().timeout(ms(timeout)).retries(retries);
            let options = if retry_on_error { options.retry_on_send_error() } else { options };
            let id = [kind, kind ^ 2]
                .iter()
                .find_map(|&kind| rig.port.send(agent, &request(kind), options).ok())?;
            ledger.open(id, agent, timeout);
        }
        Step::Cancel(send) => rig.port.cancel(pick(send, recent)?).ok()?,
        Step::SetTimeout(send, timeout) => {
            rig.port.set_timeout(rig.now, pick(send, recent)?, ms(timeout)).ok()?;
        }
        Step::TakeEvents(agent, most) => ledger.take(rig, pick(agent, &ledger.agents)?, most),
        Step::Poll(budget) => _ = rig.port.poll(rig.now, &mut rig.mock, budget),
        Step::Wait(millis) => rig.now += ms(millis),
        Step::Transmit(interface) => _ = rig.mock.transmit(interface),
        Step::Answer(which, is_early) => {
            let posted = rig.mock.qps.iter().flat_map(|qp| &qp.sends).filter(|_| is_early);
            let candidates: Vec<Mad> =
                posted.chain(rig.mock.wire.iter().rev()).take(4).map(|sent| sent.mad).collect();
            let response = pick(which, &candidates)?.response(Status::OK);
            let interface = Interface::of(response.class());
            rig.mock.receive(interface, from_peer(interface), None, &response);
        }
        Step::Request(kind) => {
            let interface = Interface::of(request(kind).class());
            rig.mock.receive(interface, from_peer(interface), None, &request(kind));
        }
        Step::SendLong { agent, len, timeout } => {
            let agent = pick(agent, &ledger.agents)?;
            let message = [&request(1).as_bytes()[..56], &vec![7; len]].concat();
            let options = to_peer().timeout(ms(timeout)).retries(1).retry_on_send_error();
            ledger.open(rig.port.send_long(agent, &message, options).ok()?, agent, timeout);
        }
        Step::Rmpp { about, kind, segment, number, is_last } => {
            let of_sa = rig
                .mock
                .wire
                .iter()
                .rev()
                .map(|sent| sent.mad)
                .filter(|mad| mad.rmpp().is_some() && !mad.is_response());
            let mut packet = match about {
                Some(which) => {
                    pick(which, &of_sa.take(2).collect::<Vec<_>>())?.response(Status::OK)
                }
                None => *request(1).set_tid(number.into()),
            };
            let status = RmppStatus::new([0, 0, 1, 127][usize::from(kind - 1)]);
            let mut header = packet.rmpp_mut()?;
            header
                .set_version(1)
                .set_active(true)
                .set_packet_type(RmppType::new(kind))
                .set_status(status);
            header.set_segment(segment).set_first(segment == 1).set_last(is_last);
            header.set_length_or_window(if kind == 1 { number * 220 } else { segment + number });
            rig.mock.receive(Gsi, from_peer(Gsi), None, &packet);
        }
        Step::SendError(interface) => rig.mock.send_error(interface),
        Step::StrayFlush(interface) => rig.mock.flush_sends(interface),
        Step::ReceiveError(interface) => rig.mock.receive_error(interface),
        Step::Device(event) => rig.mock.events.push_back(event),
        Step::FailCq => rig.mock.poll_error = Some(BROKEN),
        Step::Refuse { call, error, times } => {
            scripts(&mut rig.mock)[usize::from(call)]
                .extend(std::iter::repeat_n(Some(error), times));
        }
        Step::Rebuild => rig.port.rebuild(),
        Step::Grow => {
            let limits = rig.port.limits().with_sends(rig.port.limits().sends() + 5);
            rig.port.grow(limits, arena(limits)).unwrap();
        }
    }
    Some(())
}

fn scripts(mock: &mut Mock) -> [&mut std::collections::VecDeque<Option<DriverError>>; 5] {
    [
        &mut mock.modify_script,
        &mut mock.post_script,
        &mut mock.recv_script,
        &mut mock.open_script,
        &mut mock.query_script,
    ]
}

/// With no agent left, all of every table can be used again.
fn assert_nothing_leaked(rig: &mut Rig) {
    assert_eq!((rig.port.open_sends(), rig.port.next_deadline()), (0, None));
    assert_eq!(rig.port.counter(Counter::SendsAccepted), rig.port.counter(Counter::SendsEnded));
    assert_eq!([Smi, Gsi].map(|qp| rig.mock.qp(qp).receives.len()), [rig.mock.depths.receive(); 2]);

    let limits = rig.port.limits();
    let sender = rig.port.register(Registration::gsi().rmpp(1)).unwrap();
    let fills_every_block = [&request(1).as_bytes()[..56], &[0; 12 * 200]].concat();
    rig.port.send_long(sender, &fills_every_block, to_peer()).unwrap();
    rig.port.unregister(sender).unwrap();
    assert_eq!(rig.events(sender).last(), Some(&Event::Closed));

    let owner =
        rig.port.register(server(VENDOR, &[Method::GET]).receive_quota(limits.receives())).unwrap();
    (1..limits.agents()).for_each(|_| _ = rig.client());
    (0..limits.sends()).for_each(|_| _ = rig.send(owner, 0, to_peer()));
    (0..limits.receives()).for_each(|_| rig.arrive(&get()));
    (0..limits.replies()).for_each(|_| rig.arrive(&mad(VENDOR, Method::SET)));
    assert_eq!(rig.mock.qp(Gsi).sends.len(), rig.mock.depths.send());
    rig.mock.wire.clear();
    rig.run();
    assert_eq!(rig.mock.wire.len(), limits.sends() + limits.replies());
    assert_eq!(rig.events(owner).len(), limits.sends() + limits.receives());
}

fn play(steps: &[Step], closes_abruptly: bool) {
    let config = PortConfig::new(1, Limits::SMALL.with_sends(10).with_long_bytes(12 * 192))
        .with_depths(QueueDepths::new(3, 16));
    let (mut rig, mut ledger) =
        (Rig::with(Mock::default(), config.with_rebuild_attempts(3)), Ledger::default());
    for step in [Step::Register(1), Step::Register(3)].iter().chain(steps) {
        apply(step, &mut rig, &mut ledger);
        assert_eq!(rig.port.open_sends(), ledger.open.len());
    }
    if closes_abruptly {
        rig.port.close(&mut rig.mock, |agent, event| ledger.hear(agent, &event));
        assert_eq!((ledger.open.len(), ledger.agents.len(), rig.mock.open_ports.len()), (0, 0, 0));
        return;
    }

    // Every send must end by itself, with the port polled only when it asks.
    rig.run_for(ms(600_000));
    ledger.take_all(&mut rig);
    assert_eq!(ledger.open, HashMap::new());

    scripts(&mut rig.mock).into_iter().for_each(|script| script.clear());
    ledger.agents.iter().for_each(|&agent| _ = rig.port.unregister(agent));
    rig.port.rebuild();
    rig.run_for(ms(600_000));
    ledger.take_all(&mut rig);
    assert_eq!(ledger.agents, []);
    assert_nothing_leaked(&mut rig);
}

#[test]
fn under_any_mix_of_operations_and_faults() {
    let setting =
        |name, default| std::env::var(name).map_or(default, |value| value.parse().unwrap());
    let seed = setting("SEED", 1);
    let config = Config {
        cases: setting("CASES", 1000) as u32,
        rng_seed: RngSeed::Fixed(seed),
        failure_persistence: None,
        ..Config::default()
    };
    let mixes = (prop::collection::vec(step(), 0..400), prop::bool::weighted(0.2));
    let result = TestRunner::new(config).run(&mixes, |(steps, closes_abruptly)| {
        play(&steps, closes_abruptly);
        Ok(())
    });
    result.unwrap_or_else(|failure| panic!("with SEED={seed}: {failure}"));
}
