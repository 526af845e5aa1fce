//! A small subnet manager, so that a test needs no other. It is an ordinary agent, and knows the
//! fabric only by its answers.

mod directory;
mod lids;
mod multicast;
mod routes;
mod sa;
mod sweep;

use std::collections::BTreeSet;
use std::time::Duration;

use mad_core::driver::{Driver, PortEvent};
use mad_core::wire::{
    Attribute, Capabilities, Class, Guid, Lid, Mad, Method, Notice, SmInfo, SmState, Status,
    TrapNumber,
};
use mad_core::{AgentId, Error, Event, Instant, Port, Received, Registration};

use self::lids::LidBook;
use self::multicast::MulticastTables;
use self::sa::Administrator;
pub(crate) use self::sa::{DESTINATION_GID, SOURCE_GID};
use self::sweep::{Progress, Sweep};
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
    /// Its state is master once a sweep has found no other manager, and standby for good once one has.
    info: SmInfo,
    has_is_sm: bool,
    /// For the SMPs that come to it, by LID and by directed route.
    smp_agents: [AgentId; 2],
    requests: Requests<Purpose>,
    administrator: Administrator,
    book: LidBook,
    multicast: MulticastTables,
    sweep: Option<Sweep>,
    /// When the next sweep of the whole subnet starts, once the present one is over.
    next_sweep: Option<Instant>,
    /// The switches that have reported a link, and are still to be read.
    trapped: BTreeSet<Lid>,
    /// How the latest sweep went that began after [`Self::request_sweep`].
    outcome: Option<Result<(), SubnetError>>,
    is_sweep_requested: bool,
    /// Its sweeps only read, as the subnet is as an earlier manager left it.
    is_adopting: bool,
}

impl SubnetManager {
    /// `guid` is that of the port `home`.
    pub(crate) fn new(home: PortId, guid: Guid, port: &mut Port<Arena>) -> Result<Self, Error> {
        let smps = |class| Registration::smi().class(class, Mad::SMP_CLASS_VERSION);
        let registrations = [
            smps(Class::SUBNET_LID_ROUTED).methods([Method::GET, Method::TRAP]),
            smps(Class::SUBNET_DIRECTED_ROUTE).methods([Method::GET]),
            Registration::smi(),
            Administrator::registration(),
        ];
        let agents = registrations.map(|registration| port.register(registration));
        let [Ok(by_lid), Ok(directed), Ok(sweeper), Ok(administrator)] = agents else {
            agents.iter().flatten().for_each(|&agent| _ = port.unregister(agent));
            return Err(agents.into_iter().find_map(Result::err).expect("one has failed"));
        };
        Ok(Self {
            home,
            info: *SmInfo::default().set_guid(guid).set_state(SmState::DISCOVERING),
            has_is_sm: false,
            smp_agents: [by_lid, directed],
            requests: Requests::new(sweeper),
            administrator: Administrator::new(administrator),
            book: LidBook::default(),
            multicast: MulticastTables::default(),
            sweep: None,
            next_sweep: None,
            trapped: BTreeSet::new(),
            outcome: None,
            is_sweep_requested: false,
            is_adopting: false,
        })
    }

    /// Begins anew on its rebooted host. It keeps its LIDs, as OpenSM does in a file, and one that
    /// stood by stays so.
    pub(crate) fn restart(&mut self, guid: Guid, port: &mut Port<Arena>) -> Result<(), Error> {
        let old = std::mem::replace(self, Self::new(self.home, guid, port)?);
        match old.is_standing_by() {
            true => _ = self.info.set_state(SmState::STANDBY),
            false => self.request_sweep(),
        }
        self.book = old.book;
        Ok(())
    }

    pub(crate) fn home(&self) -> PortId {
        self.home
    }

    pub(crate) fn is_standing_by(&self) -> bool {
        self.info.state() == SmState::STANDBY
    }

    /// Unregisters its agents, and gives them for the caller to see closed.
    pub(crate) fn leave(&self, port: &mut Port<Arena>) -> [AgentId; 4] {
        let [by_lid, directed] = self.smp_agents;
        let agents = [by_lid, directed, self.requests.agent, self.administrator.agent];
        agents.iter().for_each(|&agent| _ = port.unregister(agent));
        agents
    }

