//! The SMA and the PMA: in software on the simulated HCA, and as firmware on the Tavor.

use hca_sim::topology::PortId;
use hca_sim::{Aim, DriverKind, Fault};
use mad_core::driver::{InvalidField, PortEvent};
use mad_core::wire::*;
use mad_core::*;

use crate::lab::*;

on_both_drivers![
    a_wrong_m_key_is_refused_by_protection_level,
    the_m_key_lapses_a_lease_after_a_violation,
    violations_stop_at_all_ones,
    bad_ports_blocks_and_values_are_invalid_fields,
    a_refused_set_names_its_field,
    sets_become_port_events,
    sm_info_and_vendor_attributes_go_to_agents,
    a_trap_repeats_until_it_is_repressed,
    trap_256_has_the_route_of_a_directed_smp,
    counters_count_and_are_cleared_by_selection,
    a_permissive_smp_is_on_vl15_with_a_permissive_source,
    a_combined_route_reaches_behind_a_switch,
];

const KEY: u64 = 0x0123_4567_89ab_cdef;

impl Lab {
    fn smp(&mut self, mut smp: Mad, key: u64) -> Option<Mad> {
        smp.smp_mut().unwrap().set_m_key(key);
        self.ask(&smp, Address::DIRECTED)
    }

    fn get_port_info(&mut self, key: u64) -> Option<PortInfo> {
        let get = Mad::directed_smp(Method::GET, AttributeId::PORT_INFO, 0, &path(&[1, 3]));
        self.smp(get, key).map(|answer| answer.attribute())
    }

    /// Sets the server's PortInfo to an edited copy, with the states unchanged unless edited.
    fn set_port_info(
        &mut self,
        key: u64,
        edit: impl FnOnce(&mut PortInfo) -> &mut PortInfo,
    ) -> Option<Status> {
        let mut info = self.fabric.port_info(self.server);
        info.set_state(PortState::NO_CHANGE).set_physical_state(PhysicalState::NO_CHANGE);
        let mut set = Mad::directed_smp(Method::SET, AttributeId::PORT_INFO, 0, &path(&[1, 3]));
        self.smp(*set.set_attribute(edit(&mut info)), key).map(|answer| answer.status())
    }

    fn violations(&self) -> u16 {
        self.fabric.port_info(self.server).m_key_violations()
    }

    fn performance<A: Attribute>(&mut self, of: PortId, method: Method, attribute: &A) -> Mad {
        let mut request = Mad::new(Class::PERFORMANCE, 1, method, A::ID);
        self.ask(request.set_attribute(attribute), Address::gsi(self.fabric.lid(of))).unwrap()
    }
}

fn a_wrong_m_key_is_refused_by_protection_level(driver: DriverKind) {
    for (level, key_shown) in [(0, Some(KEY)), (1, Some(0)), (2, None), (3, None)] {
        let mut lab = Lab::new(driver);
        assert_eq!(
            lab.set_port_info(5, |info| info.set_m_key(KEY).set_m_key_protection(level)),
            Some(Status::OK)
        );
        assert_eq!(lab.get_port_info(1).map(|info| info.m_key()), key_shown);
        assert_eq!(lab.violations(), u16::from(level >= 2));

        assert_eq!(lab.set_port_info(1, |info| info.set_m_key(0)), None);
        assert_eq!(lab.violations(), u16::from(level >= 2) + 1);
        assert_eq!(lab.get_port_info(KEY).map(|info| info.m_key()), Some(KEY));
    }
}

