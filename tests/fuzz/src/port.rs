//! MADs into a live port with every service on it, between the calls of its users.
//!
//! The fuzzer makes a MAD from a template, or from one that the port has sent, so that its TIDs and
//! ids are right. At the end everything is cancelled, and nothing may be left.

use std::collections::BTreeSet;
use std::time::Duration;

use arbitrary::Arbitrary;
use mad_core::cm::{Cm, CmId, CmSlot, Parameters, Request};
use mad_core::driver::{Driver, Interface, PortEvent};
use mad_core::qp::QpType;
use mad_core::sa::{Query, SaClient, SaId, SaSlot};
use mad_core::verbs::{Qp, QpConfig};
use mad_core::wire::connection::{self, AprStatus, RejectReason, Rep, Req, Rtu, SidrStatus};
use mad_core::wire::*;
use mad_core::*;

use crate::Edits;
use crate::feeder::{Feeder, OWN_LID, PEER_LID};

const SERVICE: ServiceId = ServiceId::new(1);
const VENDOR: Class = Class::new(0x30);
const LIMITS: Limits =
    Limits::SMALL.with_agents(8).with_sends(16).with_receives(32).with_long_bytes(4000);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Focus {
    Mads,
    Rmpp,
    Cm,
}

#[derive(Arbitrary, Debug)]
pub(crate) enum Step {
    Fresh { kind: u8, number: u8, edits: Edits },
    Answer { age: u8, kind: u8, number: u8, edits: Edits },
    Repeat { age: u8, edits: Edits },
    Call { which: u8, number: u8 },
    Wait { exponent: u8 },
    Change { which: u8 },
}

type Ports = [StackPort<Vec<u8>>; 1];

struct Node {
    focus: Focus,
    stack: Stack<Vec<u8>, Ports, Vec<SaSlot>, Vec<CmSlot>>,
    driver: Feeder,
    now: Instant,
    /// For SMPs, and for a vendor class with RMPP.
    agents: [AgentId; 2],
    sends: BTreeSet<SendId>,
    requests: BTreeSet<SaId>,
    connections: BTreeSet<CmId>,
    qps: [Qp; 3],
    path: PathRecord,
    fed: Vec<Mad>,
}

fn nth<T: Copy>(items: impl DoubleEndedIterator<Item = T> + Clone, age: u8) -> Option<T> {
    items.rev().cycle().nth(usize::from(age % 16))
}

impl Node {
    fn new(focus: Focus) -> Self {
        let mut driver = Feeder::new();
        let mut stack =
            Stack::new([StackPort::new(PortConfig::new(1, LIMITS), vec![0; LIMITS.arena_len()])])
                .with_sa(SaClient::new(vec![SaSlot::EMPTY; 4]))
                .with_cm(Cm::new(vec![CmSlot::EMPTY; 5], 1));
        stack.open(Instant::ZERO, &mut driver).unwrap();
        let vendor = Registration::gsi().class(VENDOR, 1).oui(1).methods([Method::GET]).rmpp(1);
        let agents =
            [Registration::smi(), vendor].map(|it| stack.port(1).unwrap().register(it).unwrap());
        let connections = [stack.cm().listen(SERVICE), stack.cm().listen_sidr(SERVICE)]
            .map(Result::unwrap)
            .into();
        let (gid, verbs) = (driver.gid(1, 0).unwrap().unwrap(), driver.verbs().unwrap());
        let config =
            QpConfig::new(QpType::Rc, verbs.alloc_pd().unwrap(), verbs.create_cq(4).unwrap());
        let qps = [(); 3].map(|()| verbs.create_qp(&config).unwrap());
        let mut path = *PathRecord::default().set_source_gid(gid).set_source_lid(OWN_LID);
        path.set_destination_lid(PEER_LID).set_pkey(PKey::DEFAULT).set_mtu(Mtu::BYTES_256);
        let (sends, requests, fed) = Default::default();
        Self {
            focus,
            stack,
            driver,
            now: Instant::ZERO,
            agents,
            sends,
            requests,
            connections,
            qps,
            path,
            fed,
        }
    }