    /// Has it sweep the whole subnet. If it stands by, it looks again for the other manager.
    pub(crate) fn request_sweep(&mut self) {
        if self.is_standing_by() {
            self.info.set_state(SmState::DISCOVERING);
        }
        (self.next_sweep, self.outcome, self.is_sweep_requested) =
            (Some(Instant::ZERO), None, true);
        self.is_adopting = false;
    }

    /// Has it read the subnet and be its SA, and set nothing until a link changes.
    pub(crate) fn request_survey(&mut self) {
        self.request_sweep();
        self.is_adopting = true;
    }

    pub(crate) fn move_port(&mut self, guid: Guid, lid: Lid) -> Result<(), SubnetError> {
        self.book.reassign(guid, lid).map_err(SubnetError::because)
    }

    pub(crate) fn outcome(&self) -> Option<Result<(), SubnetError>> {
        self.outcome.clone()
    }

    fn take_events(&mut self, port: &mut Port<Arena>) -> usize {
        let mut work = 0;
        for agent in self.smp_agents {
            while let Some(event) = port.next_event(agent) {
                work += 1;
                match event {
                    Event::Received(smp) => self.answer(port, agent, &smp),
                    // No trap can get through our own link.
                    Event::Port(PortEvent::Down) => {
                        self.is_adopting = false;
                        self.look_for_others(port);
                    }
                    Event::Port(PortEvent::SmChanged | PortEvent::LidChanged)
                        if port.attributes().sm_lid() != port.attributes().lid() =>
                    {
                        self.look_for_others(port);
                    }
                    _ => {}
                }
            }
        }
        work
    }

    /// If there is no room for the response, the SMP will come again.
    fn answer(&mut self, port: &mut Port<Arena>, agent: AgentId, smp: &Received) {
        let mut response = smp.mad().response(Status::OK);
        match (smp.mad().method(), smp.mad().attribute_id()) {
            // Its sender repeats it until the master has it.
            (Method::TRAP, _) if self.is_standing_by() => return,
            (Method::TRAP, _) => self.take_trap(port, &smp.mad().attribute()),
            (_, SmInfo::ID) => {
                // A standby takes a master whose count stands still for dead.
                self.info.set_activity(self.info.activity().wrapping_add(1));
                response.set_attribute(&self.info);
            }
            _ => _ = response.set_status(Status::UNSUPPORTED_ATTRIBUTE),
        }
        let _ = port.send(agent, &response, smp.source());
    }

    fn take_trap(&mut self, port: &mut Port<Arena>, trap: &Notice) {
        self.administrator.forward(trap);
        match trap.trap_number() {
            _ if !trap.is_generic() => {}
            TrapNumber::LINK_STATE_CHANGED => {
                self.is_adopting = false;
                self.trapped.insert(trap.issuer());
            }
            TrapNumber::CAPABILITIES_CHANGED if trap.issuer() != port.attributes().lid() => {
                let mask =
                    trap.details()[6..].first_chunk().map_or(0, |&it| u32::from_be_bytes(it));
                if mask & Capabilities::IS_SM.bits() != 0 {
                    self.look_for_others(port);
                }
            }
            _ => {}
        }
    }

    /// Another manager may have come, so it sets nothing more until a sweep has looked.
    fn look_for_others(&mut self, port: &mut Port<Arena>) {
        if !self.is_standing_by() {
            self.info.set_state(SmState::DISCOVERING);
            self.start_over(port);
        }
    }

    fn start_over(&mut self, port: &mut Port<Arena>) {
        self.requests.cancel(port);
        (self.sweep, self.next_sweep) = (None, Some(Instant::ZERO));
    }

