//! Runs the built-in subnet manager, and discoveries.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use mad_core::wire::{Capabilities, Lid, NodeType};
use mad_core::{Event, Instant, Port};

use super::Fabric;
use crate::arena::Arena;
use crate::discovery::{Discovery, Explorer, SubnetError};
use crate::manager::SubnetManager;
use crate::task::Task;
use crate::topology::PortId;

/// Every SMP ends, so every sweep does. This only keeps a bug from hanging the caller.
const SWEEP_LIMIT: Duration = Duration::from_secs(1_000_000);

impl Fabric {
    /// The first host in the topology that has a cable, and its first such port. A topology with
    /// no such host gives its first node.
    pub fn first_host(&self) -> PortId {
        let is_cabled_host = |port: &PortId| {
            let chip = self.nodes[port.node()].chip();
            chip.node.node_type() == NodeType::CHANNEL_ADAPTER
                && chip.port(port.number()).peer.is_some()
        };
        let mut ports = (0..self.nodes.len()).map(|node| self.end_port_of(node));
        ports.find(is_cabled_host).unwrap_or_else(|| self.end_port_of(0))
    }

    /// [`bring_up_from`](Self::bring_up_from) the [`first_host`](Self::first_host).
    ///
    /// # Errors
    ///
    /// As that.
    pub fn bring_up(&mut self) -> Result<(), SubnetError> {
        self.bring_up_from(self.first_host())
    }

    /// Starts the built-in subnet manager on an end port, and lets time pass until it has given
    /// out LIDs, routed by fewest hops and activated every port that it can reach.
    ///
    /// It keeps running, answers queries for paths and nodes, and sweeps again when a trap tells
    /// it of a change. There is only one, so a later call has it sweep again from where it is.
    ///
    /// # Errors
    ///
    /// The sweep was incomplete. The manager tries again each second, as time passes.
    #[track_caller]
    pub fn bring_up_from(&mut self, port: PortId) -> Result<(), SubnetError> {
        let manager = match &self.manager {
            Some(manager) => Rc::clone(manager),
            None => {
                let manager = Rc::new(RefCell::new(
                    SubnetManager::new(port, self.port(port)).map_err(SubnetError::because)?,
                ));
                self.modify_capabilities(port, Capabilities::IS_SM, Capabilities::NONE)
                    .map_err(SubnetError::because)?;
                self.spawn(port, manager.clone());
                self.manager.insert(manager).clone()
            }
        };
        manager.borrow_mut().request_sweep();
        self.touch(manager.borrow().home());
        self.run_until(SWEEP_LIMIT, |fabric| {
            (fabric.is_interrupted)() || manager.borrow().outcome().is_some()
        });
        manager.borrow().outcome().unwrap_or_else(|| Err(SubnetError::unfinished()))
    }

    /// Has a bring-up or a discovery return, unfinished, once `is_interrupted` says so.
    // Not API: it is for `hca-sim-cli`, which pins this crate's version.
    #[doc(hidden)]
    pub fn interrupt_when(&mut self, is_interrupted: fn() -> bool) {
        self.is_interrupted = is_interrupted;
    }

    /// Ends the built-in subnet manager, if it runs, and lets time pass until its sends have. The
    /// subnet stays as it is, and [`bring_up_from`](Self::bring_up_from) can start a new one anywhere.
    pub fn stop_manager(&mut self) {
        let Some(manager) = self.manager.take() else { return };
        let home = manager.borrow().home();
        let agents = manager.borrow().leave(self.port(home));
        let task: Rc<RefCell<dyn Task>> = manager;
        self.touch(home).tasks.retain(|(_, other)| !Rc::ptr_eq(other, &task));
        for agent in agents {
            while self
                .next_event(home, agent, SWEEP_LIMIT)
                .is_some_and(|event| event != Event::Closed)
            {}
        }
        // A driver that has failed advertises nothing anyway.
        let _ = self.modify_capabilities(home, Capabilities::NONE, Capabilities::IS_SM);
    }

    /// Has the built-in subnet manager give an end port another base LID, and lets time pass until
    /// it has swept.
    ///
    /// # Errors
    ///
    /// There is no manager, it has never seen the port, the LID is not free or does not suit the
    /// port's LMC, or the sweep was incomplete.
    #[track_caller]
    pub fn change_lid(&mut self, port: PortId, lid: Lid) -> Result<(), SubnetError> {
        let guid = self.chip_with(port).port(port.number()).guid;
        let manager = self.manager.clone().ok_or_else(SubnetError::no_manager)?;
        manager.borrow_mut().move_port(guid, lid)?;
        let home = manager.borrow().home();
        self.bring_up_from(home)
    }

    /// Walks the fabric from an end port with directed-route SMPs, letting time pass, and gives
    /// what the answers said. It changes nothing, and needs no subnet manager.
    ///
    /// # Errors
    ///
    /// The port has no room for another agent, or not even its own node answered.
    #[track_caller]
    pub fn discover(&mut self, from: PortId) -> Result<Discovery, SubnetError> {
        let explorer =
            Rc::new(RefCell::new(Explorer::new(self.port(from)).map_err(SubnetError::because)?));
        let task: Rc<RefCell<dyn Task>> = explorer.clone();
        self.spawn(from, Rc::clone(&task));
        self.run_until(SWEEP_LIMIT, |fabric| {
            (fabric.is_interrupted)() || explorer.borrow().is_finished()
        });
        self.touch(from).tasks.retain(|(_, other)| !Rc::ptr_eq(other, &task));
        explorer.borrow().discovery()
    }
}

impl Task for Explorer {
    fn poll(&mut self, _: Instant, port: &mut Port<Arena>) -> usize {
        self.poll(port)
    }
}