    fn template(&self, kind: u8, number: u8) -> Mad {
        let (method, id) =
            (Method::new(1 + kind / 8 % 2), AttributeId::new(u16::from(number % 0x21)));
        match (self.focus, kind % 8) {
            (Focus::Mads, 0) => Mad::lid_routed_smp(method, id, 0),
            (Focus::Mads, 1) => {
                let mut smp =
                    Mad::directed_smp(method, id, 0, &DirectedPath::from_ports(&[1]).unwrap());
                smp.directed_mut().unwrap().set_hop_pointer(1);
                smp
            }
            (Focus::Mads, 2) => Mad::new(Class::PERFORMANCE, 1, method, id),
            (Focus::Mads, 3) => {
                Mad::new(Class::SUBNET_ADMINISTRATION, 2, Method::REPORT, AttributeId::NOTICE)
            }
            (Focus::Mads, _) => Mad::new(Class::new(number), kind / 8, method, id),
            (Focus::Rmpp, _) => {
                let mut get = *Mad::new(VENDOR, 1, Method::GET, id).set_oui(1);
                as_segment(get.set_tid((kind / 64).into()), kind, number);
                get
            }
            (Focus::Cm, _) => {
                let (mut mad, mut path) = (Mad::default(), connection::ReqPath::default());
                path.set_local_lid(PEER_LID)
                    .set_remote_lid(OWN_LID)
                    .set_remote_gid(self.path.source_gid());
                let mut req = Req::write(&mut mad, 0);
                req.set_local_id((number % 4).into())
                    .set_qpn(Qpn::new((number / 64).into()))
                    .set_service(SERVICE);
                req.set_pkey(PKey::DEFAULT)
                    .set_mtu(Mtu::BYTES_256)
                    .set_max_retries(1)
                    .set_primary(path);
                match kind % 4 {
                    0 => _ = req.set_alternate(path),
                    1 => _ = mad.set_attribute_id(AttributeId::CM_SIDR_REQ),
                    _ => {}
                }
                mad
            }
        }
    }

    fn answer(&self, sent: &Mad, kind: u8, number: u8) -> Mad {
        if sent.class() != Class::CONNECTION_MANAGEMENT {
            let mut answer = sent.response(Status::new([0, 0, 1, 0x300][usize::from(kind / 64)]));
            if self.focus == Focus::Rmpp {
                answer.set_method(Method::new(sent.method().get() ^ 0x80));
                as_segment(&mut answer, kind, number);
            } else if sent.attribute_id() == AttributeId::PATH_RECORD {
                answer.set_attribute(
                    self.path.clone().set_destination_lid(Lid::new(9 + u16::from(number % 2))),
                );
            }
            return answer;
        }
        // Every message starts with its sender's id, and most go on with the receiver's.
        let word = |at: usize| u32::from_be_bytes(*sent.payload()[at..].first_chunk().unwrap());
        let (mut answer, qpn) =
            (Mad::default(), Rep::of(sent).map_or(self.qps[0].number(), |rep| rep.qpn()));
        Rtu::write(&mut answer, sent.tid() + u64::from(kind / 64))
            .set_local_id(word(4))
            .set_remote_id(word(0));
        answer.set_attribute_id(AttributeId::new(0x11 + u16::from(kind % 64 % 10)));
        if let Some(mut dreq) = connection::Dreq::of(&mut answer) {
            dreq.set_remote_qpn(qpn);
        } else if let Some(mut lap) = connection::Lap::of(&mut answer) {
            lap.set_remote_qpn(qpn)
                .set_local_lid(Lid::new(9 + u16::from(number % 2)))
                .set_remote_lid(OWN_LID);
            lap.set_remote_gid(self.path.source_gid()).set_private_data(if number > 128 {
                b"MOVE NOW"
            } else {
                b""
            });
        } else if let Some(mut apr) = connection::Apr::of(&mut answer) {
            apr.set_private_data(if number > 128 { b"MOVE NOW" } else { b"" });
        } else if let Some(mut rep) = connection::SidrRep::of(&mut answer) {
            rep.set_request_id(word(0));
        }
        answer
    }

    fn feed(&mut self, mut mad: Mad, edits: Edits) {
        let interface = Interface::of(mad.class());
        edits.apply(mad.as_bytes_mut());
        self.fed.push(mad);
        self.driver.feed(interface, PEER_LID, mad);
    }

    /// A call may be refused. What it starts must end.
    fn call(&mut self, which: u8, number: u8) {
        match self.focus {
            Focus::Cm => self.call_cm(which, number),
            _ if which.is_multiple_of(2) => self.call_port(which / 2, number),
            _ => self.call_sa(which / 2, number),
        }
    }