fn the_m_key_lapses_a_lease_after_a_violation(driver: DriverKind) {
    let mut lab = Lab::new(driver);
    lab.set_port_info(0, |info| {
        info.set_m_key(KEY).set_m_key_protection(2).set_m_key_lease_period(10)
    });
    // An SM that repressed the trap would show the key, and so renew the lease.
    lab.set_port_info(KEY, |info| info.set_sm_lid(Lid::UNASSIGNED));
    for is_owner_alive in [true, false] {
        assert_eq!(lab.get_port_info(1), None);
        lab.fabric.run_for(ms(9000));
        assert_eq!(
            lab.get_port_info(if is_owner_alive { KEY } else { 1 }).is_some(),
            is_owner_alive
        );
        lab.fabric.run_for(ms(2000));
    }
    assert_eq!(lab.fabric.port_info(lab.server).m_key_protection(), 0);
    assert_eq!(lab.get_port_info(1).map(|info| info.m_key()), Some(KEY));
}

fn violations_stop_at_all_ones(driver: DriverKind) {
    let mut lab = Lab::new(driver);
    lab.set_port_info(0, |info| info.set_m_key(KEY));
    let intruder = lab.fabric.port_with(lab.client, Limits::DEFAULT.with_sends(70_000));
    let agent = intruder.register(Registration::smi()).unwrap();
    let set = Mad::directed_smp(Method::SET, AttributeId::PORT_INFO, 0, &path(&[1, 3]));
    (0..65_540).for_each(|_| _ = intruder.send(agent, &set, Address::DIRECTED).unwrap());
    lab.fabric.run_for(ms(1000));
    assert_eq!(lab.violations(), 0xffff);
    lab.set_port_info(KEY, |info| info.set_m_key_violations(0));
    assert_eq!(lab.violations(), 0);
}

fn bad_ports_blocks_and_values_are_invalid_fields(driver: DriverKind) {
    let mut lab = Lab::new(driver);
    let (host, switch, invalid, unsupported) =
        (path(&[1, 3]), path(&[1]), Status::INVALID_FIELD, Status::UNSUPPORTED_ATTRIBUTE);
    for (at, attribute, modifier, status) in [
        (&host, AttributeId::PORT_INFO, 1, Status::OK),
        (&host, AttributeId::PORT_INFO, 2, invalid),
        (&host, AttributeId::PORT_INFO, 257, invalid),
        (&switch, AttributeId::PORT_INFO, 36, Status::OK),
        (&switch, AttributeId::PORT_INFO, 37, invalid),
        (&host, AttributeId::PKEY_TABLE, 1, Status::OK),
        (&host, AttributeId::PKEY_TABLE, 2, invalid),
        (&host, AttributeId::GUID_INFO, 4, invalid),
        (&host, AttributeId::VL_ARBITRATION_TABLE, 0, invalid),
        (&host, AttributeId::VL_ARBITRATION_TABLE, 3 << 16, Status::OK),
        (&switch, AttributeId::SL_TO_VL_TABLE, 37 << 8, invalid),
        (&switch, AttributeId::LINEAR_FORWARDING_TABLE, 767, Status::OK),
        (&switch, AttributeId::LINEAR_FORWARDING_TABLE, 768, invalid),
        (&switch, AttributeId::MULTICAST_FORWARDING_TABLE, 3 << 28, invalid),
        (&host, AttributeId::SWITCH_INFO, 0, unsupported),
        (&host, AttributeId::new(0x77), 0, unsupported),
    ] {
        let answer = lab.smp(Mad::directed_smp(Method::GET, attribute, modifier, at), 0).unwrap();
        assert_eq!(answer.raw_status(), 0x8000 | status.get(), "{attribute} {modifier:#x} at {at}");
    }

    let before = lab.fabric.port_info(lab.server);
    assert_eq!(lab.set_port_info(0, |info| info.set_lid(Lid::new(0xc000))), Some(invalid));
    assert_eq!(
        lab.set_port_info(0, |info| info.set_lid(Lid::new(99)).set_state(PortState::ARMED)),
        Some(invalid)
    );
    assert_eq!(lab.fabric.port_info(lab.server), before);
    let bad_port =
        lab.performance(lab.server, Method::GET, PortCounters::default().set_port_select(2));
    assert_eq!(bad_port.status(), invalid);
}

