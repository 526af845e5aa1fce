//! One pass of the subnet manager: survey, look for other managers, address, route, arm, activate.

use std::collections::BTreeSet;
use std::rc::Rc;

use mad_core::wire::{
    Capabilities, Gid, Guid, Lid, LinearForwardingTable, NodeInfo, NodeType, PhysicalState,
    PortInfo, PortState, SmInfo, SmState,
};

use super::directory::Directory;
use super::lids::LidBook;
use super::multicast::FIRST_MLID;
use super::routes::Routes;
use crate::discovery::requests::{Answer, Requests};
use crate::discovery::survey::{Purpose, Survey};
use crate::topology::PortId;

/// About a second, as OpenSM sets it.
const SUBNET_TIMEOUT: u8 = 18;

enum Phase {
    Surveying,
    /// Each other port that has IsSM is asked for its SMInfo.
    Asking {
        manager: Option<Guid>,
    },
    /// Tables are worked out one switch at a time, as the queue drains, to bound the memory.
    Routing {
        next_switch: usize,
        /// The blocks to write, if not all.
        blocks: Option<BTreeSet<usize>>,
    },
    Arming,
    Activating,
    /// More than hosts' links have changed, so a sweep of some switches will not do.
    Outdated,
}

pub(super) enum Progress {
    Waiting,
    NeedsWhole,
    /// It has set nothing.
    FoundManager(Guid),
    /// There is no other manager, and the end ports are being given their LIDs.
    Addressed {
        /// Those that were not Active.
        restarted: Vec<Guid>,
    },
    /// With its problems.
    Done(Vec<String>),
}

pub(super) struct Sweep {
    survey: Survey,
    /// Those that the switches have, if only some switches are read again.
    old_routes: Option<Rc<Routes>>,
    /// Once the survey is over and every port has its LIDs.
    routes: Option<Rc<Routes>>,
    phase: Phase,
    /// The ports that have not answered a Set of ClientReregister.
    untold: BTreeSet<Guid>,
    is_read_only: bool,
}

impl Sweep {
    pub(super) fn whole(requests: &mut Requests<Purpose>) -> Self {
        let survey = Survey::start(requests);
        Self {
            survey,
            old_routes: None,
            routes: None,
            phase: Phase::Surveying,
            untold: BTreeSet::new(),
            is_read_only: false,
        }
    }

    pub(super) fn read_only(self) -> Self {
        Self { is_read_only: true, ..self }
    }

    /// A sweep that reads only the switches with these LIDs, and the hosts that have come to them.
    /// `None` if one of them is not known.
    pub(super) fn of_switches(
        known: &Directory,
        switches: &BTreeSet<Lid>,
        requests: &mut Requests<Purpose>,
    ) -> Option<Self> {
        let (survey, mut ports, mut found) = (&known.survey, BTreeSet::new(), Vec::new());
        for &lid in switches {
            let id = known.with_lid(lid)?.id;
            let (node, path) = (&survey.nodes[id.node()], survey.path(id)?);
            found.push((path, node.switch?));
            ports.extend((1..=node.info.port_count()).map(|number| id.with_number(number)));
            // If the way there is broken, these say so at once, where the switch would time out.
            path.ports().iter().try_fold(survey.origin?, |at, &number| {
                ports.insert(at.with_number(number));
                survey.port(at.with_number(number)).peer
            })?;
        }
        for (path, mut info) in found {
            // Writing a one clears it, and a switch sends its next trap only then.
            requests.set(path, 0, info.set_port_state_change(true), Purpose::Configure);
        }
        for id in ports {
            requests.get::<PortInfo>(survey.path(id)?, id.number().into(), Purpose::Port(id));
        }
        let (survey, old_routes) = (survey.clone(), Some(Rc::clone(&known.routes)));
        Some(Self {
            survey,
            old_routes,
            routes: None,
            phase: Phase::Surveying,
            untold: BTreeSet::new(),
            is_read_only: false,
        })
    }

    /// What a sweep that is over has found, if it got as far as routing.
    pub(super) fn into_directory(self) -> Option<Directory> {
        Directory::new(self.survey, self.routes?, self.untold)
    }