    fn call_port(&mut self, which: u8, number: u8) {
        let (port, [smi, vendor]) = (self.stack.port(1).unwrap(), self.agents);
        let options = |to| {
            SendOptions::to(to).timeout(Duration::from_millis((which / 8 % 3).into())).retries(1)
        };
        let get = *Mad::new(VENDOR, 1, Method::GET, AttributeId::NOTICE).set_oui(1);
        let long = [&get.as_bytes()[..40], &vec![number; 7 * usize::from(number)]].concat();
        let local = Mad::directed_smp(
            Method::GET,
            AttributeId::PORT_INFO,
            number.into(),
            &DirectedPath::local(),
        );
        let sent = match which % 8 {
            0 => port.send(smi, &local, options(Address::DIRECTED)),
            1..3 => port.send(vendor, &get, options(Address::gsi(PEER_LID))),
            3..7 => port.send_long(vendor, &long, options(Address::gsi(PEER_LID))),
            _ => {
                return nth(self.sends.iter(), number)
                    .into_iter()
                    .for_each(|&send| _ = port.cancel(send));
            }
        };
        self.sends.extend(sent);
    }

    fn call_sa(&mut self, which: u8, number: u8) {
        let (sa, group) =
            (self.stack.sa(), Query::group(Gid::new((number % 2).into(), Guid::new(0))));
        let asked = match which % 7 {
            0 => sa.get(1, &Query::path_to_lid(PEER_LID)),
            1 => sa.get_table(1, &Query::<NodeRecord>::all()),
            2 => sa.join(1, &group, JoinState::from_bits_retain(number / 2)),
            3 => sa.register_service(
                1,
                ServiceRecord::new(SERVICE, "").unwrap().set_lease(number.into()),
            ),
            4 => sa.subscribe(
                1,
                if number == 0 { TrapNumber::ANY } else { TrapNumber::new(number.into()) },
            ),
            _ => {
                return nth(self.requests.iter(), number)
                    .into_iter()
                    .for_each(|&id| _ = sa.cancel(id));
            }
        };
        self.requests.extend(asked);
    }

    fn call_cm(&mut self, which: u8, number: u8) {
        let (cm, driver, qp) =
            (self.stack.cm(), &mut self.driver, self.qps[usize::from(number / 86)]);
        let request = Request::new(SERVICE, &self.path).max_retries(1).response_timeout(10);
        let started = match which % 20 {
            0 => cm.connect(driver, qp, &request),
            1 => cm.connect(driver, qp, &request.alternate(&self.path).protected()),
            2 => cm.send_req(driver, QpType::Rc, qp.number(), &request),
            3 => cm.send_sidr_req(driver, &request),
            other => {
                let Some(&id) = nth(self.connections.iter(), number) else { return };
                let ends_it = match other {
                    4..6 => cm.accept(driver, id, qp, &Parameters::new()).map(|()| false),
                    6 => cm.send_rep(driver, id, qp.number(), &Parameters::new()).map(|()| false),
                    7 => cm.send_rtu(id, &[]).map(|()| false),
                    8 => cm.send_mra(id, 12, &[]).map(|()| false),
                    9 => cm.send_lap(driver, id, &self.path, &[]).map(|()| false),
                    10 => cm.send_apr(id, AprStatus::new(number / 128), &[]).map(|()| false),
                    11 => cm.send_dreq(id, &[]).map(|()| false),
                    12 => cm.send_drep(id, &[]).map(|()| false),
                    13 => cm.notify_established(id).map(|()| false),
                    14 => cm.notify_migrated(id).map(|()| false),
                    15 => cm.migrate(driver, id).map(|()| false),
                    16 => cm.reject(id, RejectReason::CONSUMER, &[]).map(|()| true),
                    17 => cm.send_sidr_rep(id, Err(SidrStatus::NO_QP), &[]).map(|()| true),
                    _ => cm.destroy(id).map(|()| true),
                };
                if ends_it == Ok(true) {
                    self.connections.remove(&id);
                }
                return;
            }
        };
        self.connections.extend(started);
    }

