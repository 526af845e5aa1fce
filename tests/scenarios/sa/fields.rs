//! Which fields a request names, and which tell two requests apart.

use mad_core::sa::SaEventKind::{Failed, InForce};

use super::*;

on_both_drivers!(
    a_request_names_the_fields_that_it_was_given,
    each_named_field_of_a_second_member_must_fit_the_group,
    services_that_differ_in_id_partition_or_gid_are_held_side_by_side,
);

// The masks' bits are those of Linux's ib_sa.h.
fn a_request_names_the_fields_that_it_was_given(driver: DriverKind) {
    let mut mock = MockSa::new(driver);
    let group = Query::group(GROUP).keys(PKey::DEFAULT, QKey::new(7)).mtu(Mtu::BYTES_1024);
    mock.sa().join(1, &group, JoinState::FULL_MEMBER).unwrap();
    assert_eq!(mock.grant().mask(), 0x1_30f7);
    mock.sa().join(1, &Query::all(), JoinState::FULL_MEMBER).unwrap();
    assert_eq!(mock.grant().mask(), 0x1_0003);
    mock.sa().get(1, &Query::service_named("disk").unwrap()).unwrap();
    let asked = mock.grant();
    assert_eq!((asked.mask(), asked.mad.attribute::<ServiceRecord>().name()), (0x40, &b"disk"[..]));
}

fn each_named_field_of_a_second_member_must_fit_the_group(driver: DriverKind) {
    let mut mock = MockSa::new(driver);
    let group = *McMemberRecord::default().set_group(GROUP).set_packet_life(5);
    mock.sa().join(1, &Query::new(group, 1), JoinState::FULL_MEMBER).unwrap();
    mock.grant();
    mock.next();
    type Edit = fn(&mut McMemberRecord) -> &mut McMemberRecord;
    let edits: [(u64, Edit); 9] = [
        (1 << 2, |it| it.set_qkey(QKey::new(1))),
        (1 << 3, |it| it.set_lid(Lid::new(0xc001))),
        (1 << 6, |it| it.set_traffic_class(1)),
        (1 << 7, |it| it.set_pkey(PKey::new(1))),
        (3 << 10, |it| it.set_packet_life_selector(Selector::GREATER_THAN).set_packet_life(5)),
        (1 << 12, |it| it.set_service_level(1)),
        (1 << 13, |it| it.set_flow_label(1)),
        (1 << 14, |it| it.set_hop_limit(1)),
        (1 << 15, |it| it.set_scope(1)),
    ];
    let fitting = *group.clone().set_packet_life_selector(Selector::EXACTLY);
    for (bits, edit) in edits {
        let mut outcome = |record, mask| {
            mock.sa().join(1, &Query::new(record, mask), JoinState::FULL_MEMBER).unwrap();
            mock.next().kind()
        };
        let edited = *edit(&mut fitting.clone());
        assert_eq!(outcome(fitting, bits), InForce, "{bits:#x}");
        assert_eq!(outcome(edited, bits), Failed(SaFailure::Conflict), "{bits:#x}");
        // A selector counts only with its value, and a value only with its selector.
        for half in [bits & bits << 1, bits & bits >> 1] {
            assert_eq!(outcome(edited, half), InForce, "{half:#x} of {bits:#x}");
        }
    }
}

fn services_that_differ_in_id_partition_or_gid_are_held_side_by_side(driver: DriverKind) {
    let mut mock = MockSa::new(driver);
    let service = ServiceRecord::new(ServiceId::new(1), "disk").unwrap();
    for record in [
        service,
        *service.clone().set_service(ServiceId::new(2)),
        *service.clone().set_pkey(PKey::new(0x8005)),
        *service.clone().set_gid(Gid::new(1, Guid::new(2))),
    ] {
        mock.sa().register_service(1, &record).unwrap();
        assert_eq!(mock.sa().register_service(1, &record), Err(SaError::AlreadyHeld));
    }
}
