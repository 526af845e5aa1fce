//! Alternate paths, LAP and APR, and migration.

use mad_core::cm::CmEventKind as Kind;
use mad_core::qp::MigrationState::{Armed, Migrated, Rearm};
use mad_core::qp::{AlternatePath, QpState, rc};
use mad_core::verbs::AsyncEvent;
use mad_core::wire::connection::{Apr, AprStatus, Failover, Lap, Mra, Rep};

use super::*;

on_both_drivers!(
    an_alternate_path_in_the_req_does_not_leave_the_qp_migrated,
    rearming_after_an_apr_is_not_einval,
    a_lap_straight_after_the_rtu_is_not_einval,
    connecting_two_qps_takes_no_hand_built_attributes,
    a_refused_call_for_a_lap_names_its_cause,
    a_repeated_lap_draws_what_the_first_did,
    a_refused_or_unanswered_lap_changes_nothing,
    an_unusable_lap_gets_a_refusing_apr,
    a_late_lap_or_apr_does_not_undo_a_newer_one,
    a_peer_may_give_two_laps_one_tid,
    a_dead_link_migrates_both_ends_and_later_messages_follow,
    a_qp_migrates_on_request_once_it_is_armed,
    a_migration_counts_while_a_lap_is_open,
    an_idle_peer_learns_of_a_migration_from_the_lap,
    a_dreq_finds_a_peer_that_has_migrated_in_silence,
    a_qp_that_is_not_armed_fails_with_its_path,
    a_peer_on_another_path_than_the_alternate_is_not_followed,
    an_unsuitable_alternate_is_refused_before_sending,
    a_declined_alternate_arms_nothing,
    uc_arms_with_no_traffic_and_migrates_on_request,
);

impl Rig {
    pub(super) fn migration(&mut self, link: Link) -> [(MigrationState, u8); 2] {
        [link.a, link.p].map(|end| self.status(end)).map(|qp| (qp.migration_state(), qp.port()))
    }

    pub(super) fn migrate(&mut self, host: PortId, id: CmId) -> Result<(), CmError> {
        let (cm, driver) = self.fabric.cm_and_driver(host);
        cm.migrate(driver, id)
    }

    fn armed(&mut self) -> Link {
        let (primary, spare) = (self.primary, self.spare);
        let link = self.managed(&Request::new(SERVICE, &primary).alternate(&spare));
        assert!(self.carries(link.a, link.p, 1));
        link
    }
}

fn an_alternate_path_in_the_req_does_not_leave_the_qp_migrated(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let (primary, spare) = (rig.primary, rig.spare);
    let request = Request::new(SERVICE, &primary).alternate(&spare);
    let link @ Link { a, p, a_id, p_id } = rig.requested(&request);
    let proposed = *rig.connection(p.host, p_id).proposed_path().unwrap();
    assert_eq!(
        (proposed.source_gid(), proposed.source_lid(), proposed.destination_lid()),
        (spare.destination_gid(), spare.destination_lid(), spare.source_lid())
    );
    rig.send_rep(p, p_id, &Parameters::new()).unwrap();
    rig.expect(a.host, Kind::Reply);
    for (end, id) in [(a, a_id), (p, p_id)] {
        let masks =
            rig.advance(end, id, &[Connection::init_attributes, Connection::rtr_attributes]);
        assert_eq!((masks, rig.status(end).migration_state()), (vec![0x39, 0x12d181], Migrated));
        assert_eq!(rig.advance(end, id, &[Connection::rts_attributes]), [0x52e01]);
    }
    assert_eq!(rig.migration(link), [(Rearm, 1); 2]);
    assert!(rig.carries(a, p, 1));
    assert_eq!(rig.migration(link), [(Armed, 1); 2]);
    rig.expect(p.host, Kind::TimedOut);
    rig.cm(a.host).destroy(a_id).unwrap();

    let link = rig.armed();
    assert_eq!(rig.migration(link), [(Armed, 1); 2]);
}

