//! A user's own device, and a user's firmware, on a node.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use embed_services::{EchoClient, EchoServer, Report};
use hca_sim::{Aim, Chip, Device, DriverKind, Fabric, Fault, Packet, PlugError, PortId, Topology};
use mad_core::wire::*;
use mad_core::*;

on_both_drivers![firmware_serves_and_connects_by_itself, firmware_may_bring_its_own_stack];

const SECOND: Duration = Duration::from_secs(1);

fn two_hosts(driver: DriverKind) -> (Fabric, PortId, PortId) {
    let mut fabric = Fabric::new(Topology::fat_tree(2).unwrap(), 1).with_driver(driver);
    fabric.bring_up().unwrap();
    let [first, second] = ["host1", "host2"].map(|name| fabric.find(name).unwrap());
    (fabric, first, second)
}

fn firmware_serves_and_connects_by_itself(driver: DriverKind) {
    let (mut fabric, client, server) = two_hosts(driver);
    fabric.run_firmware(server, |_, stack, _| {
        let mut echo = EchoServer::listen(stack.cm()).unwrap();
        move |now, stack, driver| {
            echo.poll(now, stack.cm(), driver);
            None
        }
    });
    let (path, reports) = (fabric.path(client, server).unwrap(), Rc::new(RefCell::new(vec![])));
    let log = reports.clone();
    fabric.run_firmware(client, move |_, stack, driver| {
        let mut echo = Some(EchoClient::connect(stack.cm(), driver, &path, 100).unwrap());
        let log = log.clone();
        move |now, stack, driver| {
            let report = echo.as_mut()?.poll(now, stack.cm(), driver)?;
            echo.take_if(|_| report == Report::Closed);
            log.borrow_mut().push(report);
            Some(now)
        }
    });
    fabric.run_for(Duration::from_millis(10));
    assert_eq!(*reports.borrow(), [Report::Connected, Report::Done]);
    fabric.run_for(60 * SECOND);
    assert_eq!(reports.borrow().last(), Some(&Report::Closed));
}

fn firmware_may_bring_its_own_stack(driver: DriverKind) {
    let (mut fabric, _, host) = two_hosts(driver);
    fabric.run_firmware(host, |now, unused, driver| {
        unused.close(driver, |_, _, _| {});
        let arena = [0; Limits::SMALL.arena_len()];
        let mut stack = Stack::new([StackPort::new(PortConfig::new(1, Limits::SMALL), arena)]);
        stack.open(now, driver).unwrap();
        move |now, _, driver| match stack.poll(now, driver, 16) {
            0 => stack.next_deadline(),
            _ => Some(now),
        }
    });
    fabric.link_down(host);
    fabric.link_up(host);
    fabric.run_for(5 * SECOND);
    assert_eq!(fabric.port_info(host).state(), PortState::ACTIVE);
}

/// Notes what it sees, and answers nothing.
struct Probe {
    chip: Chip,
    links: Vec<bool>,
    packets: Vec<Packet>,
}

impl Device for Probe {
    fn chip(&self) -> &Chip {
        &self.chip
    }

    fn chip_mut(&mut self) -> &mut Chip {
        &mut self.chip
    }

    fn run(&mut self) -> bool {
        self.links.push(self.chip.is_up(1));
        self.links.dedup();
        self.chip.receive(1).map(|packet| self.packets.push(packet)).is_some()
    }
}

fn probe(chip: Chip) -> Probe {
    Probe { chip, links: vec![], packets: vec![] }
}

/// Also gives the switch's end of the probe's cable.
fn with_a_probe() -> (Fabric, PortId, PortId) {
    let (mut fabric, _, host) = two_hosts(DriverKind::Sim);
    fabric.plug(host, probe).unwrap();
    fabric.run_for(SECOND);
    let switch = fabric.topology().nodes()[host.node()].port(1).unwrap().peer().unwrap();
    (fabric, host, switch)
}

#[test]
fn a_device_gets_packets_as_they_came_and_its_bad_ones_are_counted() {
    let (mut fabric, host, switch) = with_a_probe();
    assert!(!fabric.has_stack(host));
    fabric.inject(switch, Fault::Corrupt, Aim::next());
    assert!(fabric.bring_up().is_err());
    let Probe { chip, packets, .. } = fabric.device_mut(host).unwrap();
    assert_eq!(packets.iter().filter(|packet| !packet.has_valid_crcs()).count(), 1);

    let good = packets[0].as_bytes();
    let mut damaged = good.to_vec();
    damaged[100] ^= 1;
    for bytes in [good, &damaged, &good[..100], &[]] {
        assert!(chip.transmit(1, bytes));
    }
    let (asker, lid) = (fabric.first_host(), fabric.lid(switch));
    fabric.run_for(SECOND);
    let mut get = Mad::new(Class::PERFORMANCE, 1, Method::GET, AttributeId::PORT_COUNTERS);
    get.set_attribute(PortCounters::default().set_port_select(switch.number()));
    let agent = fabric.port(asker).register(Registration::gsi()).unwrap();
    let options = SendOptions::to(Address::gsi(lid)).timeout(SECOND);
    fabric.port(asker).send(agent, &get, options).unwrap();
    let Some(Event::Received(answer)) = fabric.next_event(asker, agent, SECOND) else { panic!() };
    assert_eq!(answer.mad().attribute::<PortCounters>().receive_errors(), 3);
}

#[test]
fn a_device_that_polls_its_link_misses_no_flap() {
    let (mut fabric, host, switch) = with_a_probe();
    fabric.link_down(host);
    fabric.link_up(host);
    fabric.run_for(SECOND);
    assert_eq!(fabric.device::<Probe>(host).unwrap().links, [true, false, true]);

    for (is_enabled, state) in [(false, PortState::DOWN), (true, PortState::INITIALIZE)] {
        fabric.device_mut::<Probe>(host).unwrap().chip.restart_link(1, is_enabled);
        fabric.run_for(SECOND);
        assert_eq!(fabric.port_info(switch).state(), state);
    }
}

#[test]
fn the_managers_node_keeps_its_device() {
    let (mut fabric, manager, _) = two_hosts(DriverKind::Sim);
    assert_eq!(fabric.plug(manager, probe), Err(PlugError::HasManager));
    fabric.bring_up().unwrap();
}
