//! Carries out a command.

use anyhow::{Context, Result, ensure};
use hca_sim::{Aim, Fabric, Fault, PortId};
use mad_core::wire::{AttributeId, Guid};
use signal_hook::consts::SIGTERM;

use super::find_node;
use super::{Change, Control, ErrorKind, Node, Ports, Target, listing};
use crate::address::{MAX_PORTS, address_of, main_port};

/// Where the GUIDs of replacements are counted from: locally administered EUI-64s.
const SPARE_GUIDS: u64 = 0x0200_0001_0000_0000;

fn inject(fabric: &mut Fabric, ports: Vec<PortId>, fault: Fault, rate: f64) {
    ports.into_iter().for_each(|port| fabric.inject(port, fault, Aim::rate(rate)));
}

fn description(fabric: &Fabric, port: PortId) -> String {
    fabric.topology().nodes()[port.node()].description().to_string()
}

/// Checks that the port's registers are the simulator's to change.
fn ensure_simulated(fabric: &Fabric, port: PortId) -> Result<()> {
    let name = description(fabric, port);
    ensure!(fabric.is_powered(port), "\"{name}\" is off");
    let is_ours = fabric.has_stack(port) || fabric.card(port).is_some();
    ensure!(is_ours, "\"{name}\" is on a wire, whose peer keeps its own counters and addresses");
    Ok(())
}

/// A node whose power is the simulator's to cut.
fn switchable(fabric: &Fabric, Node { node }: &Node) -> Result<PortId> {
    let port = fabric.find(node)?;
    let name = description(fabric, port);
    ensure!(fabric.card(port).is_none(), "\"{name}\" is a guest's card; reboot or end the guest");
    Ok(port)
}

/// Leaves room for the GUIDs of the most ports.
fn unused_guid(fabric: &Fabric) -> Guid {
    let guids = fabric.topology().nodes().iter().map(|node| node.guid().get());
    let last = guids.filter(|guid| guid >> 32 == SPARE_GUIDS >> 32).max();
    Guid::new((last.unwrap_or(SPARE_GUIDS) | 0xff) + 1)
}

