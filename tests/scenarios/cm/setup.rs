//! Making connections.

use mad_core::cm::CmEventKind as Kind;
use mad_core::qp::{Psn, QpState, RetryCount, RnrRetryCount, RnrTimer};
use mad_core::wire::connection::{
    self as wire, Mra, Rej, RejectReason, Rep, Rtu, Subject, Transport,
};

use super::*;

on_both_drivers!(
    a_managed_connection_carries_data_both_ways_and_its_qps_serve_again,
    an_unanswered_req_rep_or_dreq_is_retried_and_ends_with_one_event,
    the_ack_timeout_allows_for_the_peers_delay,
    psns_depths_and_retry_counts_cross_over,
    with_no_responder_resources_the_peer_may_only_write,
    a_path_from_the_sa_is_all_that_a_user_supplies,
    private_data_has_each_messages_limit,
    answers_carry_their_requests_tid_and_ids_follow_the_seed,
    a_repeated_req_raises_no_second_event,
    an_unsuitable_req_is_rejected_with_its_reason,
    a_req_for_a_connected_qp_is_stale_and_ends_the_old_connection,
    a_rep_for_a_connected_qp_is_stale_too,
    a_repeated_rep_draws_the_same_rtu,
    data_that_comes_before_the_rtu_establishes,
    only_the_first_fitting_mra_extends_the_wait,
    unsuitable_calls_say_why_and_change_nothing,
    a_qp_that_cannot_move_ends_the_connection_at_both_ends,
    a_req_from_behind_a_router_is_answered_through_it,
    a_rep_cannot_raise_our_initiator_depth,
    another_cms_id_is_stale,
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

fn the_ack_timeout_allows_for_the_peers_delay(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let own_delay = rig.fabric.verbs(rig.active).limits().ack_delay();
    let base = rig.fabric.path(rig.active, rig.stranger.0).unwrap();
    for (id, (life, expected)) in
        (1..).zip([(2, 15), (13, 16), (14, 16), (15, 17), (18, 19), (40, 31)])
    {
        let (end, path) = (rig.end_of(rig.active, QpType::Rc), *base.clone().set_packet_life(life));
        rig.connect(end, &Request::new(SERVICE, &path)).unwrap();
        let req = Req::of(rig.stranger_hears(ms(1))[0]).unwrap();
        let (trip, offered) = (life + 1, req.primary().ack_timeout());
        assert_eq!(
            offered,
            (own_delay.max(trip) + u8::from(own_delay.abs_diff(trip) <= 1)).min(31)
        );

        let mut rep = Mad::default();
        Rep::write(&mut rep, 0)
            .set_local_id(id)
            .set_remote_id(req.local_id())
            .set_qpn(Qpn::new(100 + id))
            .set_ack_delay(15);
        rig.forge(rig.active, &rep);
        rig.expect(rig.active, Kind::Established);
        assert_eq!(rig.status(end).timeout().get(), expected, "life {life}");
    }

    let (end, req) = (rig.end_of(rig.passive, QpType::Rc), rig.strangers_req(50, 50));
    rig.forge(rig.passive, &req);
    let id = rig.expect(rig.passive, Kind::Request).id();
    rig.accept(end, id, &Parameters::new()).unwrap();
    let rep = Rep::of(rig.stranger_hears(ms(1))[0]).unwrap();
    assert_eq!(rep.ack_delay(), own_delay);
    let mut rtu = Mad::default();
    Rtu::write(&mut rtu, 50).set_local_id(50).set_remote_id(rep.local_id());
    rig.forge(rig.passive, &rtu);
    assert_eq!(rig.status(end).timeout().get(), 14);
}

fn psns_depths_and_retry_counts_cross_over(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let (path, (a, p)) = (rig.primary, rig.ends(QpType::Rc));
    let terms = |psn, resources, depth, rnr| {
        Parameters::new()
            .receive_psn(Psn::new(psn))
            .responder_resources(resources)
            .initiator_depth(depth)
            .rnr_retry_count(RnrRetryCount::new(rnr))
            .min_rnr_timer(RnrTimer::new(rnr + 10))
    };
    let request = Request::new(SERVICE, &path)
        .retry_count(RetryCount::new(5))
        .parameters(terms(0x111, 1, 4, 3));
    rig.connect(a, &request).unwrap();
    let id = rig.expect(p.host, Kind::Request).id();
    rig.accept(p, id, &terms(0x222, 2, 4, 6)).unwrap();
    rig.expect(p.host, Kind::Established);

    assert_eq!(Req::of(rig.last(AttributeId::CM_REQ)).unwrap().starting_psn(), 0x111);
    let mut summary = |end| {
        let qp = rig.status(end);
        let psns = (qp.receive_psn().get(), qp.send_psn().get());
        let retries =
            (qp.retry_count().get(), qp.rnr_retry_count().get(), qp.min_rnr_timer().get());
        (psns, (qp.responder_resources(), qp.initiator_depth()), retries)
    };
    assert_eq!(summary(a), ((0x111, 0x222), (1, 2), (5, 6, 13)));
    assert_eq!(summary(p), ((0x222, 0x111), (2, 1), (5, 3, 16)));
    assert!(rig.carries(a, p, 1));
    let packets = rig.packets.borrow();
    let data = packets.iter().find(|(.., packet)| packet.bth().destination_qp() == p.qp.number());
    assert_eq!(data.unwrap().2.bth().psn(), 0x222);
}

fn with_no_responder_resources_the_peer_may_only_write(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let path = rig.primary;
    let link =
        rig.managed(&Request::new(SERVICE, &path).parameters(Parameters::new().initiator_depth(0)));
    assert_eq!(rig.status(link.p).access(), Access::REMOTE_WRITE);
    let all = Access::REMOTE_WRITE | Access::REMOTE_READ | Access::REMOTE_ATOMIC;
    assert_eq!(rig.status(link.a).access(), all);
}

fn a_path_from_the_sa_is_all_that_a_user_supplies(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let path = *rig.spare.clone().set_service_level(3).set_mtu(Mtu::BYTES_512).set_hop_limit(1);
    let link = rig.established(&Request::new(SERVICE, &path));
    assert!(rig.carries(link.a, link.p, 1) && rig.carries(link.p, link.a, 2));

    let req = Req::of(rig.last(AttributeId::CM_REQ)).unwrap();
    let told = req.primary();
    assert_eq!((told.rate(), told.service_level(), req.pkey()), (path.rate(), 3, path.pkey()));
    assert!(told.is_subnet_local() && !req.has_srq());
    for (end, peer) in [(link.a, link.p), (link.p, link.a)] {
        let (qp, far) = (rig.status(end), second(peer.host));
        assert_eq!((qp.port(), qp.path_mtu()), (2, Mtu::BYTES_512));
        assert_eq!((qp.route().lid(), qp.route().service_level()), (rig.fabric.lid(far), 3));
        assert_eq!(qp.route().global().map(|global| global.remote()), rig.fabric.gid(far, 0));
        assert_ne!(qp.responder_resources(), 0);
    }
}

fn private_data_has_each_messages_limit(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let (path, spare, (a, p)) = (rig.primary, rig.spare, rig.ends(QpType::Rc));
    rig.cm(p.host).listen_sidr(SERVICE).unwrap();
    let bytes: Vec<u8> = (1..=255).collect();
    type Send<'a> = &'a mut dyn FnMut(&mut Rig, &[u8]) -> Result<(), CmError>;
    // One byte too many is refused, the limit itself is then sent, and it arrives whole.
    let mut check = |limit: usize, to, kind, send: Send<'_>| {
        assert_eq!(send(&mut rig, &bytes[..=limit]), Err(CmError::PrivateDataTooLong(limit)));
        assert_eq!(rig.kinds_after(to, ms(1)), []);
        send(&mut rig, &bytes[..limit]).unwrap();
        let event = rig.expect(to, kind);
        assert_eq!(event.private_data(), &bytes[..limit], "{kind}");
        event.id()
    };
    fn with<'a>(path: &'a PathRecord, data: &'a [u8]) -> Request<'a> {
        Request::new(SERVICE, path).parameters(Parameters::new().private_data(data))
    }
    let mut ask = |rig: &mut Rig, data: &[u8]| rig.send_req(a, &with(&path, data)).map(drop);

    let p_id = check(92, p.host, Kind::Request, &mut ask);
    check(148, a.host, Kind::Rejected(RejectReason::CONSUMER), &mut |rig, data| {
        rig.cm(p.host).reject(p_id, RejectReason::CONSUMER, data)
    });
    let p_id = check(92, p.host, Kind::Request, &mut ask);
    let a_id =
        check(222, a.host, Kind::Delayed, &mut |rig, data| rig.cm(p.host).send_mra(p_id, 20, data));
    check(196, a.host, Kind::Reply, &mut |rig, data| {
        rig.send_rep(p, p_id, &Parameters::new().private_data(data))
    });
    check(224, p.host, Kind::Established, &mut |rig, data| rig.cm(a.host).send_rtu(a_id, data));
    check(168, p.host, Kind::AlternateProposed, &mut |rig, data| {
        let (cm, driver) = rig.fabric.cm_and_driver(a.host);
        cm.send_lap(driver, a_id, &spare, data)
    });
    check(148, a.host, Kind::AlternateLoaded, &mut |rig, data| {
        rig.cm(p.host).send_apr(p_id, wire::AprStatus::LOADED, data)
    });
    let p_sidr = check(216, p.host, Kind::SidrRequest, &mut |rig, data| {
        let (cm, driver) = rig.fabric.cm_and_driver(a.host);
        cm.send_sidr_req(driver, &with(&path, data)).map(drop)
    });
    let answer = Ok((Qpn::new(9), QKey::new(10)));
    check(136, a.host, Kind::SidrReply(answer), &mut |rig, data| {
        rig.cm(p.host).send_sidr_rep(p_sidr, answer, data)
    });
    check(220, p.host, Kind::DisconnectRequest, &mut |rig, data| {
        rig.cm(a.host).send_dreq(a_id, data)
    });
    check(224, a.host, Kind::Disconnected, &mut |rig, data| rig.cm(p.host).send_drep(p_id, data));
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

fn reasons(answers: &[Mad]) -> Vec<RejectReason> {
    answers.iter().map(|mad| Rej::of(mad).expect("it is a REJ").reason()).collect()
}

fn a_repeated_req_raises_no_second_event(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let (passive, req) = (rig.passive, rig.strangers_req(5, 77));
    assert_eq!(
        rig.cm(passive).listen(SERVICE).map_err(|error| error.errno()),
        Err(mad_core::Errno::EBUSY)
    );
    assert_eq!(rig.forge(passive, &req), []);
    let id = rig.expect(passive, Kind::Request).id();
    assert_eq!(rig.forge(passive, &req), []);

    rig.cm(passive).send_mra(id, 22, b"wait").unwrap();
    let mra = rig.stranger_hears(ms(1));
    assert_eq!((Mra::of(&mra[0]).unwrap().service_timeout(), rig.forge(passive, &req)), (22, mra));

    let end = rig.end_of(passive, QpType::Rc);
    rig.send_rep(end, id, &Parameters::new()).unwrap();
    let rep = Rep::of(rig.stranger_hears(ms(1))[0]).unwrap();
    assert_eq!(rig.forge(passive, &req), []);

    let mut dreq = Mad::default();
    wire::Dreq::write(&mut dreq, 6)
        .set_local_id(5)
        .set_remote_id(rep.local_id())
        .set_remote_qpn(rep.qpn());
    rig.forge(passive, &dreq);
    rig.expect(passive, Kind::DisconnectRequest);
    rig.cm(passive).send_drep(id, &[]).unwrap();
    rig.stranger_hears(ms(1));
    assert_eq!(reasons(&rig.forge(passive, &req)), [RejectReason::STALE_CONNECTION]);
    rig.expect(passive, Kind::TimewaitEnded);
    assert_eq!(rig.forge(passive, &req), []);
    rig.expect(passive, Kind::Request);
}

fn an_unsuitable_req_is_rejected_with_its_reason(driver: DriverKind) {
    let mut rig = Rig::with(driver, 1, 2);
    let (passive, sound) = (rig.passive, rig.strangers_req(5, 77));
    let (path, nobody) = (Req::of(&sound).unwrap().primary(), Gid::new(1, Guid::new(1)));
    type Edit<'a> = &'a dyn Fn(&mut Req<&mut Mad>);
    let cases: [(u16, Edit<'_>); 9] = [
        (8, &|req| _ = req.set_service(ServiceId::new(1))),
        (9, &|req| _ = req.set_transport(Transport::RD)),
        (9, &|req| _ = req.set_extended_transport(1)),
        (12, &|req| _ = req.set_primary(*path.clone().set_remote_gid(nobody))),
        (12, &|req| _ = req.set_pkey(PKey::new(0x8005))),
        (13, &|req| _ = req.set_primary(*path.clone().set_remote_lid(Lid::new(900)))),
        (18, &|req| _ = req.set_alternate(*path.clone().set_remote_gid(nobody))),
        (19, &|req| _ = req.set_alternate(*path.clone().set_remote_lid(Lid::new(900)))),
        (26, &|req| _ = req.set_mtu(Mtu::new(9))),
    ];
    for (reason, edit) in cases {
        let mut req = sound;
        edit(&mut Req::of(&mut req).unwrap());
        let answers = rig.forge(passive, &req);
        assert_eq!(reasons(&answers), [RejectReason::new(reason)]);
        let rej = Rej::of(&answers[0]).unwrap();
        assert_eq!((rej.remote_id(), rej.subject(), answers[0].tid()), (5, Subject::REQ, 5));
    }
    assert_eq!((rig.kinds_after(passive, ms(1)), rig.cm(passive).slots_in_use()), (vec![], 1));

    rig.forge(passive, &sound);
    rig.expect(passive, Kind::Request);
    let one_too_many = rig.strangers_req(6, 78);
    assert_eq!(reasons(&rig.forge(passive, &one_too_many)), [RejectReason::NO_RESOURCES]);
    let listener = rig.listener;
    rig.cm(passive).destroy(listener).unwrap();
    assert_eq!(reasons(&rig.forge(passive, &one_too_many)), [RejectReason::INVALID_SERVICE]);
}

fn a_req_for_a_connected_qp_is_stale_and_ends_the_old_connection(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let (path, active, passive) = (rig.primary, rig.active, rig.passive);
    let old = rig.managed(&Request::new(SERVICE, &path));
    // The active side forgets the connection, and its DREQ is lost.
    rig.lose(active, AttributeId::CM_DREQ, 1);
    rig.cm(active).destroy(old.a_id).unwrap();
    rig.fabric.run_for(ms(1));
    let id = rig.send_req(old.a, &Request::new(SERVICE, &path)).unwrap();

    assert!(!rig.expect(active, Kind::Rejected(RejectReason::STALE_CONNECTION)).is_last());
    assert_eq!(rig.connection(active, id).state(), ConnectionState::Timewait);
    assert_eq!(rig.expect(passive, Kind::Disconnected).id(), old.p_id);
    assert_eq!(rig.sent(AttributeId::CM_DREQ).pop().unwrap().1, passive);
    rig.assert_nothing_leaks();
}

fn a_rep_for_a_connected_qp_is_stale_too(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let (path, active) = (rig.fabric.path(rig.active, rig.stranger.0).unwrap(), rig.active);
    let mut reply_as = |id| {
        let (end, mut rep) = (rig.end_of(active, QpType::Rc), Mad::default());
        rig.connect(end, &Request::new(SERVICE, &path)).unwrap();
        let req = Req::of(rig.stranger_hears(ms(1))[0]).unwrap();
        Rep::write(&mut rep, 0).set_local_id(id).set_remote_id(req.local_id()).set_qpn(Qpn::new(7));
        rig.forge(active, &rep)
    };
    assert!(Rtu::of(&reply_as(1)[0]).is_some());
    let answers = reply_as(2);
    let rej = answers.iter().find_map(Rej::of).unwrap();
    assert_eq!((rej.reason(), rej.remote_id()), (RejectReason::STALE_CONNECTION, 2));
    assert_eq!(answers.iter().find_map(wire::Dreq::of).unwrap().remote_id(), 1);
    let told = rig.kinds_after(active, ms(1));
    assert_eq!(told, [Kind::Established, Kind::Rejected(RejectReason::STALE_CONNECTION)]);
}

fn a_repeated_rep_draws_the_same_rtu(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let (path, active, passive) = (rig.primary, rig.active, rig.passive);
    let link = rig.replied(&Request::new(SERVICE, &path));
    rig.lose(active, AttributeId::CM_RTU, 1);
    rig.cm(active).send_rtu(link.a_id, b"ready").unwrap();
    assert!(rig.expect(passive, Kind::Established).private_data().starts_with(b"ready"));
    let rtus = rig.sent(AttributeId::CM_RTU);
    assert_eq!((rtus.len(), rtus[0].2), (2, rtus[1].2));
    assert_eq!(rig.kinds_after(active, ms(100_000)), []);
    assert_eq!(rig.sent(AttributeId::CM_REP).len(), 2);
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
    // The QP's owner hears it too.
    let event = rig.fabric.verbs(passive).poll_event();
    assert_eq!(event, Some(mad_core::verbs::AsyncEvent::Established(link.p.qp)));

    let link = rig.replied(&Request::new(SERVICE, &path));
    rig.cm(passive).notify_established(link.p_id).unwrap();
    assert_eq!(rig.kinds_after(passive, ms(100_000)), []);
    assert_eq!(rig.sent(AttributeId::CM_REP).len(), 2);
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

fn unsuitable_calls_say_why_and_change_nothing(driver: DriverKind) {
    let mut rig = Rig::with(driver, 1, 2);
    let (path, (a, p), active) = (rig.primary, rig.ends(QpType::Rc), rig.active);
    let mut refusal = |end, path: PathRecord, parameters| {
        let refused = rig.connect(end, &Request::new(SERVICE, &path).parameters(parameters));
        assert_eq!((rig.status(end).state(), rig.cm(active).slots_in_use()), (QpState::Reset, 0));
        refused.unwrap_err()
    };
    for (edited, error) in [
        (*path.clone().set_source_gid(path.destination_gid()), PathError::UnknownGid),
        (*path.clone().set_source_lid(path.destination_lid()), PathError::WrongLid),
        (*path.clone().set_destination_lid(Lid::UNASSIGNED), PathError::WrongLid),
        (*path.clone().set_pkey(PKey::new(0x8005)), PathError::UnknownPKey),
        (*path.clone().set_mtu(Mtu::new(0)), PathError::InvalidMtu),
    ] {
        assert_eq!(refusal(a, edited, Parameters::new()), CmError::Path(error));
    }
    assert!(matches!(
        refusal(a, path, Parameters::new().initiator_depth(255)),
        CmError::TooDeep(_)
    ));
    let datagrams = rig.end_of(active, QpType::Ud);
    let request = Request::new(SERVICE, &path);
    assert_eq!(rig.connect(datagrams, &request), Err(CmError::WrongQpType(QpType::Ud)));
    assert_eq!(rig.send_req(a, &request.protected()), Err(CmError::NotManaged));

    let id = rig.connect(a, &request).unwrap();
    assert_eq!(rig.connect(a, &request), Err(CmError::QpInUse));
    assert_eq!(
        rig.cm(active).disconnect(id).unwrap_err().to_string(),
        "only an established connection can disconnect, and this is REQ_SENT"
    );
    assert!(rig.connection(active, id).rtr_attributes().is_err());
    assert!(rig.cm(active).reject(id, RejectReason::CONSUMER, &[]).is_err());
    let asked = rig.expect(p.host, Kind::Request).id();
    let unreliable = rig.end_of(p.host, QpType::Uc);
    assert_eq!(
        rig.accept(unreliable, asked, &Parameters::new()),
        Err(CmError::WrongQpType(QpType::Uc))
    );
    rig.accept(p, asked, &Parameters::new()).unwrap();
    rig.expect(p.host, Kind::Established);

    let listener = rig.cm(active).listen(SERVICE).unwrap();
    let spare = rig.end_of(active, QpType::Rc);
    assert_eq!(rig.connect(spare, &request), Err(CmError::Full));
    rig.cm(active).destroy(listener).unwrap();
    assert_eq!(rig.cm(active).destroy(listener), Err(CmError::Stale));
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

fn a_req_from_behind_a_router_is_answered_through_it(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let (passive, mut req) = (rig.passive, rig.strangers_req(5, 77));
    let mut path = Req::of(&req).unwrap().primary();
    path.set_subnet_local(false)
        .set_hop_limit(4)
        .set_local_gid(Gid::new(0xfec0 << 48, Guid::new(3)));
    path.set_local_lid(Lid::PERMISSIVE).set_remote_lid(Lid::PERMISSIVE);
    Req::of(&mut req).unwrap().set_primary(path);
    rig.forge(passive, &req);
    let id = rig.expect(passive, Kind::Request).id();
    let lids = (rig.fabric.lid(passive), rig.fabric.lid(rig.stranger.0));
    let back = rig.connection(passive, id).path();
    assert_eq!((back.source_lid(), back.destination_lid()), lids);
    assert_eq!((back.destination_gid(), back.hop_limit()), (path.local_gid(), 4));
}

fn a_rep_cannot_raise_our_initiator_depth(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let path = rig.fabric.path(rig.active, rig.stranger.0).unwrap();
    let end = rig.end_of(rig.active, QpType::Rc);
    let request = Request::new(SERVICE, &path).parameters(Parameters::new().initiator_depth(1));
    rig.connect(end, &request).unwrap();
    let (req, mut rep) = (Req::of(rig.stranger_hears(ms(1))[0]).unwrap(), Mad::default());
    Rep::write(&mut rep, 0)
        .set_local_id(1)
        .set_remote_id(req.local_id())
        .set_qpn(Qpn::new(7))
        .set_responder_resources(255);
    rig.forge(rig.active, &rep);
    rig.expect(rig.active, Kind::Established);
    assert_eq!(rig.status(end).initiator_depth(), 1);
}

fn another_cms_id_is_stale(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    rig.cm(rig.active).listen(SERVICE).unwrap();
    let foreign = rig.listener;
    assert_eq!(rig.cm(rig.active).destroy(foreign), Err(CmError::Stale));
}
