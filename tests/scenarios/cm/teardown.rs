//! Ending connections, at every moment.

use mad_core::cm::CmEventKind as Kind;
use mad_core::qp::QpState;
use mad_core::wire::connection::{Drep, Dreq, Rep, Subject};

use super::*;

on_both_drivers!(
    a_dreq_is_answered_ignored_or_repeated_as_the_moment_requires,
    a_dreq_that_comes_before_the_rtu_stops_the_rep,
    dreqs_that_cross_end_both_sides,
    destroying_tells_the_peer_as_the_state_requires,
    a_destroyed_connection_leaves_its_qp_alone_and_tells_nothing,
    a_rej_of_an_earlier_req_ends_nothing,
    a_dreq_is_answered_after_our_own_has_been,
    destroyed_connections_end_though_nobody_takes_events,
    an_rtu_draws_a_lost_rej_again,
    a_late_accept_is_told_that_the_peer_has_gone,
    events_that_are_not_taken_hold_the_cm_back_and_none_is_lost,
    a_qp_is_flushed_once_and_may_then_be_set_up_anew,
    a_rej_names_the_req_until_the_rep_has_left,
    detaching_a_port_ends_its_connections_and_no_others,
);

fn a_dreq_is_answered_ignored_or_repeated_as_the_moment_requires(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let (path, active, passive) = (*rig.primary.set_packet_life(16), rig.active, rig.passive);
    let link = rig.established(&Request::new(SERVICE, &path));
    let rep = Rep::of(rig.last(AttributeId::CM_REP)).unwrap();
    let dreq = |theirs, ours, qpn| {
        let mut mad = Mad::default();
        Dreq::write(&mut mad, 44).set_local_id(theirs).set_remote_id(ours).set_remote_qpn(qpn);
        mad
    };

    for ids in [(1, 2), (1, rep.local_id())] {
        let answers = rig.forge(passive, &dreq(ids.0, ids.1, rep.qpn()));
        let drep = Drep::of(&answers[0]).unwrap();
        assert_eq!((drep.remote_id(), drep.local_id(), answers[0].tid()), (ids.0, ids.1, 44));
    }
    assert_eq!(rig.forge(passive, &dreq(rep.remote_id(), rep.local_id(), Qpn::new(3))), []);
    assert_eq!(rig.kinds_after(passive, ms(1)), []);

    rig.cm(active).send_dreq(link.a_id, &[]).unwrap();
    rig.expect(passive, Kind::DisconnectRequest);
    let repeat = dreq(rep.remote_id(), rep.local_id(), rep.qpn());
    assert_eq!(rig.forge(passive, &repeat), []);
    // The last poll was long ago, and TIMEWAIT must not count from then.
    assert_eq!(rig.kinds_after(passive, ms(3000)), []);
    let start = rig.fabric.now();
    rig.cm(passive).send_drep(link.p_id, b"bye").unwrap();
    rig.expect(active, Kind::Disconnected);
    let again = rig.forge(passive, &repeat);
    assert!(Drep::of(&again[0]).unwrap().private_data().starts_with(b"bye"));

    assert!(rig.expect(passive, Kind::TimewaitEnded).is_last());
    let timeout = rig.status(link.p).timeout().get();
    assert_eq!(millis_between(start, rig.fabric.now()), 1 << (timeout - 8));
    assert_eq!(rig.kinds_after(passive, ms(100_000)), []);
}

fn a_dreq_that_comes_before_the_rtu_stops_the_rep(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let (path, active, passive) = (rig.primary, rig.active, rig.passive);
    let link = rig.replied(&Request::new(SERVICE, &path));
    rig.lose(active, AttributeId::CM_RTU, 1);
    rig.cm(active).send_rtu(link.a_id, &[]).unwrap();
    rig.cm(active).send_dreq(link.a_id, &[]).unwrap();
    assert_eq!(rig.kinds_after(passive, ms(20_000)), [Kind::DisconnectRequest]);
    assert_eq!(rig.sent(AttributeId::CM_REP).len(), 1);
    rig.cm(passive).send_drep(link.p_id, &[]).unwrap();
    rig.assert_nothing_leaks();
}

