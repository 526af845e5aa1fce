//! The builder, `find`, `differences` and rates.

use hca_sim::topology::{LinkRate, PortId};
use mad_core::wire::{Guid, Lid, NodeType};

use crate::*;

fn host(guid: u64, ports: u8) -> Node {
    Node::new(NodeType::CHANNEL_ADAPTER, Guid::new(guid), ports)
}

#[test]
fn derived_port_guids_avoid_others_whatever_the_order() {
    let build = |guids: [u64; 2]| {
        let mut builder = Topology::builder();
        for guid in guids {
            builder.add(host(guid, 2)).unwrap();
        }
        let net = builder.build().unwrap();
        [("0x10", 1), ("0x10", 2), ("0x11", 1), ("0x11", 2)]
            .map(|(name, number)| port(&net, name, number).guid().get())
    };
    assert_eq!(build([0x10, 0x11]), [0x0200_0000_0000_0001, 0x12, 0x0200_0000_0000_0002, 0x13]);
    assert_eq!(build([0x11, 0x10]), build([0x10, 0x11]));
}

#[test]
fn a_link_and_a_port_may_be_stated_again() {
    let mut builder = Topology::builder();
    let switch = builder.add(Node::new(NodeType::SWITCH, Guid::new(1), 4)).unwrap();
    let (a, b) = (PortId::new(switch, 2), PortId::new(builder.add(host(8, 1)).unwrap(), 1));
    for (near, far, rate) in [(a, b, "4xHDR"), (b, a, "4xHDR"), (b, a, "4xNDR")] {
        builder.link(near, far, rate.parse().unwrap()).unwrap();
        builder.set_port(a, Guid::new(2), Lid::new(7), 1).unwrap();
    }
    let net = builder.build().unwrap();
    assert_eq!(net.links().map(|link| link.ends()).collect::<Vec<_>>(), [[a, b]]);
    assert_holds(&only_warning(&net), "using 4xHDR");
    let port0 = port(&net, "1", 0);
    assert_eq!((port0.guid(), port0.lid(), port0.lmc()), (Guid::new(2), Lid::new(7), 1));
    assert!(net.nodes()[1].port(0).is_none() && net.nodes()[0].port(5).is_none());
}

#[test]
fn the_builder_refuses_what_cannot_be() {
    let mut builder = Topology::builder();
    assert_holds(&builder.clone().build().unwrap_err(), "no nodes");
    assert_holds(&builder.add(host(1, 255)).unwrap_err(), "1 to 254");
    let unknown = Node::new(NodeType::default(), Guid::new(1), 1);
    assert_holds(&builder.add(unknown).unwrap_err(), "expected a channel adapter");
    let real = PortId::new(builder.add(host(1, 1)).unwrap(), 1);
    let error = builder.link(real, PortId::new(9, 1), "4xSDR".parse().unwrap()).unwrap_err();
    assert_holds(&error, "no node with index 9");
    assert_holds(&builder.set_port(real, Guid::new(2), Lid::new(1), 8).unwrap_err(), "LMC 8");
}

#[test]
fn a_node_is_found_by_any_of_its_names() {
    let lab = read(LAB);
    for name in
        ["alpha", "alpha HCA-1", "H-0002c90000000100", "0x2C90000000102", "0002:c900:0000:0100"]
    {
        assert_eq!(lab.find(name), Ok(2), "{name}");
    }
    assert_holds(&lab.find("alpha HCA-2").unwrap_err(), "try H-0002c90000000100 \"alpha HCA-1\"");
    let twins = read(LAB.replace("edge two", "edge one")).find("edge one").unwrap_err();
    assert_holds(&twins, "2 nodes are called \"edge one\"");
    assert_holds(&twins, "S-0002c90000000b00");
}

#[test]
fn each_kind_of_difference_is_reported_once() {
    for (from, to, expected) in [
        ("edge two", "edge 2", "the description is \"edge two\" in the first, \"edge 2\""),
        ("4xEDR", "4xHDR", "the rate of port 1 is 4xEDR in the first, 4xHDR"),
        ("Switch\t6", "Switch\t8", "the port count is 6 in the first, 8"),
        ("2c90000000102", "777", "the GUID of port 2"),
        ("sysimgguid=0x2c90000000300", "sysimgguid=0x5", "the system GUID"),
        ("Initiated from node", "\nHca 1 \"extra\" #", "is only in the second"),
    ] {
        let differences = read(PLAIN).differences(&read(PLAIN.replace(from, to)));
        assert_eq!(differences.len(), 1, "{differences:?}");
        assert_holds(&differences[0], expected);
    }
    let recabled = read(PLAIN.replace("[5]", "[6]"));
    assert_holds(&read(PLAIN).differences(&recabled)[0], "the peer of port 4");
    assert_eq!(read(PLAIN).differences(&read(PLAIN.replace("lid 3", "lid 30"))), [""; 0]);
}

#[test]
fn rates_give_their_data_rate() {
    let megabits = |name: &str| name.parse::<LinkRate>().unwrap().megabits_per_second();
    assert_eq!(
        ["1xSDR", "4xFDR10", "4xFDR", "12xXDR"].map(megabits),
        [2000, 40_000, 54_545, 2_400_000]
    );
    assert_holds(&"3xEDR".parse::<LinkRate>().unwrap_err(), "not a link rate");
}