fn rearming_after_an_apr_is_not_einval(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let (primary, spare) = (rig.primary, rig.spare);
    let link @ Link { a, p, a_id, p_id } = rig.established(&Request::new(SERVICE, &primary));
    assert_eq!(rig.connection(a.host, a_id).rearm_attributes(), Err(CmError::NoAlternatePath));
    rig.send_lap(a.host, a_id, &spare).unwrap();
    rig.expect(p.host, Kind::AlternateProposed);
    rig.cm(p.host).send_apr(p_id, AprStatus::LOADED, &[]).unwrap();
    rig.expect(a.host, Kind::AlternateLoaded);
    assert_eq!(rig.migration(link), [(Migrated, 1); 2], "the messages alone touch no QP");

    let mistake = rig.connection(a.host, a_id).rts_attributes().unwrap();
    assert_eq!(
        rig.fabric.verbs(a.host).modify_qp(a.qp, &mistake).unwrap_err().to_string(),
        "RC RTS->RTS forbids TIMEOUT | RETRY_CNT | RNR_RETRY | MAX_QP_RD_ATOMIC | SQ_PSN; \
         TIMEOUT is allowed in RTR->RTS, SQD->SQD; RETRY_CNT is allowed in RTR->RTS, SQD->SQD; \
         RNR_RETRY is allowed in RTR->RTS, SQD->SQD; MAX_QP_RD_ATOMIC is allowed in RTR->RTS, \
         SQD->SQD; SQ_PSN is allowed in RTR->RTS"
    );
    for (end, id) in [(a, a_id), (p, p_id)] {
        assert_eq!(rig.advance(end, id, &[Connection::rearm_attributes]), [0x44000]);
    }
    assert!(rig.carries(a, p, 1));
    assert_eq!(rig.migration(link), [(Armed, 1); 2]);

    // The CM hears of the migration of a QP that it does not move, too.
    rig.fabric.link_down(a.host);
    assert!(rig.carries(a, p, 2));
    for (end, id) in [(a, a_id), (p, p_id)] {
        rig.expect(end.host, Kind::Migrated);
        assert_eq!(rig.connection(end.host, id).port(), 2);
        assert_eq!(rig.cm(end.host).notify_migrated(id), Err(CmError::NoAlternatePath));
    }
}

fn a_lap_straight_after_the_rtu_is_not_einval(driver: DriverKind) {
    for is_rtu_overtaken in [false, true] {
        let mut rig = Rig::new(driver);
        let (primary, spare) = (rig.primary, rig.spare);
        let Link { a, p, a_id, p_id } = rig.replied(&Request::new(SERVICE, &primary));
        if is_rtu_overtaken {
            rig.fabric.inject(a.host, Fault::Reorder, next_of(AttributeId::CM_RTU));
        }
        rig.cm(a.host).send_rtu(a_id, &[]).unwrap();
        rig.send_lap(a.host, a_id, &spare).unwrap();
        rig.expect(p.host, Kind::Established);
        if is_rtu_overtaken {
            assert_eq!(rig.connection(p.host, p_id).proposed_path(), None);
        }
        rig.expect(p.host, Kind::AlternateProposed);
        rig.cm(p.host).send_apr(p_id, AprStatus::LOADED, &[]).unwrap();
        rig.expect(a.host, Kind::AlternateLoaded);
        assert_eq!(rig.sent(AttributeId::CM_LAP).len(), 1 + usize::from(is_rtu_overtaken));
    }
}

fn connecting_two_qps_takes_no_hand_built_attributes(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let (path, (a, p)) = (rig.primary, rig.ends(QpType::Rc));
    let (cm, driver) = rig.fabric.cm_and_driver(a.host);
    cm.connect(driver, a.qp, &Request::new(SERVICE, &path)).unwrap();
    let request = rig.expect(p.host, Kind::Request);
    let (cm, driver) = rig.fabric.cm_and_driver(p.host);
    cm.accept(driver, request.id(), p.qp, &Parameters::new()).unwrap();
    rig.expect(a.host, Kind::Established);
    assert!(rig.carries(a, p, 1) && rig.carries(p, a, 2));
}

