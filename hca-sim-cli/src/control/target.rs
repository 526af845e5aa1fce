//! The nodes and ports that commands name.

use anyhow::{Context, Result, ensure};
use clap::Args;
use hca_sim::__private::printable;
use hca_sim::{Fabric, PortId};
use mad_core::wire::NodeType;

use super::operands::node_name;

#[derive(Args)]
pub(crate) struct Node {
    /// The node's description, id, GUID or LID
    #[arg(value_parser = node_name)]
    pub(crate) node: String,
}

#[derive(Args)]
pub(crate) struct Target {
    /// The node's description, id, GUID or LID
    #[arg(value_parser = node_name)]
    pub(crate) node: String,
    /// The port's number
    pub(crate) port: u8,
}

#[derive(Args)]
pub(crate) struct Ports {
    /// The node's description, id, GUID or LID
    #[arg(value_parser = node_name)]
    pub(crate) node: String,
    /// The port's number, or all
    // With the full path, clap does not take it for an operand that may be left out.
    #[arg(value_parser = number_or_all)]
    pub(crate) port: std::option::Option<u8>,
}

fn number_or_all(word: &str) -> Result<Option<u8>> {
    let number = (!word.eq_ignore_ascii_case("all")).then(|| word.parse());
    number.transpose().ok().context("expected a port's number, or all")
}

/// The index of the node with this name; with none, of the first host.
pub(crate) fn find_node(fabric: &Fabric, name: &str) -> Result<usize> {
    Ok(if name.is_empty() { fabric.first_host() } else { fabric.find(name)? }.node())
}

impl Target {
    /// For a message, which the preloaded library may print.
    fn name(&self) -> String {
        printable(self.node.as_bytes())
    }

    pub(super) fn any_port(&self, fabric: &Fabric) -> Result<PortId> {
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

    pub(crate) fn cabled_port(&self, fabric: &Fabric) -> Result<PortId> {
        let id = self.any_port(fabric)?;
        let port = fabric.topology().nodes()[id.node()].port(id.number());
        ensure!(
            port.is_some_and(|port| port.peer().is_some()),
            "port {} of \"{}\" has no cable; iblinkinfo lists those that have",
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

impl Ports {
    /// The one that is named if `check` accepts it, or else all that it accepts.
    pub(super) fn select(
        &self,
        fabric: &Fabric,
        check: fn(&Target, &Fabric) -> Result<PortId>,
    ) -> Result<Vec<PortId>> {
        let target = |port| Target { node: self.node.clone(), port };
        if let Some(port) = self.port {
            return Ok(vec![check(&target(port), fabric)?]);
        }
        let node = &fabric.topology().nodes()[find_node(fabric, &self.node)?];
        let target = |port| Target { node: node.id(), port };
        Ok((0..=node.port_count()).filter_map(|port| check(&target(port), fabric).ok()).collect())
    }
}
