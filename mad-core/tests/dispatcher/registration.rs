use mad_core::wire::{AttributeId, Class, Mad, Method, Status};
use mad_core::*;

use crate::mock::Mock;
use crate::rig::*;

fn refusal(rig: &mut Rig, registration: Registration) -> RegistrationError {
    match rig.port.register(registration) {
        Err(Error::Registration(error)) => error,
        other => panic!("{registration:?} gave {other:?}"),
    }
}

fn vendor(class: u8, oui: u32) -> Registration {
    server(Class::new(class), &[Method::GET]).oui(oui)
}

#[test]
fn a_refused_agent_holds_none_of_its_methods() {
    let mut rig = Rig::new();
    let getter = rig.port.register(server(VENDOR, &[Method::GET])).unwrap();
    let clash = refusal(&mut rig, server(VENDOR, &[Method::SET, Method::GET]));
    assert_eq!(
        (clash, clash.errno()),
        (RegistrationError::MethodTaken(Method::GET), Errno::EINVAL)
    );
    let setter = rig.port.register(server(VENDOR, &[Method::SET])).unwrap();

    rig.arrive(&mad(VENDOR, Method::SET));
    assert_eq!((rig.received(getter).len(), rig.received(setter).len()), (0, 1));
}

#[test]
fn ownership_is_by_class_version_method_and_oui() {
    let mut rig = Rig::new();
    let get_of =
        |class, version| Mad::new(Class::new(class), version, Method::GET, AttributeId::new(1));
    let directed = Mad::directed_smp(Method::GET, AttributeId::SM_INFO, 0, &Default::default());
    let owners = [
        (server(VENDOR, &[Method::GET]), get_of(0x09, 1)),
        (server(VENDOR, &[Method::GET]).class(VENDOR, 2), get_of(0x09, 2)),
        (vendor(0x30, 0xaa), *get_of(0x30, 1).set_oui(0xaa)),
        (vendor(0x30, 0xbb), *get_of(0x30, 1).set_oui(0xbb)),
        (server(Class::SUBNET_LID_ROUTED, &[Method::GET]), get_of(0x01, 1)),
        (server(Class::SUBNET_DIRECTED_ROUTE, &[Method::GET]), directed),
    ];
    let agents = owners.map(|(registration, _)| rig.port.register(registration).unwrap());
    for (index, (_, request)) in owners.iter().enumerate() {
        rig.arrive(request);
        let takers: Vec<_> =
            (0..agents.len()).filter(|&at| !rig.received(agents[at]).is_empty()).collect();
        assert_eq!(takers, [index]);
    }
    // Outside the vendor range an OUI divides nothing.
    assert_eq!(refusal(&mut rig, vendor(0x09, 0xcc)), RegistrationError::MethodTaken(Method::GET));
}

#[test]
fn malformed_registrations_are_refused_with_their_reason() {
    use RegistrationError::*;
    let mut rig = Rig::new();
    let (lid_routed, directed) = (Class::SUBNET_LID_ROUTED, Class::SUBNET_DIRECTED_ROUTE);
    let mut cases = vec![
        (Registration::gsi().class(VENDOR, 0x83), BadVersion(0x83)),
        (vendor(0x30, 0), BadOui(0)),
        (vendor(0x4f, 0), BadOui(0)),
        (vendor(0x30, 1 << 24), BadOui(1 << 24)),
        (Registration::gsi().class(lid_routed, 1), WrongInterface(lid_routed)),
        (Registration::gsi().class(directed, 1), WrongInterface(directed)),
        (Registration::smi().class(VENDOR, 1), WrongInterface(VENDOR)),
        (Registration::gsi().methods([Method::GET]), NoClass),
        (server(Class::SUBNET_ADMINISTRATION, &[]).rmpp(2), BadRmppVersion(2)),
        (server(VENDOR, &[]).rmpp(1), ClassHasNoRmpp(VENDOR)),
        (server(directed, &[]).own_rmpp(), ClassHasNoRmpp(directed)),
        (server(VENDOR, &[Method::GET_RESPONSE]), ResponseMethod(Method::GET_RESPONSE)),
    ];
    cases.extend(
        [0, 0x50, 0x80, 0x82, 0xff].map(|class| (vendor(class, 1), BadClass(Class::new(class)))),
    );
    for (registration, reason) in cases {
        assert_eq!(refusal(&mut rig, registration), reason);
        assert_eq!(reason.errno(), Errno::EINVAL);
    }
    for class in [0x03, 0x06, 0x10, 0x12, 0x30] {
        rig.port.register(vendor(class, 1).rmpp(1)).unwrap();
    }
    rig.port.register(vendor(0x4f, 1).class(Class::new(0x4f), 0x82)).unwrap();
    assert_eq!(
        WrongInterface(directed).to_string(),
        "class SubnDR travels on QP0; start from Registration::smi"
    );
}

