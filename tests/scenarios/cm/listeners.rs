//! Backlogs, contexts, and listeners by IP address and port.

use std::net::SocketAddr;

use mad_core::cm::CmEventKind as Kind;
use mad_core::sa::Query;

use super::*;

on_both_drivers!(
    a_passing_shortage_draws_silence_and_the_retry_succeeds,
    events_carry_the_users_context,
    an_ip_listener_takes_only_its_own_address,
    a_request_leaves_the_backlog_once,
);

fn a_passing_shortage_draws_silence_and_the_retry_succeeds(driver: DriverKind) {
    for (slots, backlog, is_sidr) in [(3, 9, false), (9, 1, false), (3, 9, true), (9, 1, true)] {
        let mut rig = Rig::with(driver, 1, slots);
        let (path, service, passive) = (rig.primary, ServiceId::new(7), rig.passive);
        let (listen, cm) = (Listen::new(service).backlog(backlog), rig.cm(passive));
        if is_sidr { cm.listen_sidr(listen) } else { cm.listen(listen) }.unwrap();
        let (request, (cm, driver)) =
            (Request::new(service, &path), rig.fabric.cm_and_driver(rig.active));
        for qpn in [100, 101].map(Qpn::new) {
            match is_sidr {
                true => cm.send_sidr_req(driver, &request).unwrap(),
                false => cm.send_req(driver, QpType::Rc, qpn, &request).unwrap(),
            };
        }
        let asked = if is_sidr { Kind::SidrRequest } else { Kind::Request };
        let first = rig.expect(passive, asked).id();
        assert_eq!(rig.kinds_after(passive, ms(5000)), []);
        assert_eq!(rig.kinds_after(rig.active, ms(0)), []);
        rig.cm(passive).destroy(first).unwrap();
        rig.expect(passive, asked);
    }
}

fn events_carry_the_users_context(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let (path, service) = (rig.primary, ServiceId::new(7));
    rig.cm(rig.passive).listen(Listen::new(service).context(1)).unwrap();
    for (parameters, context) in [(Parameters::new(), 1), (Parameters::new().context(2), 2)] {
        let (a, p) = rig.ends(QpType::Rc);
        rig.connect(a, &Request::new(service, &path).parameters(Parameters::new().context(3)))
            .unwrap();
        let request = rig.expect(p.host, Kind::Request);
        rig.accept(p, request.id(), &parameters).unwrap();
        let established = [p, a].map(|end| rig.expect(end.host, Kind::Established).context());
        assert_eq!((request.context(), established), (1, [context, 3]));
    }

    let sa = rig.fabric.sa(rig.active);
    sa.get(1, &Query::path_to_lid(path.destination_lid()).context(4)).unwrap();
    let subscription = sa.subscribe(1, TrapNumber::ANY).unwrap();
    sa.set_context(subscription, 5).unwrap();
    let contexts =
        [(); 2].map(|()| rig.fabric.next_sa_event(rig.active, ms(100)).unwrap().context());
    assert_eq!(contexts, [4, 5]);
}

fn an_ip_listener_takes_only_its_own_address(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let path = rig.primary;
    let [client, server, other, v4]: [SocketAddr; 4] =
        ["[fd00::1]:9", "[fd00::2]:7174", "[fd00::3]:7174", "10.0.0.2:7174"]
            .map(|it| it.parse().unwrap());
    rig.cm(rig.passive).listen(Listen::ip(server)).unwrap();
    let ask = |rig: &mut Rig, request: Request<'_>| {
        let end = rig.end_of(rig.active, QpType::Rc);
        rig.connect(end, &request)
    };
    let with =
        |data| Request::ip(client, server, &path).parameters(Parameters::new().private_data(data));

    ask(&mut rig, with(&[7; 56])).unwrap();
    let request = rig.expect(rig.passive, Kind::Request);
    assert_eq!(
        (request.ip_addresses(), request.private_data()),
        (Some((client, server)), &[7; 56][..])
    );
    assert_eq!(request.service(), ServiceId::new(0x0106_1c06));

    assert_eq!(ask(&mut rig, with(&[7; 57])), Err(CmError::PrivateDataTooLong(56)));
    assert_eq!(ask(&mut rig, Request::ip(client, v4, &path)), Err(CmError::MixedIpVersions));
    for (refused, reason) in [
        (Request::ip(client, other, &path), RejectReason::CONSUMER),
        (Request::new(request.service(), &path), RejectReason::CONSUMER),
        (with(&[]).port_space(PortSpace::Ib), RejectReason::INVALID_SERVICE),
    ] {
        ask(&mut rig, refused).unwrap();
        rig.expect(rig.active, Kind::Rejected(reason));
    }
    assert_eq!(ask(&mut rig, with(&[]).vlan(1)), Err(CmError::Path(PathError::VlanOnInfiniBand)));
}

fn a_request_leaves_the_backlog_once(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let (path, service, passive) = (rig.primary, ServiceId::new(7), rig.passive);
    rig.cm(passive).listen(Listen::new(service).backlog(1)).unwrap();
    let request = Request::new(service, &path);
    rig.managed(&request);
    for _ in 0..2 {
        let end = rig.end_of(rig.active, QpType::Rc);
        rig.connect(end, &request).unwrap();
    }
    assert_eq!(rig.kinds_after(passive, ms(5000)), [Kind::Request]);
}
