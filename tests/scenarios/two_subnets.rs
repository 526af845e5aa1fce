//! An adapter with a port in each of two subnets. Neither subnet may reach the other's port.

use hca_sim::topology::PortId;
use hca_sim::{DriverKind, Fabric};
use mad_core::driver::PortCounter;
use mad_core::wire::*;
use mad_core::*;

use crate::lab::*;

on_both_drivers![
    a_get_needs_the_key_of_the_port_that_it_names,
    a_set_acts_only_on_the_port_where_it_arrived,
    a_violation_through_the_other_port_is_trapped_and_starts_the_lease,
    tables_are_those_of_the_arrival_port,
    counters_are_cleared_only_on_the_arrival_port,
];

const FABRIC: &str = r#"
Hca 1 "sm"
Hca 2 "dual"
Hca 1 "other"
Switch 4 "swA"
[1] "sm"[1]
[2] "dual"[1]
Switch 4 "swB"
[1] "other"[1]
[2] "dual"[2]
"#;

const KEY: u64 = 0x5ec2e7;

struct Subnets {
    fabric: Fabric,
    sm: PortId,
    other: PortId,
    /// Port 1 of `dual`, in the subnet of `sm`.
    guarded: PortId,
}

impl Subnets {
    /// Both subnets are up, and the first has the manager.
    fn new(driver: DriverKind) -> Self {
        let mut fabric = Fabric::new(FABRIC.parse().unwrap(), 1).with_driver(driver);
        let [sm, other, guarded] = ["sm", "other", "dual"].map(|name| fabric.find(name).unwrap());
        fabric.bring_up_from(other).unwrap();
        fabric.stop_manager();
        fabric.bring_up_from(sm).unwrap();
        Self { fabric, sm, other, guarded }
    }

    fn protect(&mut self, from: PortId, level: u8) {
        let port = self.guarded.with_number(if from == self.sm { 1 } else { 2 });
        let mut info = self.settings(port);
        info.set_m_key(KEY).set_m_key_protection(level).set_m_key_lease_period(10);
        assert_eq!(self.smp(from, Method::SET, 0, &info, 0).unwrap().status(), Status::OK);
    }

    /// The PortInfo whose Set changes nothing.
    fn settings(&self, port: PortId) -> PortInfo {
        let mut info = self.fabric.port_info(port);
        *info.set_state(PortState::NO_CHANGE).set_physical_state(PhysicalState::NO_CHANGE)
    }

    fn smp<A: Attribute>(
        &mut self,
        from: PortId,
        method: Method,
        modifier: u32,
        attribute: &A,
        key: u64,
    ) -> Option<Mad> {
        let mut smp = Mad::directed_smp(method, A::ID, modifier, &path(&[1, 2]));
        smp.set_attribute(attribute).smp_mut().unwrap().set_m_key(key);
        ask(&mut self.fabric, from, &smp, Address::DIRECTED)
    }

    fn key_seen_by_other(&mut self, modifier: u32, key: u64) -> Option<u64> {
        let answer = self.smp(self.other, Method::GET, modifier, &PortInfo::default(), key);
        answer.map(|answer| answer.attribute::<PortInfo>().m_key())
    }

    fn violations(&self) -> [u16; 2] {
        [1, 2].map(|port| self.fabric.port_info(self.guarded.with_number(port)).m_key_violations())
    }
}

fn a_get_needs_the_key_of_the_port_that_it_names(driver: DriverKind) {
    for (level, shown) in [(0, Some(KEY)), (1, Some(0)), (2, None), (3, None)] {
        let mut nets = Subnets::new(driver);
        nets.protect(nets.sm, level);
        assert_eq!([1, 1 << 31 | 1].map(|port| nets.key_seen_by_other(port, 0)), [shown; 2]);
        assert_eq!(nets.key_seen_by_other(1, KEY), Some(KEY));
        assert_eq!(nets.key_seen_by_other(2, 0), Some(0));
        assert_eq!(nets.violations(), [2 * u16::from(level >= 2), 0]);
    }

    let mut nets = Subnets::new(driver);
    nets.protect(nets.sm, 2);
    // The Tavor's driver keeps vendors' attributes from its firmware.
    if driver == DriverKind::Sim {
        let answers = [0, KEY]
            .map(|key| nets.smp(nets.other, Method::GET, 1, &MlnxExtPortInfo::default(), key));
        assert_eq!(answers.map(|answer| answer.is_some()), [false, true]);
    }
    let [before, _] = nets.violations();
    nets.protect(nets.other, 2);
    assert_eq!(nets.key_seen_by_other(1, 0), None);
    assert_eq!(nets.violations(), [before + 1, 1]);
}

