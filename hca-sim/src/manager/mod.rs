//! A small subnet manager, so that a test needs no other. It is an ordinary agent, and knows the
//! fabric only by its answers.

mod administrator;
mod directory;
mod lids;
mod notices;
mod routes;
mod sweep;

use std::time::Duration;

use mad_core::driver::PortEvent;
use mad_core::wire::{Class, Guid, Lid, Mad, Method, Notice, Status, TrapNumber};
use mad_core::{AgentId, Error, Event, Instant, Port, Registration};

use self::administrator::Administrator;
pub(crate) use self::administrator::path as path_components;
use self::lids::LidBook;
use self::sweep::Sweep;
use crate::arena::Arena;
use crate::discovery::SubnetError;
use crate::discovery::requests::Requests;
use crate::discovery::survey::Purpose;
use crate::task::Task;
use crate::topology::PortId;

/// The pause after a sweep that was not whole (policy).
const RETRY_PAUSE: Duration = Duration::from_secs(1);

pub(crate) struct SubnetManager {
    home: PortId,
    trap_agent: AgentId,
    requests: Requests<Purpose>,
    administrator: Administrator,
    book: LidBook,
    sweep: Option<Sweep>,
    /// When the next sweep starts, once the present one is over.
    next_sweep: Option<Instant>,
    /// How the latest sweep went that began after [`Self::request_sweep`].
    outcome: Option<Result<(), SubnetError>>,
    is_sweep_requested: bool,
}

impl SubnetManager {
    pub(crate) fn new(home: PortId, port: &mut Port<Arena>) -> Result<Self, Error> {
        let traps = Registration::smi()
            .class(Class::SUBNET_LID_ROUTED, Mad::SMP_CLASS_VERSION)
            .methods([Method::TRAP]);
        let trap_agent = port.register(traps)?;
        let requests = Requests::new(port).inspect_err(|_| _ = port.unregister(trap_agent))?;
        let administrator = Administrator::new(port).inspect_err(|_| {
            let _ = (port.unregister(trap_agent), port.unregister(requests.agent));
        })?;
        Ok(Self {
            administrator,
            home,
            trap_agent,
            requests,
            book: LidBook::default(),
            sweep: None,
            next_sweep: None,
            outcome: None,
            is_sweep_requested: false,
        })
    }

    pub(crate) fn home(&self) -> PortId {
        self.home
    }

    /// Unregisters its agents, and gives them for the caller to see closed.
    pub(crate) fn leave(&self, port: &mut Port<Arena>) -> [AgentId; 3] {
        let agents = [self.trap_agent, self.requests.agent, self.administrator.agent];
        agents.iter().for_each(|&agent| _ = port.unregister(agent));
        agents
    }

    pub(crate) fn request_sweep(&mut self) {
        (self.next_sweep, self.outcome, self.is_sweep_requested) =
            (Some(Instant::ZERO), None, true);
    }

    pub(crate) fn move_port(&mut self, guid: Guid, lid: Lid) -> Result<(), SubnetError> {
        self.book.reassign(guid, lid).map_err(SubnetError::because)
    }

    pub(crate) fn outcome(&self) -> Option<Result<(), SubnetError>> {
        self.outcome.clone()
    }

    fn take_traps(&mut self, port: &mut Port<Arena>) -> usize {
        let mut work = 0;
        while let Some(event) = port.next_event(self.trap_agent) {
            work += 1;
            match event {
                Event::Received(trap) => {
                    // If there is no room for the TrapRepress, the trap will come again.
                    let _ =
                        port.send(self.trap_agent, &trap.mad().response(Status::OK), trap.source());
                    if trap.mad().attribute::<Notice>().trap_number()
                        == TrapNumber::LINK_STATE_CHANGED
                    {
                        self.next_sweep = Some(Instant::ZERO);
                    }
                }
                // No trap can get through our own link.
                Event::Port(PortEvent::Down) => self.next_sweep = Some(Instant::ZERO),
                _ => {}
            }
        }
        work
    }
}

impl Task for SubnetManager {
    fn poll(&mut self, now: Instant, port: &mut Port<Arena>) -> usize {
        let mut work = self.take_traps(port) + self.administrator.poll(port);
        if self.sweep.is_none() && self.next_sweep.take_if(|at| *at <= now).is_some() {
            let sweep = Sweep::start(&mut self.requests, self.administrator.directory.is_none());
            (self.sweep, self.is_sweep_requested) = (Some(sweep), false);
        }
        while let Some(sweep) = &mut self.sweep {
            if let Some(problems) = sweep.advance(&mut self.book, &mut self.requests) {
                if !problems.is_empty() {
                    self.next_sweep.get_or_insert(now + RETRY_PAUSE);
                }
                if !self.is_sweep_requested {
                    self.outcome = Some(if problems.is_empty() {
                        Ok(())
                    } else {
                        Err(SubnetError::new(problems))
                    });
                }
                if let Some(directory) = self.sweep.take().and_then(Sweep::into_directory) {
                    self.administrator.publish(directory, port);
                }
            } else if let Some((purpose, answer)) = self.requests.next(port) {
                sweep.take(purpose, answer, &mut self.requests);
            } else {
                return work;
            }
            work += 1;
        }
        // The last sends end after their answers have come.
        while self.requests.next(port).is_some() {}
        work
    }

    fn next_deadline(&self) -> Option<Instant> {
        self.next_sweep.filter(|_| self.sweep.is_none())
    }
}
