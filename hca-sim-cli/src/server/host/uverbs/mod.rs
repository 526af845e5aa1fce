//! `/dev/infiniband/uverbsN`, as Linux's Soft-RoCE driver has it, on a node's simulated adapter.

mod abi;
mod attributes;
mod context;
mod device;
mod domains;
mod events;
mod memory;
mod queues;
mod ring;
mod work;

use std::collections::BTreeMap;
use std::rc::{Rc, Weak};
use std::time::Duration;

use hca_sim::Fabric;
use hca_sim::topology::PortId;
use rustix::io::{Errno, Result};

pub(super) use self::abi::AhAttributes;
use self::context::Context;
use self::device::PortView;
use self::events::Kind;
use self::memory::Process;
use super::FileId;
use super::socket::{Answer, Call, Operation};
use crate::address::ports_of;

/// How often rings and pipes are looked at while nothing else would make the server look (policy).
const WATCH_INTERVAL: Duration = Duration::from_millis(5);

struct Adapter {
    contexts: BTreeMap<FileId, Context>,
    ports: Vec<PortView>,
    /// The activity of its MAD layer when the ports were last looked at.
    activity: u64,
}

impl Adapter {
    fn port(&self) -> PortId {
        self.ports[0].port
    }
}

#[derive(Default)]
pub(super) struct VerbsFiles {
    /// By node, while it has an open file.
    adapters: BTreeMap<usize, Adapter>,
    /// By a number that each process draws for itself.
    processes: BTreeMap<u64, Weak<Process>>,
}

impl VerbsFiles {
    pub(super) fn open(&mut self, fabric: &Fabric, node: usize, id: FileId) -> Result<()> {
        let ports = ports_of(fabric.topology(), node);
        let (context, activity) = (Context::new(ports[0])?, fabric.activity(ports[0]));
        let adapter = self.adapters.entry(node).or_insert_with(|| {
            let ports = ports.iter().map(|&port| PortView::of(fabric, port)).collect();
            Adapter { contexts: BTreeMap::new(), ports, activity }
        });
        adapter.contexts.insert(id, context);
        Ok(())
    }

    pub(super) fn close(&mut self, fabric: &mut Fabric, node: usize, id: FileId) {
        let Some(adapter) = self.adapters.get_mut(&node) else { return };
        if let Some(context) = adapter.contexts.remove(&id) {
            context.queues.close(fabric.verbs(adapter.port()));
            context.domains.close(fabric.verbs(adapter.port()));
        }
        if adapter.contexts.is_empty() {
            self.adapters.remove(&node);
        }
    }

    /// The node has lost its device.
    pub(super) fn forget(&mut self, node: usize) {
        for context in self.adapters.remove(&node).iter().flat_map(|it| it.contexts.values()) {
            context.events.push(0, Kind::DeviceFatal as u32);
        }
    }

    pub(super) fn call(
        &mut self,
        fabric: &mut Fabric,
        node: usize,
        id: FileId,
        call: &mut Call,
    ) -> Result<Answer> {
        let context = self
            .adapters
            .get_mut(&node)
            .and_then(|it| it.contexts.get_mut(&id))
            .ok_or(Errno::IO)?;
        let process = |file: std::os::fd::OwnedFd| {
            let known = self.processes.get(&call.argument).and_then(Weak::upgrade);
            let process = known.unwrap_or_else(|| Rc::new(Process::new(file.into())));
            self.processes.insert(call.argument, Rc::downgrade(&process));
            process
        };
        match call.operation {
            Operation::Write => context.execute(fabric, (&call.bytes, call.given.take()), process),
            Operation::Map => context.queues.rings.share().map(Answer::from),
            _ => Err(Errno::INVAL),
        }
    }

    /// Before the fabric runs. Adds the nodes that had receives to `active`.
    pub(super) fn take_receives(&mut self, fabric: &mut Fabric, active: &mut Vec<usize>) {
        for (&node, adapter) in &mut self.adapters {
            let port = adapter.port();
            for context in adapter.contexts.values_mut().filter(|it| it.queues.has_receives()) {
                context.queues.post_receives(fabric.verbs(port), &context.domains);
                active.push(node);
            }
        }
    }

    /// After the fabric has run.
    pub(super) fn flush_memory(&mut self) {
        self.processes.retain(|_, process| process.upgrade().map(|it| it.flush()).is_some());
    }

    pub(super) fn deliver(&mut self, fabric: &mut Fabric, node: usize) {
        let Some(adapter) = self.adapters.get_mut(&node) else { return };
        let verbs = fabric.verbs(adapter.port());
        adapter.contexts.values_mut().for_each(|context| context.queues.deliver_completions(verbs));
        while let Some(event) = verbs.poll_event() {
            adapter.contexts.values_mut().any(|context| context.queues.deliver_event(event));
        }
        let activity = fabric.activity(adapter.port());
        if std::mem::replace(&mut adapter.activity, activity) == activity {
            return;
        }
        for view in &mut adapter.ports {
            for kind in view.update(fabric) {
                adapter
                    .contexts
                    .values()
                    .for_each(|it| _ = it.events.push(view.port.number().into(), kind as u32));
            }
        }
    }

    /// How long the server may sleep.
    pub(super) fn rest(&self) -> Option<Duration> {
        let contexts = self.adapters.values().flat_map(|adapter| adapter.contexts.values());
        let watched = contexts.filter(|it| it.flush_events() || it.queues.may_flush_receives());
        (watched.count() != 0).then_some(WATCH_INTERVAL)
    }
}
