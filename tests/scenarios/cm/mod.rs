//! The connection manager: two hosts with two ports each, and a stranger that writes its own
//! messages.

mod checks;
mod ethernet;
mod fairness;
mod faults;
mod host;
mod idle;
mod listeners;
mod migration;
mod path_queries;
mod protection;
mod races;
mod refusals;
mod repeats;
mod retries;
mod scale;
mod setup;
mod sharing;
mod sidr;
mod slow_driver;
#[path = "../../soak/failover.rs"]
mod storms;
mod teardown;
mod terms;

use std::time::Duration;

use hca_sim::topology::{PortId, Topology};
use hca_sim::{Aim, DriverKind, Fabric, Fault, Packet};
use mad_core::cm::*;
use mad_core::driver::{CompletionStatus, WorkId};
use mad_core::qp::{Access, MigrationState, QpAttributes, QpType};
use mad_core::verbs::{Cq, Qp, QpConfig, QpStatus, ReceiveWork, Region, SendWork, WorkCompletion};
use mad_core::wire::connection::{CLASS_VERSION, Rej, RejectReason, Req, ReqPath};
use mad_core::wire::*;
use mad_core::{Address, AgentId, Event, Instant, Registration, SendOptions, TidPolicy};

use crate::lab::{Tap, ms, tap};

const SERVICE: ServiceId = ServiceId::new(0x1234);
const MESSAGES: usize = 16;

const FABRIC: &str = r#"
Hca 1 "manager"
[1] "left"[3]

Hca 2 "active"
[1] "left"[1]
[2] "right"[1]

Hca 2 "passive"
[1] "left"[2]
[2] "right"[2]

Hca 1 "stranger"
[1] "right"[3]

Switch 4 "left"
[4] "right"[4]

Switch 4 "right"
"#;

fn second(port: PortId) -> PortId {
    PortId::new(port.node(), 2)
}

/// A queue pair, and memory for numbered messages.
#[derive(Clone, Copy)]
struct End {
    host: PortId,
    qp: Qp,
    cq: Cq,
    region: Region,
}

/// The two ends of a connection.
#[derive(Clone, Copy)]
struct Link {
    a: End,
    p: End,
    a_id: CmId,
    p_id: CmId,
}

struct Rig {
    fabric: Fabric,
    active: PortId,
    passive: PortId,
    listener: CmId,
    /// Between the first ports, and between the second.
    primary: PathRecord,
    spare: PathRecord,
    packets: Tap,
    stranger: (PortId, AgentId),
}

impl Rig {
    /// Gives the hosts' first ports the LIDs and LMCs in these comments.
    fn with_lids(driver: DriverKind, active: &str, passive: &str) -> Self {
        let text = FABRIC.replace("[1] \"left\"[1]", &format!("[1] \"left\"[1] # {active}"));
        let text = text.replace("[1] \"left\"[2]", &format!("[1] \"left\"[2] # {passive}"));
        let mut fabric = Fabric::new(text.parse::<Topology>().unwrap(), 1).with_driver(driver);
        fabric.bring_up().unwrap();
        Self::on(fabric, 16)
    }

    fn new(driver: DriverKind) -> Self {
        Self::with(driver, 1, 256)
    }

    fn with(driver: DriverKind, seed: u64, slots: usize) -> Self {
        let mut fabric = Fabric::new(FABRIC.parse::<Topology>().unwrap(), seed).with_driver(driver);
        fabric.bring_up().unwrap();
        Self::on(fabric, slots)
    }

    /// For this many QPs on each host.
    fn for_many(driver: DriverKind, count: u32) -> Self {
        let profile = hca_mthca::Profile::new(mad_core::driver::QueueDepths::new(64, 256))
            .with_pds(count)
            .with_qps(count)
            .with_cqs(count)
            .with_regions(count)
            .with_region_pages(count)
            .with_work_requests(64 * count)
            .with_queue_pages(4 * count);
        let fabric = Fabric::new(FABRIC.parse::<Topology>().unwrap(), 1).with_driver(driver);
        let mut fabric = fabric.with_tavor_profile(profile);
        fabric.bring_up().unwrap();
        Self::on(fabric, count as usize)
    }

