//! Many connections at once, from both ends.

use mad_core::cm::CmEventKind as Kind;

use super::*;

const EACH_WAY: usize = 5000;

on_both_drivers!(ten_thousand_requests_from_both_ends_succeed_with_no_retry);

/// Opens connections from both hosts before any time passes, and runs both users until all are
/// established. `qp` gives a new QP's number, and the QP itself if the CM is to move it.
fn open_from_both_ends(rig: &mut Rig, mut qp: impl FnMut(&mut Rig, usize) -> (Qpn, Option<Qp>)) {
    let hosts = [rig.active, rig.passive];
    rig.cm(hosts[0]).listen(SERVICE).unwrap();
    let paths = [rig.primary, rig.fabric.path(hosts[1], hosts[0]).unwrap()];
    for side in (0..2).cycle().take(2 * EACH_WAY) {
        let (request, (number, managed)) = (Request::new(SERVICE, &paths[side]), qp(rig, side));
        let (cm, driver) = rig.fabric.cm_and_driver(hosts[side]);
        match managed {
            Some(qp) => cm.connect(driver, qp, &request),
            None => cm.send_req(driver, QpType::Rc, number, &request),
        }
        .unwrap();
    }
    let (start, mut established) = (rig.fabric.now(), 0);
    while established < 4 * EACH_WAY {
        rig.fabric.run_for(Duration::from_micros(50));
        assert!(millis_between(start, rig.fabric.now()) < 1000, "only {established} ends");
        for (side, host) in hosts.into_iter().enumerate() {
            while let Some(event) = rig.cm(host).next_event() {
                match event.kind() {
                    Kind::Request => {
                        let (number, managed) = qp(rig, side);
                        let (cm, driver) = rig.fabric.cm_and_driver(host);
                        match managed {
                            Some(qp) => cm.accept(driver, event.id(), qp, &Parameters::new()),
                            None => cm.send_rep(driver, event.id(), number, &Parameters::new()),
                        }
                        .unwrap();
                        continue;
                    }
                    Kind::Reply => rig.cm(host).send_rtu(event.id(), &[]).unwrap(),
                    kind => assert_eq!(kind, Kind::Established),
                }
                established += 1;
            }
        }
    }

    let messages = rig.messages();
    assert_eq!(messages.len(), 6 * EACH_WAY, "none is sent twice");
    let (mut open, mut most_open) = (0, 0);
    for (_, from, mad) in messages {
        match (mad.attribute_id(), from == hosts[0]) {
            (AttributeId::CM_REQ, true) => open += 1,
            (AttributeId::CM_REP, false) => open -= 1,
            _ => {}
        }
        most_open = most_open.max(open);
    }
    let receive_depth = if rig.fabric.tavor(hosts[0]).is_some() { 256 } else { 512 };
    assert_eq!(most_open, receive_depth / 4);
}

fn ten_thousand_requests_from_both_ends_succeed_with_no_retry(driver: DriverKind) {
    let mut last = 1;
    open_from_both_ends(&mut Rig::with(driver, 1, 2 * EACH_WAY + 1), |_, _| {
        last += 1;
        (Qpn::new(last), None)
    });
}

/// Only on the simulated HCA, as the hosts' Tavor cards are set up for 64 QPs.
#[test]
fn ten_thousand_managed_connections_from_both_ends_all_reach_rts() {
    let mut rig = Rig::with(DriverKind::Sim, 1, 2 * EACH_WAY + 1);
    let hosts = [rig.active, rig.passive];
    let configs = hosts.map(|host| {
        let verbs = rig.fabric.verbs(host);
        QpConfig::new(QpType::Rc, verbs.alloc_pd().unwrap(), verbs.create_cq(1).unwrap())
    });
    let mut qps = Vec::new();
    open_from_both_ends(&mut rig, |rig, side| {
        let qp = rig.fabric.verbs(hosts[side]).create_qp(&configs[side]).unwrap();
        qps.push((hosts[side], qp));
        (qp.number(), Some(qp))
    });
    assert_eq!(qps.len(), 4 * EACH_WAY);
    for (host, qp) in qps {
        assert_eq!(
            rig.fabric.verbs(host).query_qp(qp).unwrap().state(),
            mad_core::qp::QpState::Rts
        );
    }
}

#[test]
fn each_of_many_listeners_is_found_while_others_come_and_go() {
    let mut cm = Cm::new(vec![CmSlot::EMPTY; 200], 1);
    let services: Vec<_> = (0..200).map(ServiceId::new).collect();
    let mut ids: Vec<_> = services.iter().map(|&service| cm.listen(service).unwrap()).collect();
    for (id, &service) in ids.iter_mut().zip(&services) {
        cm.destroy(*id).unwrap();
        *id = cm.listen(service).unwrap();
        assert!(services.iter().all(|&other| cm.listen(other) == Err(CmError::ServiceTaken)));
    }
}
