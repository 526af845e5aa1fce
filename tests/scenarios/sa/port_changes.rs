//! Which requests a change to the port touches, and which it leaves alone.

use hca_sim::conformance::{Rig, SimRig};
use mad_core::sa::SaEventKind::{Answered, Failed, InForce, Withdrawn};
use mad_core::{Instant, Limits, Port, PortConfig};

use super::*;

on_both_drivers!(
    detaching_a_port_ends_each_of_its_requests_once,
    a_reregistration_restarts_only_what_the_sa_is_to_hold,
    a_service_with_no_lease_is_not_sent_again_for_time_or_a_new_partition,
    a_port_with_no_room_for_long_messages_refuses_only_tables,
);

fn service(id: u64) -> ServiceRecord {
    ServiceRecord::new(ServiceId::new(id), "disk").unwrap()
}

fn detaching_a_port_ends_each_of_its_requests_once(driver: DriverKind) {
    let mut mock = MockSa::new(driver);
    let member = mock.sa().join(1, &Query::group(GROUP), JoinState::FULL_MEMBER).unwrap();
    mock.grant();
    let joined = mock.next();
    assert_eq!((joined.kind(), joined.port(), joined.is_last()), (InForce, 1, false));
    let query = mock.sa().get(1, &Query::path_to_lid(Lid::new(9))).unwrap();
    mock.only_request();

    mock.sa().detach(2);
    assert_eq!((mock.events_in(1), mock.sa().slots_in_use()), (vec![], 2));
    mock.sa().detach(1);
    for (id, failure) in [(member, SaFailure::Reset), (query, SaFailure::Cancelled)] {
        let event = mock.next();
        assert_eq!((event.id(), event.kind(), event.is_last()), (id, Failed(failure), true));
    }
    // The membership keeps its slot, to be left when the port is back.
    assert_eq!((mock.events_in(5000), mock.sa().slots_in_use()), (vec![], 1));
    assert_eq!(mock.sa().next_deadline(), None);
    let refused = mock.sa().subscribe(1, TrapNumber::ANY).unwrap_err();
    assert!(refused.to_string().starts_with("the SA client is not on port 1"), "{refused}");
    assert!(SaFailure::Reset.to_string().ends_with("join again"));
}

fn a_reregistration_restarts_only_what_the_sa_is_to_hold(driver: DriverKind) {
    let mut mock = MockSa::new(driver);
    let leaving = mock.sa().register_service(1, &service(1)).unwrap();
    mock.grant();
    mock.next();
    mock.sa().cancel(leaving).unwrap();
    let withdrawal = mock.only_request();
    let query = mock.sa().get(1, &Query::path_to_lid(Lid::new(9))).unwrap();
    let question = mock.only_request();
    mock.change_port(|info| info.set_client_reregister(true));
    mock.answer(&withdrawal, Status::OK);
    mock.answer(&question, Status::OK);
    assert_eq!(mock.events_in(1), [(leaving, Withdrawn), (query, Answered)]);

    let member = mock.sa().join(1, &Query::group(GROUP), JoinState::FULL_MEMBER).unwrap();
    mock.only_request();
    mock.change_port(|info| info.set_client_reregister(true));
    mock.grant();
    assert_eq!(mock.events_in(1), [(member, InForce)]);
}

fn a_service_with_no_lease_is_not_sent_again_for_time_or_a_new_partition(driver: DriverKind) {
    let mut mock = MockSa::new(driver);
    for lease in [0, u32::MAX] {
        mock.sa().register_service(1, service(lease.into()).set_lease(lease)).unwrap();
        mock.grant();
        assert_eq!(mock.next().kind(), InForce);
    }
    mock.set_pkeys(&[0xffff, 0x8005]);
    assert_eq!((mock.requests_in(1000).len(), mock.sa().next_deadline()), (0, None));
}

fn a_port_with_no_room_for_long_messages_refuses_only_tables(driver: DriverKind) {
    let host = &mut SimRig::new(driver);
    host.activate();
    for limits in [Limits::DEFAULT.with_long_bytes(0), Limits::DEFAULT.with_transfers(0)] {
        let (config, storage) = (PortConfig::new(1, limits), vec![0; limits.arena_len()]);
        let mut port = Port::open(Instant::ZERO, host.driver(), config, storage).unwrap();
        let (mut sa, nodes) = (SaClient::new([SaSlot::EMPTY]), Query::<NodeRecord>::all());
        sa.attach(&mut port).unwrap();
        assert_eq!(sa.get_table(1, &nodes), Err(SaError::NoRoomForTables));
        assert_ne!(sa.get(1, &nodes), Err(SaError::NoRoomForTables));
        port.close(host.driver(), |_, _| {});
    }
}