fn a_refused_set_names_its_field(driver: DriverKind) {
    use InvalidField as F;
    let mut lab = Lab::new(driver);
    assert_eq!(lab.fabric.refused_field(lab.server), None);
    let mut check = |field, edit: fn(&mut PortInfo) -> &mut PortInfo| {
        assert_eq!(lab.set_port_info(0, edit), Some(Status::INVALID_FIELD), "{field}");
        assert_eq!(lab.fabric.refused_field(lab.server), Some(field));
    };
    check(F::LID, |info| info.set_lid(Lid::PERMISSIVE));
    check(F::SM_LID, |info| info.set_sm_lid(Lid::PERMISSIVE));
    check(F::WIDTH_ENABLED, |info| info.set_width_enabled(LinkWidths::X12));
    check(F::SPEED_ENABLED, |info| info.set_speed_enabled(LinkSpeeds::from_bits_retain(8)));
    check(F::EXTENDED_SPEED_ENABLED, |info| info.set_extended_speed_enabled(ExtendedSpeeds::NDR));
    check(F::EXTENDED_SPEED2_ENABLED, |info| {
        info.set_extended_speed2_enabled(ExtendedSpeeds2::XDR)
    });
    check(F::NEIGHBOR_MTU, |info| info.set_neighbor_mtu(Mtu::new(6)));
    check(F::OPERATIONAL_VLS, |info| info.set_operational_vls(5));
    check(F::STATE, |info| info.set_state(PortState::ARMED));
    check(F::PHYSICAL_STATE, |info| info.set_physical_state(PhysicalState::LINK_UP));
    check(F::LINK_DOWN_DEFAULT_STATE, |info| {
        info.set_link_down_default_state(PhysicalState::DISABLED)
    });

    let mut set = Mad::directed_smp(Method::SET, AttributeId::SWITCH_INFO, 0, &path(&[1]));
    lab.smp(*set.set_attribute(SwitchInfo::default().set_linear_top(Lid::PERMISSIVE)), 0);
    let field = lab.fabric.refused_field(lab.fabric.find("leaf1").unwrap()).unwrap();
    assert_eq!(field.to_string(), "LinearFDBTop is not below LinearFDBCap");
}

fn sets_become_port_events(driver: DriverKind) {
    use PortEvent::*;
    let mut lab = Lab::new(driver);
    let listener = lab.fabric.port(lab.server).register(Registration::gsi()).unwrap();
    let heard = |lab: &mut Lab, expected: &[PortEvent]| {
        let events: Vec<_> =
            std::iter::from_fn(|| lab.fabric.port(lab.server).next_event(listener)).collect();
        assert_eq!(events, expected.iter().copied().map(Event::Port).collect::<Vec<_>>());
    };
    lab.set_port_info(0, |info| info);
    heard(&mut lab, &[]);
    lab.set_port_info(0, |info| info.set_client_reregister(true));
    heard(&mut lab, &[ClientReregister]);
    lab.set_port_info(0, |info| info.set_lid(Lid::new(500)).set_client_reregister(true));
    assert_eq!(lab.fabric.port(lab.server).attributes().lid(), Lid::new(500));
    heard(&mut lab, &[LidChanged, ClientReregister]);
    lab.set_port_info(0, |info| info.set_lid(Lid::new(0xc000)).set_client_reregister(true));
    heard(&mut lab, &[]);
    lab.set_port_info(0, |info| info.set_sm_lid(Lid::new(77)));
    heard(&mut lab, &[SmChanged]);

    let keys: PKeyTable = [PKey::DEFAULT, PKey::new(0x8001)].into_iter().collect();
    let mut set = Mad::directed_smp(Method::SET, AttributeId::PKEY_TABLE, 0, &path(&[1, 3]));
    assert_eq!(lab.smp(*set.set_attribute(&keys), 0).map(|answer| answer.attribute()), Some(keys));
    heard(&mut lab, &[PKeyChanged]);
}

