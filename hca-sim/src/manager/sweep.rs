//! One pass of the subnet manager: survey, address, route, arm, activate.

use mad_core::wire::{Gid, Lid, LinearForwardingTable, PhysicalState, PortInfo, PortState};

use super::directory::Directory;
use super::lids::LidBook;
use super::routes::Routes;
use crate::discovery::requests::{Answer, Requests};
use crate::discovery::survey::{Purpose, Survey};
use crate::topology::PortId;

/// About a second, as OpenSM sets it.
const SUBNET_TIMEOUT: u8 = 18;

enum Phase {
    Surveying,
    /// Tables are worked out one switch at a time, as the queue drains, to bound the memory.
    Routing {
        next_switch: usize,
    },
    Arming,
    Activating,
}

pub(super) struct Sweep {
    survey: Survey,
    /// Once the survey is over and every port has its LIDs.
    routes: Option<Routes>,
    phase: Phase,
    /// The manager is new, and so has none of the subscriptions of ports that are Active.
    is_first: bool,
}

impl Sweep {
    pub(super) fn start(requests: &mut Requests<Purpose>, is_first: bool) -> Self {
        Self { survey: Survey::start(requests), routes: None, phase: Phase::Surveying, is_first }
    }

    /// What a sweep that is over has found, if it got as far as routing.
    pub(super) fn into_directory(self) -> Option<Directory> {
        Some(Directory::new(self.survey, self.routes?))
    }

    pub(super) fn take(
        &mut self,
        purpose: Purpose,
        answer: Answer,
        requests: &mut Requests<Purpose>,
    ) {
        self.survey.take(purpose, answer, requests);
    }

    /// Queues what can be sent next. When the sweep is over it gives its problems.
    pub(super) fn advance(
        &mut self,
        book: &mut LidBook,
        requests: &mut Requests<Purpose>,
    ) -> Option<Vec<String>> {
        loop {
            match (&mut self.phase, &self.routes) {
                (Phase::Routing { next_switch }, Some(routes))
                    if *next_switch < routes.switches.len() =>
                {
                    if !requests.wants_more() {
                        return None;
                    }
                    write_table(&self.survey, routes, *next_switch, requests);
                    *next_switch += 1;
                }
                _ if !requests.is_idle() => return None,
                (Phase::Surveying, _) => match self.address(book, requests) {
                    Ok(routes) => {
                        (self.routes, self.phase) =
                            (Some(routes), Phase::Routing { next_switch: 0 });
                    }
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
        Some(std::mem::take(&mut self.survey.problems))
    }

    fn address(
        &mut self,
        book: &mut LidBook,
        requests: &mut Requests<Purpose>,
    ) -> Result<Routes, String> {
        let lids = book.assign(&self.survey)?;
        let own = lids.iter().find(|(id, _)| Some(*id) == self.survey.origin);
        let &(origin, own_lids) = own.ok_or("the subnet manager's own port did not answer")?;
        if self.survey.port(origin).info.is_some_and(|info| info.state() == PortState::DOWN) {
            return Err("the subnet manager's own link is down".into());
        }
        let is_first = self.is_first;
        for &(id, range) in &lids {
            self.change_port(id, PortState::NO_CHANGE, requests, |info| {
                let is_client = id.number() != 0 && info.state() == PortState::ACTIVE;
                info.set_client_reregister(is_first && is_client)
                    .set_lid(range.base)
                    .set_lmc(range.lmc)
                    .set_sm_lid(own_lids.base)
                    .set_gid_prefix(Gid::DEFAULT_PREFIX)
                    .set_subnet_timeout(SUBNET_TIMEOUT);
            });
        }
        Ok(Routes::new(&self.survey, &lids))
    }

    /// Moves up to `state` each port that is one step below it and whose link leads to a known node.
    fn raise_ports(&mut self, state: PortState, requests: &mut Requests<Purpose>) {
        let below = PortState::new(state.get() - 1);
        let ports = self.survey.ports().filter(|(id, port)| {
            (id.number() == 0 || port.peer.is_some())
                && port.info.is_some_and(|info| info.state() == below)
        });
        for id in ports.map(|(id, _)| id).collect::<Vec<_>>() {
            self.change_port(id, state, requests, |info| {
                info.set_state(state);
            });
        }
    }

    /// Edits what is known of a port, and sends it if that changes anything.
    fn change_port(
        &mut self,
        id: PortId,
        state: PortState,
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
            requests.set(path, id.number().into(), &wanted, Purpose::Configure);
        }
    }
}

fn write_table(survey: &Survey, routes: &Routes, switch: usize, requests: &mut Requests<Purpose>) {
    let node = routes.switches[switch];
    let Some((path, mut info)) = survey.path(PortId::new(node, 0)).zip(survey.nodes[node].switch)
    else {
        return;
    };
    for (block, ports) in (0..).zip(routes.table(switch).chunks(LinearForwardingTable::ENTRIES)) {
        let table = LinearForwardingTable::from_prefix(ports).unwrap_or_default();
        requests.set(path, block, &table, Purpose::Configure);
    }
    // Writing PortStateChange back as it was read clears it.
    requests.set(path, 0, info.set_linear_top(Lid::new(routes.top as u16)), Purpose::Configure);
}
