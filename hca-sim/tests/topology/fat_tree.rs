//! The generator.

use std::collections::HashSet;

use mad_core::wire::NodeType;

use crate::*;

fn switches(tree: &Topology) -> impl Iterator<Item = &Node> {
    tree.nodes().iter().filter(|node| node.kind() == NodeType::SWITCH)
}

fn peers(node: &Node) -> impl Iterator<Item = usize> {
    (1..=node.port_count()).filter_map(|number| Some(node.port(number)?.peer()?.node()))
}

#[test]
fn full_trees_use_every_port() {
    for (hosts, count) in [(36, 1), (648, 54), (11_664, 1620)] {
        let tree = Topology::fat_tree(hosts).unwrap();
        assert_eq!((switches(&tree).count(), tree.nodes().len()), (count, count + hosts));
        assert!(switches(&tree).all(|switch| peers(switch).count() == 36));
        let last = format!("host{hosts}");
        assert_eq!(port(&tree, &last, 1).guid().get(), node(&tree, &last).guid().get() + 1);
        assert_eq!(rate(&tree, "leaf1", 36), "4xEDR");
    }
}

#[test]
fn any_tree_is_connected_and_its_upper_levels_are_regular() {
    for hosts in [1, 2, 37, 55, 100, 647, 649, 1000, 5000, 11_665] {
        let tree = Topology::fat_tree(hosts).unwrap();
        assert_eq!(tree.nodes().len() - switches(&tree).count(), hosts);
        let (mut seen, mut queue) = (HashSet::from([0]), vec![0]);
        while let Some(index) = queue.pop() {
            queue.extend(peers(&tree.nodes()[index]).filter(|&peer| seen.insert(peer)));
        }
        assert_eq!(seen.len(), tree.nodes().len(), "{hosts} hosts");
        for level in ["spine", "core"] {
            let members =
                switches(&tree).filter(|n| n.description().to_string().starts_with(level));
            let degrees: HashSet<_> = members.map(|node| peers(node).count()).collect();
            assert!(degrees.len() <= 1, "{hosts} hosts: {level}s have {degrees:?} links");
        }
    }
}

#[test]
fn the_largest_tree_takes_every_lid_and_loads() {
    let tree = Topology::fat_tree(47_339).unwrap();
    assert_eq!(tree.nodes().len(), 49_151);
    assert!(read(written(&tree, Format::Ibnetdiscover)) == tree);
    for hosts in [0, 47_340, usize::MAX] {
        assert_holds(&Topology::fat_tree(hosts).unwrap_err(), "1 to 47339 hosts");
    }
}