    fn take_events(&mut self) {
        let port = self.stack.port(1).unwrap();
        for agent in self.agents {
            while let Some(event) = port.next_event(agent) {
                match event {
                    Event::SendDone(done) => {
                        assert!(self.sends.remove(&done.id()), "it ended twice");
                    }
                    Event::Received(message) => {
                        let mut bytes = vec![0; message.message_len()];
                        assert_eq!(port.read_message(&message, 0, &mut bytes), Ok(bytes.len()));
                        assert!(
                            message.request().is_none_or(|request| self.sends.contains(&request))
                        );
                    }
                    _ => {}
                }
            }
        }
        while let Some(event) = self.stack.sa().next_event() {
            assert!(self.requests.contains(&event.id()), "{event:?} follows the last");
            event
                .table::<NodeRecord, _>(self.stack.port(1).unwrap())
                .into_iter()
                .flatten()
                .for_each(drop);
            if event.is_last() {
                self.requests.remove(&event.id());
            }
        }
        while let Some(event) = self.stack.cm().next_event() {
            use mad_core::cm::CmEventKind::{Request, SidrRequest};
            let is_new = self.connections.insert(event.id());
            assert_eq!(is_new, matches!(event.kind(), Request | SidrRequest), "{event:?}");
            if event.is_last() {
                self.connections.remove(&event.id());
            }
        }
    }

    /// Polls until there is nothing to do now, which must not take long.
    fn settle(&mut self) {
        for _ in 0..200 {
            let work = self.stack.poll(self.now, &mut self.driver, 4);
            self.take_events();
            if work == 0 && self.stack.next_deadline().is_none_or(|deadline| deadline > self.now) {
                return;
            }
        }
        panic!("the stack spins");
    }

    fn end(mut self) {
        self.sends.iter().for_each(|&send| _ = self.stack.port(1).unwrap().cancel(send));
        self.requests.iter().for_each(|&id| _ = self.stack.sa().cancel(id));
        std::mem::take(&mut self.connections)
            .into_iter()
            .for_each(|id| self.stack.cm().destroy(id).unwrap());
        // Each round is longer than any wait that a message can ask for.
        for _ in 0..150 {
            let answered = self.driver.sent.len();
            self.settle();
            // The SA client goes on withdrawing until the SA answers.
            let sent = self.driver.sent[answered..].to_vec();
            for request in sent.iter().filter(|mad| mad.sa().is_some() && !mad.is_response()) {
                self.driver.feed(Interface::Gsi, PEER_LID, request.response(Status::OK));
            }
            self.settle();
            if self.stack.cm().slots_in_use() + self.stack.sa().slots_in_use() == 0 {
                break;
            }
            self.now += Duration::from_secs(20_000);
        }
        self.now += Duration::from_secs(100);
        self.settle();
        assert_eq!((self.sends, self.requests), Default::default(), "these never ended");
        assert_eq!((self.stack.cm().slots_in_use(), self.stack.sa().slots_in_use()), (0, 0));
        assert_eq!(self.stack.port(1).unwrap().open_sends(), 0);
    }
}

fn as_segment(mad: &mut Mad, kind: u8, number: u8) {
    if let Some(mut header) = mad.rmpp_mut() {
        let segment = u32::from(number % 8);
        header
            .set_version(1)
            .set_active(true)
            .set_packet_type(RmppType::new([1, 1, 2, 2, 1, 2, 3, 4][usize::from(kind % 8)]));
        header.set_first(segment == 1).set_last(kind & 8 != 0).set_segment(segment);
        header.set_length_or_window([0, 1, 8, 100, 220, 440, 700, 5000][usize::from(number / 32)]);
    }
}

pub(crate) fn run(focus: Focus, script: Vec<Step>) {
    let mut node = Node::new(focus);
    for step in script {
        match step {
            Step::Fresh { kind, number, edits } => node.feed(node.template(kind, number), edits),
            Step::Answer { age, kind, number, edits } => {
                if let Some(sent) = nth(node.driver.sent.iter(), age) {
                    node.feed(node.answer(sent, kind, number), edits);
                }
            }
            Step::Repeat { age, edits } => {
                nth(node.fed.iter().copied(), age)
                    .into_iter()
                    .for_each(|mad| node.feed(mad, edits));
            }
            // What follows may come before the next poll.
            Step::Call { which, number } => {
                node.call(which, number);
                if number % 2 == 0 {
                    continue;
                }
            }
            Step::Wait { exponent } => {
                node.now += Duration::from_micros(1 << (exponent % 27));
            }
            Step::Change { which } => {
                let events = [PortEvent::Down, PortEvent::PKeyChanged, PortEvent::ClientReregister];
                node.driver.events.raise(events[usize::from(which) % events.len()]);
            }
        }
        node.settle();
    }
    node.settle();
    node.end();
}
