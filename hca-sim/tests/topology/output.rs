//! The three output formats.

use mad_core::wire::{Guid, NodeDescription, NodeType};
use serde_json::{Value, json};

use crate::*;

fn described(description: &[u8]) -> Topology {
    let mut builder = Topology::builder();
    let node = Node::new(NodeType::SWITCH, Guid::new(1), 1);
    builder.add(node.with_description(NodeDescription::new(description).unwrap())).unwrap();
    builder.build().unwrap()
}

#[test]
fn the_records_are_ibnetdiscovers_byte_for_byte() {
    let records = |dump: &str| dump.splitn(5, '\n').last().unwrap().to_owned();
    for dump in [PLAIN, BACK_TO_BACK] {
        assert_eq!(records(&written(&read(dump), Format::Ibnetdiscover)), records(dump));
    }
}

#[test]
fn json_has_the_documented_schema() {
    let json: Value = serde_json::from_str(&written(&read(LAB), Format::Json)).unwrap();
    assert_eq!(json["version"], 1);
    let switch = json!({
        "id": "S-0002c90000000a00", "kind": "switch", "description": "edge one",
        "guid": "0x0002c90000000a00", "system_guid": "0x0002c90000000a00",
        "vendor_id": 0x2c9, "device_id": 0xcb20, "port_count": 6, "enhanced_port0": true,
        "ports": [{ "number": 0, "guid": "0x0002c90000000a00", "lid": 1, "lmc": 0 }],
    });
    assert_eq!(json["nodes"][0], switch);
    let link = json!({
        "ends": [{ "node": "S-0002c90000000a00", "port": 1 }, { "node": "H-0002c90000000100", "port": 1 }],
        "rate": "4xEDR", "lanes": 4, "speed": "EDR", "megabits_per_second": 100_000,
    });
    assert_eq!((&json["links"][0], json["links"].as_array().unwrap().len()), (&link, 7));
}

#[test]
fn dot_has_an_edge_for_each_link() {
    let dot = written(&read(LAB), Format::Dot);
    assert_eq!(dot.matches(" -- ").count(), 7);
    assert_holds(&dot, r#""H-0002c90000000100" [taillabel="1", headlabel="1", label="4xEDR"];"#);
}

#[test]
fn a_hostile_description_stays_text() {
    let net = described(b"\"];\\N&lt;\nHca 1 \"x\"\x1b[2J\xff");
    let dot = written(&net, Format::Dot);
    assert_holds(&dot, "label=\"\\\"];\\\\N&amp;lt;\u{fffd}Hca 1 \\\"x\\\"\u{fffd}[2J\u{fffd}\\n");
    let json: Value = serde_json::from_str(&written(&described(b"a\n"), Format::Json)).unwrap();
    assert_eq!(json["nodes"][0]["description"], "a\u{fffd}");
    assert_eq!(json["nodes"][0]["description_hex"], "610a");
    assert_eq!(read(written(&net, Format::Ibnetdiscover)), net);
}

#[test]
fn an_edited_description_wins_over_its_exact_bytes() {
    let dump = written(&described(b"old\xff"), Format::Ibnetdiscover);
    assert_eq!(read(dump.replace("old ", "new")), described(b"new"));
}

#[test]
fn a_full_output_is_an_error() {
    assert!(read(LAB).write(Format::Dot, &mut [0u8; 16][..]).is_err());
}