fn a_set_acts_only_on_the_port_where_it_arrived(driver: DriverKind) {
    let mut nets = Subnets::new(driver);
    let listener = nets.fabric.port(nets.guarded).register(Registration::gsi()).unwrap();
    let mut hostile = nets.settings(nets.guarded);
    hostile.set_lid(Lid::new(99)).set_client_reregister(true);
    hostile.set_physical_state(PhysicalState::DISABLED);
    for key in [0, KEY] {
        let ports = [1, 2].map(|number| nets.guarded.with_number(number));
        let before = ports.map(|port| nets.fabric.port_info(port));
        let answer: PortInfo =
            nets.smp(nets.other, Method::SET, 1, &hostile, key).unwrap().attribute();
        nets.fabric.run_for(ms(10));
        assert_eq!(ports.map(|port| nets.fabric.port_info(port)), before);
        assert_eq!((answer.lid(), answer.client_reregister()), (before[0].lid(), false));
        assert_eq!(nets.fabric.port(nets.guarded).next_event(listener), None);
        if key == 0 {
            nets.protect(nets.sm, 0);
        }
    }
    assert_eq!(nets.smp(nets.other, Method::SET, 1, &hostile, 0), None);
    assert_eq!(nets.violations(), [1, 0]);
}

fn a_violation_through_the_other_port_is_trapped_and_starts_the_lease(driver: DriverKind) {
    let mut nets = Subnets::new(driver);
    nets.protect(nets.sm, 2);
    nets.fabric.stop_manager();
    let packets = tap(&mut nets.fabric);
    assert_eq!(nets.key_seen_by_other(1, 7), None);
    nets.fabric.run_for(ms(9000));
    assert_eq!(nets.key_seen_by_other(1, 7), None);
    nets.fabric.run_for(ms(2000));
    assert_eq!(nets.key_seen_by_other(1, 7), Some(KEY));

    let packets = packets.borrow();
    let mut mads = packets.iter().filter_map(|(_, from, packet)| Some((*from, packet.mad()?)));
    let is_trap_256 = |mad: &Mad| {
        mad.method() == Method::TRAP
            && mad.attribute::<Notice>().trap_number() == TrapNumber::BAD_M_KEY
    };
    assert_eq!(mads.find(|(_, mad)| is_trap_256(mad)).map(|(from, _)| from), Some(nets.guarded));
}

fn tables_are_those_of_the_arrival_port(driver: DriverKind) {
    fn check<A: Attribute + Default + PartialEq + std::fmt::Debug>(
        nets: &mut Subnets,
        modifier: u32,
    ) {
        let read = |nets: &mut Subnets, from| -> A {
            nets.smp(from, Method::GET, modifier, &A::default(), 0).unwrap().attribute()
        };
        let before = read(nets, nets.sm);
        nets.smp(nets.other, Method::SET, modifier, &A::decode(&[0x11; 64]), 0).unwrap();
        assert_eq!(read(nets, nets.sm), before);
        assert_ne!(read(nets, nets.other), before);
    }
    let mut nets = Subnets::new(driver);
    check::<PKeyTable>(&mut nets, 1 << 16);
    check::<SlToVlTable>(&mut nets, 0x0101);
    check::<VlArbitrationTable>(&mut nets, 1 << 16 | 1);
    check::<GuidInfo>(&mut nets, 1);
}

fn counters_are_cleared_only_on_the_arrival_port(driver: DriverKind) {
    let mut nets = Subnets::new(driver);
    let ports = [1, 2].map(|number| nets.guarded.with_number(number));
    ports.iter().for_each(|&port| nets.fabric.set_counter(port, PortCounter::SymbolErrors, 5));
    let mut errors_after = |method, port| {
        let mut request = Mad::new(Class::PERFORMANCE, 1, method, AttributeId::PORT_COUNTERS);
        request.set_attribute(PortCounters::default().set_port_select(port).set_counter_select(1));
        let to = Address::gsi(nets.fabric.lid(ports[1]));
        let answer = ask(&mut nets.fabric, nets.other, &request, to).unwrap();
        (answer.status(), answer.attribute::<PortCounters>().symbol_errors())
    };
    assert_eq!(errors_after(Method::SET, 1).0, Status::INVALID_FIELD);
    assert_eq!(errors_after(Method::SET, PortCounters::ALL_PORTS), (Status::OK, 5));
    assert_eq!([1, 2].map(|port| errors_after(Method::GET, port).1), [5, 0]);
}
