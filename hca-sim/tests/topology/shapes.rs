//! The generators other than the plain fat tree.

use hca_sim::Fabric;
use hca_sim::topology::{Dragonfly, FatTree, Torus};

use crate::*;

/// The descriptions of the nodes at the far ends of its cables.
fn peers(topology: &Topology, name: &str) -> Vec<String> {
    let ports =
        (1..=node(topology, name).port_count()).filter_map(|it| port(topology, name, it).peer());
    ports.map(|peer| topology.nodes()[peer.node()].description().to_string()).collect()
}

fn count(topology: &Topology, name: &str, kind: &str) -> usize {
    peers(topology, name).iter().filter(|peer| peer.starts_with(kind)).count()
}

#[test]
fn a_tree_has_its_radix_rate_and_oversubscription() {
    let tree = FatTree::new(96).radix(16).oversubscription(3).rate("4xHDR".parse().unwrap());
    let tree = tree.build().unwrap();
    assert_eq!([count(&tree, "leaf8", "host"), count(&tree, "leaf8", "spine")], [12, 4]);
    assert_eq!(
        (rate(&tree, "host96", 1), node(&tree, "host1").device_id()),
        ("4xHDR".into(), 0x101b)
    );
    assert_holds(&FatTree::new(17).radix(4).build().unwrap_err(), "1 to 16 hosts");
    assert_holds(
        &FatTree::new(9).radix(4).oversubscription(4).build().unwrap_err(),
        "too few ports",
    );
}

#[test]
fn each_rail_has_leaves_of_its_own() {
    let tree = FatTree::new(16).radix(8).rails(4).build().unwrap();
    assert_eq!(peers(&tree, "leaf7")[..4], [5, 6, 7, 8].map(|host| format!("host{host} mlx5_2")));
    let machine = |name| node(&tree, name).system_guid();
    assert!(
        machine("host5 mlx5_0") == machine("host5 mlx5_3")
            && machine("host5 mlx5_0") != machine("host6 mlx5_0")
    );
}

#[test]
fn a_dragonflys_groups_and_a_toruss_rings_are_whole() {
    let dragonfly = Dragonfly::new(5, 4, 2).global_links(2).build().unwrap();
    let to = |kind| {
        (1..=4).map(|it| count(&dragonfly, &format!("group2-switch{it}"), kind)).sum::<usize>()
    };
    assert_eq!(["host", "group2", "group1", "group5"].map(to), [8, 12, 2, 2]);
    let torus = Torus::new([4, 2, 1], 1).build().unwrap();
    assert_eq!(
        peers(&torus, "switch-0-0-0"),
        ["host1", "switch-1-0-0", "switch-3-0-0", "switch-0-1-0"]
    );
    assert_holds(&Torus::new([40; 3], 1).build().unwrap_err(), "49151 LIDs");
    assert_holds(&Dragonfly::new(300, 1, 1).build().unwrap_err(), "300 ports");
}

#[test]
fn every_small_shape_comes_up_whole_or_is_refused() {
    let mut built = 0;
    for (a, b, c) in (0..5).flat_map(|a| (0..4).flat_map(move |b| (0..4).map(move |c| (a, b, c)))) {
        let tree = FatTree::new(1 + 4 * usize::from(a)).radix(5 + a).oversubscription(b).rails(c);
        for shape in [
            tree.build(),
            Dragonfly::new(a.into(), b, 1).global_links(c).build(),
            Torus::new([a, b, c], 1).build(),
        ] {
            let Ok(topology) = shape else { continue };
            assert!(!written(&topology, Format::Ibnetdiscover).contains("exact"));
            let mut fabric = Fabric::new(topology, 1);
            let found = fabric.discover(fabric.first_host()).unwrap();
            assert_eq!(found.topology().differences(fabric.topology()), [""; 0]);
            built += 1;
        }
    }
    assert!(built > 90, "{built}");
}