#[test]
fn a_class_and_version_have_at_most_eight_ouis() {
    let mut rig = Rig::new();
    let agents: Vec<_> = (1..=8).map(|oui| rig.port.register(vendor(0x31, oui)).unwrap()).collect();
    let ninth = refusal(&mut rig, vendor(0x31, 9));
    assert_eq!((ninth, ninth.errno()), (RegistrationError::TooManyOuis, Errno::ENOMEM));
    rig.port.register(server(Class::new(0x31), &[Method::SET]).oui(8)).unwrap();
    rig.port.register(vendor(0x32, 9)).unwrap();
    rig.port.unregister(agents[0]).unwrap();
    rig.port.register(vendor(0x31, 9)).unwrap();
}

#[test]
fn full_tables_say_what_to_raise() {
    let mut rig = Rig::with(Mock::default(), PortConfig::new(1, Limits::SMALL.with_agents(2)));
    rig.port.register(server(VENDOR, &[Method::GET]).receive_quota(4)).unwrap();
    let greedy = refusal(&mut rig, server(VENDOR, &[Method::SET]).receive_quota(3));
    assert!(matches!(greedy, RegistrationError::QuotaUnavailable { available: 2, .. }));
    rig.port.register(server(VENDOR, &[Method::SET])).unwrap();
    let full = refusal(&mut rig, Registration::gsi());
    assert_eq!(full, RegistrationError::TooManyAgents);
    assert!(full.to_string().contains("Limits::agents"));
}

#[test]
fn a_port_without_qp0_takes_no_subnet_management_agent() {
    let mut rig =
        Rig::with(Mock { has_smi: false, ..Mock::default() }, PortConfig::new(1, Limits::SMALL));
    assert_eq!(refusal(&mut rig, Registration::smi()), RegistrationError::NoSmi);
    assert!(rig.mock.transitions.iter().all(|(interface, ..)| *interface == Gsi));
    assert_eq!(rig.port.next_deadline(), None);
}

#[test]
fn responses_are_known_by_method_and_for_the_baseboard_class_by_modifier() {
    assert!(mad(VENDOR, Method::new(0x92)).is_response());
    assert!(mad(VENDOR, Method::TRAP_REPRESS).is_response());
    assert!(mad(Class::BASEBOARD, Method::SEND).set_modifier(1).is_response());
    assert!(!mad(Class::BASEBOARD, Method::SEND).set_modifier(2).is_response());
    assert!(!mad(VENDOR, Method::SEND).set_modifier(1).is_response());

    let mut rig = Rig::new();
    let owner =
        rig.port.register(server(Class::BASEBOARD, &[Method::SEND, Method::TRAP_REPRESS])).unwrap();
    let client = rig.client();
    for method in [Method::SEND, Method::TRAP] {
        rig.port.send(client, &mad(Class::BASEBOARD, method), to_peer().timeout(ms(10))).unwrap();
        rig.run();
        let mut response = rig.last_sent();
        match method {
            Method::SEND => response.set_modifier(1),
            _ => response.set_method(Method::TRAP_REPRESS),
        };
        rig.arrive(&response);
        assert_eq!(rig.received(client).len(), 1);
        rig.arrive(&response);
    }
    assert_eq!(rig.events(owner), []);
}

