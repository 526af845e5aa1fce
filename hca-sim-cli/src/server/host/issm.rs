//! `/dev/infiniband/issmN`: a port has IsSM while its file is open, and other openers wait.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use hca_sim::Fabric;
use hca_sim::topology::PortId;
use mad_core::wire::Capabilities;

use super::FileId;
use super::socket::DeviceSocket;
use crate::output::warning;

/// The first of each port's openers has it.
#[derive(Default)]
pub(super) struct IsSmFiles(BTreeMap<PortId, VecDeque<(FileId, Rc<DeviceSocket>)>>);

fn change(fabric: &mut Fabric, port: PortId, set: Capabilities, clear: Capabilities) {
    if let Err(error) = fabric.modify_capabilities(port, set, clear) {
        warning!("cannot change IsSM: {error}");
    }
}

impl IsSmFiles {
    pub(super) fn is_open(&self, port: PortId) -> bool {
        self.0.get(&port).is_some_and(|openers| !openers.is_empty())
    }

    pub(super) fn open(
        &mut self,
        fabric: &mut Fabric,
        port: PortId,
        id: FileId,
        socket: Rc<DeviceSocket>,
    ) {
        if !self.is_open(port) {
            change(fabric, port, Capabilities::IS_SM, Capabilities::NONE);
            socket.make_readable();
        }
        self.0.entry(port).or_default().push_back((id, socket));
    }

    pub(super) fn close(&mut self, fabric: &mut Fabric, port: PortId, id: FileId) {
        let openers = self.0.entry(port).or_default();
        let had_it = openers.front().is_some_and(|first| first.0 == id);
        openers.retain(|opener| opener.0 != id);
        match openers.front() {
            _ if !had_it => {}
            Some((_, next)) => next.make_readable(),
            None => change(fabric, port, Capabilities::NONE, Capabilities::IS_SM),
        }
    }

    /// The node has lost its device.
    pub(super) fn forget(&mut self, node: usize) {
        self.0.retain(|port, _| port.node() != node);
    }
}
