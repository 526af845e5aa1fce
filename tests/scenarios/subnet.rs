//! The built-in subnet manager.

use std::collections::BTreeSet;

use hca_sim::topology::{PortId, Topology};
use hca_sim::{Aim, DriverKind, Fabric, Fault};
use mad_core::wire::*;
use mad_core::*;

use crate::lab::*;

on_both_drivers![
    a_tree_comes_up_under_faults_and_every_lid_answers,
    a_pulled_link_is_routed_around_and_used_again,
    two_hosts_need_no_switch,
    each_lid_of_a_port_has_a_path,
    a_lid_can_be_changed,
    the_managers_own_link_can_go_and_come_back,
    a_port_that_was_cut_off_is_told_to_register_again,
];

/// A ring of six switches with a host on each.
fn ring() -> Topology {
    let record = |n: u32| {
        format!(
            "Hca 1 \"h{n}\"\n[1] \"s{n}\"[1]\n\nSwitch 4 \"s{n}\"\n[2] \"s{}\"[3]\n\n",
            (n + 1) % 6
        )
    };
    (0..6).map(record).collect::<String>().parse().unwrap()
}

fn name_at(fabric: &mut Fabric, from: PortId, lid: Lid) -> Option<NodeDescription> {
    let get = Mad::lid_routed_smp(Method::GET, AttributeId::NODE_DESCRIPTION, 0);
    ask(fabric, from, &get, Address::smi(lid)).map(|answer| answer.attribute())
}

/// The port by which the first switch of the ring sends to each host.
fn exits(fabric: &mut Fabric) -> Vec<u8> {
    let get = Mad::directed_smp(Method::GET, AttributeId::LINEAR_FORWARDING_TABLE, 0, &path(&[1]));
    let table: LinearForwardingTable =
        ask(fabric, fabric.first_host(), &get, Address::DIRECTED).unwrap().attribute();
    let lid_of = |n| fabric.lid(fabric.find(&format!("h{n}")).unwrap());
    (0..6).map(|n| table.entry(lid_of(n).get().into()).unwrap()).collect()
}

fn a_tree_comes_up_under_faults_and_every_lid_answers(driver: DriverKind) {
    let mut fabric = Fabric::new(Topology::fat_tree(100).unwrap(), 7).with_driver(driver);
    fabric.inject_everywhere(Fault::SendError, 0.05);
    fabric.inject_everywhere(Fault::Drop, 0.01);
    fabric.bring_up().unwrap();
    assert_all_active(&fabric);
    assert!(fabric.total(Counter::FlushedReposts) > 0);

    fabric.clear_faults();
    let (from, mut lids) = (fabric.find("host100").unwrap(), BTreeSet::new());
    for node in fabric.topology().clone().nodes() {
        let lid = fabric.lid(fabric.find(&node.id()).unwrap());
        assert!(lid.is_unicast() && lids.insert(lid));
        assert_eq!(name_at(&mut fabric, from, lid), Some(*node.description()));
    }
}

fn a_pulled_link_is_routed_around_and_used_again(driver: DriverKind) {
    let mut fabric = Fabric::new(ring(), 1).with_driver(driver);
    fabric.bring_up().unwrap();
    let shortest = exits(&mut fabric);
    assert!(matches!(shortest[..], [1, 2, 2, 2 | 3, 3, 3]));

    let cable = PortId::new(fabric.find("s1").unwrap().node(), 2);
    fabric.link_down(cable);
    fabric.run_for(ms(10));
    assert_eq!(exits(&mut fabric), [1, 2, 3, 3, 3, 3]);
    let (near, far) = (fabric.find("h1").unwrap(), fabric.lid(fabric.find("h2").unwrap()));
    assert_eq!(name_at(&mut fabric, near, far).unwrap().text(), b"h2");

    fabric.link_up(cable);
    fabric.run_for(ms(10));
    assert_all_active(&fabric);
    assert_eq!(exits(&mut fabric), shortest);
    // A trap that the broken route lost comes again.
    fabric.run_for(ms(5000));
    let sent = fabric.statistics()["packets_sent"];
    fabric.run_for(ms(60_000));
    assert_eq!(fabric.statistics()["packets_sent"], sent, "a settled subnet is silent");
}

fn two_hosts_need_no_switch(driver: DriverKind) {
    let topology = "Hca 2 \"a\"\n[2] \"b\"[1]\n\nHca 1 \"b\"\n".parse().unwrap();
    let mut lab = Lab::on(Fabric::new(topology, 1).with_driver(driver), "b", "a");
    lab.ping(0..1, lab.options());
    assert_eq!(lab.ends(), [(0, true, 0)]);
}