#[test]
fn a_cm_reply_is_a_request_and_does_not_stop_the_repeats() {
    let mut rig = Rig::new();
    let cm = rig.port.register(server(Class::CONNECTION_MANAGEMENT, &[Method::SEND])).unwrap();
    let mut message = mad(Class::CONNECTION_MANAGEMENT, Method::SEND);
    let options = to_peer().tid(TidPolicy::Keep).timeout(ms(10)).retry_until_cancelled();
    let req = rig.port.send(cm, message.set_tid(0xfeed_0000_0000_0001), options).unwrap();
    rig.run();
    rig.arrive(&message);
    assert_eq!(rig.received(cm).iter().map(Received::request).collect::<Vec<_>>(), [None]);

    rig.run_for(ms(1000));
    assert_eq!(rig.mock.wire.len(), 101);
    assert_eq!(rig.last_sent(), message);
    rig.port.cancel(req).unwrap();
    rig.run_for(ms(1000));
    assert_eq!(rig.ends(cm), [(0, Err(SendFailure::Cancelled))]);
    assert_eq!(rig.mock.wire.len(), 101);
}

#[test]
fn a_late_response_never_reaches_the_agent_that_took_the_place() {
    let mut rig = Rig::new();
    let same_low_half = to_peer().tid(TidPolicy::KeepLowHalf).timeout(ms(100));
    let first = rig.client();
    rig.port.send(first, get().set_tid(0xffff_ffff_0000_0007), same_low_half).unwrap();
    rig.run();
    let old = rig.last_sent();
    assert_eq!((old.tid() as u32, old.tid() >> 56), (7, 0));
    rig.port.unregister(first).unwrap();
    assert_eq!(rig.events(first).last(), Some(&Event::Closed));

    let second = rig.client();
    rig.port.send(second, get().set_tid(7), same_low_half).unwrap();
    rig.run();
    rig.answer(&old);
    assert_eq!(rig.events(second), []);
    assert_eq!(rig.port.send(first, &get(), to_peer()), Err(Error::StaleAgent));
    rig.answer(&rig.last_sent());
    assert_eq!(rig.ends(second), [(0, Ok(()))]);
}

#[test]
fn a_response_keeps_the_requesters_whole_tid() {
    let mut rig = Rig::new();
    let agent = rig.client();
    rig.port
        .send(agent, &get().set_tid(0xab00_0001_0000_0002).response(Status::OK), to_peer())
        .unwrap();
    rig.run();
    assert_eq!(rig.last_sent().tid(), 0xab00_0001_0000_0002);
}

#[test]
fn requests_outside_every_table_match_no_agent() {
    let mut rig = Rig::new();
    let agents = [
        server(Class::SUBNET_DIRECTED_ROUTE, &[Method::GET]),
        server(VENDOR, &[Method::GET]),
        vendor(0x30, 1),
    ]
    .map(|registration| rig.port.register(registration).unwrap());
    let strays = [
        mad(Class::new(0), Method::GET),
        mad(Class::new(0xff), Method::GET),
        *get().set_class_version(0xff),
        *mad(Class::new(0x30), Method::GET).set_oui(2),
    ];
    for stray in strays {
        rig.arrive(&stray);
        rig.run();
        assert_eq!(rig.last_sent(), stray.response(Status::UNSUPPORTED_ATTRIBUTE));
    }
    assert!(agents.iter().all(|&agent| rig.events(agent).is_empty()));
}

#[test]
fn registrations_for_rmpp_can_be_compared() {
    assert_eq!(Registration::gsi().rmpp(1), Registration::gsi().rmpp(1));
    assert_ne!(Registration::gsi().rmpp(1), Registration::gsi().own_rmpp());
}
