//! A stack of its own, connected to itself, on a driver that can be made faulty.

use hca_sim::conformance::{Rig as _, SimRig};
use mad_core::cm::CmEventKind as Kind;
use mad_core::driver::*;
use mad_core::qp::{AttributeMask, QpState};
use mad_core::sa::{SaClient, SaSlot};
use mad_core::verbs::*;
use mad_core::{Limits, PortConfig, Route, Stack, StackPort};

use super::*;

pub(super) const BROKEN: DriverError = DriverError::Device("it broke");

pub(super) struct FaultyDriver {
    rig: SimRig,
    /// How often each move beyond INIT answers "again" first.
    delays: usize,
    asked: Vec<(Qp, QpAttributes)>,
    pub fails_to_rearm: Option<Qp>,
    /// A QP that migrates just before it is given its next alternate path.
    pub migrates: Option<Qp>,
    /// A QP and the state that it cannot be moved to.
    pub fails_to_enter: Option<(Qp, QpState)>,
    /// A QP whose moves beyond INIT never end.
    pub stuck: Option<Qp>,
    pub can_migrate: bool,
    event: Option<PortEvent>,
}

macro_rules! forward {
    ($inner:ident: $(fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty;)*) => {$(
        fn $name(&mut self, $($argument: $type),*) -> $output {
            self.$inner().$name($($argument),*)
        }
    )*};
}

type Done<T = ()> = Result<T, DriverError>;

impl FaultyDriver {
    /// The rig gives the port its LID behind the driver's back, so the event is made here.
    pub(super) fn activate(&mut self) -> Gid {
        self.event = Some(PortEvent::Active);
        self.rig.activate()
    }

    fn driver(&mut self) -> &mut dyn Driver {
        self.rig.driver()
    }

    fn inner(&mut self) -> &mut dyn Verbs {
        self.rig.driver().verbs().unwrap()
    }
}