    pub(super) fn take(
        &mut self,
        purpose: Purpose,
        answer: Answer,
        requests: &mut Requests<Purpose>,
    ) {
        if let (Phase::Asking { manager }, Purpose::Port(id)) = (&mut self.phase, purpose) {
            // The MAD layer refuses the Get if no agent takes it, so silence is a busy manager's.
            let is_manager = match answer {
                Ok(mad) => mad.attribute::<SmInfo>().state() != SmState::NOT_ACTIVE,
                Err(failure) => !failure.is_unsupported,
            };
            *manager = manager.or(self.survey.port(id).guid().filter(|_| is_manager));
        } else if let (Purpose::Reregister(guid), Ok(_)) = (purpose, &answer) {
            self.untold.remove(&guid);
        } else if self.old_routes.is_some() && self.is_more_than_a_host(purpose, &answer) {
            self.phase = Phase::Outdated;
        } else {
            self.survey.take(purpose, answer, requests);
        }
    }

    /// Whether an answer shows a change that is not a host's coming or going. It forgets a host
    /// whose link has been down.
    fn is_more_than_a_host(&mut self, purpose: Purpose, answer: &Answer) -> bool {
        let is_switch = |survey: &Survey, id: PortId| survey.nodes[id.node()].is_switch();
        match (purpose, answer) {
            // A host that is known at another place has had its cable moved.
            (Purpose::Probe(_), Ok(mad)) => {
                let info: NodeInfo = mad.attribute();
                info.node_type() == NodeType::SWITCH || self.survey.is_linked(&info)
            }
            (Purpose::Port(id), Ok(mad))
                if (is_switch(&self.survey, id) || Some(id) == self.survey.origin)
                    && mad.attribute::<PortInfo>().state() != PortState::ACTIVE =>
            {
                self.survey.unlink(id).is_some_and(|peer| {
                    is_switch(&self.survey, peer) || Some(peer) == self.survey.origin
                })
            }
            _ => false,
        }
    }

    /// Queues what can be sent next.
    pub(super) fn advance(
        &mut self,
        known: Option<&Directory>,
        book: &mut LidBook,
        requests: &mut Requests<Purpose>,
    ) -> Progress {
        loop {
            match (&mut self.phase, &self.routes) {
                (Phase::Outdated, _) => return Progress::NeedsWhole,
                (&mut Phase::Asking { manager: Some(guid) }, _) if requests.is_idle() => {
                    return Progress::FoundManager(guid);
                }
                (Phase::Routing { next_switch, blocks }, Some(routes))
                    if *next_switch < routes.switches.len()
                        && blocks.as_ref().is_none_or(|blocks| !blocks.is_empty()) =>
                {
                    if !requests.wants_more() {
                        return Progress::Waiting;
                    }
                    write_table(&mut self.survey, routes, *next_switch, blocks.as_ref(), requests);
                    *next_switch += 1;
                }
                _ if !requests.is_idle() => return Progress::Waiting,
                (Phase::Surveying, _) => self.ask_managers(requests),
                (Phase::Asking { .. }, _) => match self.address(known, book, requests) {
                    Ok(restarted) => return Progress::Addressed { restarted },
                    Err(problem) => {
                        self.survey.problems.push(problem);
                        break;
                    }
                },
                (Phase::Routing { .. }, _) => {
                    self.raise_ports(PortState::ARMED, requests);
                    self.phase = Phase::Arming;
                }
                (Phase::Arming, _) => {
                    self.raise_ports(PortState::ACTIVE, requests);
                    self.phase = Phase::Activating;
                }
                (Phase::Activating, _) => break,
            }
        }
        Progress::Done(std::mem::take(&mut self.survey.problems))
    }

    fn ask_managers(&mut self, requests: &mut Requests<Purpose>) {
        for (id, port) in self.survey.ports().filter(|&(id, _)| Some(id) != self.survey.origin) {
            if let Some((path, _)) = port.reached.as_deref()
                && port.info.is_some_and(|info| info.capabilities().contains(Capabilities::IS_SM))
            {
                requests.get::<SmInfo>(path, 0, Purpose::Port(id));
            }
        }
        self.phase = Phase::Asking { manager: None };
    }

