//! Which reports reach a subscriber.

use mad_core::{SendOptions, TidPolicy};

use super::*;

on_both_drivers!(
    only_the_sas_reports_are_believed,
    interleaved_repeats_are_told_once,
    a_late_report_does_not_undo_a_newer_one,
    a_new_sm_may_use_the_old_ones_last_tid,
    the_sa_never_has_two_subscriptions_to_one_notice,
);

const UP: u16 = 64;
const DOWN: u16 = 65;

impl MockSa {
    pub(super) fn report(&mut self, tid: u64, number: u16, guid: u64) {
        let mut notice =
            *Notice::default().set_generic(true).set_trap_number(TrapNumber::new(number));
        notice.details_mut()[6..22].copy_from_slice(&Gid::new(0, Guid::new(guid)).octets());
        let mut report =
            Mad::new(Class::SUBNET_ADMINISTRATION, 2, Method::REPORT, AttributeId::NOTICE);
        report.as_bytes_mut()[56..120].copy_from_slice(notice.as_bytes());
        let options = SendOptions::to(Address::gsi(self.fabric.lid(self.client)));
        self.send(report.set_tid(tid), options.tid(TidPolicy::Keep));
    }

    /// The number and the GUID of each notice that is told, when these are reported in turn.
    fn told_of(&mut self, reports: impl IntoIterator<Item = (u64, u16, u64)>) -> Vec<(u16, u64)> {
        let mut told = Vec::new();
        for (tid, number, guid) in reports {
            self.report(tid, number, guid);
            self.requests_in(1);
            let notices = std::iter::from_fn(|| self.sa().next_event()?.notice());
            told.extend(notices.map(|it| (it.trap_number().get(), it.gid().unwrap().guid().get())));
        }
        told
    }
}

fn subscriber(driver: DriverKind) -> MockSa {
    let mut mock = MockSa::new(driver);
    mock.subscribed(TrapNumber::ANY);
    mock
}

fn only_the_sas_reports_are_believed(driver: DriverKind) {
    let mut mock = subscriber(driver);
    mock.serving = 1;
    assert_eq!(mock.told_of([(1, DOWN, 7)]), []);
    mock.serving = 0;
    assert_eq!(mock.told_of([(1, DOWN, 7)]), [(DOWN, 7)]);
}

fn interleaved_repeats_are_told_once(driver: DriverKind) {
    let mut mock = subscriber(driver);
    assert_eq!(mock.told_of([(1, DOWN, 7), (2, UP, 7), (1, DOWN, 7)]), [(DOWN, 7), (UP, 7)]);

    // A spine's worth of ports goes, and every report comes again.
    let burst = || (0..648).map(|index| (100 + index, DOWN, 100 + index));
    assert_eq!(mock.told_of(burst().chain(burst())).len(), 648);
}

fn a_late_report_does_not_undo_a_newer_one(driver: DriverKind) {
    let mut mock = subscriber(driver);
    // The first transmissions of 1 and 2 are lost.
    assert_eq!(mock.told_of([(3, UP, 7), (1, DOWN, 7), (2, DOWN, 8)]), [(UP, 7), (DOWN, 8)]);
}

fn a_new_sm_may_use_the_old_ones_last_tid(driver: DriverKind) {
    let mut mock = subscriber(driver);
    assert_eq!(mock.told_of([(1, UP, 7)]), [(UP, 7)]);
    mock.move_manager_to(1);
    mock.grant_all();
    mock.events_in(1);
    assert_eq!(mock.told_of([(1, DOWN, 7)]), [(DOWN, 7)]);
}

/// OpenSM sends a report for each subscription that covers a notice, each with a TID of its own.
fn the_sa_never_has_two_subscriptions_to_one_notice(driver: DriverKind) {
    use mad_core::cm::{Parameters, Request};
    use mad_core::{qp::QpType, verbs::QpConfig};

    let mut mock = MockSa::new(driver);
    let (host, service) = (mock.client, ServiceId::new(1));
    let (gid, lid) = (mock.fabric.gid(host, 0).unwrap(), mock.fabric.lid(host));
    let mut path = *PathRecord::default().set_source_gid(gid).set_destination_gid(gid);
    path.set_source_lid(lid).set_destination_lid(lid);
    path.set_pkey(PKey::DEFAULT).set_mtu(Mtu::BYTES_1024);
    let verbs = mock.fabric.verbs(host);
    let config = QpConfig::new(QpType::Rc, verbs.alloc_pd().unwrap(), verbs.create_cq(4).unwrap());
    let qps = [(); 2].map(|()| verbs.create_qp(&config).unwrap());
    let (cm, driver) = mock.fabric.cm_and_driver(host);
    cm.listen(service).unwrap();
    cm.connect(driver, qps[0], &Request::new(service, &path).protected()).unwrap();
    let id = mock.fabric.next_cm_event(host, ms(10)).unwrap().id();
    let (cm, driver) = mock.fabric.cm_and_driver(host);
    cm.accept(driver, id, qps[1], &Parameters::new()).unwrap();

    let mut held = std::collections::BTreeSet::new();
    let mut serve = |mock: &mut MockSa| {
        for _ in 0..20 {
            for asked in mock.requests_in(1).iter().filter(|it| it.mad.method() == Method::SET) {
                let info: InformInfo = asked.mad.attribute();
                let number = info.trap_number().get();
                _ = if info.subscribes() { held.insert(number) } else { held.remove(&number) };
                assert!(held.len() == 1 || !held.contains(&TrapNumber::ANY.get()), "{held:?}");
                mock.answer(asked, Status::OK);
            }
        }
        Vec::from_iter(held.clone())
    };
    assert_eq!(serve(&mut mock), [UP, DOWN]);
    let any = mock.sa().subscribe(1, TrapNumber::ANY).unwrap();
    assert_eq!(serve(&mut mock), [TrapNumber::ANY.get()]);
    mock.sa().cancel(any).unwrap();
    assert_eq!(serve(&mut mock), [UP, DOWN]);
}
