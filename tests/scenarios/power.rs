//! Nodes that are powered off and on, replaced and cabled anew.

use std::time::Duration;

use hca_sim::{Chip, Device, DriverKind, Fabric, PortId, Topology};
use mad_core::cm::{CmEventKind, Parameters, Request};
use mad_core::driver::{CompletionStatus, PortCounter, WorkId};
use mad_core::qp::QpType;
use mad_core::verbs::{QpConfig, SendWork, WorkCompletion};
use mad_core::wire::*;

on_both_drivers![
    a_host_forgets_and_its_peers_see_it_go,
    a_rebooted_switch_gets_its_tables_again,
    the_manager_starts_again_with_its_host,
    a_replacement_has_other_guids,
    a_cable_can_be_moved,
];

const SECOND: Duration = Duration::from_secs(1);

fn tree(driver: DriverKind) -> (Fabric, [PortId; 3]) {
    let mut fabric = Fabric::new(Topology::fat_tree(40).unwrap(), 1).with_driver(driver);
    fabric.bring_up().unwrap();
    let hosts = ["host1", "host2", "host40"].map(|name| fabric.find(name).unwrap());
    (fabric, hosts)
}

fn peer(fabric: &Fabric, port: PortId) -> PortId {
    fabric.topology().nodes()[port.node()].port(port.number()).unwrap().peer().unwrap()
}

/// Lets the manager sweep, and checks that the two can talk.
#[track_caller]
fn assert_healed(fabric: &mut Fabric, from: PortId, to: PortId) {
    fabric.run_for(5 * SECOND);
    let mut ends = fabric.topology().links().flat_map(|link| link.ends());
    assert!(ends.all(|end| fabric.port_info(end).state() == PortState::ACTIVE));
    drop(ends);
    for [from, to] in [[from, to], [to, from]] {
        assert_eq!(fabric.path(from, to).unwrap().destination_lid(), fabric.lid(to));
    }
}

fn a_host_forgets_and_its_peers_see_it_go(driver: DriverKind) {
    let (mut fabric, [_, client, server]) = tree(driver);
    let (lid, switch, service) = (fabric.lid(server), peer(&fabric, server), ServiceId::new(7));
    let [(ours, cq), (theirs, _)] = [client, server].map(|host| {
        let verbs = fabric.verbs(host);
        let (pd, cq) = (verbs.alloc_pd().unwrap(), verbs.create_cq(8).unwrap());
        (verbs.create_qp(&QpConfig::new(QpType::Rc, pd, cq)).unwrap(), cq)
    });
    fabric.cm(server).listen(service).unwrap();
    let path = fabric.path(client, server).unwrap();
    let (cm, driver) = fabric.cm_and_driver(client);
    cm.connect(driver, ours, &Request::new(service, &path)).unwrap();
    let asked = fabric.next_cm_event(server, SECOND).unwrap().id();
    let (cm, driver) = fabric.cm_and_driver(server);
    cm.accept(driver, asked, theirs, &Parameters::new()).unwrap();
    assert_eq!(fabric.next_cm_event(client, SECOND).unwrap().kind(), CmEventKind::Established);
    fabric.set_counter(server, PortCounter::SymbolErrors, 9);

    fabric.power_off(server);
    fabric.run_for(SECOND);
    assert!(!fabric.is_powered(server) && !fabric.has_stack(server));
    assert_eq!(fabric.port_info(switch).state(), PortState::DOWN);
    assert_eq!(fabric.counter(switch, PortCounter::LinkDowned), 1);
    assert!(fabric.find(&lid.to_string()).is_err());

    fabric.power_on(server).unwrap();
    assert_eq!(fabric.lid(server), Lid::UNASSIGNED);
    assert_eq!(fabric.counter(server, PortCounter::SymbolErrors), 0);
    assert_healed(&mut fabric, client, server);
    assert_eq!(fabric.find(&lid.to_string()), Ok(server));

    // Nobody has told the client, until a send finds no QP.
    assert!(fabric.next_cm_event(client, SECOND).is_none());
    fabric.verbs(client).post_send(ours, &[SendWork::send(WorkId::new(1), &[])]).unwrap();
    assert_eq!(fabric.next_cm_event(client, 60 * SECOND).unwrap().kind(), CmEventKind::QpError);
    let mut done = [WorkCompletion::default()];
    assert_eq!(fabric.verbs(client).poll_cq(cq, &mut done), Ok(1));
    assert_eq!(done[0].status(), CompletionStatus::RETRIES_EXCEEDED);
}

