//! Lists a fabric's nodes and what is wrong with it, and undoes that.

use std::net::SocketAddr;

use anyhow::Result;
use hca_sim::__private::printable;
use hca_sim::topology::LinkRate;
use hca_sim::{Aim, Fabric, Fault, PortId};
use mad_core::wire::{NodeType, PortState};
use serde_json::{Value, json};

enum Trouble {
    /// With no port it is everywhere.
    Injected(Option<PortId>, Fault, f64),
    Off(PortId),
    Flapping(PortId),
    Pulled(PortId),
    Degraded(PortId, LinkRate),
}

/// Those of one node and its cables, or all.
fn troubles(fabric: &Fabric, only: Option<usize>) -> Vec<Trouble> {
    let is_wanted = |port: PortId| only.is_none_or(|node| node == port.node());
    let mut found = Vec::new();
    for (port, fault, rate) in fabric.faults() {
        let rate = rate.filter(|_| port.map_or(only.is_none(), is_wanted));
        found.extend(rate.map(|rate| Trouble::Injected(port, fault, rate)));
    }
    let nodes = (0..fabric.topology().nodes().len()).map(|node| PortId::new(node, 1));
    found.extend(nodes.filter(|&it| is_wanted(it) && !fabric.is_powered(it)).map(Trouble::Off));
    for port in
        fabric.topology().links().filter_map(|it| it.ends().into_iter().find(|&it| is_wanted(it)))
    {
        let (best, is_up) =
            (fabric.best_rate(port), fabric.port_info(port).state() != PortState::DOWN);
        if fabric.is_flapping(port) {
            found.push(Trouble::Flapping(port));
        } else if fabric.is_pulled(port) {
            found.push(Trouble::Pulled(port));
        } else if is_up && fabric.link_rate(port) != best {
            found.push(Trouble::Degraded(port, best));
        }
    }
    found
}

pub(super) fn clear(fabric: &mut Fabric, only: Option<usize>) -> Result<()> {
    for trouble in troubles(fabric, only) {
        match trouble {
            Trouble::Injected(Some(port), fault, _) => fabric.inject(port, fault, Aim::rate(0.0)),
            Trouble::Injected(None, fault, _) => fabric.inject_everywhere(fault, 0.0),
            Trouble::Off(port) => fabric.power_on(port)?,
            Trouble::Flapping(port) | Trouble::Pulled(port) => fabric.link_up(port),
            Trouble::Degraded(port, best) => fabric.degrade(port, best),
        }
    }
    Ok(())
}

/// An array with an element on each line, for grep as well as for jq.
fn array(items: impl Iterator<Item = Value>) -> String {
    let lines: Vec<_> = items.map(|item| format!("\n  {item}")).collect();
    format!("[{}{}]", lines.join(","), if lines.is_empty() { "" } else { "\n" })
}

fn naming(fabric: &Fabric, node: usize, mut value: Value) -> Value {
    let node = &fabric.topology().nodes()[node];
    value["id"] = node.id().into();
    value["description"] = printable(node.description().text()).into();
    value
}

pub(super) fn nodes(fabric: &Fabric) -> String {
    array(fabric.topology().nodes().iter().enumerate().map(|(index, node)| {
        let numbers = if node.kind() == NodeType::SWITCH { 0..=0 } else { 1..=node.port_count() };
        let is_on = fabric.is_powered(PortId::new(index, 1));
        let ports = numbers.map(|number| {
            let info = fabric.port_info(PortId::new(index, number));
            let state = if is_on { info.state() } else { PortState::DOWN };
            json!({ "number": number, "lid": info.lid().get(), "state": state.to_string() })
        });
        naming(fabric, index, json!({ "powered": is_on, "ports": ports.collect::<Value>() }))
    }))
}

/// Takes each open file's process, node and kind.
pub(crate) fn clients(
    fabric: &Fabric,
    files: impl Iterator<Item = (i32, usize, &'static str)>,
) -> String {
    array(files.map(|(process, node, file)| {
        naming(fabric, node, json!({ "process": process, "file": file }))
    }))
}

/// Takes each listener's process, node and address.
pub(crate) fn listeners(
    fabric: &Fabric,
    listeners: impl Iterator<Item = (i32, usize, SocketAddr)>,
) -> String {
    array(listeners.map(|(process, node, address)| {
        naming(fabric, node, json!({ "process": process, "address": address }))
    }))
}

/// Each is named after the command that makes it.
pub(super) fn faults(fabric: &Fabric) -> String {
    array(troubles(fabric, None).into_iter().map(|trouble| {
        let (port, mut value) = match trouble {
            Trouble::Injected(port, fault, rate) => {
                let mut value = match fault {
                    Fault::Drop => json!({ "fault": "drop" }),
                    Fault::SendError => json!({ "fault": "send-error" }),
                    Fault::PhysicalError => json!({ "fault": "errors", "kind": "physical" }),
                    Fault::BufferOverrun => json!({ "fault": "errors", "kind": "overrun" }),
                    Fault::FlowControlError => json!({ "fault": "errors", "kind": "flow-control" }),
                    Fault::IgnoreRequest(id) => {
                        json!({ "fault": "ignore", "attribute": id.map(|id| id.get()) })
                    }
                    other => json!({ "fault": format!("{other:?}") }),
                };
                value["rate"] = rate.into();
                (port, value)
            }
            Trouble::Off(port) => {
                return naming(fabric, port.node(), json!({ "fault": "power-off" }));
            }
            Trouble::Flapping(port) => (Some(port), json!({ "fault": "flap" })),
            Trouble::Pulled(port) => (Some(port), json!({ "fault": "link-down" })),
            Trouble::Degraded(port, best) => {
                let [rate, best] = [fabric.link_rate(port), best].map(|rate| rate.to_string());
                (Some(port), json!({ "fault": "degrade", "rate": rate, "best_rate": best }))
            }
        };
        let Some(port) = port else { return value };
        value["port"] = port.number().into();
        naming(fabric, port.node(), value)
    }))
}