    /// Gives the end ports that are not Active.
    fn address(
        &mut self,
        known: Option<&Directory>,
        book: &mut LidBook,
        requests: &mut Requests<Purpose>,
    ) -> Result<Vec<Guid>, String> {
        let mut lids = book.assign(&self.survey)?;
        let own = lids.iter().find(|(id, _)| Some(*id) == self.survey.origin);
        let &(origin, own_lids) = own.ok_or("the subnet manager's own port did not answer")?;
        if self.survey.port(origin).info.is_some_and(|info| info.state() == PortState::DOWN) {
            return Err("the subnet manager's own link is down".into());
        }
        if self.is_read_only {
            let has = |id, base| self.survey.port(id).info.is_some_and(|info| info.lid() == base);
            lids.retain(|&(id, range)| has(id, range.base));
            (self.routes, self.phase) =
                (Some(Rc::new(Routes::new(&self.survey, &lids))), Phase::Activating);
            return Ok(Vec::new());
        }
        for &(id, range) in &lids {
            // The SA holds nothing for a port that it did not know, and one that has stayed Active
            // cannot tell.
            let port = self.survey.port(id);
            let is_client =
                id.number() != 0 && port.info.is_some_and(|it| it.state() == PortState::ACTIVE);
            let is_new = |guid: &Guid| is_client && !known.is_some_and(|it| it.has_told(*guid));
            let new = port.guid().filter(is_new);
            self.untold.extend(new);
            let purpose = new.map_or(Purpose::Configure, Purpose::Reregister);
            self.change_port(id, (PortState::NO_CHANGE, purpose), requests, |info| {
                info.set_client_reregister(new.is_some())
                    .set_lid(range.base)
                    .set_lmc(range.lmc)
                    .set_sm_lid(own_lids.base)
                    .set_gid_prefix(Gid::DEFAULT_PREFIX)
                    .set_subnet_timeout(SUBNET_TIMEOUT);
            });
        }
        // The routes to a host that has gone stay, so that its return costs no table.
        let blocks = self.old_routes.as_ref().map(|old| old.missing_blocks(&self.survey, &lids));
        let kept =
            self.old_routes.take().filter(|_| blocks.as_ref().is_some_and(BTreeSet::is_empty));
        self.routes = kept.or_else(|| Some(Rc::new(Routes::new(&self.survey, &lids))));
        self.phase = Phase::Routing { next_switch: 0, blocks };

        let ports = lids.iter().map(|&(id, _)| self.survey.port(id));
        let restarted =
            ports.filter(|it| it.info.is_some_and(|it| it.state() != PortState::ACTIVE));
        Ok(restarted.filter_map(|port| port.guid()).collect())
    }

    /// Moves up to `state` each port that is one step below it and whose link leads to a known node.
    fn raise_ports(&mut self, state: PortState, requests: &mut Requests<Purpose>) {
        let below = PortState::new(state.get() - 1);
        let ports = self.survey.ports().filter(|(id, port)| {
            (id.number() == 0 || port.peer.is_some())
                && port.info.is_some_and(|info| info.state() == below)
        });
        for id in ports.map(|(id, _)| id).collect::<Vec<_>>() {
            self.change_port(id, (state, Purpose::Configure), requests, |info| {
                info.set_state(state);
            });
        }
    }

    /// Edits what is known of a port, and sends it if that changes anything.
    fn change_port(
        &mut self,
        id: PortId,
        (state, purpose): (PortState, Purpose),
        requests: &mut Requests<Purpose>,
        edit: impl FnOnce(&mut PortInfo),
    ) {
        let Some(known) = &mut self.survey.port_mut(id).info else { return };
        let before = *known;
        edit(known);
        let mut wanted = *known;
        known.set_client_reregister(false);
        if let Some(path) = self.survey.path(id).filter(|_| wanted != before) {
            wanted.set_state(state).set_physical_state(PhysicalState::NO_CHANGE);
            requests.set(path, id.number().into(), &wanted, purpose);
        }
    }
}

fn write_table(
    survey: &mut Survey,
    routes: &Routes,
    switch: usize,
    blocks: Option<&BTreeSet<usize>>,
    requests: &mut Requests<Purpose>,
) {
    let node = routes.switches[switch];
    let path = survey.path(PortId::new(node, 0)).cloned();
    let Some((path, info)) = path.zip(survey.nodes[node].switch.as_mut()) else { return };
    for (block, ports) in routes.table(switch).chunks(LinearForwardingTable::ENTRIES).enumerate() {
        if blocks.is_none_or(|blocks| blocks.contains(&block)) {
            let table = LinearForwardingTable::from_prefix(ports).unwrap_or_default();
            requests.set(&path, block as u32, &table, Purpose::Configure);
        }
    }
    let last_mlid = (FIRST_MLID - 1).saturating_add(info.multicast_capacity());
    info.set_linear_top(Lid::new(routes.top as u16)).set_multicast_top(Lid::new(last_mlid));
    // Writing PortStateChange back as it was read clears it.
    requests.set(&path, 0, info, Purpose::Configure);
    info.set_port_state_change(false);
}
