//! Our SA client before a subnet manager. Each test runs with the built-in one, in virtual time,
//! and under the feature `interop` with Debian's OpenSM.

/// Makes a test of each function for each manager and each driver.
macro_rules! with_each_manager {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            fn built_in(driver: hca_sim::DriverKind) {
                super::$test(&mut crate::Site::built_in(driver));
            }
            stack_tests::on_both_drivers!(built_in);

            #[cfg(feature = "interop")]
            fn opensm(driver: hca_sim::DriverKind) {
                super::$test(&mut crate::Site::opensm(driver));
            }
            #[cfg(feature = "interop")]
            stack_tests::on_both_drivers!(opensm);
        }
    )*};
}

mod connections;
mod multicast;
#[cfg(feature = "interop")]
mod opensm;
mod requests;

use std::cell::{RefCell, RefMut};
use std::time::Duration;

use hca_sim::{DriverKind, Fabric, PortId};
use mad_core::sa::*;
use mad_core::wire::*;

/// A triangle of switches. The manager starts on `first`.
const FABRIC: &str = r#"
Hca 1 "first"
[1] "near"[1] 4xEDR
Hca 1 "second"
[1] "middle"[1] 4xFDR
Hca 2 "client"
[1] "near"[2] 4xQDR
[2] "near"[3] 4xQDR
Hca 2 "peer"
[1] "far"[1] 4xQDR
[2] "far"[2] 4xQDR
Switch 36 "near"
[35] "middle"[35] 4xEDR
[36] "far"[36] 1xQDR
Switch 36 "middle"
[4] "far"[4] 4xEDR
Switch 36 "far"
"#;

const SERVICE: ServiceId = ServiceId::new(0x1000_0000_0000_0042);
const GROUP: Gid = Gid::new(0xff12_0042_ffff_0000, Guid::new(0x42));
const QKEY: QKey = QKey::new(0x4242);
/// OpenSM's default, and the built-in manager's.
const SA_KEY: u64 = 1;

/// A fabric with its manager.
trait Subnet {
    fn fabric(&self) -> RefMut<'_, Fabric>;
    /// Lets time pass until `is_done`, and panics if that takes minutes.
    fn wait(&self, what: &str, is_done: &mut dyn FnMut() -> bool);
    /// Starts a manager on `second` that is to take over.
    fn hand_over(&mut self);
    /// Ends the manager that has handed over.
    fn end_first_manager(&mut self) {}
    /// Gives these ports other LIDs.
    fn renumber(&mut self, ports: [PortId; 4]);
}

impl Subnet for RefCell<Fabric> {
    fn fabric(&self) -> RefMut<'_, Fabric> {
        self.borrow_mut()
    }

    fn wait(&self, what: &str, is_done: &mut dyn FnMut() -> bool) {
        let end = self.fabric().now() + Duration::from_secs(150);
        while !is_done() {
            assert!(self.fabric().now() < end, "gave up waiting for {what}");
            self.fabric().run_for(Duration::from_millis(1));
        }
    }

    fn hand_over(&mut self) {
        let fabric = self.get_mut();
        fabric.stop_manager();
        fabric.bring_up_from(fabric.find("second").unwrap()).unwrap();
    }

    fn renumber(&mut self, ports: [PortId; 4]) {
        for (port, lid) in ports.into_iter().zip(100..) {
            self.get_mut().change_lid(port, Lid::new(lid)).unwrap();
        }
    }
}

struct Site {
    subnet: Box<dyn Subnet>,
    client: PortId,
    peer: PortId,
    driver: DriverKind,
}

fn fabric(driver: DriverKind) -> Fabric {
    let fabric = Fabric::new(FABRIC.parse().unwrap(), 1);
    let [client, peer] = ["client", "peer"].map(|name| fabric.find(name).unwrap());
    fabric.with_driver_on(client, driver).with_driver_on(peer, driver)
}

fn refused(status: Status) -> SaEventKind {
    SaEventKind::Failed(SaFailure::Refused(status))
}

impl Site {
    fn built_in(driver: DriverKind) -> Self {
        let mut fabric = fabric(driver);
        fabric.bring_up().unwrap();
        Self::on(RefCell::new(fabric), driver)
    }

