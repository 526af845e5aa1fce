//! Finding a UD service.

use mad_core::cm::CmEventKind as Kind;
use mad_core::wire::connection::{SidrRep, SidrStatus};

use super::*;

on_both_drivers!(a_service_is_found_refused_or_given_up_on, a_sidr_rep_ends_no_connection);

fn a_service_is_found_refused_or_given_up_on(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let (path, active, passive) = (rig.spare, rig.active, rig.passive);
    let ask = |rig: &mut Rig, service| {
        let (cm, driver) = rig.fabric.cm_and_driver(active);
        cm.send_sidr_req(driver, &Request::new(service, &path).max_retries(2)).unwrap()
    };

    // A listener for connections does not take them.
    ask(&mut rig, SERVICE);
    rig.expect(active, Kind::SidrReply(Err(SidrStatus::UNSUPPORTED)));
    let listener = rig.cm(passive).listen_sidr(SERVICE).unwrap();

    let id = ask(&mut rig, SERVICE);
    let asked = rig.expect(passive, Kind::SidrRequest).id();
    assert_eq!(rig.connection(passive, asked).port(), 2);
    assert_eq!(rig.kinds_after(passive, ms(5000)), [], "its repeat is no news");
    assert_eq!(rig.sent(AttributeId::CM_SIDR_REQ).len(), 3);
    let answer = Ok((Qpn::new(0x42), QKey::new(0x1111)));
    rig.cm(passive).send_sidr_rep(asked, answer, &[]).unwrap();
    let event = rig.expect(active, Kind::SidrReply(answer));
    assert_eq!((event.id(), event.is_last()), (id, true));

    ask(&mut rig, ServiceId::new(1));
    rig.expect(active, Kind::SidrReply(Err(SidrStatus::UNSUPPORTED)));

    ask(&mut rig, SERVICE);
    let asked = rig.expect(passive, Kind::SidrRequest).id();
    rig.cm(passive).destroy(asked).unwrap();
    rig.expect(active, Kind::SidrReply(Err(SidrStatus::REJECTED)));

    rig.lose(second(active), AttributeId::CM_SIDR_REQ, 3);
    ask(&mut rig, SERVICE);
    assert!(rig.expect(active, Kind::TimedOut).is_last());
    rig.cm(passive).destroy(listener).unwrap();
    rig.assert_nothing_leaks();
}

fn a_sidr_rep_ends_no_connection(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    let primary = rig.primary;
    let Link { a, p, .. } = rig.managed(&Request::new(SERVICE, &primary));
    let (id, mut mad) =
        (Req::of(&rig.last(AttributeId::CM_REQ)).unwrap().local_id(), Mad::default());
    SidrRep::write(&mut mad, 1).set_request_id(id);
    assert_eq!((rig.forge(a.host, &mad), rig.kinds_after(a.host, ms(1))), (vec![], vec![]));
    assert!(rig.carries(a, p, 1));
}
