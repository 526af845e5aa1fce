//! No peer delays another.

use mad_core::cm::CmEventKind as Kind;

use super::*;

on_both_drivers!(reqs_to_a_dead_host_delay_no_other, a_reply_goes_to_qp1);

fn reqs_to_a_dead_host_delay_no_other(driver: DriverKind) {
    let mut rig = Rig::with(driver, 1, 10_001);
    let primary = rig.primary;
    let dead = *primary.clone().set_destination_lid(Lid::new(900));
    let (cm, driver) = rig.fabric.cm_and_driver(rig.active);
    for qpn in (1000..11_000).map(Qpn::new) {
        cm.send_req(driver, QpType::Rc, qpn, &Request::new(SERVICE, &dead)).unwrap();
    }
    let start = rig.fabric.now();
    rig.managed(&Request::new(SERVICE, &primary));
    assert!(millis_between(start, rig.fabric.now()) < 10);
    assert!(rig.sent(AttributeId::CM_REQ).len() <= 129, "the dead host has a window too");
}

fn a_reply_goes_to_qp1(driver: DriverKind) {
    use mad_core::qp::{Psn, QpState};
    use mad_core::verbs::Datagram;

    let mut rig = Rig::new(driver);
    let (req, lid) = (rig.strangers_req(5, 77), rig.fabric.lid(rig.passive));
    let verbs = rig.fabric.verbs(rig.stranger.0);
    let (pd, cq) = (verbs.alloc_pd().unwrap(), verbs.create_cq(4).unwrap());
    let qp = verbs.create_qp(&QpConfig::new(QpType::Ud, pd, cq)).unwrap();
    let to = |state| QpAttributes::new().state(state);
    let init = to(QpState::Init).port(1).pkey_index(0).qkey(QKey::GSI);
    for attributes in [init, to(QpState::Rtr), to(QpState::Rts).send_psn(Psn::new(0))] {
        verbs.modify_qp(qp, &attributes).unwrap();
    }
    let region = verbs.alloc_region(pd, Mad::LEN, Access::NONE).unwrap();
    verbs.write_region(region, 0, req.as_bytes()).unwrap();
    let cm = Datagram::new(verbs.create_ah(pd, 1, &lid.into()).unwrap(), Qpn::GSI, QKey::GSI);
    verbs.post_send(qp, &[SendWork::send(WorkId::new(1), &[region.all()]).to(cm)]).unwrap();

    let id = rig.expect(rig.passive, Kind::Request).id();
    rig.cm(rig.passive).reject(id, RejectReason::CONSUMER, &[]).unwrap();
    assert_eq!(reasons(&rig.stranger_hears(ms(1))), [RejectReason::CONSUMER]);
}