    fn on(subnet: impl Subnet + 'static, driver: DriverKind) -> Self {
        let [client, peer] = ["client", "peer"].map(|name| subnet.fabric().find(name).unwrap());
        Self { subnet: Box::new(subnet), client, peer, driver }
    }

    fn fabric(&self) -> RefMut<'_, Fabric> {
        self.subnet.fabric()
    }

    fn find(&self, name: &str) -> PortId {
        self.fabric().find(name).unwrap()
    }

    fn gid(&self, port: PortId) -> Gid {
        self.fabric().gid(port, 0).unwrap()
    }

    fn lid(&self, port: PortId) -> Lid {
        self.fabric().lid(port)
    }

    fn wait_for<T>(&self, what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
        let mut found = None;
        self.subnet.wait(what, &mut || {
            found = probe();
            found.is_some()
        });
        found.unwrap()
    }

    fn pause(&self, time: Duration) {
        let end = self.fabric().now() + time;
        self.subnet.wait("time to pass", &mut || self.fabric().now() >= end);
    }

    fn await_active(&self, port: PortId) {
        let mut is_active = || self.fabric().port_info(port).state() == PortState::ACTIVE;
        self.subnet.wait("the port to be Active", &mut is_active);
    }

    /// Makes a call as soon as the port knows its subnet manager.
    fn ask(
        &self,
        host: PortId,
        call: impl Fn(&mut SaClient<Vec<SaSlot>>) -> Result<SaId, SaError>,
    ) -> SaId {
        self.wait_for("the port", || match call(self.fabric().sa(host)) {
            Err(SaError::NoSubnetManager(_)) => None,
            other => Some(other.unwrap()),
        })
    }

    fn next(&self, host: PortId) -> SaEvent {
        self.wait_for("an event", || self.fabric().sa(host).next_event())
    }

    #[track_caller]
    fn expect(&self, host: PortId, request: SaId, kind: SaEventKind) -> SaEvent {
        let event = self.next(host);
        assert_eq!((event.id(), event.kind()), (request, kind));
        event
    }

    #[track_caller]
    fn withdraw(&self, host: PortId, request: SaId) {
        self.fabric().sa(host).cancel(request).unwrap();
        self.expect(host, request, SaEventKind::Withdrawn);
    }

    fn get<R: Attribute + Copy>(&self, query: Query<R>) -> Result<R, SaEventKind> {
        self.ask(self.client, |sa| sa.get(1, &query.retries(100)));
        let event = self.next(self.client);
        event.record().ok_or(event.kind())
    }

    fn table<R: Attribute + Copy>(&self, host: PortId, query: Query<R>) -> Vec<R> {
        let asked = self.ask(host, |sa| sa.get_table(1, &query));
        let event = self.expect(host, asked, SaEventKind::Answered);
        event.table(self.fabric().port(host)).unwrap().collect()
    }

    /// A table as a trusted third host sees it.
    fn witness<R: Attribute + Copy>(&self, query: Query<R>) -> Vec<R> {
        let host = self.find("first");
        self.fabric().sa(host).set_sa_key(SA_KEY);
        self.table(host, query)
    }

    fn join(&self, host: PortId, state: JoinState) -> SaId {
        let group = Query::group(GROUP).keys(PKey::DEFAULT, QKEY).mtu(Mtu::BYTES_2048);
        self.ask(host, |sa| sa.join(1, &group.retries(100), state))
    }

    fn is_member(&self, host: PortId) -> bool {
        self.witness(Query::group(GROUP)).iter().any(|it| it.port_gid() == self.gid(host))
    }

    fn register(&self, host: PortId, lease: u32) -> SaId {
        let mut service = ServiceRecord::new(SERVICE, "our-echo").unwrap();
        service.set_lease(lease).data_mut()[0] = 0x5a;
        service.key_mut()[0] = 7;
        self.ask(host, |sa| sa.register_service(1, &service))
    }

    fn services(&self) -> Vec<ServiceRecord> {
        self.witness(Query::service_named("our-echo").unwrap())
    }

    fn subscribe(&self, number: TrapNumber) -> SaId {
        let subscription = self.ask(self.client, |sa| sa.subscribe(1, number));
        self.expect(self.client, subscription, SaEventKind::InForce);
        subscription
    }

    #[track_caller]
    fn notice(&self, subscription: SaId) -> Notice {
        self.expect(self.client, subscription, SaEventKind::Notice).notice().unwrap()
    }
}