    fn on(mut fabric: Fabric, slots: usize) -> Self {
        let [active, passive, stranger] =
            ["active", "passive", "stranger"].map(|name| fabric.find(name).unwrap());
        fabric.cm_with(active, slots);
        let listener = fabric.cm_with(passive, slots).listen(SERVICE).unwrap();
        let primary = fabric.path(active, passive).unwrap();
        let spare = fabric.path(second(active), second(passive)).unwrap();
        let messages = Registration::gsi()
            .class(Class::CONNECTION_MANAGEMENT, CLASS_VERSION)
            .methods([Method::SEND]);
        let stranger = (stranger, fabric.port(stranger).register(messages).unwrap());
        fabric.run_for(ms(10));
        let packets = tap(&mut fabric);
        Self { fabric, active, passive, listener, primary, spare, packets, stranger }
    }

    fn cm(&mut self, host: PortId) -> &mut Cm<Vec<CmSlot>> {
        self.fabric.cm(host)
    }

    fn connection(&mut self, host: PortId, id: CmId) -> &Connection {
        self.cm(host).connection(id).unwrap()
    }

    fn end_of(&mut self, host: PortId, qp_type: QpType) -> End {
        let verbs = self.fabric.verbs(host);
        let (pd, cq) = (verbs.alloc_pd().unwrap(), verbs.create_cq(4 * MESSAGES).unwrap());
        let qp = verbs.create_qp(&QpConfig::new(qp_type, pd, cq).with_max_inline(8)).unwrap();
        let region = verbs.alloc_region(pd, MESSAGES, Access::LOCAL_WRITE).unwrap();
        End { host, qp, cq, region }
    }

    fn ends(&mut self, qp_type: QpType) -> (End, End) {
        (self.end_of(self.active, qp_type), self.end_of(self.passive, qp_type))
    }

    fn status(&mut self, end: End) -> QpStatus {
        self.fabric.verbs(end.host).query_qp(end.qp).unwrap()
    }

    fn modify(&mut self, end: End, attributes: Result<QpAttributes, CmError>) -> u32 {
        let attributes = attributes.unwrap();
        self.fabric.verbs(end.host).modify_qp(end.qp, &attributes).unwrap();
        attributes.mask().bits()
    }

    /// The next event, which must be of this kind and come within ten minutes.
    #[track_caller]
    fn expect(&mut self, host: PortId, kind: CmEventKind) -> CmEvent {
        let event = self.fabric.next_cm_event(host, Duration::from_secs(600));
        assert_eq!(event.as_ref().map(CmEvent::kind), Some(kind));
        event.unwrap()
    }

    /// Lets time pass, and gives the kinds of the host's events.
    fn kinds_after(&mut self, host: PortId, pause: Duration) -> Vec<CmEventKind> {
        self.fabric.run_for(pause);
        std::iter::from_fn(|| self.cm(host).next_event()).map(|event| event.kind()).collect()
    }

    fn connect(&mut self, end: End, request: &Request<'_>) -> Result<CmId, CmError> {
        let (cm, driver) = self.fabric.cm_and_driver(end.host);
        cm.connect(driver, end.qp, request)
    }

    fn accept(&mut self, end: End, id: CmId, parameters: &Parameters<'_>) -> Result<(), CmError> {
        let (cm, driver) = self.fabric.cm_and_driver(end.host);
        cm.accept(driver, id, end.qp, parameters)
    }

    fn send_req(&mut self, end: End, request: &Request<'_>) -> Result<CmId, CmError> {
        let (cm, driver) = self.fabric.cm_and_driver(end.host);
        cm.send_req(driver, end.qp.qp_type(), end.qp.number(), request)
    }

    fn send_rep(&mut self, end: End, id: CmId, parameters: &Parameters<'_>) -> Result<(), CmError> {
        let (cm, driver) = self.fabric.cm_and_driver(end.host);
        cm.send_rep(driver, id, end.qp.number(), parameters)
    }

    fn send_lap(&mut self, host: PortId, id: CmId, path: &PathRecord) -> Result<(), CmError> {
        let (cm, driver) = self.fabric.cm_and_driver(host);
        cm.send_lap(driver, id, path, b"lap")
    }

    /// A managed connection of RC queue pairs, established at both ends.
    fn managed(&mut self, request: &Request<'_>) -> Link {
        self.managed_of(QpType::Rc, request)
    }

    fn managed_of(&mut self, qp_type: QpType, request: &Request<'_>) -> Link {
        let (a, p) = self.ends(qp_type);
        let a_id = self.connect(a, request).unwrap();
        let p_id = self.expect(p.host, CmEventKind::Request).id();
        self.accept(p, p_id, &Parameters::new()).unwrap();
        self.expect(a.host, CmEventKind::Established);
        self.expect(p.host, CmEventKind::Established);
        Link { a, p, a_id, p_id }
    }