fn a_rebooted_switch_gets_its_tables_again(driver: DriverKind) {
    let (mut fabric, [_, near, far]) = tree(driver);
    for name in ["leaf3", "spine1", "leaf1"] {
        let switch = fabric.find(name).unwrap();
        fabric.reboot(switch).unwrap();
        assert_eq!(fabric.lid(switch), Lid::UNASSIGNED);
        assert_healed(&mut fabric, near, far);
        fabric.power_off(switch);
        fabric.run_for(5 * SECOND);
        fabric.power_on(switch).unwrap();
        assert_healed(&mut fabric, near, far);
    }
}

fn the_manager_starts_again_with_its_host(driver: DriverKind) {
    let (mut fabric, [manager, near, far]) = tree(driver);
    let lid = fabric.lid(far);
    fabric.power_off(manager);
    fabric.reboot(far).unwrap();
    fabric.run_for(5 * SECOND);
    assert_eq!(fabric.port_info(far).state(), PortState::INITIALIZE);
    fabric.power_on(manager).unwrap();
    assert_healed(&mut fabric, near, far);
    assert_eq!(fabric.lid(far), lid);

    fabric.power_off(manager);
    fabric.bring_up().unwrap();
    fabric.power_on(manager).unwrap();
    assert_healed(&mut fabric, manager, far);
    assert_eq!(fabric.port_info(manager).sm_lid(), fabric.lid(near));
}

fn a_replacement_has_other_guids(driver: DriverKind) {
    let (mut fabric, [_, near, far]) = tree(driver);
    let taken = fabric.gid(near, 0).unwrap().guid();
    assert!(fabric.replace(far, taken).is_err() && fabric.is_powered(far));
    fabric.replace(far, Guid::new(0xabc0)).unwrap();
    fabric.power_on(far).unwrap();
    assert_healed(&mut fabric, near, far);
    assert_eq!(fabric.gid(far, 0).unwrap().guid(), Guid::new(0xabc1));
    let found = fabric.discover(near).unwrap();
    assert_eq!(found.topology().differences(fabric.topology()), [""; 0]);
}

fn a_cable_can_be_moved(driver: DriverKind) {
    let (mut fabric, [_, near, far]) = tree(driver);
    let (old, free) = (peer(&fabric, far), peer(&fabric, near).with_number(18));
    fabric.connect(far, free);
    assert_healed(&mut fabric, near, far);
    assert_eq!(fabric.port_info(old).state(), PortState::DOWN);
    assert_eq!(fabric.link_rate(far).to_string(), "4xEDR");
    fabric.reboot(far).unwrap();
    assert_healed(&mut fabric, near, far);
    let found = fabric.discover(near).unwrap();
    assert_eq!(found.topology().differences(fabric.topology()), [""; 0]);
}

struct Life(Chip, u32);

impl Device for Life {
    fn chip(&self) -> &Chip {
        &self.0
    }

    fn chip_mut(&mut self) -> &mut Chip {
        &mut self.0
    }
}

#[test]
fn a_plugged_device_is_made_anew() {
    let (mut fabric, [_, host, _]) = tree(DriverKind::Sim);
    let mut lives = 1..;
    fabric.plug(host, move |chip| Life(chip, lives.next().unwrap())).unwrap();
    fabric.power_off(host);
    fabric.run_for(SECOND);
    assert!(fabric.device::<Life>(host).is_none());
    assert_eq!(fabric.port_info(peer(&fabric, host)).state(), PortState::DOWN);
    fabric.power_on(host).unwrap();
    fabric.run_for(SECOND);
    let Life(chip, life) = fabric.device(host).unwrap();
    assert!(chip.is_up(1) && *life == 2);
}
