//! `/dev/infiniband/umadN`. Only the ports that have something to do cost any time.

mod agents;
mod channel;
mod header;
mod port;
mod rings;

use std::collections::BTreeMap;
use std::rc::Rc;

use anyhow::{Error, Result};
use hca_sim::Fabric;
use hca_sim::topology::PortId;
use rustix::io::Errno;
use slotmap::SecondaryMap;

use self::agents::Agents;
use self::port::OpenPort;
use super::FileId;
use super::socket::{Answer, Call, DeviceSocket};

/// The longest message, which is also a port's room for all of its long ones together.
const MAX_MESSAGE_LEN: usize = 256 << 20;

/// What may get events on one node.
#[derive(Default)]
struct Awake {
    files: Vec<FileId>,
    /// The agents of files that have been closed, until their posted sends have completed.
    closing: Vec<Agents>,
}

#[derive(Default)]
pub(super) struct UmadFiles {
    ports: SecondaryMap<FileId, OpenPort>,
    /// Those whose programs have rung since the server last slept, and will not ring again.
    busy: Vec<FileId>,
    /// Those that may have a message, and whose descriptors do not show it yet.
    unrung: Vec<FileId>,
    awake: BTreeMap<usize, Awake>,
}

fn add(list: &mut Vec<FileId>, id: FileId) {
    if !list.contains(&id) {
        list.push(id);
    }
}

impl UmadFiles {
    pub(super) fn open(
        &mut self,
        port: PortId,
        id: FileId,
        socket: Rc<DeviceSocket>,
    ) -> Result<(), Errno> {
        self.ports.insert(id, OpenPort::new(port, socket)?);
        Ok(())
    }

    pub(super) fn close(&mut self, fabric: &mut Fabric, id: FileId) {
        if let Some(OpenPort { mut agents, .. }) = self.ports.remove(id) {
            agents.unregister_all(fabric);
            self.awake.entry(agents.port().node()).or_default().closing.push(agents);
        }
    }

    /// The node has lost its device.
    pub(super) fn forget(&mut self, node: usize) {
        self.ports.retain(|_, port| port.agents.port().node() != node);
        self.awake.remove(&node);
    }

    pub(super) fn call(
        &mut self,
        fabric: &mut Fabric,
        id: FileId,
        call: &mut Call,
    ) -> Result<Answer, Errno> {
        let port = &mut self.ports[id];
        add(&mut self.busy, id);
        add(&mut self.awake.entry(port.agents.port().node()).or_default().files, id);
        port.call(fabric, call)
    }

    pub(super) fn take_sends_of(&mut self, fabric: &mut Fabric, id: FileId) -> Result<bool> {
        self.ports.get_mut(id).map_or(Ok(false), |port| port.take_sends(fabric))
    }

    pub(super) fn has_input(&self) -> bool {
        self.busy
            .iter()
            .filter_map(|&id| self.ports.get(id))
            .any(|port| port.channel.rings.has_input())
    }

    /// Adds the nodes that had sends to `active`, and says whether there were any.
    pub(super) fn take_sends(
        &mut self,
        fabric: &mut Fabric,
        active: &mut Vec<usize>,
        faults: &mut Vec<(FileId, Error)>,
    ) -> bool {
        let before = active.len();
        for &id in &self.busy {
            let Some(port) = self.ports.get_mut(id) else { continue };
            let node = port.agents.port().node();
            match port.take_sends(fabric) {
                Ok(false) => {}
                Ok(true) => {
                    add(&mut self.awake.entry(node).or_default().files, id);
                    active.push(node);
                }
                Err(error) => faults.push((id, error)),
            }
        }
        active.len() > before
    }

    pub(super) fn deliver(
        &mut self,
        fabric: &mut Fabric,
        node: usize,
        faults: &mut Vec<(FileId, Error)>,
    ) {
        let Some(awake) = self.awake.get_mut(&node) else { return };
        awake.closing.retain_mut(|agents| agents.reap(fabric));
        awake.files.retain(|&id| {
            let Some(OpenPort { agents, channel, .. }) = self.ports.get_mut(id) else {
                return false;
            };
            match agents.deliver(fabric, channel).and_then(|()| channel.flush()) {
                Ok(false) => {}
                Ok(true) => add(&mut self.unrung, id),
                Err(error) => faults.push((id, error)),
            }
            agents.expects_events()
        });
    }

    /// Has every program ring at its next send. False if one has sent already.
    pub(super) fn arm(&mut self) -> bool {
        self.unrung
            .drain(..)
            .filter_map(|id| self.ports.get(id))
            .for_each(|port| port.channel.ring());
        self.busy.retain(|&id| self.ports.get(id).is_some_and(|port| !port.channel.rings.arm()));
        self.busy.is_empty()
    }
}