fn sm_info_and_vendor_attributes_go_to_agents(driver: DriverKind) {
    let mut lab = Lab::new(driver);
    let manager = Registration::smi()
        .class(Class::SUBNET_DIRECTED_ROUTE, 1)
        .methods([Method::GET, Method::SET]);
    let agent = lab.fabric.port(lab.server).register(manager).unwrap();
    lab.fabric.attach(lab.server, agent, Echo);
    for (attribute, is_for_agent) in
        [(0x0020, true), (0xff00, true), (0xffff, true), (0x0011, false), (0xfeff, false)]
    {
        let before = lab.fabric.port(lab.server).counter(Counter::SendsAccepted);
        assert!(
            lab.smp(
                Mad::directed_smp(Method::GET, AttributeId::new(attribute), 0, &path(&[1, 3])),
                0
            )
            .is_some()
        );
        assert_eq!(
            lab.fabric.port(lab.server).counter(Counter::SendsAccepted) - before,
            u64::from(is_for_agent)
        );
    }
}

fn a_trap_repeats_until_it_is_repressed(driver: DriverKind) {
    let mut lab = Lab::new(driver);
    lab.set_port_info(0, |info| info.set_m_key(KEY));
    let (packets, manager) = (tap(&mut lab.fabric), lab.fabric.first_host());
    let is_repress = |packet: &hca_sim::Packet| {
        packet.mad().is_some_and(|mad| mad.method() == Method::TRAP_REPRESS)
    };
    lab.fabric.inject(manager, Fault::Drop, Aim::matching(is_repress));
    lab.set_port_info(0x99, |info| info);
    lab.fabric.run_for(ms(10_000));

    let packets = packets.borrow();
    let traps =
        packets.iter().filter_map(|(_, from, packet)| Some((*from, packet.lrh(), packet.mad()?)));
    let traps: Vec<_> = traps
        .filter(|(from, _, mad)| *from == lab.server && mad.method() == Method::TRAP)
        .collect();
    let [(_, lrh, first), (_, _, second)] = traps[..] else { panic!("{traps:?}") };
    let notice: Notice = first.attribute();
    assert_eq!((lrh.destination(), first.tid()), (lab.fabric.lid(manager), second.tid()));
    assert_eq!(
        (notice.trap_number(), notice.issuer()),
        (TrapNumber::BAD_M_KEY, lab.fabric.lid(lab.server))
    );
    assert_eq!(notice.details()[14..22], 0x99u64.to_be_bytes());
}

fn trap_256_has_the_route_of_a_directed_smp(driver: DriverKind) {
    let mut lab = Lab::new(driver);
    lab.set_port_info(0, |info| info.set_m_key(KEY));
    let packets = tap(&mut lab.fabric);
    let mut details_after = |hops: &[u8]| {
        let set = Mad::directed_smp(Method::SET, AttributeId::PORT_INFO, 0, &path(hops));
        assert_eq!(lab.smp(set, 1), None);
        let mut mads = packets.take().into_iter().filter_map(|(.., packet)| packet.mad());
        let trap = mads.rfind(|mad| mad.method() == Method::TRAP).unwrap();
        trap.attribute::<Notice>().details().to_vec()
    };
    let details = details_after(&[1, 3]);
    assert_eq!((&details[4..6], &details[23..28]), (&[0xff, 0xff][..], &[0x82, 0, 2, 1, 0][..]));
}

