//! What a walk learns from the answers is what the fabric was built from.

use hca_sim::topology::{LinkRate, LinkSpeed, LinkWidth, Node, PortId, Topology};
use hca_sim::{DriverKind, Fabric, Fault};
use mad_core::Counter;
use mad_core::wire::{Guid, NodeDescription, NodeType};
use proptest::prelude::*;
use proptest::sample::{Index, select};

use crate::lab::*;

on_both_drivers![the_648_host_tree_is_recovered_under_faults, any_connected_fabric_is_recovered];

fn assert_recovered(fabric: &mut Fabric) {
    let discovery = fabric.discover(fabric.first_host()).unwrap();
    assert_eq!(discovery.problems(), [""; 0]);
    assert_eq!(discovery.topology().differences(fabric.topology()), [""; 0]);
}

fn the_648_host_tree_is_recovered_under_faults(driver: DriverKind) {
    let run = |seed| {
        let mut fabric = Fabric::new(Topology::fat_tree(648).unwrap(), seed).with_driver(driver);
        fabric.inject_everywhere(Fault::SendError, 0.05);
        fabric.inject_everywhere(Fault::Drop, 0.01);
        let packets = tap(&mut fabric);
        assert_recovered(&mut fabric);
        for counter in [Counter::SqeRecoveries, Counter::FlushedReposts, Counter::Retries] {
            assert!(fabric.total(counter) > 100, "{counter:?}");
        }
        // A rate is for each packet, however many hops it makes.
        let statistics = fabric.statistics();
        assert!((60..160).contains(&(statistics["packets_sent"] / statistics["packets_dropped"])));
        packets.take()
    };
    let first = run(1);
    assert!(first == run(1) && first != run(2));
}

fn any_connected_fabric_is_recovered(driver: DriverKind) {
    use {LinkSpeed::*, LinkWidth::*};
    let rate = (
        select(&[X1, X2, X4, X8, X12][..]),
        select(&[Sdr, Ddr, Qdr, Fdr10, Fdr, Edr, Hdr, Ndr, Xdr][..]),
    );
    let rate = rate.prop_map(|(width, speed)| LinkRate::new(width, speed));
    let kind = select(&[NodeType::SWITCH, NodeType::CHANNEL_ADAPTER, NodeType::ROUTER][..]);
    // Each node has one cable to an earlier switch, and perhaps a second to any, itself included.
    let node = (kind, "\\PC{0,12}", any::<Index>(), any::<Option<Index>>(), rate);
    for_seeded_cases(40, &(prop::collection::vec(node, 1..25), any::<u64>()), |(nodes, seed)| {
        let mut builder = Topology::builder();
        let mut switches =
            vec![(builder.add(Node::new(NodeType::SWITCH, Guid::new(1), 60)).unwrap(), 0)];
        for (guid, (kind, name, first, second, rate)) in (1..).map(|n| Guid::new(n << 8)).zip(nodes)
        {
            let node = Node::new(kind, guid, if kind == NodeType::SWITCH { 60 } else { 2 });
            let index =
                builder.add(node.with_description(NodeDescription::new(name).unwrap())).unwrap();
            for (own_port, which) in [(1, Some(first)), (2, second)] {
                if let Some(which) = which {
                    let (switch, used) = which.get_mut(&mut switches);
                    *used += 1;
                    builder
                        .link(PortId::new(index, own_port), PortId::new(*switch, *used), rate)
                        .unwrap();
                }
                if kind == NodeType::SWITCH && own_port == 1 {
                    switches.push((index, 2));
                }
            }
        }
        let mut fabric = Fabric::new(builder.build().unwrap(), seed).with_driver(driver);
        for fault in
            [Fault::SendError, Fault::Drop, Fault::Duplicate, Fault::Reorder, Fault::Corrupt]
        {
            fabric.inject_everywhere(fault, 0.03);
        }
        assert_recovered(&mut fabric);
        fabric.bring_up().unwrap();
        assert_all_active(&fabric);
    });
}

#[test]
fn only_the_answers_count() {
    let mut fabric = Fabric::new(Topology::fat_tree(4).unwrap(), 1);
    fabric.link_down(fabric.find("host3").unwrap());
    let discovery = fabric.discover(fabric.first_host()).unwrap();
    assert_eq!((discovery.topology().nodes().len(), discovery.problems().len()), (4, 0));
    assert!(discovery.topology().find("host3").is_err());
}

#[test]
fn what_lies_beyond_63_hops_is_reported() {
    let chain: String =
        (0..70).map(|n| format!("Switch 2 \"s{n}\"\n[2] \"s{}\"[1]\n\n", n + 1)).collect();
    let mut fabric = Fabric::new(format!("{chain}Switch 2 \"s70\"\n").parse().unwrap(), 1);
    let discovery = fabric.discover(fabric.first_host()).unwrap();
    assert_eq!(discovery.topology().nodes().len(), 64);
    assert!(
        matches!(discovery.problems(), [only] if only.ends_with("leads beyond the 63 hops of a directed route"))
    );
}