impl Driver for FaultyDriver {
    forward! { driver:
        fn open_port(port: u8, depths: QueueDepths) -> Done<OpenedPort>;
        fn query_port(port: u8) -> Done<PortAttributes>;
        fn close_port(port: u8) -> ();
        fn modify_qp(qp: MadQp, attributes: &QpAttributes) -> Done;
        fn post_send(qp: MadQp, sends: &[SendRequest<'_>]) -> Done<usize>;
        fn post_recv(qp: MadQp, ids: &[WorkId]) -> Done<usize>;
        fn poll_cq(port: u8, batch: &mut Completions<'_>) -> Done;
        fn node_guid(port: u8) -> Done<Guid>;
        fn gid(port: u8, index: u8) -> Done<Option<Gid>>;
        fn pkey(port: u8, index: u16) -> Done<Option<PKey>>;
        fn modify_capabilities(port: u8, set: Capabilities, clear: Capabilities) -> Done;
    }

    fn poll_event(&mut self, _: u8) -> Option<DeviceEvent> {
        self.event.take().map(DeviceEvent::Port)
    }

    fn verbs(&mut self) -> Option<&mut dyn Verbs> {
        Some(self)
    }
}

impl Verbs for FaultyDriver {
    forward! { inner:
        fn alloc_pd() -> Done<Pd>;
        fn dealloc_pd(pd: Pd) -> Done;
        fn alloc_region(pd: Pd, len: usize, access: Access) -> Done<Region>;
        fn free_region(region: Region) -> Done;
        fn region_part(region: Region, offset: usize, len: usize) -> Done<&mut [u8]>;
        fn read_region(region: Region, offset: usize, into: &mut [u8]) -> Done;
        fn write_region(region: Region, offset: usize, from: &[u8]) -> Done;
        fn create_ah(pd: Pd, port: u8, route: &Route) -> Done<AddressHandle>;
        fn destroy_ah(handle: AddressHandle) -> Done;
        fn create_cq(entries: usize) -> Done<Cq>;
        fn destroy_cq(cq: Cq) -> Done;
        fn arm_cq(cq: Cq, notify: Notify) -> Done;
        fn poll_cq(cq: Cq, into: &mut [WorkCompletion]) -> Done<usize>;
        fn create_qp(config: &QpConfig) -> Done<Qp>;
        fn destroy_qp(qp: Qp) -> Done;
        fn query_qp(qp: Qp) -> Done<QpStatus>;
        fn post_send(qp: Qp, work: &[SendWork<'_>]) -> Done<usize>;
        fn post_recv(qp: Qp, work: &[ReceiveWork<'_>]) -> Done<usize>;
        fn attach_multicast(qp: Qp, group: Gid, lid: Lid) -> Done;
        fn detach_multicast(qp: Qp, group: Gid, lid: Lid) -> Done;
        fn probe(qp: Qp) -> Done;
        fn poll_event() -> Option<AsyncEvent>;
        fn claim_connection(qpn: mad_core::wire::Qpn) -> ();
        fn poll_connection_event() -> Option<AsyncEvent>;
    }

    fn limits(&self) -> DeviceLimits {
        DeviceLimits::new(1).with_max_mtu(Mtu::BYTES_1024).with_path_migration(self.can_migrate)
    }

    fn modify_qp(&mut self, qp: Qp, attributes: &QpAttributes) -> Done {
        let is_barred = |(barred, state)| barred == qp && attributes.state(state) == *attributes;
        if self.fails_to_enter.is_some_and(is_barred)
            || self.fails_to_rearm == Some(qp) && attributes.mask().bits() == 0x44000
        {
            return Err(BROKEN);
        }
        if self.migrates.take_if(|migrating| *migrating == qp).is_some() {
            let migrated = QpAttributes::new().migration_state(MigrationState::Migrated);
            self.inner().modify_qp(qp, &migrated)?;
        }
        if !attributes.mask().contains(AttributeMask::PORT) {
            if self.delays == usize::MAX || self.stuck == Some(qp) {
                return Err(DriverError::Again);
            }
            assert!(self.asked.iter().all(|asked| *asked == (qp, *attributes)));
            if self.asked.len() < self.delays {
                self.asked.push((qp, *attributes));
                return Err(DriverError::Again);
            }
            self.asked.clear();
        }
        self.inner().modify_qp(qp, attributes)
    }
}

type Ports = [StackPort<Vec<u8>>; 1];

pub(super) struct Host {
    pub stack: Stack<Vec<u8>, Ports, [SaSlot; 1], Vec<CmSlot>>,
    pub driver: FaultyDriver,
    pub now: Instant,
    pub path: PathRecord,
    pub listener: CmId,
}

impl Host {
    pub(super) fn new(kind: DriverKind, delays: usize) -> Self {
        Self::with_slots(kind, delays, 3)
    }

    pub(super) fn with_slots(kind: DriverKind, delays: usize, slots: usize) -> Self {
        let mut driver = FaultyDriver {
            rig: SimRig::new(kind),
            delays,
            asked: Vec::new(),
            fails_to_rearm: None,
            migrates: None,
            fails_to_enter: None,
            stuck: None,
            can_migrate: true,
            event: None,
        };
        let port =
            StackPort::new(PortConfig::new(1, Limits::SMALL.with_receives(8)), vec![0; 16_384]);
        let mut stack = Stack::new([port])
            .with_sa(SaClient::new([SaSlot::EMPTY]))
            .with_cm(Cm::new(vec![CmSlot::EMPTY; slots], 1));
        stack.open(Instant::ZERO, &mut driver).unwrap();
        let gid = driver.activate();
        stack.poll(Instant::ZERO, &mut driver, 16);
        let lid = driver.query_port(1).unwrap().lid();
        let mut path = *PathRecord::default().set_source_gid(gid).set_destination_gid(gid);
        path.set_source_lid(lid)
            .set_destination_lid(lid)
            .set_pkey(PKey::DEFAULT)
            .set_mtu(Mtu::BYTES_1024);
        let listener = stack.cm().listen(SERVICE).unwrap();
        Self { stack, driver, now: Instant::ZERO, path, listener }
    }

    pub(super) fn qp(&mut self) -> Qp {
        let (pd, cq) = (self.driver.alloc_pd().unwrap(), self.driver.create_cq(8).unwrap());
        self.driver.create_qp(&QpConfig::new(QpType::Rc, pd, cq)).unwrap()
    }

    /// The next event, with the state that its QP is in when it is told.
    pub(super) fn next(&mut self) -> (CmEvent, Option<QpState>) {
        self.try_next().expect("an event comes")
    }

    pub(super) fn try_next(&mut self) -> Option<(CmEvent, Option<QpState>)> {
        for _ in 0..200 {
            self.stack.poll(self.now, &mut self.driver, 16);
            assert!(self.driver.asked.is_empty() || self.stack.next_deadline().is_some());
            if let Some(event) = self.stack.cm().next_event() {
                let state = event.qp().map(|qp| self.driver.query_qp(qp).unwrap().state());
                return Some((event, state));
            }
            self.driver.rig.settle();
            self.now += ms(1);
        }
        None
    }

    /// The kinds of all events until it is quiet.
    pub(super) fn kinds(&mut self) -> Vec<Kind> {
        std::iter::from_fn(|| self.try_next()).map(|(event, _)| event.kind()).collect()
    }

    pub(super) fn connected(&mut self) -> (CmId, [Qp; 2]) {
        let qps = [self.qp(), self.qp()];
        let id =
            self.stack.cm().connect(&mut self.driver, qps[0], &Request::new(SERVICE, &self.path));
        let (request, _) = self.next();
        self.stack.cm().accept(&mut self.driver, request.id(), qps[1], &Parameters::new()).unwrap();
        for qp in qps {
            let (event, state) = self.next();
            assert_eq!(
                (event.kind(), event.qp(), state),
                (Kind::Established, Some(qp), Some(QpState::Rts))
            );
        }
        (id.unwrap(), qps)
    }
}