#[test]
fn trap_256_says_that_a_long_route_is_cut() {
    let mut text = String::from(
        "Hca 1 \"near\"\n[1] \"s0\"[1]\nHca 1 \"far\"\n[1] \"s39\"[2]\nSwitch 2 \"s39\"\n",
    );
    text.extend((0..39).map(|n| format!("Switch 2 \"s{n}\"\n[2] \"s{}\"[1]\n", n + 1)));
    let mut lab = Lab::on(hca_sim::Fabric::new(text.parse().unwrap(), 1), "near", "far");
    let mut hops = [2; 41];
    hops[0] = 1;
    let mut set = Mad::directed_smp(Method::SET, AttributeId::PORT_INFO, 0, &path(&hops));
    let mut info = lab.fabric.port_info(lab.server);
    set.set_attribute(info.set_physical_state(PhysicalState::NO_CHANGE).set_m_key(KEY));
    let packets = tap(&mut lab.fabric);
    assert_eq!([0, 0].map(|key| lab.smp(set, key).is_some()), [true, false]);
    let mut mads = packets.take().into_iter().filter_map(|(.., packet)| packet.mad());
    let notice: Notice = mads.find(|mad| mad.method() == Method::TRAP).unwrap().attribute();
    assert_eq!((notice.details()[23], &notice.details()[25..]), (0xc0 | 29, &[1; 29][..]));
}

fn counters_count_and_are_cleared_by_selection(driver: DriverKind) {
    let mut lab = Lab::new(driver);
    let (server, mut select) = (lab.server, *PortCounters::default().set_port_select(1));
    lab.performance(server, Method::SET, select.set_counter_select(0xffff));
    lab.ping(0..10, lab.options());
    lab.events();
    // The answer to the Set has left since, and this request has come. A MAD is 72 words.
    let counters: PortCountersExtended = lab
        .performance(server, Method::GET, PortCountersExtended::default().set_port_select(1))
        .attribute();
    assert_eq!(
        (counters.transmit_packets(), counters.receive_packets(), counters.receive_data()),
        (11, 11, 11 * 72)
    );
    let counters: PortCounters =
        lab.performance(server, Method::SET, select.set_counter_select(1 << 14)).attribute();
    assert_eq!((counters.transmit_packets(), counters.receive_packets()), (0, 12));

    // LinkDowned has 8 bits, and the sum over all ports stops at all ones too.
    for _ in 0..300 {
        lab.fabric.link_down(server);
        lab.fabric.link_up(server);
    }
    lab.fabric.run_for(ms(5000));
    let switch = lab.fabric.find("leaf1").unwrap();
    for (node, port, downed) in
        [(server, 1, 255), (switch, 2, 0), (switch, PortCounters::ALL_PORTS, 255)]
    {
        let counters: PortCounters =
            lab.performance(node, Method::GET, select.set_port_select(port)).attribute();
        assert_eq!(counters.link_downed(), downed);
    }
}

fn a_permissive_smp_is_on_vl15_with_a_permissive_source(driver: DriverKind) {
    let mut lab = Lab::new(driver);
    let packets = tap(&mut lab.fabric);
    lab.get_port_info(0).unwrap();
    lab.ping(0..1, lab.options());
    lab.events();
    let headers = |(_, _, packet): &(_, _, hca_sim::Packet)| {
        assert!(packet.has_valid_crcs());
        (packet.lrh().virtual_lane(), packet.lrh().source(), packet.deth().unwrap().qkey().get())
    };
    let (client, server) = (lab.fabric.lid(lab.client), lab.fabric.lid(lab.server));
    assert_eq!(
        packets.borrow().iter().map(headers).collect::<Vec<_>>(),
        [
            (15, Lid::PERMISSIVE, 0),
            (15, Lid::PERMISSIVE, 0),
            (0, client, 0x8001_0000),
            (0, server, 0x8001_0000)
        ]
    );
}

fn a_combined_route_reaches_behind_a_switch(driver: DriverKind) {
    let mut lab = Lab::new(driver);
    let mut get = Mad::directed_smp(Method::GET, AttributeId::NODE_DESCRIPTION, 0, &path(&[3]));
    get.directed_mut().unwrap().set_source(lab.fabric.lid(lab.client));
    let switch = Address::smi(lab.fabric.lid(lab.fabric.find("leaf1").unwrap()));
    assert_eq!(lab.ask(&get, switch).unwrap().attribute::<NodeDescription>().text(), b"host3");
}
