//! Making connections.

use mad_core::cm::CmEventKind as Kind;
use mad_core::qp::QpState;
use mad_core::wire::connection::{Mra, Subject};

use super::*;

on_both_drivers!(
    a_managed_connection_carries_data_both_ways_and_its_qps_serve_again,
    an_unanswered_req_rep_or_dreq_is_retried_and_ends_with_one_event,
    answers_carry_their_requests_tid_and_ids_follow_the_seed,
    data_that_comes_before_the_rtu_establishes,
    only_the_first_fitting_mra_extends_the_wait,
    a_qp_that_cannot_move_ends_the_connection_at_both_ends,
);

fn a_managed_connection_carries_data_both_ways_and_its_qps_serve_again(driver: DriverKind) {
    for qp_type in [QpType::Rc, QpType::Uc] {
        let mut rig = Rig::new(driver);
        let (path, (a, p)) = (rig.primary, rig.ends(qp_type));
        for round in 0..2 {
            let request = Request::new(SERVICE, &path).parameters(Parameters::new().context(7));
            let id = rig.connect(a, &request).unwrap();
            assert_eq!(rig.status(a).state(), QpState::Init);
            let asked = rig.expect(p.host, Kind::Request);
            assert_eq!((asked.service(), asked.qp()), (SERVICE, None));
            rig.accept(p, asked.id(), &Parameters::new().context(8)).unwrap();
            for (end, context) in [(a, 7), (p, 8)] {
                let event = rig.expect(end.host, Kind::Established);
                assert_eq!((event.context(), event.qp()), (context, Some(end.qp)));
                assert_eq!(rig.status(end).state(), QpState::Rts);
            }
            for (end, id, peer) in [(a, id, p), (p, asked.id(), a)] {
                let connection = rig.connection(end.host, id);
                assert_eq!(connection.is_active_side(), end.host == a.host);
                assert_eq!(connection.remote_qpn(), Some(peer.qp.number()));
            }
            assert!(rig.carries(a, p, 1 + round) && rig.carries(p, a, 3 + round));

            rig.cm(a.host).disconnect(id).unwrap();
            for end in [p, a] {
                assert!(!rig.expect(end.host, Kind::Disconnected).is_last());
                assert_eq!(rig.status(end).state(), QpState::Error);
            }
            assert_eq!(rig.connect(a, &request), Err(CmError::QpInUse));
            assert!([a, p].iter().all(|end| rig.expect(end.host, Kind::TimewaitEnded).is_last()));
            assert_eq!(rig.cm(a.host).disconnect(id), Err(CmError::Stale));
        }
        rig.assert_nothing_leaks();
    }
}

fn an_unanswered_req_rep_or_dreq_is_retried_and_ends_with_one_event(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let (path, active, passive) = (*rig.primary.set_packet_life(18), rig.active, rig.passive);
    let gaps = |rig: &Rig, kind| {
        let times: Vec<_> = rig.sent(kind).iter().map(|(time, ..)| *time).collect();
        let ends = times[1..].iter().copied().chain([rig.fabric.now()]);
        times.iter().zip(ends).map(|(&start, end)| millis_between(start, end)).collect::<Vec<_>>()
    };

    let (end, start) = (rig.end_of(active, QpType::Rc), rig.fabric.now());
    rig.lose(active, AttributeId::CM_REQ, 16);
    rig.send_req(end, &Request::new(SERVICE, &path)).unwrap();
    assert!(rig.expect(active, Kind::TimedOut).is_last());
    assert_eq!(gaps(&rig, AttributeId::CM_REQ), [6144; 16]);
    assert_eq!(millis_between(start, rig.fabric.now()), 98_304);

    let request = Request::new(SERVICE, &path).response_timeout(17).max_retries(3);
    let link = rig.requested(&request);
    rig.lose(passive, AttributeId::CM_REP, 4);
    rig.send_rep(link.p, link.p_id, &Parameters::new()).unwrap();
    assert!(rig.expect(passive, Kind::TimedOut).is_last());
    assert_eq!(gaps(&rig, AttributeId::CM_REP), [512; 4]);
    rig.cm(active).destroy(link.a_id).unwrap();

    let link = rig.established(&request);
    rig.lose(active, AttributeId::CM_DREQ, 4);
    rig.cm(active).send_dreq(link.a_id, &[]).unwrap();
    assert!(!rig.expect(active, Kind::TimedOut).is_last());
    assert_eq!(gaps(&rig, AttributeId::CM_DREQ), [2560; 4]);
    assert_eq!(rig.connection(active, link.a_id).state(), ConnectionState::Timewait);
    assert_eq!(rig.kinds_after(active, ms(100_000)), [Kind::TimewaitEnded]);
}

