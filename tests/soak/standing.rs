//! Memberships, services and subscriptions that come and go, and are checked against the SA.

use std::collections::{BTreeMap, BTreeSet};

use hca_sim::topology::PortId;
use mad_core::sa::{Query, SaError, SaEvent, SaEventKind, SaId};
use mad_core::wire::{
    Attribute, Gid, Guid, JoinState, McMemberRecord, PKey, QKey, ServiceId, ServiceRecord,
    TrapNumber,
};

use crate::world::{World, ms};

const GROUP_PREFIX: u64 = 0xff12_601b_ffff_0000;
/// Short, so that a service is renewed in the calm.
const LEASE_SECONDS: u32 = 20;
/// The built-in manager's, which shows the members of groups.
const SA_KEY: u64 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Membership(u64),
    Service(u64),
    Subscription(TrapNumber),
}

struct Request {
    port: PortId,
    kind: Kind,
    is_in_force: bool,
    is_cancelled: bool,
    notices: usize,
}

#[derive(Default)]
pub(crate) struct Standing {
    open: BTreeMap<(usize, SaId), Request>,
    /// What the SA held for them in the calm.
    confirmed: BTreeSet<(Gid, Kind)>,
    are_certain: bool,
}

fn table<R: Attribute + Default>(world: &mut World) -> Vec<R> {
    let port = world.managers[1];
    world.fabric.sa(port).set_sa_key(SA_KEY);
    world.fabric.sa(port).get_table(1, &Query::<R>::all()).unwrap();
    let event = world.fabric.next_sa_event(port, ms(1000)).unwrap();
    event.table(world.fabric.port(port)).unwrap().collect()
}

/// The memberships and services that the SA has, by port.
fn held(world: &mut World) -> BTreeSet<(Gid, Kind)> {
    let member = |it: McMemberRecord| (it.port_gid(), Kind::Membership(it.group().guid().get()));
    let service = |it: ServiceRecord| (it.gid(), Kind::Service(it.service().get()));
    let members = table(world).into_iter().map(member);
    members.chain(table(world).into_iter().map(service)).collect()
}

impl Standing {
    fn ask(&mut self, world: &mut World, port: PortId, kind: Kind) {
        let sa = world.fabric.sa(port);
        let asked = match kind {
            Kind::Membership(number) => {
                let group = Query::group(Gid::new(GROUP_PREFIX, Guid::new(number)));
                let group = group.keys(PKey::DEFAULT, QKey::new(7));
                sa.join(port.number(), &group, JoinState::FULL_MEMBER)
            }
            Kind::Service(number) => {
                let mut service = ServiceRecord::new(ServiceId::new(number), "soak").unwrap();
                sa.register_service(port.number(), service.set_lease(LEASE_SECONDS))
            }
            Kind::Subscription(notice) => sa.subscribe(port.number(), notice),
        };
        let request = Request { port, kind, is_in_force: false, is_cancelled: false, notices: 0 };
        match asked {
            Ok(id) => assert!(self.open.insert((port.node(), id), request).is_none()),
            Err(SaError::AlreadyHeld) => {}
            Err(SaError::NoSubnetManager(_) | SaError::Full) if !world.faults_cleared => {}
            Err(error) => panic!("{error}"),
        }
    }

    fn cancel(&mut self, world: &mut World, key: (usize, SaId)) {
        let request = self.open.get_mut(&key).unwrap();
        // Its last event may be waiting.
        request.is_cancelled |= world.fabric.sa(request.port).cancel(key.1).is_ok();
    }

    pub(crate) fn act(&mut self, world: &mut World) {
        let (port, number) = (world.any_port(), 1 + world.below(3) as u64);
        match (world.below(24), world.pick(self.open.keys().copied())) {
            (0, Some(key)) => self.cancel(world, key),
            _ if self.open.len() >= 40 => {}
            (1, _) => self.ask(world, port, Kind::Membership(number)),
            (2, _) => self.ask(world, port, Kind::Service(number)),
            (3, _) => {
                self.ask(world, port, Kind::Subscription(TrapNumber::new(63 + number as u16)));
            }
            _ => {}
        }
    }

    /// Says whether the event was one of these requests'.
    pub(crate) fn take(&mut self, world: &mut World, host: PortId, event: &SaEvent) -> bool {
        let key = (host.node(), event.id());
        let Some(request) = self.open.get_mut(&key) else { return false };
        let (port, kind) = (request.port, request.kind);
        world.trace(format_args!("{kind:?} at {port:?}: {:?}", event.kind()));
        match event.kind() {
            SaEventKind::InForce => {
                request.is_in_force = true;
                world.count("standing_requests_in_force");
            }
            SaEventKind::Notice => {
                assert_eq!(Kind::Subscription(event.notice().unwrap().trap_number()), kind);
                request.notices += 1;
                world.count("notices");
            }
            SaEventKind::Withdrawn => assert!(request.is_cancelled),
            other => assert!(!self.are_certain, "{kind:?} at {port:?}: {other:?} in the calm"),
        }
        if event.is_last() {
            self.open.remove(&key);
        }
        true
    }

    pub(crate) fn forget(&mut self, host: PortId) {
        self.open.retain(|&(node, _), _| node != host.node());
    }

    /// Checks that the SA has what outlived the storm, and makes a group, which is news.
    pub(crate) fn start_final_round(&mut self, world: &mut World) {
        self.are_certain = true;
        let held = held(world);
        for request in self.open.values_mut() {
            let Request { port, kind, .. } = *request;
            assert!(request.is_in_force && !request.is_cancelled, "{kind:?} at {port:?} is stuck");
            request.notices = 0;
            if !matches!(kind, Kind::Subscription(_)) {
                let record = (world.fabric.gid(port, 0).unwrap(), kind);
                assert!(held.contains(&record), "the SA has lost {kind:?} of {port:?}");
                self.confirmed.insert(record);
            }
            world.count("standing_requests_that_outlived_a_storm");
        }
        self.ask(world, world.hosts[0], Kind::Membership(9));
    }

    pub(crate) fn leave(&mut self, world: &mut World) {
        for Request { port, kind, notices, .. } in self.open.values() {
            let expected = usize::from(*kind == Kind::Subscription(TrapNumber::GROUP_CREATED));
            assert_eq!(*notices, expected, "{kind:?} at {port:?}");
        }
        for key in self.open.keys().copied().collect::<Vec<_>>() {
            self.cancel(world, key);
        }
    }

    pub(crate) fn assert_gone(&self, world: &mut World) {
        assert!(self.open.is_empty(), "a standing request never ended");
        assert_eq!(held(world).intersection(&self.confirmed).next(), None, "the SA still has it");
    }
}
