//! REQs and calls that are refused, and the reasons given.

use mad_core::Errno;
use mad_core::cm::CmEventKind as Kind;
use mad_core::driver::DriverError;
use mad_core::qp::QpState;
use mad_core::wire::connection::{Subject, Transport};

use super::*;

on_both_drivers!(
    an_unsuitable_req_is_rejected_with_its_reason,
    unsuitable_calls_say_why_and_change_nothing,
    another_cms_id_is_stale,
    calls_out_of_turn_are_refused,
);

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
    assert_eq!(rig.forge(passive, &one_too_many), []);
    let listener = rig.listener;
    rig.cm(passive).destroy(listener).unwrap();
    assert_eq!(reasons(&rig.forge(passive, &one_too_many)), [RejectReason::INVALID_SERVICE]);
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

fn another_cms_id_is_stale(driver: DriverKind) {
    let mut rig = Rig::new(driver);
    rig.cm(rig.active).listen(SERVICE).unwrap();
    let foreign = rig.listener;
    assert_eq!(rig.cm(rig.active).destroy(foreign), Err(CmError::Stale));
}

#[test]
fn errors_and_events_pass_on_their_cause() {
    let (lacking, reason) = (DriverError::Unsupported("path migration"), RejectReason::CONSUMER);
    let errors = [CmError::Full, CmError::NotArmed, CmError::Driver(lacking)];
    assert_eq!(
        errors.map(|error| error.errno()),
        [Errno::ENOMEM, Errno::EAGAIN, Errno::EOPNOTSUPP]
    );
    assert_eq!(
        CmError::AlternatePath(PathError::DifferentMtu).to_string(),
        "the alternate path must have the same MTU as the primary"
    );
    assert_eq!(
        PathError::UnknownPKey.to_string(),
        "the path is in a partition that its port is not in"
    );
    assert_eq!(Kind::Rejected(reason).to_string(), format!("rejected: {reason}"));
}

fn calls_out_of_turn_are_refused(driver: DriverKind) {
    let is_out_of_turn = |error| matches!(error, Some(CmError::WrongState { .. }));
    let mut rig = Rig::new(driver);
    let (primary, spare) = (rig.primary, rig.spare);
    let request = Request::new(SERVICE, &primary).alternate(&spare);
    let Link { a, p, a_id, p_id } = rig.requested(&request);
    assert!(rig.connection(a.host, a_id).init_attributes().is_ok());
    assert!(is_out_of_turn(rig.connection(a.host, a_id).rts_attributes().err()));
    assert!(is_out_of_turn(rig.cm(p.host).notify_established(p_id).err()));
    rig.send_rep(p, p_id, &Parameters::new()).unwrap();
    assert!(is_out_of_turn(rig.connection(p.host, p_id).reload_attributes().err()));
    assert_eq!(rig.cm(p.host).disconnect(p_id), Err(CmError::NotManaged));

    // A QP serves one connection.
    let second = rig.requested(&request).p_id;
    assert_eq!(rig.send_rep(p, second, &Parameters::new()), Err(CmError::QpInUse));

    let managed = rig.end_of(a.host, QpType::Rc);
    let id = rig.connect(managed, &request).unwrap();
    assert!(is_out_of_turn(rig.migrate(a.host, id).err()));
    let listener = rig.listener;
    assert!(is_out_of_turn(rig.connection(p.host, listener).init_attributes().err()));
}
