//! Messages that come again, or from a connection that is over.

use mad_core::cm::CmEventKind as Kind;
use mad_core::wire::connection::{self as wire, AprStatus, Mra, Rep, Rtu};

use super::*;

on_both_drivers!(
    a_repeated_req_raises_no_second_event,
    a_req_for_a_connected_qp_is_stale_and_ends_the_old_connection,
    a_rep_for_a_connected_qp_is_stale_too,
    a_repeated_rep_draws_the_same_rtu,
    a_repeated_rep_draws_a_lost_mra_again,
    a_late_req_does_not_divert_the_answer_to_a_lap,
    a_qp_that_its_user_moves_may_connect_again_in_timewait,
    only_a_rej_for_a_timeout_may_name_a_node_in_place_of_our_id,
    a_rep_with_the_id_of_an_open_connection_is_stale,
);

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

fn a_repeated_rep_draws_a_lost_mra_again(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let path = rig.primary;
    let Link { a, p, a_id, .. } = rig.replied(&Request::new(SERVICE, &path));
    rig.lose(a.host, AttributeId::CM_MRA, 1);
    rig.cm(a.host).send_mra(a_id, 24, &[]).unwrap();
    rig.expect(p.host, Kind::Delayed);
}

fn a_late_req_does_not_divert_the_answer_to_a_lap(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let (primary, spare) = (rig.primary, rig.spare);
    let Link { a, p, a_id, p_id } = rig.established(&Request::new(SERVICE, &primary));
    rig.send_lap(a.host, a_id, &spare).unwrap();
    rig.expect(p.host, Kind::AlternateProposed);
    rig.cm(p.host).send_mra(p_id, 24, &[]).unwrap();
    rig.expect(a.host, Kind::Delayed);

    let req = rig.last(AttributeId::CM_REQ);
    assert_eq!(rig.forge(p.host, &req), []);
    rig.cm(p.host).send_apr(p_id, AprStatus::LOADED, &[]).unwrap();
    assert_eq!(rig.kinds_after(a.host, ms(1)), [Kind::AlternateLoaded]);
}

fn a_qp_that_its_user_moves_may_connect_again_in_timewait(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let path = rig.primary;
    let Link { a, p, a_id, p_id } = rig.established(&Request::new(SERVICE, &path));
    rig.cm(a.host).send_dreq(a_id, &[]).unwrap();
    rig.expect(p.host, Kind::DisconnectRequest);
    rig.cm(p.host).send_drep(p_id, &[]).unwrap();
    rig.expect(a.host, Kind::Disconnected);

    rig.send_req(a, &Request::new(SERVICE, &path)).unwrap();
    rig.expect(p.host, Kind::Request);
    assert_eq!(rig.connection(p.host, p_id).state(), ConnectionState::Timewait);
}

fn only_a_rej_for_a_timeout_may_name_a_node_in_place_of_our_id(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let (passive, req) = (rig.passive, rig.strangers_req(5, 77));
    rig.forge(passive, &req);
    rig.expect(passive, Kind::Request);
    for (reason, ends) in [(RejectReason::CONSUMER, false), (RejectReason::TIMEOUT, true)] {
        let mut rej = Mad::default();
        Rej::write(&mut rej, 5)
            .set_local_id(5)
            .set_reason(reason)
            .set_information_len(8)
            .set_node_guid(Req::of(&req).unwrap().node_guid());
        rig.forge(passive, &rej);
        let told = Vec::from_iter(ends.then_some(Kind::Rejected(reason)));
        assert_eq!(rig.kinds_after(passive, ms(1)), told);
    }
}

fn a_rep_with_the_id_of_an_open_connection_is_stale(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let (path, active) = (rig.fabric.path(rig.active, rig.stranger.0).unwrap(), rig.active);
    let rejections = [7, 8].map(|qpn| {
        let (end, mut rep) = (rig.end_of(active, QpType::Rc), Mad::default());
        rig.connect(end, &Request::new(SERVICE, &path)).unwrap();
        let req = Req::of(rig.stranger_hears(ms(1))[0]).unwrap();
        Rep::write(&mut rep, 0)
            .set_local_id(1)
            .set_remote_id(req.local_id())
            .set_qpn(Qpn::new(qpn));
        rig.forge(active, &rep).iter().find_map(Rej::of).map(|rej| rej.reason())
    });
    assert_eq!(rejections, [None, Some(RejectReason::STALE_CONNECTION)]);
}