fn a_refused_call_for_a_lap_names_its_cause(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let (primary, spare) = (rig.primary, rig.spare);
    let Link { a, p, a_id, p_id } = rig.replied(&Request::new(SERVICE, &primary));
    assert_eq!(
        rig.send_lap(a.host, a_id, &spare).unwrap_err().to_string(),
        "a LAP needs an established connection, and this is REP_RCVD"
    );
    rig.cm(a.host).send_rtu(a_id, &[]).unwrap();
    rig.expect(p.host, Kind::Established);
    let back = rig.fabric.path(second(p.host), second(a.host)).unwrap();
    assert_eq!(
        rig.send_lap(p.host, p_id, &back).unwrap_err().to_string(),
        "only the active side, which sent the REQ, may send a LAP; this is the passive side"
    );
    assert_eq!(
        rig.send_lap(a.host, a_id, &back),
        Err(CmError::AlternatePath(PathError::UnknownGid))
    );
    assert_eq!(rig.connection(a.host, a_id).proposed_path(), None);

    rig.send_lap(a.host, a_id, &spare).unwrap();
    let second_lap = rig.send_lap(a.host, a_id, &primary).unwrap_err();
    assert_eq!((second_lap, second_lap.errno()), (CmError::LapOpen, mad_core::Errno::EINVAL));
    assert_eq!(rig.connection(a.host, a_id).proposed_path(), Some(&spare));
}

fn a_repeated_lap_draws_what_the_first_did(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let (primary, spare) = (rig.primary, rig.spare);
    let Link { a, p, a_id, p_id } = rig.established(&Request::new(SERVICE, &primary));
    rig.send_lap(a.host, a_id, &spare).unwrap();
    assert_eq!(rig.kinds_after(p.host, ms(5000)), [Kind::AlternateProposed]);
    assert_eq!((rig.sent(AttributeId::CM_LAP).len(), rig.sent(AttributeId::CM_MRA).len()), (2, 0));

    rig.lose(p.host, AttributeId::CM_MRA, 1);
    rig.cm(p.host).send_mra(p_id, 22, &[]).unwrap();
    let event = rig.expect(a.host, Kind::Delayed);
    assert_eq!(Mra::of(event.message().unwrap()).unwrap().subject().get(), 2);

    rig.lose(p.host, AttributeId::CM_APR, 1);
    rig.cm(p.host).send_apr(p_id, AprStatus::LOADED, b"yes").unwrap();
    assert!(rig.expect(a.host, Kind::AlternateLoaded).private_data().starts_with(b"yes"));
    assert_eq!(rig.kinds_after(p.host, ms(1)), []);

    let apr = rig.last(AttributeId::CM_APR);
    rig.forge(a.host, &apr);
    assert_eq!(rig.kinds_after(a.host, ms(1)), [], "an APR counts only while a LAP is open");
}

fn a_refused_or_unanswered_lap_changes_nothing(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let (primary, spare) = (rig.primary, rig.spare);
    let request = Request::new(SERVICE, &primary).alternate(&spare).max_retries(1);
    let Link { a, p, a_id, p_id } = rig.established(&request);
    let crossed = rig.fabric.path(a.host, second(p.host)).unwrap();
    for status in (1..=13).map(AprStatus::new) {
        rig.send_lap(a.host, a_id, &crossed).unwrap();
        rig.expect(p.host, Kind::AlternateProposed);
        rig.cm(p.host).send_apr(p_id, status, &[]).unwrap();
        rig.expect(a.host, Kind::AlternateRefused(status));
    }
    rig.lose(a.host, AttributeId::CM_LAP, 2);
    rig.send_lap(a.host, a_id, &crossed).unwrap();
    assert!(!rig.expect(a.host, Kind::AlternateTimedOut).is_last());

    assert_eq!(rig.connection(a.host, a_id).alternate_path(), Some(&spare));
    let at_peer = rig.connection(p.host, p_id).alternate_path().unwrap();
    assert_eq!(at_peer.destination_lid(), spare.source_lid());
    assert!(rig.carries(a, p, 1));
    assert_eq!(rig.send_lap(a.host, a_id, &crossed), Ok(()));
}

