//! What the two sides agree on.

use mad_core::cm::CmEventKind as Kind;
use mad_core::qp::{Psn, RetryCount, RnrRetryCount, RnrTimer};
use mad_core::wire::connection::{self as wire, Rep, Rtu};

use super::*;

on_both_drivers!(
    the_ack_timeout_allows_for_the_peers_delay,
    psns_depths_and_retry_counts_cross_over,
    with_no_responder_resources_the_peer_may_only_write,
    a_rep_cannot_raise_our_initiator_depth,
    a_path_from_the_sa_is_all_that_a_user_supplies,
    a_req_from_behind_a_router_is_answered_through_it,
    private_data_has_each_messages_limit,
    a_routed_path_keeps_the_lids_that_it_names,
    rc_may_ask_for_all_the_reads_of_the_device_and_uc_offers_none,
    each_connection_starts_at_a_psn_of_its_own,
    a_rep_lowers_what_the_peer_may_have_open,
);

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

fn a_routed_path_keeps_the_lids_that_it_names(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let (passive, mut req) = (rig.passive, rig.strangers_req(5, 77));
    let mut path = Req::of(&req).unwrap().primary();
    path.set_subnet_local(false).set_hop_limit(4).set_local_lid(Lid::new(800));

    Req::of(&mut req).unwrap().set_primary(*path.clone().set_remote_lid(Lid::new(900)));
    assert_eq!(reasons(&rig.forge(passive, &req)), [RejectReason::INVALID_LID]);
    Req::of(&mut req).unwrap().set_primary(path);
    rig.forge(passive, &req);
    let id = rig.expect(passive, Kind::Request).id();
    assert_eq!(rig.connection(passive, id).path().destination_lid(), Lid::new(800));
}

fn rc_may_ask_for_all_the_reads_of_the_device_and_uc_offers_none(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let (path, most) = (rig.primary, rig.fabric.verbs(rig.active).limits().max_initiator_depth());
    let request = Request::new(SERVICE, &path).parameters(Parameters::new().initiator_depth(most));
    for (qp_type, depth) in [(QpType::Rc, most), (QpType::Uc, 0)] {
        rig.managed_of(qp_type, &request);
        assert_eq!(Req::of(rig.last(AttributeId::CM_REQ)).unwrap().initiator_depth(), depth);
    }
}

fn each_connection_starts_at_a_psn_of_its_own(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let path = rig.primary;
    for qpn in (100..164).map(Qpn::new) {
        let (cm, driver) = rig.fabric.cm_and_driver(rig.active);
        cm.send_req(driver, QpType::Rc, qpn, &Request::new(SERVICE, &path)).unwrap();
    }
    rig.fabric.run_for(ms(10));
    let reqs = rig.sent(AttributeId::CM_REQ);
    let psns = reqs.iter().map(|(.., req)| Req::of(req).unwrap().starting_psn());
    assert_eq!(psns.collect::<std::collections::BTreeSet<_>>().len(), 64);
}

#[test]
fn times_and_counts_beyond_their_bounds_are_the_bounds() {
    let path = PathRecord::default();
    let request = Request::new(SERVICE, &path);
    assert_eq!(request.response_timeout(32), request.response_timeout(31));
    assert_eq!(request.max_retries(16), request.max_retries(15));
    assert_eq!(request.protected_every(Duration::ZERO), request.protected_every(ms(1)));
}

fn a_rep_lowers_what_the_peer_may_have_open(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let (path, (a, p)) = (rig.primary, rig.ends(QpType::Rc));
    let terms = Parameters::new().responder_resources(4);
    rig.connect(a, &Request::new(SERVICE, &path).parameters(terms)).unwrap();
    let id = rig.expect(p.host, CmEventKind::Request).id();
    rig.accept(p, id, &Parameters::new().initiator_depth(1)).unwrap();
    rig.expect(a.host, CmEventKind::Established);
    assert_eq!(rig.status(a).responder_resources(), 1);
}