fn answers_carry_their_requests_tid_and_ids_follow_the_seed(driver: DriverKind) {
    let ids = [1, 2].map(|seed| {
        let mut rig = Rig::with(driver, seed, 4);
        let path = rig.primary;
        let link = rig.managed(&Request::new(SERVICE, &path));
        rig.cm(link.p.host).disconnect(link.p_id).unwrap();
        rig.expect(link.p.host, Kind::Disconnected);
        let messages: Vec<Mad> = rig.messages().into_iter().map(|(.., mad)| mad).collect();
        assert!(messages.iter().all(|mad| mad.as_bytes()[..4] == [1, 0x07, 2, 0x03]));
        let kinds: Vec<_> = messages.iter().map(|mad| mad.attribute_id().get()).collect();
        assert_eq!(kinds, [0x10, 0x13, 0x14, 0x15, 0x16]);
        let tids: Vec<_> = messages.iter().map(Mad::tid).collect();
        assert_eq!(tids, [tids[0], tids[0], tids[0], tids[3], tids[3]]);
        Req::of(messages[0]).unwrap().local_id()
    });
    assert_ne!(ids[0], ids[1]);
}

fn data_that_comes_before_the_rtu_establishes(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let (path, active, passive) = (rig.primary, rig.active, rig.passive);
    let link = rig.replied(&Request::new(SERVICE, &path));
    rig.fabric.inject(active, Fault::Delay(ms(500)), next_of(AttributeId::CM_RTU));
    rig.cm(active).send_rtu(link.a_id, &[]).unwrap();
    assert!(rig.carries(link.a, link.p, 1));
    assert_eq!(rig.kinds_after(passive, ms(1)), [Kind::Established]);
    let again = rig.cm(passive).notify_established(link.p_id).unwrap_err();
    assert_eq!(again.errno(), mad_core::Errno::EISCONN);
    assert_eq!(rig.kinds_after(passive, ms(100_000)), []);
    assert_eq!(rig.sent(AttributeId::CM_REP).len(), 1);
    // The event was the CM's, so nobody else gets it.
    assert_eq!(rig.fabric.verbs(passive).poll_event(), None);
}

fn only_the_first_fitting_mra_extends_the_wait(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let path = *rig.fabric.path(rig.active, rig.stranger.0).unwrap().set_packet_life(18);
    let (active, end) = (rig.active, rig.end_of(rig.active, QpType::Rc));
    rig.send_req(end, &Request::new(SERVICE, &path).max_retries(0)).unwrap();
    let req = Req::of(rig.stranger_hears(ms(1))[0]).unwrap();
    let mra = |subject, timeout| {
        let mut mad = Mad::default();
        Mra::write(&mut mad, 0)
            .set_local_id(9)
            .set_remote_id(req.local_id())
            .set_subject(subject)
            .set_service_timeout(timeout);
        mad
    };
    rig.forge(active, &mra(Subject::REP, 28));
    assert_eq!(rig.kinds_after(active, ms(1000)), []);
    let start = rig.fabric.now();
    rig.forge(active, &mra(Subject::REQ, 24));
    assert_eq!(rig.kinds_after(active, ms(30_000)), [Kind::Delayed]);
    rig.forge(active, &mra(Subject::REQ, 28));
    rig.expect(active, Kind::TimedOut);
    assert_eq!(millis_between(start, rig.fabric.now()), 67_584);

    // An MRA holds a REP back too.
    let path = rig.primary;
    let link = rig.replied(&Request::new(SERVICE, &path));
    rig.cm(active).send_mra(link.a_id, 24, &[]).unwrap();
    assert_eq!(rig.kinds_after(link.p.host, ms(60_000)), [Kind::Delayed]);
    assert_eq!(rig.sent(AttributeId::CM_REP).len(), 1);
}

fn a_qp_that_cannot_move_ends_the_connection_at_both_ends(driver: DriverKind) {
    for is_active_lost in [true, false] {
        let mut rig = Rig::new(driver);
        let (path, (a, p)) = (rig.primary, rig.ends(QpType::Rc));
        rig.connect(a, &Request::new(SERVICE, &path)).unwrap();
        let id = rig.expect(p.host, Kind::Request).id();
        rig.accept(p, id, &Parameters::new()).unwrap();
        let (lost, other) = if is_active_lost { (a, p) } else { (p, a) };
        rig.fabric.verbs(lost.host).destroy_qp(lost.qp).unwrap();

        let failure = Kind::Failed(mad_core::driver::DriverError::Stale("QP"));
        assert!(rig.expect(lost.host, failure).is_last());
        assert!(rig.expect(other.host, Kind::Rejected(RejectReason::NO_QP)).is_last());
        assert_eq!(rig.status(other).state(), QpState::Error);
        assert_eq!(rig.sent(AttributeId::CM_RTU), []);
        rig.assert_nothing_leaks();
    }
}