fn the_managers_own_link_can_go_and_come_back(driver: DriverKind) {
    let mut fabric = Fabric::new(ring(), 1).with_driver(driver);
    let manager = fabric.first_host();
    fabric.link_down(manager);
    assert_eq!(fabric.bring_up().unwrap_err().to_string(), "the subnet manager's own link is down");
    for _ in 0..2 {
        fabric.link_up(manager);
        fabric.run_for(ms(2000));
        assert_all_active(&fabric);
        fabric.link_down(manager);
        fabric.run_for(ms(2000));
    }
}

/// Host `a` has the manager, and the LIDs 8 to 11.
fn with_an_lmc(driver: DriverKind) -> (Fabric, [PortId; 3]) {
    let topology = "Hca 1 \"a\"\n[1] \"s\"[1] # lid 8 lmc 2\nHca 1 \"b\"\n[1] \"s\"[2]\n\
                    Hca 1 \"c\"\n[1] \"s\"[3]\nSwitch 4 \"s\"\n";
    let fabric = Fabric::new(topology.parse().unwrap(), 1);
    let hosts = ["a", "b", "c"].map(|name| fabric.find(name).unwrap());
    let mut fabric = fabric.with_driver_on(hosts[2], driver);
    fabric.bring_up().unwrap();
    (fabric, hosts)
}

fn each_lid_of_a_port_has_a_path(driver: DriverKind) {
    let (mut fabric, [a, _, c]) = with_an_lmc(driver);
    let gid = fabric.gid(a, 0).unwrap();
    let mut ends = |query: sa::Query<PathRecord>| {
        fabric.sa(c).get_table(1, &query).unwrap();
        let event = fabric.next_sa_event(c, ms(1000)).unwrap();
        let end = |path: PathRecord| (path.destination_gid(), path.destination_lid().get());
        event.table(fabric.port(c)).unwrap().map(end).collect::<Vec<_>>()
    };
    assert_eq!(ends(sa::Query::path_to_lid(Lid::new(10))), [(gid, 10)]);
    assert_eq!(ends(sa::Query::path_to_gid(gid).paths(3)), [(gid, 8), (gid, 9), (gid, 10)]);
}

fn a_lid_can_be_changed(driver: DriverKind) {
    let (mut fabric, [a, b, c]) = with_an_lmc(driver);
    let taken = fabric.change_lid(c, Lid::new(9)).unwrap_err();
    assert!(taken.to_string().starts_with("LID 9 belongs to"));
    assert!(fabric.change_lid(a, Lid::new(21)).is_err());
    fabric.change_lid(c, Lid::new(50)).unwrap();
    // The manager's own, too.
    fabric.change_lid(a, Lid::new(20)).unwrap();
    assert_eq!(fabric.path(b, c).unwrap().destination_lid(), Lid::new(50));
}

#[test]
fn a_host_that_comes_or_goes_costs_no_whole_sweep() {
    let mut fabric = Fabric::new(Topology::fat_tree(648).unwrap(), 1);
    let [from, late, flapping] = ["host2", "host300", "host648"].map(|it| fabric.find(it).unwrap());
    fabric.link_down(late);
    fabric.bring_up().unwrap();
    let mut sent = fabric.statistics()["packets_sent"];
    let whole = sent;
    for (host, share) in [(flapping, 25), (late, 15)] {
        for change in [Fabric::link_down, Fabric::link_up] {
            change(&mut fabric, host);
            fabric.run_for(ms(5000));
        }
        let cost = fabric.statistics()["packets_sent"] - sent;
        assert!(cost < whole / share, "{cost} of {whole}");
        let lid = fabric.lid(host);
        assert!(name_at(&mut fabric, from, lid).is_some() && fabric.path(from, host).is_ok());
        sent = fabric.statistics()["packets_sent"];
    }
    assert_all_active(&fabric);
}

#[test]
fn is_sm_with_no_manager_behind_it_leaves_the_built_in_one_master() {
    let mut fabric = Fabric::new(ring(), 1);
    fabric.bring_up().unwrap();
    let (manager, other) = (fabric.first_host(), fabric.find("h3").unwrap());
    fabric.modify_capabilities(other, Capabilities::IS_SM, Capabilities::NONE).unwrap();
    fabric.run_for(ms(10));
    assert!(fabric.port_info(manager).capabilities().contains(Capabilities::IS_SM));

    // An agent that takes the Get is a manager, even if it is too busy to answer.
    let gets = Registration::smi().class(Class::SUBNET_DIRECTED_ROUTE, 1).methods([Method::GET]);
    let agent = fabric.port(other).register(gets).unwrap();
    assert!(fabric.bring_up().unwrap_err().to_string().ends_with("the built-in one stands by"));
    fabric.port(other).unregister(agent).unwrap();
    fabric.link_down(other);
    fabric.link_up(other);
    fabric.run_for(ms(5000));
    assert_eq!(fabric.port_info(other).state(), PortState::INITIALIZE);
    fabric.bring_up().unwrap();
    assert_all_active(&fabric);
}