    /// Starts the sweep that is due, or else the next Sets of multicast tables, and says whether
    /// there was either.
    fn start_work(&mut self, now: Instant, port: &mut Port<Arena>) -> bool {
        let directory = self.administrator.directory.as_ref();
        if self.next_sweep.take_if(|at| *at <= now).is_some() {
            self.trapped.clear();
            self.multicast.doubt();
            let sweep = Sweep::whole(&mut self.requests);
            self.sweep = Some(if self.is_adopting { sweep.read_only() } else { sweep });
            self.is_sweep_requested = false;
        } else if !self.trapped.is_empty() {
            // After a sweep that was not whole, what it knows of the other switches is in doubt.
            let trapped = std::mem::take(&mut self.trapped);
            let known = directory.filter(|_| self.next_sweep.is_none());
            self.sweep =
                known.and_then(|known| Sweep::of_switches(known, &trapped, &mut self.requests));
            if self.sweep.is_none() {
                self.next_sweep = Some(now);
            }
        } else if let Some(directory) = directory
            && self.info.state() == SmState::MASTER
            && self.administrator.needs_routing()
        {
            if !self.multicast.write(directory, self.administrator.groups(), &mut self.requests) {
                self.administrator.confirm_routing(port);
            }
        } else {
            return false;
        }
        true
    }

    /// Takes the sweep as far as it can go without an answer, and says whether it got anywhere.
    fn advance_sweep(&mut self, now: Instant, port: &mut Port<Arena>) -> bool {
        let Some(sweep) = &mut self.sweep else { return false };
        let known = self.administrator.directory.as_ref();
        let problems = match sweep.advance(known, &mut self.book, &mut self.requests) {
            Progress::Waiting => return false,
            Progress::NeedsWhole => {
                self.start_over(port);
                return true;
            }
            Progress::Addressed { restarted } => {
                self.info.set_state(SmState::MASTER);
                restarted.into_iter().for_each(|guid| self.administrator.forget_member(guid));
                return true;
            }
            Progress::FoundManager(guid) => {
                self.info.set_state(SmState::STANDBY);
                (self.sweep, self.next_sweep, self.is_sweep_requested) = (None, None, false);
                self.trapped.clear();
                self.administrator = Administrator::new(self.administrator.agent);
                vec![format!(
                    "another subnet manager runs on port {guid}, so the built-in one stands by"
                )]
            }
            Progress::Done(problems) => {
                if !problems.is_empty() {
                    self.next_sweep.get_or_insert(now + RETRY_PAUSE);
                }
                if let Some(directory) = self.sweep.take().and_then(Sweep::into_directory) {
                    self.administrator.publish(directory);
                }
                problems
            }
        };
        if !self.is_sweep_requested {
            self.outcome =
                Some(problems.is_empty().then_some(()).ok_or(SubnetError::new(problems)));
        }
        true
    }

    /// Only a master has IsSM. OpenSM would stand by for a standby with a lower GUID, or hand it the
    /// subnet.
    fn advertise(&mut self, driver: &mut dyn Driver) -> usize {
        let is_master = self.info.state() == SmState::MASTER;
        let (set, clear) = match is_master {
            true => (Capabilities::IS_SM, Capabilities::NONE),
            false => (Capabilities::NONE, Capabilities::IS_SM),
        };
        let is_changed = is_master != self.has_is_sm
            && driver.modify_capabilities(self.home.number(), set, clear).is_ok();
        self.has_is_sm ^= is_changed;
        is_changed.into()
    }
}

impl Task for SubnetManager {
    fn poll(&mut self, now: Instant, port: &mut Port<Arena>, driver: &mut dyn Driver) -> usize {
        let mut work = self.take_events(port) + self.administrator.poll(now, port, &self.info);
        loop {
            let is_free = self.sweep.is_none() && self.requests.is_idle();
            if !(self.advance_sweep(now, port) || is_free && self.start_work(now, port)) {
                let Some((purpose, answer)) = self.requests.next(port) else { break };
                match &mut self.sweep {
                    Some(sweep) => sweep.take(purpose, answer, &mut self.requests),
                    // A multicast table has not been written.
                    None if answer.is_err() => _ = self.next_sweep.get_or_insert(now + RETRY_PAUSE),
                    None => {}
                }
            }
            work += 1;
        }
        work + self.advertise(driver)
    }

    fn next_deadline(&self) -> Option<Instant> {
        self.next_sweep.filter(|_| self.sweep.is_none() && self.requests.is_idle())
    }
}