fn dreqs_that_cross_end_both_sides(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let path = rig.primary;
    let link = rig.established(&Request::new(SERVICE, &path));
    let sides = [(link.a.host, link.a_id), (link.p.host, link.p_id)];
    sides.iter().for_each(|&(host, id)| rig.cm(host).send_dreq(id, &[]).unwrap());
    for (host, id) in sides {
        assert_eq!(rig.kinds_after(host, ms(20_000)), [Kind::DisconnectRequest]);
        assert_eq!(rig.connection(host, id).state(), ConnectionState::DreqReceived);
    }
    assert_eq!(rig.sent(AttributeId::CM_DREQ).len(), 2);
    sides.iter().for_each(|&(host, id)| rig.cm(host).send_drep(id, &[]).unwrap());
    rig.assert_nothing_leaks();

    let link = rig.managed(&Request::new(SERVICE, &path));
    let sides = [(link.a.host, link.a_id), (link.p.host, link.p_id)];
    sides.iter().for_each(|&(host, id)| rig.cm(host).disconnect(id).unwrap());
    for (host, _) in sides {
        assert_eq!(rig.kinds_after(host, ms(1000)), [Kind::Disconnected, Kind::TimewaitEnded]);
    }
}

fn destroying_tells_the_peer_as_the_state_requires(driver: DriverKind) {
    type Stage = fn(&mut Rig, &Request<'_>) -> Link;
    let consumer = Kind::Rejected(RejectReason::CONSUMER);
    let disconnecting: Stage = |rig, request| {
        let link = rig.established(request);
        rig.cm(link.a.host).send_dreq(link.a_id, &[]).unwrap();
        rig.expect(link.p.host, Kind::DisconnectRequest);
        link
    };
    let cases: [(Stage, bool, Kind); 7] = [
        (Rig::requested, true, Kind::Rejected(RejectReason::TIMEOUT)),
        (Rig::requested, false, consumer),
        (Rig::replied, true, consumer),
        (Rig::replied, false, consumer),
        (Rig::established, true, Kind::DisconnectRequest),
        (Rig::established, false, Kind::DisconnectRequest),
        (disconnecting, false, Kind::Disconnected),
    ];
    for (stage, is_active, told) in cases {
        let mut rig = Rig::new(driver);
        let path = rig.primary;
        let link = stage(&mut rig, &Request::new(SERVICE, &path));
        let mut sides = [(link.a.host, link.a_id), (link.p.host, link.p_id)];
        sides.rotate_left(usize::from(!is_active));
        let [(host, id), (peer, peer_id)] = sides;
        rig.cm(host).destroy(id).unwrap();
        assert_eq!(rig.cm(host).connection(id).err(), Some(CmError::Stale));

        let event = rig.expect(peer, told);
        if told == Kind::Rejected(RejectReason::TIMEOUT) {
            let (rej, req) =
                (Rej::of(event.message().unwrap()).unwrap(), rig.last(AttributeId::CM_REQ));
            assert_eq!((rej.remote_id(), rej.subject()), (0, Subject::OTHER));
            assert_eq!(rej.information(), Req::of(&req).unwrap().node_guid().get().to_be_bytes());
        } else if told == Kind::DisconnectRequest {
            rig.cm(peer).send_drep(peer_id, &[]).unwrap();
        }
        rig.fabric.run_for(ms(1));
        let sent = rig.messages().len();
        assert_eq!(rig.kinds_after(host, ms(200_000)), []);
        assert_eq!(rig.messages().len(), sent, "{told}: nothing is retried");
        rig.assert_nothing_leaks();
    }
}

fn a_destroyed_connection_leaves_its_qp_alone_and_tells_nothing(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let (path, (a, p)) = (rig.primary, rig.ends(QpType::Rc));
    let id = rig.connect(a, &Request::new(SERVICE, &path)).unwrap();
    let asked = rig.expect(p.host, Kind::Request).id();
    rig.accept(p, asked, &Parameters::new()).unwrap();
    rig.expect(p.host, Kind::Established);
    // Its Established event is still waiting, and the peer is cut off.
    rig.fabric.link_down(p.host);
    rig.cm(a.host).destroy(id).unwrap();
    assert_eq!(rig.kinds_after(a.host, ms(200_000)), []);
    assert_eq!((rig.status(a).state(), rig.cm(a.host).slots_in_use()), (QpState::Rts, 0));
}

fn a_rej_of_an_earlier_req_ends_nothing(driver: DriverKind) {
    let mut rig = Rig::with(driver, 1, 2);
    let (path, active) = (rig.primary, rig.active);
    rig.cm(active).listen(SERVICE).unwrap();
    let first = rig.requested(&Request::new(SERVICE, &path));
    rig.cm(first.p.host).reject(first.p_id, RejectReason::CONSUMER, &[]).unwrap();
    rig.expect(active, Kind::Rejected(RejectReason::CONSUMER));
    let mut rej = rig.last(AttributeId::CM_REJ);

    // The same slot, with another id.
    let second = rig.requested(&Request::new(SERVICE, &path));
    rig.forge(active, &rej);
    assert_eq!(rig.kinds_after(active, ms(1)), []);
    rig.send_rep(second.p, second.p_id, &Parameters::new()).unwrap();
    rig.expect(active, Kind::Reply);
    let rep = Rep::of(rig.last(AttributeId::CM_REP)).unwrap();
    Rej::of(&mut rej).unwrap().set_local_id(rep.local_id()).set_remote_id(rep.remote_id());
    rig.forge(active, &rej);
    assert_eq!(rig.kinds_after(active, ms(1)), []);
}

fn a_dreq_is_answered_after_our_own_has_been(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let path = rig.primary;
    let Link { a, p, a_id, p_id } = rig.managed(&Request::new(SERVICE, &path));
    rig.fabric.inject(p.host, Fault::Delay(ms(5)), next_of(AttributeId::CM_DREQ));
    rig.cm(p.host).disconnect(p_id).unwrap();
    rig.fabric.run_for(ms(1));
    rig.cm(a.host).disconnect(a_id).unwrap();
    rig.fabric.run_for(ms(10));
    let senders: Vec<_> = rig.sent(AttributeId::CM_DREP).iter().map(|(_, from, _)| *from).collect();
    assert_eq!(senders, [p.host, a.host]);
}

fn destroyed_connections_end_though_nobody_takes_events(driver: DriverKind) {
    let mut rig = Rig::with(driver, 1, 2);
    let path = rig.primary;
    let link = rig.managed(&Request::new(SERVICE, &path));
    rig.cm(link.a.host).destroy(link.a_id).unwrap();
    rig.fabric.run_for(ms(1000));
    assert_eq!(rig.cm(link.a.host).slots_in_use(), 0);
}

fn an_rtu_draws_a_lost_rej_again(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let path = rig.primary;
    let Link { a, p, a_id, p_id } = rig.replied(&Request::new(SERVICE, &path));
    rig.lose(p.host, AttributeId::CM_REJ, 1);
    rig.cm(p.host).destroy(p_id).unwrap();
    assert_eq!(rig.kinds_after(a.host, ms(1)), []);
    rig.cm(a.host).send_rtu(a_id, &[]).unwrap();
    rig.expect(a.host, Kind::Rejected(RejectReason::CONSUMER));
    rig.assert_nothing_leaks();
}

fn a_late_accept_is_told_that_the_peer_has_gone(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let path = rig.primary;
    let link = rig.requested(&Request::new(SERVICE, &path).max_retries(1));
    rig.expect(link.a.host, Kind::TimedOut);
    rig.accept(link.p, link.p_id, &Parameters::new()).unwrap();
    assert!(rig.expect(link.p.host, Kind::Rejected(RejectReason::INVALID_ID)).is_last());
    rig.assert_nothing_leaks();
}

fn events_that_are_not_taken_hold_the_cm_back_and_none_is_lost(driver: DriverKind) {
    let mut rig = Rig::with(driver, 1, 3);
    let (path, (a, p)) = (rig.primary, rig.ends(QpType::Rc));
    let id = rig.connect(a, &Request::new(SERVICE, &path)).unwrap();
    let asked = rig.expect(p.host, Kind::Request).id();
    rig.accept(p, asked, &Parameters::new()).unwrap();
    rig.expect(a.host, Kind::Established);
    let spare = rig.spare;
    for _ in 0..2 {
        rig.send_lap(a.host, id, &spare).unwrap();
        rig.expect(a.host, Kind::AlternateLoaded);
    }
    rig.cm(a.host).disconnect(id).unwrap();
    assert_eq!(rig.kinds_after(a.host, ms(1000)), []);
    assert_eq!(rig.cm(p.host).next_deadline(), None, "it does not spin meanwhile");

    use Kind::{AlternateLoaded, Disconnected, Established, TimewaitEnded};
    assert_eq!(rig.cm(p.host).next_event().map(|event| event.kind()), Some(Established));
    assert!(rig.cm(p.host).next_deadline().is_some(), "with room again, the DREQ is due");
    for kind in [AlternateLoaded, AlternateLoaded, Disconnected, TimewaitEnded] {
        rig.expect(p.host, kind);
    }
    rig.expect(a.host, Disconnected);
}

fn a_qp_is_flushed_once_and_may_then_be_set_up_anew(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let path = rig.primary;
    let Link { a, p, a_id, .. } = rig.managed(&Request::new(SERVICE, &path));
    let init = rig.connection(a.host, a_id).init_attributes();
    rig.lose(p.host, AttributeId::CM_DREP, 1);
    rig.cm(a.host).disconnect(a_id).unwrap();
    rig.fabric.run_for(ms(1));
    rig.modify(a, Ok(QpAttributes::new().state(QpState::Reset)));
    rig.modify(a, init);

    // The DREQ's retry finds a peer whose TIMEWAIT is over, but whose user has not yet heard.
    for kind in [Kind::Disconnected, Kind::TimewaitEnded] {
        assert_eq!(rig.cm(a.host).disconnect(a_id), Ok(()), "it is disconnecting already");
        rig.expect(a.host, kind);
        assert_eq!(rig.status(a).state(), QpState::Init);
    }
    assert_eq!(rig.sent(AttributeId::CM_DREQ).len(), 2);
}

fn a_rej_names_the_req_until_the_rep_has_left(driver: DriverKind) {
    for (has_left, subject, slots) in [(false, Subject::REQ, 1), (true, Subject::OTHER, 2)] {
        let mut rig = Rig::new(driver);
        let (passive, req) = (rig.passive, rig.strangers_req(5, 77));
        rig.forge(passive, &req);
        let (id, end) = (rig.expect(passive, Kind::Request).id(), rig.end_of(passive, QpType::Rc));
        rig.send_rep(end, id, &Parameters::new()).unwrap();
        if has_left {
            rig.stranger_hears(ms(1));
        }
        rig.cm(passive).reject(id, RejectReason::CONSUMER, &[]).unwrap();
        let heard = rig.stranger_hears(ms(1));
        assert_eq!(Rej::of(&heard[0]).unwrap().subject(), subject);
        let rest: Vec<_> = heard[1..].iter().map(Mad::attribute_id).collect();
        assert_eq!(rest, has_left.then_some(AttributeId::CM_DREQ).as_slice());
        assert_eq!(rig.cm(passive).slots_in_use(), slots, "only data calls for TIMEWAIT");
    }
}

fn detaching_a_port_ends_its_connections_and_no_others(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let [gone, kept] = [rig.primary, rig.spare].map(|it| rig.managed(&Request::new(SERVICE, &it)));
    let (cm, driver) = rig.fabric.cm_and_driver(rig.active);
    cm.detach(1, driver);
    rig.fabric.run_for(ms(1));
    assert_eq!(rig.cm(rig.active).slots_in_use(), 1);
    assert_eq!(rig.cm(rig.active).disconnect(gone.a_id), Err(CmError::Stale));
    assert!(rig.carries(kept.a, kept.p, 1));
}