#[test]
fn the_manager_can_run_on_a_switch() {
    let mut fabric = Fabric::new(ring(), 1);
    fabric.bring_up_from(fabric.find("s3").unwrap()).unwrap();
    assert_all_active(&fabric);
}

#[test]
fn lids_from_the_topology_are_kept_unless_they_clash() {
    let mut builder = Topology::builder();
    let switch =
        builder.add(hca_sim::topology::Node::new(NodeType::SWITCH, Guid::new(1), 8)).unwrap();
    let stated = [(40, 2), (42, 0), (7, 0), (7, 0), (0xc000, 0), (9, 1)];
    for (number, (lid, lmc)) in (1..).zip(stated) {
        let guid = Guid::new(u64::from(number) << 8);
        let host = PortId::new(
            builder.add(hca_sim::topology::Node::new(NodeType::CHANNEL_ADAPTER, guid, 1)).unwrap(),
            1,
        );
        builder.set_port(host, guid, Lid::new(lid), lmc).unwrap();
        builder.link(host, PortId::new(switch, number), "4xSDR".parse().unwrap()).unwrap();
    }
    let mut fabric = Fabric::new(builder.build().unwrap(), 1);
    fabric.bring_up().unwrap();
    let lids: Vec<_> = (1..=6)
        .map(|node| fabric.port_info(PortId::new(node, 1)))
        .map(|info| (info.lid().get(), info.lmc()))
        .collect();
    assert_eq!(lids, [(40, 2), (2, 0), (7, 0), (3, 0), (4, 0), (9, 0)]);
    assert!(name_at(&mut fabric, PortId::new(3, 1), Lid::new(43)).is_some());
}

#[test]
fn a_sweep_that_gets_no_answers_says_where() {
    let mut fabric = Fabric::new(ring(), 1);
    fabric.inject_everywhere(Fault::Drop, 1.0);
    let error = fabric.bring_up().unwrap_err();
    assert_eq!(
        error.to_string(),
        "Get(NodeInfo) modifier 0 at path 0,1: no response came before the last timeout"
    );
}

#[test]
fn paths_over_the_fastest_links_have_their_rate_codes() {
    for (link, code) in [("4xXDR", 23), ("12xNDR", 24), ("8xXDR", 25), ("12xXDR", 25)] {
        let topology =
            format!("Hca 1 \"a\"\n[1] \"b\"[1] {link}\n\nHca 1 \"b\"\n").parse().unwrap();
        let mut lab = Lab::on(Fabric::new(topology, 1), "b", "a");
        assert_eq!(lab.fabric.path(lab.client, lab.server).unwrap().rate().get(), code, "{link}");
    }
}

/// Its own link stays Active, so nothing else tells it that the SA has dropped its subscription.
fn a_port_that_was_cut_off_is_told_to_register_again(driver: DriverKind) {
    for is_first_set_lost in [false, true] {
        let mut fabric = Fabric::new(ring(), 1).with_driver(driver);
        fabric.bring_up().unwrap();
        let [manager, host, other, switch] =
            ["h0", "h3", "h1", "s3"].map(|name| fabric.find(name).unwrap());
        fabric.sa(host).subscribe(1, TrapNumber::GROUP_CREATED).unwrap();
        fabric.run_for(ms(100));
        for port in [2, 3] {
            fabric.link_down(switch.with_number(port));
        }
        fabric.run_for(ms(30_000));
        let is_reregistration = |mad: Mad| {
            (mad.method(), mad.attribute_id()) == (Method::SET, AttributeId::PORT_INFO)
                && mad.attribute::<PortInfo>().client_reregister()
        };
        // More than one sweep's retries.
        for _ in 0..if is_first_set_lost { 20 } else { 0 } {
            let aim = Aim::matching(move |packet| packet.mad().is_some_and(is_reregistration));
            fabric.inject(manager, Fault::Drop, aim);
        }
        fabric.link_up(switch.with_number(2));
        fabric.run_for(ms(30_000));
        while fabric.sa(host).next_event().is_some() {}

        let group = sa::Query::group(Gid::new(0xff12_0042_ffff_0000, Guid::new(1)));
        let group = group.keys(PKey::DEFAULT, QKey::new(7));
        fabric.sa(other).join(1, &group, JoinState::FULL_MEMBER).unwrap();
        let event = fabric.next_sa_event(host, ms(1000)).map(|event| event.kind());
        assert_eq!(event, Some(sa::SaEventKind::Notice), "{is_first_set_lost}");
    }
}
