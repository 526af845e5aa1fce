//! What the last sweep found, in the form in which the subnet administrator is asked for it.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use mad_core::wire::{Gid, Guid, Lid, Mtu, NodeRecord, PKey, PathRecord, Rate, Selector};

use super::lids::LidRange;
use super::multicast::FIRST_MLID;
use super::routes::Routes;
use crate::discovery::survey::Survey;
use crate::topology::{LinkRate, PortId};

/// About 17 ms, so that a QP notices a dead path in a quarter of a second (policy).
pub(super) const PACKET_LIFE: u8 = 12;

#[derive(Clone, Copy)]
pub(super) struct EndPort {
    pub(super) id: PortId,
    pub(super) guid: Guid,
    pub(super) lids: LidRange,
}

impl EndPort {
    pub(super) fn gid(&self) -> Gid {
        Gid::new(Gid::DEFAULT_PREFIX, self.guid)
    }
}

pub(super) struct Directory {
    pub(super) survey: Survey,
    pub(super) routes: Rc<Routes>,
    own: EndPort,
    by_lid: BTreeMap<Lid, EndPort>,
    by_guid: BTreeMap<Guid, Lid>,
    untold: BTreeSet<Guid>,
}

impl Directory {
    pub(super) fn new(survey: Survey, routes: Rc<Routes>, untold: BTreeSet<Guid>) -> Option<Self> {
        let end_ports = survey.ports().filter_map(|(id, port)| {
            let lids = port.info.map(|info| LidRange { base: info.lid(), lmc: info.lmc() })?;
            Some((lids.base, EndPort { id, guid: port.guid()?, lids }))
        });
        let by_lid: BTreeMap<Lid, EndPort> = end_ports.collect();
        let by_guid = by_lid.iter().map(|(&lid, port)| (port.guid, lid)).collect();
        let own = *by_lid.values().find(|port| Some(port.id) == survey.origin)?;
        Some(Self { survey, routes, own, by_lid, by_guid, untold })
    }

    /// Whether a port is in the subnet, and knows since when the SA has kept its records.
    pub(super) fn has_told(&self, guid: Guid) -> bool {
        self.by_guid.contains_key(&guid) && !self.untold.contains(&guid)
    }

    /// The manager's port.
    pub(super) fn own(&self) -> EndPort {
        self.own
    }

    /// The MLIDs for which every switch has room.
    pub(super) fn multicast_capacity(&self) -> usize {
        let switches = self.survey.nodes.iter().filter_map(|node| node.switch);
        let all = Lid::PERMISSIVE.get() - FIRST_MLID;
        switches.map(|switch| switch.multicast_capacity()).fold(all, u16::min).into()
    }

    pub(super) fn ports(&self) -> impl Iterator<Item = EndPort> {
        self.by_lid.values().copied()
    }

    pub(super) fn with_lid(&self, lid: Lid) -> Option<EndPort> {
        let (_, &port) = self.by_lid.range(..=lid).next_back()?;
        port.lids.numbers().contains(&lid.get().into()).then_some(port)
    }

    pub(super) fn with_guid(&self, guid: Guid) -> Option<EndPort> {
        self.with_lid(*self.by_guid.get(&guid)?)
    }

    pub(super) fn with_gid(&self, gid: Gid) -> Option<EndPort> {
        self.with_guid(gid.guid()).filter(|port| port.gid() == gid)
    }

    /// The MTU and the rate of a port's own link.
    pub(super) fn link(&self, port: &EndPort) -> (Mtu, Rate) {
        self.path(port, port).map_or((Mtu::BYTES_256, Rate::GBPS_2_5), |it| (it.mtu(), it.rate()))
    }

    pub(super) fn node_record(&self, port: &EndPort) -> NodeRecord {
        let node = &self.survey.nodes[port.id.node()];
        let mut info = node.info;
        info.set_port_guid(port.guid).set_local_port(port.id.number());
        *NodeRecord::default()
            .set_lid(port.lids.base)
            .set_info(info)
            .set_description(node.description)
    }

    /// The ports by which a packet between two end ports may leave a node, on any of the routes
    /// that tie; `None` if there is no route.
    fn exits(&self, from: PortId, to: PortId) -> Option<BTreeSet<PortId>> {
        let peer_of = |id: PortId| self.survey.port(id).peer;
        if from == to {
            return Some(BTreeSet::from_iter(peer_of(from).map(|_| from)));
        }
        if peer_of(from) == Some(to) {
            return Some([from].into());
        }
        let switch_of = |id: PortId| self.survey.last_hop(id);
        let mut exits =
            self.routes.trunks_between(switch_of(from)?.node(), switch_of(to)?.node())?;
        exits.extend([from, to].into_iter().filter(|id| id.number() != 0));
        Some(exits)
    }

    /// The path between two ports' base LIDs.
    pub(super) fn path(&self, from: &EndPort, to: &EndPort) -> Option<PathRecord> {
        let exits = self.exits(from.id, to.id)?;
        let ends =
            exits.iter().flat_map(|&exit| [Some(exit), self.survey.port(exit).peer]).flatten();
        let mtus = ends.chain([from.id, to.id]).filter_map(|id| self.survey.port(id).info);
        let mtu = mtus.map(|info| info.mtu_capability()).min().unwrap_or(Mtu::BYTES_256);
        let rates = exits.iter().filter_map(|&exit| self.survey.rate(exit));
        let gigabits = rates.map(LinkRate::nominal_gigabits).min().unwrap_or(0);
        Some(
            *PathRecord::default()
                .set_source_gid(from.gid())
                .set_destination_gid(to.gid())
                .set_source_lid(from.lids.base)
                .set_destination_lid(to.lids.base)
                .set_reversible(true)
                .set_pkey(PKey::DEFAULT)
                .set_mtu_selector(Selector::EXACTLY)
                .set_mtu(mtu)
                .set_rate_selector(Selector::EXACTLY)
                .set_rate(Rate::at_most(gigabits))
                .set_packet_life_selector(Selector::EXACTLY)
                .set_packet_life(PACKET_LIFE),
        )
    }
}
