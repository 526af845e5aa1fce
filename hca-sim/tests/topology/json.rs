//! Reading JSON, with and without a fabric's state.

use hca_sim::discovery::Explorer;
use hca_sim::{DriverKind, Fabric, PmaCounter};
use mad_core::driver::PortCounter;
use mad_core::wire::{Method, PortState};
use serde_json::{Value, json};

use crate::*;

/// `lab-plain.txt`, with only the keys that version 0.1.0 wrote.
const RELEASED: &str = include_str!("fixtures/lab-0.1.0.json");

fn copy(fabric: &mut Fabric) -> String {
    let from = fabric.first_host();
    let explorer = Explorer::with_state(fabric.port(from)).unwrap();
    let found = fabric.explore(from, explorer).unwrap();
    assert_eq!(found.problems(), [""; 0]);
    written(found.topology(), Format::Json)
}

fn running() -> Fabric {
    let mut fabric = Fabric::new(read(PLAIN), 1);
    fabric.bring_up().unwrap();
    fabric
}

#[test]
fn json_is_read_back() {
    for topology in DUMPS.into_iter().chain([LAB]).map(read) {
        let text = written(&topology, Format::Json);
        let pretty = format!("\u{feff}{:#}", serde_json::from_str::<Value>(&text).unwrap());
        let pasted = format!("$ cat copy.json\n```json\n// Ours.\n{text}```\n");
        for again in [read(&text), read(pasted), read(pretty.replace('\n', "\r\n"))] {
            assert_eq!((again.differences(&topology), again.origin()), (vec![], topology.origin()));
            assert_eq!(written(&again, Format::Json), text);
        }
    }
    assert_eq!(read(RELEASED).differences(&read(PLAIN)), [""; 0]);
    assert!(read(include_str!("fixtures/lab-state.json")).has_state());
}

#[test]
fn a_copy_starts_as_its_original_was() {
    let mut original = running();
    let host = original.first_host();
    original.set_counter(host, PortCounter::SymbolErrors, 1 << 40);
    original.set_counter(host, PmaCounter::LoopingErrors, 3);
    let text = copy(&mut original);
    let mut twin = Fabric::new(read(&text), 1);
    let host = twin.first_host();
    assert_eq!(twin.port_info(host).state(), PortState::ACTIVE);
    assert_eq!(twin.counter(host, PortCounter::SymbolErrors), 1 << 40);
    assert_eq!(twin.counter(host, PmaCounter::LoopingErrors), 3);

    // Reading the counters by LID needs the tables. Only the traffic and the manager's IsSM differ.
    let settled = |text: &str| {
        let mut value: Value = serde_json::from_str(text).unwrap();
        value["nodes"][0]["state"]["ports"][0]["port_info"].take();
        for node in value["nodes"].as_array_mut().unwrap() {
            for port in node["state"]["ports"].as_array_mut().unwrap() {
                let counters = port["counters"].as_object_mut().unwrap();
                counters.retain(|name, _| !name.ends_with("Data") && !name.ends_with("Pkts"));
            }
        }
        value
    };
    assert_eq!(settled(&copy(&mut twin)), settled(&text));

    // The manager answers for paths, and sets nothing until a link changes.
    let sets = std::rc::Rc::new(std::cell::Cell::new(0));
    let counted = sets.clone();
    twin.on_packet(move |_, _, packet| {
        counted.set(
            counted.get() + u32::from(packet.mad().is_some_and(|it| it.method() == Method::SET)),
        );
    });
    twin.adopt().unwrap();
    let gate = twin.find("gate").unwrap();
    assert_eq!((twin.path(host, gate).unwrap().destination_lid(), sets.get()), (twin.lid(gate), 0));
    twin.reboot(gate).unwrap();
    twin.run_for(std::time::Duration::from_secs(5));
    assert!(twin.path(gate, host).is_ok());
}

#[test]
fn a_tavor_keeps_its_own_table_sizes() {
    let text =
        copy(&mut running()).replace("\"partition_capacity\":64", "\"partition_capacity\":8");
    Fabric::new(read(text), 1).with_driver(DriverKind::Mthca).adopt().unwrap();
}

#[test]
fn wrong_json_is_refused_with_its_cause() {
    let text = copy(&mut running());
    let good: Value = serde_json::from_str(&text).unwrap();
    for (place, value, cause) in [
        ("/version", json!(2), "version 2"),
        ("/nodes/0/guid", json!("12"), "not a GUID"),
        ("/nodes/0/port_count", json!(300), "expected u8"),
        ("/nodes/1/id", good["nodes"][0]["id"].clone(), "two nodes have the id"),
        ("/links/0/ends/0/node", json!("nobody"), "no node has the id nobody"),
        ("/links/0/rate", json!("fast"), "not a link rate"),
        ("/origin/port", json!(9), "has no port 9"),
        ("/nodes/0/state/ports/0/number", json!(0), "no such port"),
        ("/nodes/0/state/ports/0/port_info", json!("00"), "128 hexadecimal digits"),
        ("/nodes/0/state/ports/0/counters", json!({ "Wait": 1 }), "`Wait` is unknown"),
        ("/nodes/0/state/ports/0/pkeys", json!(vec!["0001"; 65_536]), "more than 65535"),
        (
            "/nodes/1/state/switch/linear_forwarding",
            json!("00".repeat(49_153)),
            "beyond the unicast",
        ),
        ("/nodes/1/state/switch/multicast_forwarding", json!({ "7": [1] }), "needs multicast LIDs"),
    ] {
        let mut wrong = good.clone();
        *wrong.pointer_mut(place).unwrap() = value;
        assert_holds(&Topology::read(wrong.to_string().as_bytes(), "test").unwrap_err(), cause);
    }
    assert_refused(&text[..text.len() - 3], text.lines().count() - 1, "cut off");
}