    /// A managed active side, and a passive side that its user moves and never rearms.
    fn never_armed(&mut self, request: &Request<'_>) -> Link {
        let (a, p) = self.ends(QpType::Rc);
        let a_id = self.connect(a, request).unwrap();
        let p_id = self.expect(p.host, CmEventKind::Request).id();
        self.send_rep(p, p_id, &Parameters::new()).unwrap();
        let rts: Move = |it| Ok(it.rts_attributes()?.migration_state(MigrationState::Migrated));
        self.advance(p, p_id, &[Connection::init_attributes, Connection::rtr_attributes, rts]);
        self.expect(a.host, CmEventKind::Established);
        self.expect(p.host, CmEventKind::Established);
        self.fabric.run_for(ms(9000));
        Link { a, p, a_id, p_id }
    }

    /// Migrates a QP behind its CM's back, so that no probe tells the peer.
    fn migrate_in_silence(&mut self, end: End) {
        self.modify(end, Ok(QpAttributes::new().migration_state(MigrationState::Migrated)));
        self.fabric.run_for(ms(1));
    }

    /// A connection of single messages whose REQ has come.
    fn requested(&mut self, request: &Request<'_>) -> Link {
        let (a, p) = self.ends(QpType::Rc);
        let a_id = self.send_req(a, request).unwrap();
        Link { a, p, a_id, p_id: self.expect(p.host, CmEventKind::Request).id() }
    }

    /// The same, as far as the REP's arrival. The passive QP is in RTR and the active in RTS.
    fn replied(&mut self, request: &Request<'_>) -> Link {
        let link @ Link { a, p, a_id, p_id } = self.requested(request);
        self.send_rep(p, p_id, &Parameters::new()).unwrap();
        self.advance(p, p_id, &[Connection::init_attributes, Connection::rtr_attributes]);
        self.expect(a.host, CmEventKind::Reply);
        let moves =
            [Connection::init_attributes, Connection::rtr_attributes, Connection::rts_attributes];
        self.advance(a, a_id, &moves);
        link
    }

    /// The same, established, with both QPs in RTS.
    fn established(&mut self, request: &Request<'_>) -> Link {
        let link = self.replied(request);
        self.cm(link.a.host).send_rtu(link.a_id, &[]).unwrap();
        self.expect(link.p.host, CmEventKind::Established);
        self.advance(link.p, link.p_id, &[Connection::rts_attributes]);
        link
    }

    /// Makes these moves, and gives their masks.
    fn advance(&mut self, end: End, id: CmId, moves: &[Move]) -> Vec<u32> {
        let make = |attributes: &Move| {
            let attributes = attributes(self.connection(end.host, id));
            self.modify(end, attributes)
        };
        moves.iter().map(make).collect()
    }

    /// Posts a receive at one end and a send of one byte at the other.
    fn post(&mut self, from: End, to: End, byte: u8) {
        let place = [to.region.segment(usize::from(byte) % MESSAGES, 1)];
        let receive = ReceiveWork::new(WorkId::new(byte.into()), &place);
        assert_eq!(self.fabric.verbs(to.host).post_recv(to.qp, &[receive]), Ok(1));
        let bytes = [byte];
        let send = SendWork::send(WorkId::new(1000), mad_core::verbs::Payload::Inline(&bytes));
        assert_eq!(self.fabric.verbs(from.host).post_send(from.qp, &[send]), Ok(1));
    }

    fn completion(&mut self, end: End, limit: Duration) -> Option<CompletionStatus> {
        let mut done = [WorkCompletion::default()];
        let poll = |fabric: &mut Fabric| fabric.verbs(end.host).poll_cq(end.cq, &mut done) == Ok(1);
        self.fabric.run_until(limit, poll).then(|| done[0].status())
    }

    /// Whether a byte gets from one end to the other within five seconds.
    fn carries(&mut self, from: End, to: End, byte: u8) -> bool {
        self.post(from, to, byte);
        let succeeds = |end| self.completion(end, ms(5000)) == Some(CompletionStatus::SUCCESS);
        let (are_done, mut got) = ([from, to].into_iter().all(succeeds), [0]);
        let verbs = self.fabric.verbs(to.host);
        verbs.read_region(to.region, usize::from(byte) % MESSAGES, &mut got).unwrap();
        are_done && got == [byte]
    }

    /// The CM messages sent so far: when, from where, and what.
    fn messages(&self) -> Vec<(Instant, PortId, Mad)> {
        let packets = self.packets.borrow();
        let mads =
            packets.iter().filter_map(|(time, from, packet)| Some((*time, *from, packet.mad()?)));
        mads.filter(|(.., mad)| mad.class() == Class::CONNECTION_MANAGEMENT).collect()
    }

