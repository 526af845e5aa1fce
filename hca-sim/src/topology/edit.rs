//! The changes that a running fabric makes to its topology.

use mad_core::wire::Guid;

use super::error::Result;
use super::node::Cable;
use super::{LinkRate, NodePort, PortId, Topology, TopologyError};

impl Topology {
    fn port_mut(&mut self, port: PortId) -> &mut NodePort {
        self.nodes[port.node()].port_mut(port.number()).expect("the fabric has checked the port")
    }

    pub(crate) fn connect(&mut self, a: PortId, b: PortId, rate: LinkRate) {
        for port in [a, b] {
            if let Some(old) = self.port_mut(port).cable.take() {
                self.port_mut(old.peer).cable = None;
            }
        }
        for (near, peer) in [(a, b), (b, a)] {
            self.port_mut(near).cable = Some(Cable { peer, rate });
        }
    }

    /// Checks that the GUID is no other node's, nor that of a port of one.
    fn check_free(&mut self, guid: Guid, node: usize) -> Result<()> {
        let owner = self.index().by_guid.get(&guid).filter(|&&owner| owner != node);
        match owner.map(|&owner| self.nodes[owner].label()) {
            Some(owner) => Err(TopologyError::new(format!("GUID {guid} belongs to {owner}"))),
            None if guid.get() == 0 => Err(TopologyError::new("a GUID cannot be 0")),
            None => Ok(()),
        }
    }

    /// Keeps the index true while a node's GUIDs change.
    fn edit_guids(&mut self, node: usize, edit: impl FnOnce(&mut super::Node)) {
        let index = self.index.get_mut().expect("the GUIDs have been checked against it");
        self.nodes[node].guids().for_each(|guid| _ = index.by_guid.remove(&guid));
        edit(&mut self.nodes[node]);
        index.by_guid.extend(self.nodes[node].guids().map(|guid| (guid, node)));
    }

    pub(crate) fn set_node_guid(&mut self, node: usize, guid: Guid) -> Result<()> {
        self.check_free(guid, node)?;
        self.edit_guids(node, |node| node.guid = guid);
        Ok(())
    }

    /// `port` is an end port.
    pub(crate) fn set_port_guid(&mut self, port: PortId, guid: Guid) -> Result<()> {
        self.check_free(guid, port.node())?;
        let mut others = self.nodes[port.node()].end_ports().filter(|it| it.0 != port.number());
        if let Some((number, _)) = others.find(|(_, other)| other.guid == guid) {
            return Err(TopologyError::new(format!("GUID {guid} belongs to port {number}")));
        }
        drop(others);
        self.edit_guids(port.node(), |node| match port.number() {
            0 => node.ports.iter_mut().for_each(|port| port.guid = guid),
            number => node.ports[usize::from(number) - 1].guid = guid,
        });
        Ok(())
    }

    pub(crate) fn replace(&mut self, node: usize, guid: Guid) -> Result<()> {
        let mut new = self.nodes[node].clone().with_system_guid(guid);
        new.guid = guid;
        for (number, index) in (new.first_port()..=new.port_count()).zip(0..) {
            new.ports[index].guid = new.usual_port_guid(number);
        }
        new.guids().try_for_each(|guid| self.check_free(guid, node))?;
        self.edit_guids(node, |node| *node = new);
        Ok(())
    }
}
