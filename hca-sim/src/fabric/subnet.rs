//! Runs the built-in subnet manager, and discoveries.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use mad_core::driver::Driver;
use mad_core::wire::{Capabilities, Lid, PortState};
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
    /// The port on which the topology was [discovered](crate::Topology::origin), or else its first
    /// host that has a cable, and that host's first such port. With neither, its first node.
    pub fn first_host(&self) -> PortId {
        self.cabled_hosts().next().unwrap_or_else(|| self.end_port_of(0))
    }

    fn cabled_hosts(&self) -> impl Iterator<Item = PortId> {
        let is_cabled_host = |port: &PortId| {
            self.topology.nodes()[port.node()].is_host() && self.chip_port(*port).peer.is_some()
        };
        let hosts = (0..self.nodes.len()).map(|node| self.end_port_of(node)).filter(is_cabled_host);
        self.topology.origin().into_iter().chain(hosts)
    }

    /// [`bring_up_from`](Self::bring_up_from) the [`first_host`](Self::first_host), or the next
    /// if that has been [plugged](Self::plug).
    ///
    /// # Errors
    ///
    /// As that.
    pub fn bring_up(&mut self) -> Result<(), SubnetError> {
        let is_ours = |&host: &PortId| self.has_stack(host) && self.chip_with(host).raw.is_none();
        let home = self.cabled_hosts().find(is_ours);
        self.bring_up_from(home.unwrap_or_else(|| self.first_host()))
    }

    /// Starts the built-in subnet manager on an end port, and lets time pass until it has given
    /// out LIDs, routed by fewest hops and activated every port that it can reach.
    ///
    /// It keeps running, is the subnet's SA, and sweeps again when a trap tells it of a change.
    /// There is only one, so a later call has it sweep again from where it is, unless its host is
    /// off. It starts again with that host, and keeps only the LIDs that it has given out.
    ///
    /// Once it finds another manager it stands by, and sets nothing until the next such call.
    ///
    /// # Errors
    ///
    /// The sweep was incomplete. The manager tries again each second, as time passes. Or the
    /// subnet has another manager.
    #[track_caller]
    pub fn bring_up_from(&mut self, port: PortId) -> Result<(), SubnetError> {
        self.sweep_from(port, SubnetManager::request_sweep)
    }

    /// [`bring_up`](Self::bring_up) for a [copy](crate::Topology::has_state) of a subnet that was up.
    /// The manager starts on the port that the original's had, and is its SA, but sets nothing until
    /// a link changes. A subnet that had no manager is brought up.
    ///
    /// # Errors
    ///
    /// As that.
    pub fn adopt(&mut self) -> Result<(), SubnetError> {
        let info = self.port_info(self.first_host());
        let home =
            self.ports_with(info.sm_lid()).next().filter(|_| info.state() == PortState::ACTIVE);
        match home.filter(|&home| self.has_stack(home)) {
            Some(home) => self.sweep_from(home, SubnetManager::request_survey),
            None => self.bring_up(),
        }
    }

    #[track_caller]
    fn sweep_from(
        &mut self,
        port: PortId,
        request: fn(&mut SubnetManager),
    ) -> Result<(), SubnetError> {
        let manager = match self.running_manager() {
            Some(manager) => manager,
            None => {
                let guid = self.chip_with(port).port(port.number()).guid;
                let manager = SubnetManager::new(port, guid, self.port(port));
                let manager = Rc::new(RefCell::new(manager.map_err(SubnetError::because)?));
                self.spawn(port, manager.clone());
                self.manager.insert(manager).clone()
            }
        };
        request(&mut manager.borrow_mut());
        self.touch(manager.borrow().home());
        self.run_until(SWEEP_LIMIT, |fabric| {
            (fabric.is_interrupted)() || manager.borrow().outcome().is_some()
        });
        manager.borrow().outcome().unwrap_or_else(|| Err(SubnetError::unfinished()))
    }

    fn running_manager(&self) -> Option<Rc<RefCell<SubnetManager>>> {
        self.manager.clone().filter(|manager| self.is_powered(manager.borrow().home()))
    }

    /// The port of the built-in subnet manager, if that runs or stands by.
    pub fn manager_port(&self) -> Option<PortId> {
        self.running_manager().map(|manager| manager.borrow().home())
    }

    /// Starts the manager again, if this node has just been powered on and is its host.
    pub(super) fn restart_manager(&mut self, node: usize) -> Result<(), mad_core::Error> {
        let Some(home) = self.manager_port().filter(|home| home.node() == node) else {
            return Ok(());
        };
        let (guid, Some(manager)) = (self.chip_port(home).guid, self.manager.take()) else {
            return Ok(());
        };
        manager.borrow_mut().restart(guid, self.port(home))?;
        self.spawn(home, manager.clone());
        self.manager = Some(manager);
        Ok(())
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
        let (Some(manager), _) = (self.running_manager(), self.manager.take()) else { return };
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
        let manager = self.running_manager().ok_or_else(SubnetError::no_manager)?;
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
        let explorer = Explorer::new(self.port(from)).map_err(SubnetError::because)?;
        self.explore(from, explorer)
    }

    /// [`discover`](Self::discover) with an explorer that you have made on that [`port`](Self::port),
    /// such as one [with state](Explorer::with_state).
    ///
    /// # Errors
    ///
    /// Not even its own node answered.
    #[track_caller]
    pub fn explore(&mut self, from: PortId, explorer: Explorer) -> Result<Discovery, SubnetError> {
        let explorer = Rc::new(RefCell::new(explorer));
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
    fn poll(&mut self, _: Instant, port: &mut Port<Arena>, _: &mut dyn Driver) -> usize {
        self.poll(port)
    }
}
