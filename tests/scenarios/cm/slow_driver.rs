//! A stack of its own on a driver whose `modify_qp` is slow or fails, connected to itself.

use hca_sim::conformance::{Rig as _, SimRig};
use mad_core::cm::CmEventKind as Kind;
use mad_core::driver::*;
use mad_core::qp::{AttributeMask, MigrationState, QpState};
use mad_core::sa::{Query, SaClient, SaError, SaSlot};
use mad_core::verbs::*;
use mad_core::wire::connection::AprStatus;
use mad_core::{Limits, PortConfig, Route, Stack, StackPort};

use super::*;

on_both_drivers!(
    a_slow_command_is_repeated_unchanged_and_nothing_is_told_before_it_ends,
    a_rearm_that_fails_refuses_the_lap_and_keeps_the_connection,
    a_stack_that_is_opened_again_keeps_its_listeners,
    a_reset_device_gives_no_new_qp_to_an_old_connection,
    a_command_that_never_ends_fails_its_connection,
);

const BROKEN: DriverError = DriverError::Device("it broke");

struct Awkward {
    rig: SimRig,
    /// How often each move beyond INIT answers "again" first.
    delays: usize,
    asked: Vec<(Qp, QpAttributes)>,
    fails_to_rearm: bool,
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

impl Awkward {
    /// The rig gives the port its LID behind the driver's back, so the event is made here.
    fn activate(&mut self) -> Gid {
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

impl Driver for Awkward {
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

impl Verbs for Awkward {
    forward! { inner:
        fn alloc_pd() -> Done<Pd>;
        fn dealloc_pd(pd: Pd) -> Done;
        fn alloc_region(pd: Pd, len: usize, access: Access) -> Done<Region>;
        fn free_region(region: Region) -> Done;
        fn region_bytes(region: Region) -> Done<&mut [u8]>;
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
        fn poll_event() -> Option<AsyncEvent>;
        fn poll_connection_event() -> Option<AsyncEvent>;
    }

    fn limits(&self) -> DeviceLimits {
        DeviceLimits::new(1).with_max_mtu(Mtu::BYTES_1024).with_path_migration(true)
    }

    fn modify_qp(&mut self, qp: Qp, attributes: &QpAttributes) -> Done {
        if self.fails_to_rearm && attributes.mask().bits() == 0x44000 {
            return Err(BROKEN);
        }
        if !attributes.mask().contains(AttributeMask::PORT) {
            if self.delays == usize::MAX {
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

struct Host {
    stack: Stack<Vec<u8>, Ports, [SaSlot; 1], [CmSlot; 3]>,
    driver: Awkward,
    now: Instant,
    path: PathRecord,
}

impl Host {
    fn new(kind: DriverKind, delays: usize) -> Self {
        let mut driver = Awkward {
            rig: SimRig::new(kind),
            delays,
            asked: Vec::new(),
            fails_to_rearm: false,
            event: None,
        };
        let port =
            StackPort::new(PortConfig::new(1, Limits::SMALL.with_receives(8)), vec![0; 16_384]);
        let mut stack = Stack::new([port])
            .with_sa(SaClient::new([SaSlot::EMPTY]))
            .with_cm(Cm::new([CmSlot::EMPTY; 3], 1));
        stack.open(Instant::ZERO, &mut driver).unwrap();
        let gid = driver.activate();
        stack.poll(Instant::ZERO, &mut driver, 16);
        let lid = driver.query_port(1).unwrap().lid();
        let mut path = *PathRecord::default().set_source_gid(gid).set_destination_gid(gid);
        path.set_source_lid(lid)
            .set_destination_lid(lid)
            .set_pkey(PKey::DEFAULT)
            .set_mtu(Mtu::BYTES_1024);
        stack.cm().listen(SERVICE).unwrap();
        Self { stack, driver, now: Instant::ZERO, path }
    }

    fn qp(&mut self) -> Qp {
        let (pd, cq) = (self.driver.alloc_pd().unwrap(), self.driver.create_cq(8).unwrap());
        self.driver.create_qp(&QpConfig::new(QpType::Rc, pd, cq)).unwrap()
    }

    /// The next event, with the state that its QP is in when it is told.
    fn next(&mut self) -> (CmEvent, Option<QpState>) {
        for _ in 0..200 {
            self.stack.poll(self.now, &mut self.driver, 16);
            assert!(self.driver.asked.is_empty() || self.stack.next_deadline().is_some());
            if let Some(event) = self.stack.cm().next_event() {
                let state = event.qp().map(|qp| self.driver.query_qp(qp).unwrap().state());
                return (event, state);
            }
            self.driver.rig.settle();
            self.now += ms(1);
        }
        panic!("no event came");
    }

    fn connected(&mut self) -> (CmId, [Qp; 2]) {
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

fn a_slow_command_is_repeated_unchanged_and_nothing_is_told_before_it_ends(kind: DriverKind) {
    let mut host = Host::new(kind, 3);
    let (id, _) = host.connected();
    host.stack.cm().disconnect(id).unwrap();
    let (event, state) = host.next();
    assert_eq!((event.kind(), state), (Kind::Disconnected, Some(QpState::Error)));
}

fn a_rearm_that_fails_refuses_the_lap_and_keeps_the_connection(kind: DriverKind) {
    let mut host = Host::new(kind, 0);
    let (id, qps) = host.connected();
    host.driver.fails_to_rearm = true;
    host.stack.cm().send_lap(&mut host.driver, id, &host.path, &[]).unwrap();
    for expected in [Kind::AlternateFailed(BROKEN), Kind::AlternateRefused(AprStatus::REJECTED)] {
        let (event, state) = host.next();
        assert_eq!((event.kind(), state), (expected, Some(QpState::Rts)));
        assert_eq!(host.stack.cm().connection(event.id()).unwrap().alternate_path(), None);
    }
    host.driver.fails_to_rearm = false;
    host.stack.cm().send_lap(&mut host.driver, id, &host.path, &[]).unwrap();
    assert_eq!([host.next().0.kind(), host.next().0.kind()], [Kind::AlternateLoaded; 2]);
    assert_eq!(
        qps.map(|qp| host.driver.query_qp(qp).unwrap().migration_state()),
        [MigrationState::Rearm; 2]
    );
}

fn a_stack_that_is_opened_again_keeps_its_listeners(kind: DriverKind) {
    let mut host = Host::new(kind, 0);
    host.stack.close(&mut host.driver, |_, _, event| panic!("{event:?} is a service's own"));
    assert_eq!(host.stack.next_deadline(), None);
    assert_eq!(
        host.stack.sa().get(1, &Query::path_to_lid(Lid::new(1))),
        Err(SaError::NotAttached(1))
    );
    host.stack.open(host.now, &mut host.driver).unwrap();
    host.driver.activate();
    host.stack.poll(host.now, &mut host.driver, 16);
    host.connected();
}

fn a_reset_device_gives_no_new_qp_to_an_old_connection(kind: DriverKind) {
    let mut host = Host::new(kind, 0);
    let (old, _) = host.connected();
    host.stack.close(&mut host.driver, |_, _, _| {});
    host.driver = {
        let mut other = Host::new(kind, 0);
        other.stack.close(&mut other.driver, |_, _, _| {});
        other.driver
    };
    host.stack.open(host.now, &mut host.driver).unwrap();
    host.driver.activate();
    let fresh = host.qp();
    let init =
        QpAttributes::new().state(QpState::Init).port(1).pkey_index(0).access(Access::REMOTE_WRITE);
    Verbs::modify_qp(&mut host.driver, fresh, &init).unwrap();
    assert_eq!(host.stack.cm().disconnect(old), Err(CmError::Stale));
    host.stack.poll(host.now, &mut host.driver, 16);
    assert_eq!(host.driver.query_qp(fresh).unwrap().state(), QpState::Init);
}

fn a_command_that_never_ends_fails_its_connection(kind: DriverKind) {
    let mut host = Host::new(kind, usize::MAX);
    let qps = [host.qp(), host.qp()];
    host.stack.cm().connect(&mut host.driver, qps[0], &Request::new(SERVICE, &host.path)).unwrap();
    let id = host.next().0.id();
    host.stack.cm().accept(&mut host.driver, id, qps[1], &Parameters::new()).unwrap();
    let start = host.now;
    let event = loop {
        host.stack.poll(host.now, &mut host.driver, 16);
        match host.stack.cm().next_event() {
            Some(event) => break event,
            None => host.now = host.stack.cm().next_deadline().unwrap(),
        }
    };
    assert_eq!((event.id(), event.kind()), (id, Kind::Failed(DriverError::Again)));
    assert_eq!(host.now.since(start).as_secs(), 20, "RTR, and then ERR");
}
