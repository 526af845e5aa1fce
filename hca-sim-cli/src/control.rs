//! What `hca-sim ctl` and ibsim's `do` lines can do to a fabric.

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Args, Parser};
use hca_sim::__private::printable;
use hca_sim::topology::PortId;
use hca_sim::{Aim, Fabric, Fault};
use mad_core::driver::PortCounter;
use mad_core::wire::NodeType;

/// The length of the longest `MODULE#NAME` of an ibsim file.
const MAX_NAME_LEN: usize = 511;

/// The server parses the words of a request with the same rules as the command line.
#[derive(Parser)]
#[command(no_binary_name = true)]
pub(crate) enum Control {
    /// Pull a port's cable
    LinkDown(Target),
    /// Put a port's cable back
    LinkUp(Target),
    /// Lose a fraction of the packets that leave by a port
    Drop {
        #[command(flatten)]
        target: Target,
        /// From 0 to 1; 0 ends the fault
        #[arg(value_parser = fraction, allow_negative_numbers = true)]
        rate: f64,
    },
    /// Fail a fraction of an end port's MAD sends in the send queue
    SendError {
        #[command(flatten)]
        target: Target,
        /// From 0 to 1; 0 ends the fault
        #[arg(value_parser = fraction, allow_negative_numbers = true)]
        rate: f64,
    },
    /// Set one of a port's performance counters
    Counter {
        #[command(flatten)]
        target: Target,
        /// As perfquery prints it, such as PortXmitWait
        #[arg(value_parser = counter_named)]
        name: PortCounter,
        /// Its new value
        value: u64,
    },
    /// Print counts of what was sent, lost, retried and recovered, as JSON
    Stats,
    /// Print counts of what a Tavor card and its driver have asked of each other, as JSON
    Card {
        /// The node's description, id or GUID
        #[arg(value_parser = node_name)]
        node: String,
    },
}

#[derive(Args)]
pub(crate) struct Target {
    /// The node's description, id or GUID
    #[arg(value_parser = node_name)]
    pub(crate) node: String,
    /// The port's number
    pub(crate) port: u8,
}

pub(crate) fn fraction(text: &str) -> Result<f64, String> {
    let fraction = text.parse().ok().filter(|rate| (0.0..=1.0).contains(rate));
    fraction.ok_or_else(|| "a rate is a fraction from 0 to 1, such as 0.05 for 5%".into())
}

/// To the server an empty name is the first host, which an unset shell variable must not select.
pub(crate) fn node_name(text: &str) -> Result<String> {
    ensure!(!text.is_empty(), "expected a node's description, id or GUID");
    node_name_or_none(text)
}

pub(crate) fn node_name_or_none(text: &str) -> Result<String> {
    ensure!(text.len() <= MAX_NAME_LEN, "a node's name has at most {MAX_NAME_LEN} bytes");
    Ok(text.into())
}

pub(crate) fn counter_named(name: &str) -> Result<PortCounter> {
    let all = PortCounter::ALL.iter().copied();
    all.clone().find(|counter| counter.name().eq_ignore_ascii_case(name)).ok_or_else(|| {
        anyhow!("the counters are {}", all.map(PortCounter::name).collect::<Vec<_>>().join(", "))
    })
}

/// The index of the node with this name; with none, of the first host.
pub(crate) fn find_node(fabric: &Fabric, name: &str) -> Result<usize> {
    Ok(if name.is_empty() { fabric.first_host().node() } else { fabric.topology().find(name)? })
}

impl Target {
    /// For a message, which the stand-in may print.
    fn name(&self) -> String {
        printable(self.node.as_bytes())
    }

    fn any_port(&self, fabric: &Fabric) -> Result<PortId> {
        let (name, port) = (self.name(), &self.port);
        let index = find_node(fabric, &self.node)?;
        let node = &fabric.topology().nodes()[index];
        let (first, last) = (u8::from(node.kind() != NodeType::SWITCH), node.port_count());
        ensure!(
            (first..=last).contains(port),
            "\"{name}\" has no port {port}; its ports are {first} to {last}"
        );
        Ok(PortId::new(index, *port))
    }

    fn cabled_port(&self, fabric: &Fabric) -> Result<PortId> {
        let id = self.any_port(fabric)?;
        let port = fabric.topology().nodes()[id.node()].port(id.number());
        ensure!(
            port.is_some_and(|port| port.peer().is_some()),
            "port {} of \"{}\" has no cable in the topology; iblinkinfo lists those that have",
            self.port,
            self.name()
        );
        Ok(id)
    }

    pub(crate) fn end_port(&self, fabric: &Fabric) -> Result<PortId> {
        let id = self.any_port(fabric)?;
        let is_switch = fabric.topology().nodes()[id.node()].kind() == NodeType::SWITCH;
        ensure!(
            !is_switch || self.port == 0,
            "\"{}\" is a switch, and sends MADs only from port 0",
            self.name()
        );
        Ok(id)
    }
}

fn card_counts(fabric: &mut Fabric, name: &str) -> Result<String> {
    let port = PortId::new(find_node(fabric, name)?, 1);
    let of_guest = fabric.card(port).map(|card| (card.counts(), card.breaches().len()));
    let (counts, breaches) = of_guest
        .or_else(|| fabric.tavor(port).map(|card| (card.counts(), card.breaches().len())))
        .with_context(|| {
            format!("\"{name}\" has no Tavor; a guest's node has, and a host with --driver mthca")
        })?;
    Ok(serde_json::json!({
        "mmio_reads": counts.mmio_reads(),
        "mmio_writes": counts.mmio_writes(),
        "interrupts": counts.interrupts(),
        "commands": counts.commands(),
        "breaches": breaches,
    })
    .to_string())
}

impl Control {
    /// Gives what there is to print, on one line.
    pub(crate) fn apply(&self, fabric: &mut Fabric) -> Result<String> {
        match self {
            Self::LinkDown(target) => fabric.link_down(target.cabled_port(fabric)?),
            Self::LinkUp(target) => fabric.link_up(target.cabled_port(fabric)?),
            Self::Drop { target, rate } => {
                fabric.inject(target.cabled_port(fabric)?, Fault::Drop, Aim::rate(*rate));
            }
            Self::SendError { target, rate } => {
                fabric.inject(target.end_port(fabric)?, Fault::SendError, Aim::rate(*rate));
            }
            Self::Counter { target, name, value } => {
                fabric.set_counter(target.any_port(fabric)?, *name, *value);
            }
            Self::Stats => return Ok(serde_json::to_string(&fabric.statistics())?),
            Self::Card { node } => return card_counts(fabric, node),
        }
        Ok(String::new())
    }
}