fn an_unusable_lap_gets_a_refusing_apr(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let (primary, spare) = (rig.primary, rig.spare);
    let link = rig.managed(&Request::new(SERVICE, &primary).max_retries(0));
    rig.lose(link.a.host, AttributeId::CM_LAP, 1);
    rig.send_lap(link.a.host, link.a_id, &spare).unwrap();
    rig.expect(link.a.host, Kind::AlternateTimedOut);
    let sound = rig.last(AttributeId::CM_LAP);
    let (own, peers) = Lap::of(&sound).map(|lap| (lap.local_id(), lap.remote_id())).unwrap();

    type Edit<'a> = &'a dyn Fn(&mut Lap<&mut Mad>);
    let cases: [(PortId, AprStatus, Edit<'_>); 5] = [
        (link.p.host, AprStatus::INVALID_ID, &|lap| _ = lap.set_local_id(1)),
        (link.p.host, AprStatus::INVALID_QPN, &|lap| _ = lap.set_remote_qpn(Qpn::new(3))),
        (link.p.host, AprStatus::INVALID_LID, &|lap| _ = lap.set_remote_lid(Lid::new(900))),
        (link.p.host, AprStatus::INVALID_GID, &|lap| _ = lap.set_remote_gid(spare.source_gid())),
        (link.a.host, AprStatus::REJECTED, &|lap| _ = lap.set_local_id(peers).set_remote_id(own)),
    ];
    for (to, status, edit) in cases {
        let mut lap = sound;
        edit(&mut Lap::of(&mut lap).unwrap());
        assert_eq!(Apr::of(&rig.forge(to, &lap)[0]).unwrap().status(), status);
        assert_eq!(rig.kinds_after(to, ms(1)), []);
    }
    assert_eq!(rig.migration(link), [(Migrated, 1); 2]);
}

fn a_late_lap_or_apr_does_not_undo_a_newer_one(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let (primary, spare) = (rig.primary, rig.spare);
    let Link { a, p, a_id, p_id } = rig.managed(&Request::new(SERVICE, &primary));
    rig.send_lap(a.host, a_id, &spare).unwrap();
    rig.expect(a.host, Kind::AlternateLoaded);
    let (old_lap, old_apr) = (rig.last(AttributeId::CM_LAP), rig.last(AttributeId::CM_APR));

    let crossed = rig.fabric.path(a.host, second(p.host)).unwrap();
    rig.lose(a.host, AttributeId::CM_LAP, 1);
    rig.send_lap(a.host, a_id, &crossed).unwrap();
    rig.forge(a.host, &old_apr);
    assert_eq!(rig.kinds_after(a.host, ms(1)), []);
    rig.expect(a.host, Kind::AlternateLoaded);

    assert_eq!(rig.forge(p.host, &old_lap), []);
    let at_peer = rig.connection(p.host, p_id).alternate_path().unwrap();
    assert_eq!(at_peer.destination_lid(), crossed.source_lid());
}

fn a_peer_may_give_two_laps_one_tid(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let (primary, spare) = (rig.primary, rig.spare);
    let Link { a, p, a_id, .. } = rig.established(&Request::new(SERVICE, &primary));
    rig.send_lap(a.host, a_id, &spare).unwrap();
    let id = rig.expect(p.host, Kind::AlternateProposed).id();
    rig.cm(p.host).send_apr(id, AprStatus::LOADED, &[]).unwrap();
    let mut lap = rig.last(AttributeId::CM_LAP);
    Lap::of(&mut lap).unwrap().set_service_level(5);
    rig.forge(p.host, &lap);
    rig.expect(p.host, Kind::AlternateProposed);
}

fn a_dead_link_migrates_both_ends_and_later_messages_follow(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let link @ Link { a, p, a_id, .. } = rig.armed();
    let primary = rig.primary;
    rig.fabric.link_down(p.host);
    assert!(rig.carries(a, p, 2));
    assert_eq!(rig.migration(link), [(Migrated, 2); 2]);
    for end in [a, p] {
        assert_eq!(rig.kinds_after(end.host, ms(1)), [Kind::Migrated]);
        assert_eq!(rig.fabric.verbs(end.host).poll_event(), None);
    }
    assert_eq!(rig.connection(a.host, a_id).alternate_path(), None);
    assert_eq!(rig.migrate(a.host, a_id), Err(CmError::NoAlternatePath));

    rig.fabric.link_up(p.host);
    rig.fabric.run_for(ms(100));
    rig.send_lap(a.host, a_id, &primary).unwrap();
    [a, p].iter().for_each(|end| _ = rig.expect(end.host, Kind::AlternateLoaded));
    assert_eq!(rig.sent(AttributeId::CM_LAP)[0].1, second(a.host));
    assert!(rig.carries(a, p, 3));
    assert_eq!(rig.migration(link), [(Armed, 2); 2]);

    rig.fabric.link_down(second(a.host));
    assert!(rig.carries(p, a, 4));
    assert_eq!(rig.migration(link), [(Migrated, 1); 2]);
    rig.cm(p.host).disconnect(link.p_id).unwrap();
    assert_eq!(rig.kinds_after(a.host, ms(1)), [Kind::Migrated, Kind::Disconnected]);
    assert_eq!(rig.sent(AttributeId::CM_DREQ)[0].1, p.host);
}

fn a_qp_migrates_on_request_once_it_is_armed(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let (primary, spare) = (rig.primary, rig.spare);
    let unarmed = rig.never_armed(&Request::new(SERVICE, &primary).alternate(&spare));
    assert_eq!(rig.migrate(unarmed.a.host, unarmed.a_id), Err(CmError::NotArmed));

    let link @ Link { a, p, p_id, .. } = rig.armed();
    rig.migrate(p.host, p_id).unwrap();
    for end in [p, a] {
        assert_eq!(rig.kinds_after(end.host, ms(1)), [Kind::Migrated]);
    }
    assert_eq!(rig.migration(link), [(Migrated, 2); 2]);
    assert!(rig.carries(p, a, 2));
}

fn a_migration_counts_while_a_lap_is_open(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let link @ Link { a, p, a_id, .. } = rig.armed();
    let crossed = rig.fabric.path(a.host, second(p.host)).unwrap();
    rig.fabric.link_down(p.host);
    rig.send_lap(a.host, a_id, &crossed).unwrap();
    assert!(rig.carries(a, p, 2));
    assert_eq!(rig.kinds_after(a.host, ms(5000)), [Kind::Migrated, Kind::AlternateLoaded]);
    assert!(rig.carries(a, p, 3));
    assert_eq!(rig.migration(link), [(Armed, 2); 2]);
}

fn an_idle_peer_learns_of_a_migration_from_the_lap(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let link @ Link { a, p, a_id, .. } = rig.armed();
    let primary = rig.primary;
    rig.migrate_in_silence(a);
    rig.send_lap(a.host, a_id, &primary).unwrap();
    for end in [a, p] {
        assert_eq!(rig.kinds_after(end.host, ms(5000)), [Kind::Migrated, Kind::AlternateLoaded]);
    }
    assert!(rig.carries(p, a, 2));
    assert_eq!(rig.migration(link), [(Armed, 2); 2]);
}

fn a_dreq_finds_a_peer_that_has_migrated_in_silence(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let Link { a, p, p_id, .. } = rig.armed();
    rig.fabric.link_down(a.host);
    rig.migrate_in_silence(a);
    rig.cm(p.host).disconnect(p_id).unwrap();
    rig.expect(p.host, Kind::Disconnected);
    let ports: Vec<_> =
        rig.sent(AttributeId::CM_DREQ).iter().map(|(_, from, _)| from.number()).collect();
    assert_eq!(ports, [1, 2]);
}

fn a_qp_that_is_not_armed_fails_with_its_path(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let (primary, spare) = (rig.primary, rig.spare);
    let Link { a, p, .. } = rig.never_armed(&Request::new(SERVICE, &primary).alternate(&spare));
    rig.fabric.link_down(p.host);
    rig.post(a, p, 1);
    assert_eq!(rig.completion(a, ms(5000)), Some(CompletionStatus::RETRIES_EXCEEDED));
    assert_eq!((rig.status(a).state(), rig.status(a).port()), (QpState::Error, 1));
}

fn a_peer_on_another_path_than_the_alternate_is_not_followed(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let link @ Link { a, p, .. } = rig.armed();
    let (route, timeout) = (rig.fabric.lid(second(p.host)).into(), rig.status(a).timeout());
    let crossed = rc::RtsToRts::new().alternate_path(AlternatePath::new(1, route, timeout));
    rig.modify(a, Ok(crossed.into()));
    rig.migrate_in_silence(a);
    rig.post(a, p, 2);
    assert_eq!(rig.completion(a, ms(5000)), Some(CompletionStatus::RETRIES_EXCEEDED));
    assert_eq!(rig.fabric.verbs(p.host).poll_event(), Some(AsyncEvent::MigrationFailed(p.qp)));
    assert_eq!(rig.migration(link)[1], (Armed, 1));
}

fn an_unsuitable_alternate_is_refused_before_sending(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let (primary, spare, end) = (rig.primary, rig.spare, rig.end_of(rig.active, QpType::Rc));
    for (alternate, error) in [
        (*spare.clone().set_pkey(PKey::new(0x8001)), PathError::DifferentPKey),
        (*spare.clone().set_mtu(Mtu::BYTES_256), PathError::DifferentMtu),
    ] {
        let refused = rig.connect(end, &Request::new(SERVICE, &primary).alternate(&alternate));
        assert_eq!(refused, Err(CmError::AlternatePath(error)));
        assert_eq!(refused.unwrap_err().errno(), mad_core::Errno::EINVAL);
    }
    rig.fabric.run_for(ms(10));
    assert_eq!(rig.messages(), []);
}

fn a_declined_alternate_arms_nothing(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let (primary, spare, (a, p)) = (rig.primary, rig.spare, rig.ends(QpType::Rc));
    let a_id =
        rig.connect(a, &Request::new(SERVICE, &primary).alternate(&spare).protected()).unwrap();
    let p_id = rig.expect(p.host, Kind::Request).id();
    rig.accept(p, p_id, &Parameters::new().refuse_alternate()).unwrap();
    let event = rig.expect(a.host, Kind::Established);
    assert_eq!(Rep::of(event.message().unwrap()).unwrap().failover(), Failover::REJECTED);
    assert!(rig.carries(a, p, 1));
    assert_eq!(rig.kinds_after(a.host, ms(60_000)), []);
    assert_eq!(rig.migration(Link { a, p, a_id, p_id }), [(Migrated, 1); 2]);
    assert_eq!(rig.connection(a.host, a_id).alternate_path(), None);
}

fn uc_arms_with_no_traffic_and_migrates_on_request(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let (primary, spare) = (rig.primary, rig.spare);
    let link @ Link { a, p, a_id, .. } =
        rig.managed_of(QpType::Uc, &Request::new(SERVICE, &primary).alternate(&spare));
    rig.fabric.run_for(ms(10));
    assert_eq!(rig.migration(link), [(Armed, 1); 2]);
    assert!(rig.carries(p, a, 2));
    rig.migrate(a.host, a_id).unwrap();
    assert!(rig.carries(a, p, 3));
    assert_eq!(rig.migration(link), [(Migrated, 2); 2]);
}