impl Control {
    /// Gives what there is to print. A command that fails has changed nothing.
    pub(crate) fn apply(&self, fabric: &mut Fabric) -> Result<String> {
        let cabled = |ports: &Ports, fabric: &Fabric| ports.select(fabric, Target::cabled_port);
        match self {
            Self::LinkDown(ports) => {
                cabled(ports, fabric)?.iter().for_each(|&it| fabric.link_down(it));
            }
            Self::LinkUp(ports) => cabled(ports, fabric)?.iter().for_each(|&it| fabric.link_up(it)),
            Self::Flap { ports, down, up } => {
                cabled(ports, fabric)?.iter().for_each(|&port| fabric.flap(port, *down, *up));
            }
            Self::Link { target, peer, peer_port } => {
                let far = Target { node: peer.clone(), port: *peer_port }.any_port(fabric)?;
                let near = target.any_port(fabric)?;
                ensure!(near != far, "a cable needs two ports");
                ensure!(near.number().min(far.number()) != 0, "a switch's port 0 takes no cable");
                fabric.connect(near, far);
            }
            Self::Degrade { ports, rate } => {
                let with_rate = |port| (port, rate.or(fabric.link_rate(port)));
                let ports: Vec<_> = cabled(ports, fabric)?.into_iter().map(with_rate).collect();
                for &(port, rate) in &ports {
                    let (best, number) = (fabric.best_rate(port), port.number());
                    ensure!(
                        rate.is_within(best),
                        "the link at port {number} has no more than {best}"
                    );
                }
                ports.into_iter().for_each(|(port, rate)| fabric.degrade(port, rate));
            }
            Self::Errors { ports, rate, kind } => {
                let fault = match kind {
                    ErrorKind::Physical => Fault::PhysicalError,
                    ErrorKind::Overrun => Fault::BufferOverrun,
                    ErrorKind::FlowControl => Fault::FlowControlError,
                };
                inject(fabric, cabled(ports, fabric)?, fault, *rate);
            }
            Self::Drop { ports, rate } => {
                inject(fabric, cabled(ports, fabric)?, Fault::Drop, *rate);
            }
            Self::Ignore { ports, rate, attribute } => {
                // A switch's port 0 gets what comes by all the others.
                let check = if ports.port.is_some() { Target::any_port } else { Target::end_port };
                let fault = Fault::IgnoreRequest(attribute.map(AttributeId::new));
                inject(fabric, ports.select(fabric, check)?, fault, *rate);
            }
            Self::SendError { ports, rate } => {
                inject(fabric, ports.select(fabric, Target::end_port)?, Fault::SendError, *rate);
            }
            Self::Counter { ports, name, value } => {
                for port in ports.select(fabric, Target::any_port)? {
                    ensure_simulated(fabric, port)?;
                    let value = match *value {
                        Change::To(value) => value,
                        Change::By(more) => fabric.counter(port, *name).saturating_add(more),
                    };
                    fabric.set_counter(port, *name, value);
                }
            }
            Self::Traffic { ports, rate } => {
                cabled(ports, fabric)?.iter().for_each(|&port| fabric.set_traffic(port, *rate));
            }
            Self::PowerOff(node) => fabric.power_off(switchable(fabric, node)?),
            Self::PowerOn(node) => fabric.power_on(switchable(fabric, node)?)?,
            Self::Reboot(node) => fabric.reboot(switchable(fabric, node)?)?,
            Self::Replace { node, guid } => {
                let port = switchable(fabric, node)?;
                fabric.replace(port, guid.unwrap_or_else(|| unused_guid(fabric)))?;
                fabric.power_on(port)?;
            }
            Self::Guid { node: Node { node }, guid, port } => {
                let first = fabric.find(node)?;
                ensure_simulated(fabric, first)?;
                match *port {
                    Some(port) => {
                        let port = Target { node: node.clone(), port }.end_port(fabric)?;
                        fabric.set_port_guid(port, *guid)?;
                    }
                    None => fabric.set_node_guid(first, *guid)?,
                }
            }
            Self::Lid { target, lid, lmc } => {
                let port = target.end_port(fabric)?;
                ensure_simulated(fabric, port)?;
                ensure!(
                    fabric.has_stack(port),
                    "a guest's card gets its LID from a subnet manager"
                );
                let is_aligned = lid.get().trailing_zeros() >= u32::from(*lmc);
                ensure!(is_aligned, "the LID must be a multiple of 2 to the LMC");
                fabric.set_lid(port, *lid, *lmc);
            }
            Self::Clear { node } => {
                let node = node.as_ref().map(|name| fabric.find(name)).transpose()?;
                listing::clear(fabric, node.map(PortId::node))?;
            }
            Self::Nodes => return Ok(listing::nodes(fabric)),
            Self::Faults => return Ok(listing::faults(fabric)),
            Self::Address { node, port } => {
                let index = find_node(fabric, &node.node)?;
                let port = port.unwrap_or_else(|| main_port(fabric, index).number());
                let port = Target { node: node.node.clone(), port }.end_port(fabric)?;
                let has_one = (1..=MAX_PORTS).contains(&port.number());
                ensure!(has_one, "only a host's first {MAX_PORTS} ports have addresses");
                return Ok(address_of(port).to_string());
            }
            Self::Stats => return Ok(serde_json::to_string_pretty(&fabric.statistics())?),
            Self::Card(Node { node }) => return card_counts(fabric, node),
            // The server answers these itself.
            Self::Clients | Self::Listeners | Self::Disconnect { .. } => {}
            Self::Stop => signal_hook::low_level::raise(SIGTERM)?,
        }
        Ok(String::new())
    }
}

fn card_counts(fabric: &mut Fabric, name: &str) -> Result<String> {
    let port = fabric.find(name)?;
    let of_guest = fabric.card(port).map(|card| (card.counts(), card.breaches().len()));
    let (counts, breaches) = of_guest
        .or_else(|| fabric.tavor(port).map(|card| (card.counts(), card.breaches().len())))
        .with_context(|| {
            format!("\"{name}\" has no Tavor; a guest's node has, and a host with --driver mthca")
        })?;
    Ok(format!(
        "{:#}",
        serde_json::json!({
            "mmio_reads": counts.mmio_reads(),
            "mmio_writes": counts.mmio_writes(),
            "interrupts": counts.interrupts(),
            "commands": counts.commands(),
            "breaches": breaches,
        })
    ))
}