    fn sent(&self, kind: AttributeId) -> Vec<(Instant, PortId, Mad)> {
        self.messages().into_iter().filter(|(.., mad)| mad.attribute_id() == kind).collect()
    }

    fn last(&self, kind: AttributeId) -> Mad {
        self.sent(kind).pop().expect("one was sent").2
    }

    /// Loses the next few messages of a kind that leave a port.
    fn lose(&mut self, port: PortId, kind: AttributeId, count: usize) {
        (0..count).for_each(|_| self.fabric.inject(port, Fault::Drop, next_of(kind)));
    }

    fn silence_manager(&mut self) {
        let manager = self.fabric.find("manager").unwrap();
        self.fabric.inject(manager, Fault::Drop, Aim::rate(1.0));
    }

    /// Has the stranger send a message, and gives what comes back within 10 ms.
    fn forge(&mut self, to: PortId, message: &Mad) -> Vec<Mad> {
        let (host, agent) = self.stranger;
        let options = SendOptions::to(Address::gsi(self.fabric.lid(to))).tid(TidPolicy::Keep);
        self.fabric.port(host).send(agent, message, options).unwrap();
        self.stranger_hears(ms(10))
    }

    fn stranger_hears(&mut self, pause: Duration) -> Vec<Mad> {
        let (host, agent) = self.stranger;
        self.fabric.run_for(pause);
        let received = |event| match event {
            Event::Received(received) => Some(*received.mad()),
            _ => None,
        };
        std::iter::from_fn(|| self.fabric.port(host).next_event(agent))
            .filter_map(received)
            .collect()
    }

    /// A sound REQ from the stranger to the passive host.
    fn strangers_req(&self, id: u32, qpn: u32) -> Mad {
        let (from, to, mut mad) = (self.stranger.0, self.passive, Mad::default());
        let path = *ReqPath::default()
            .set_local_lid(self.fabric.lid(from))
            .set_remote_lid(self.fabric.lid(to))
            .set_local_gid(self.fabric.gid(from, 0).unwrap())
            .set_remote_gid(self.fabric.gid(to, 0).unwrap())
            .set_subnet_local(true)
            .set_ack_timeout(14);
        Req::write(&mut mad, id.into())
            .set_local_id(id)
            .set_service(SERVICE)
            .set_node_guid(Guid::new(0x5757))
            .set_qpn(Qpn::new(qpn))
            .set_local_response_timeout(18)
            .set_max_retries(2)
            .set_pkey(PKey::DEFAULT)
            .set_mtu(Mtu::BYTES_1024)
            .set_primary(path);
        mad
    }

    /// Checks, once all is quiet, that only the listener is left.
    #[track_caller]
    fn assert_nothing_leaks(&mut self) {
        for (host, listeners) in [(self.active, 0), (self.passive, 1)] {
            self.kinds_after(host, Duration::from_secs(600));
            assert_eq!(self.cm(host).slots_in_use(), listeners);
            assert_eq!(self.cm(host).next_deadline(), None);
            for port in [host, second(host)] {
                assert_eq!(self.fabric.port(port).open_sends(), 0);
            }
        }
    }
}

type Move = fn(&Connection) -> Result<QpAttributes, CmError>;

fn is_message(packet: &Packet, kind: AttributeId) -> bool {
    let is_kind =
        |mad: Mad| (mad.class(), mad.attribute_id()) == (Class::CONNECTION_MANAGEMENT, kind);
    packet.mad().is_some_and(is_kind)
}

fn next_of(kind: AttributeId) -> Aim {
    Aim::matching(move |packet| is_message(packet, kind))
}

fn reasons(answers: &[Mad]) -> Vec<RejectReason> {
    answers.iter().map(|mad| Rej::of(mad).expect("it is a REJ").reason()).collect()
}

fn millis_between(earlier: Instant, later: Instant) -> u128 {
    later.since(earlier).as_millis()
}

#[test]
fn seeded_failures_lose_no_message_and_leave_no_slot() {
    (0..6).for_each(|seed| _ = storms::run(seed));
}

impl Drop for Rig {
    fn drop(&mut self) {
        for host in [self.active, self.passive] {
            let breaches = self.fabric.tavor(host).map(|card| card.breaches()).unwrap_or_default();
            assert!(breaches.is_empty() || std::thread::panicking(), "{breaches:?}");
        }
    }
}
