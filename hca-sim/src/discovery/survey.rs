//! Learns a subnet from the answers to directed-route SMPs, and from nothing else.

use std::collections::HashMap;

use mad_core::wire::{
    DirectedPath, Guid, LinkSpeeds, Mad, MlnxExtPortInfo, NodeDescription, NodeInfo, NodeType,
    PortInfo, PortState, SwitchInfo,
};

use super::requests::{Answer, Requests};
use crate::device::chip::{active_rate, supported_rate};
use crate::topology::{LinkRate, LinkSpeed, PortId};

/// What an SMP of a sweep is for.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    /// Finds who is behind a port; with none, who we are.
    Probe(Option<PortId>),
    Description(usize),
    Switch(usize),
    Port(PortId),
    Fdr10(PortId),
    /// A Set, whose answer matters only if it is a failure.
    Configure,
    /// A Set of ClientReregister.
    Reregister(Guid),
}

#[derive(Clone)]
pub(crate) struct FoundNode {
    pub(crate) info: NodeInfo,
    pub(crate) description: NodeDescription,
    pub(crate) switch: Option<SwitchInfo>,
    /// By number. An adapter's entry 0 is unused.
    pub(crate) ports: Vec<FoundPort>,
}

#[derive(Clone, Default)]
pub(crate) struct FoundPort {
    /// For an end port that has been reached: how, and its GUID.
    pub(crate) reached: Option<Box<(DirectedPath, Guid)>>,
    pub(crate) info: Option<PortInfo>,
    pub(crate) peer: Option<PortId>,
    is_fdr10: bool,
}

impl FoundPort {
    pub(crate) fn guid(&self) -> Option<Guid> {
        self.reached.as_deref().map(|&(_, guid)| guid)
    }
}

impl FoundNode {
    pub(crate) fn is_switch(&self) -> bool {
        self.info.node_type() == NodeType::SWITCH
    }

    /// The port whose SMA answers for this one.
    pub(crate) fn end_port(&self, number: u8) -> &FoundPort {
        &self.ports[if self.is_switch() { 0 } else { number.into() }]
    }
}

#[derive(Clone, Default)]
pub(crate) struct Survey {
    /// In the order found, our own first.
    pub(crate) nodes: Vec<FoundNode>,
    by_guid: HashMap<Guid, usize>,
    /// The end port that we send from.
    pub(crate) origin: Option<PortId>,
    pub(crate) problems: Vec<String>,
}

impl Survey {
    pub(crate) fn start(requests: &mut Requests<Purpose>) -> Self {
        requests.get::<NodeInfo>(&DirectedPath::local(), 0, Purpose::Probe(None));
        Self::default()
    }

    pub(crate) fn port(&self, id: PortId) -> &FoundPort {
        &self.nodes[id.node()].ports[usize::from(id.number())]
    }

    pub(crate) fn port_mut(&mut self, id: PortId) -> &mut FoundPort {
        &mut self.nodes[id.node()].ports[usize::from(id.number())]
    }

    /// Every port, whether or not anything is known of it.
    pub(crate) fn ports(&self) -> impl Iterator<Item = (PortId, &FoundPort)> {
        self.nodes.iter().enumerate().flat_map(|(index, node)| {
            (0..=u8::MAX)
                .zip(&node.ports)
                .map(move |(number, port)| (PortId::new(index, number), port))
        })
    }

    /// The way to the SMA that answers for a port.
    pub(crate) fn path(&self, id: PortId) -> Option<&DirectedPath> {
        self.nodes[id.node()].end_port(id.number()).reached.as_deref().map(|(path, _)| path)
    }

    /// The port of a switch by which packets reach an end port.
    pub(crate) fn last_hop(&self, id: PortId) -> Option<PortId> {
        let hop = if id.number() == 0 { id } else { self.port(id).peer? };
        self.nodes[hop.node()].is_switch().then_some(hop)
    }

    /// Whether the port that gave this answer is known to have a link.
    pub(crate) fn is_linked(&self, info: &NodeInfo) -> bool {
        let node = self.by_guid.get(&info.node_guid()).map(|&index| &self.nodes[index]);
        node.and_then(|it| it.ports.get(usize::from(info.local_port()))?.peer).is_some()
    }

    /// Forgets a port's link and the port behind it, and gives that.
    pub(crate) fn unlink(&mut self, id: PortId) -> Option<PortId> {
        let peer = self.port_mut(id).peer.take()?;
        *self.port_mut(peer) = FoundPort::default();
        Some(peer)
    }

    pub(crate) fn rate(&self, id: PortId) -> Option<LinkRate> {
        let end_port = self.nodes[id.node()].end_port(id.number());
        let rate = active_rate(self.port(id).info.as_ref()?, end_port.info.as_ref()?)?;
        let is_fdr10 = self.port(id).is_fdr10 && rate.speed() == LinkSpeed::Qdr;
        Some(if is_fdr10 { LinkRate::new(rate.width(), LinkSpeed::Fdr10) } else { rate })
    }

    pub(crate) fn supported_rate(&self, id: PortId) -> Option<LinkRate> {
        let end_port = self.nodes[id.node()].end_port(id.number());
        let best = supported_rate(self.port(id).info.as_ref()?, end_port.info.as_ref()?)?;
        let own = self.rate(id).map(LinkRate::speed).filter(|&own| own == LinkSpeed::Fdr10);
        Some(LinkRate::new(best.width(), own.map_or(best.speed(), |own| own.max(best.speed()))))
    }

    pub(crate) fn take(
        &mut self,
        purpose: Purpose,
        answer: Answer,
        requests: &mut Requests<Purpose>,
    ) {
        match (purpose, answer) {
            (Purpose::Fdr10(_), Err(failure)) if failure.is_unsupported => {}
            (_, Err(failure)) => self.problems.push(failure.text),
            (Purpose::Probe(from), Ok(mad)) => self.meet(from, &mad, requests),
            (Purpose::Description(node), Ok(mad)) => self.nodes[node].description = mad.attribute(),
            (Purpose::Switch(node), Ok(mad)) => self.nodes[node].switch = Some(mad.attribute()),
            (Purpose::Port(id), Ok(mad)) => self.look_behind(id, mad.attribute(), requests),
            (Purpose::Fdr10(id), Ok(mad)) => {
                self.port_mut(id).is_fdr10 =
                    mad.attribute::<MlnxExtPortInfo>().speed_active() & 1 != 0;
            }
            (Purpose::Configure | Purpose::Reregister(_), Ok(_)) => {}
        }
    }

    /// Takes in the NodeInfo of whoever is behind `from`.
    fn meet(&mut self, from: Option<PortId>, answer: &Mad, requests: &mut Requests<Purpose>) {
        let info: NodeInfo = answer.attribute();
        let path = answer.directed().map(|smp| smp.path()).unwrap_or_default();
        let index = *self.by_guid.entry(info.node_guid()).or_insert(self.nodes.len());
        if index == self.nodes.len() {
            let ports = vec![FoundPort::default(); usize::from(info.port_count()) + 1];
            self.nodes.push(FoundNode {
                info,
                description: NodeDescription::default(),
                switch: None,
                ports,
            });
        }
        let node = &mut self.nodes[index];
        if node.ports.iter().all(|port| port.reached.is_none()) {
            requests.get::<NodeDescription>(&path, 0, Purpose::Description(index));
        }
        if info.local_port() > node.info.port_count() {
            return self
                .problems
                .push(format!("the node at path {path} answers from a port that it lacks"));
        }
        let arrival = PortId::new(index, info.local_port());
        let end_port = if node.is_switch() { 0 } else { arrival.number() };
        let reached = &mut node.ports[usize::from(end_port)].reached;
        if reached.is_none() {
            *reached = Some(Box::new((path.clone(), info.port_guid())));
            let last = if node.is_switch() { node.info.port_count() } else { end_port };
            if node.is_switch() {
                requests.get::<SwitchInfo>(&path, 0, Purpose::Switch(index));
            }
            for number in end_port..=last {
                requests.get::<PortInfo>(
                    &path,
                    number.into(),
                    Purpose::Port(PortId::new(index, number)),
                );
            }
        }
        match from {
            Some(from) => {
                self.port_mut(from).peer = Some(arrival);
                self.port_mut(arrival).peer = Some(from);
            }
            None => self.origin = Some(PortId::new(index, end_port)),
        }
    }

    /// Takes in a port's PortInfo, and follows its link if that leads somewhere new.
    fn look_behind(&mut self, id: PortId, info: PortInfo, requests: &mut Requests<Purpose>) {
        self.port_mut(id).info = Some(info);
        let Some(path) =
            self.path(id).filter(|_| id.number() != 0 && info.state() != PortState::DOWN)
        else {
            return;
        };
        if info.speed_active() == LinkSpeeds::QDR && info.extended_speed_active().is_empty() {
            requests.get::<MlnxExtPortInfo>(path, id.number().into(), Purpose::Fdr10(id));
        }
        // An SMP passes through no adapter but the one that sends it.
        let can_pass = self.nodes[id.node()].is_switch() || self.origin == Some(id);
        if can_pass && self.port(id).peer.is_none() {
            match path.then(id.number()) {
                Some(onward) => requests.get::<NodeInfo>(&onward, 0, Purpose::Probe(Some(id))),
                None => self.problems.push(format!(
                    "port {} at path {path} leads beyond the 63 hops of a directed route",
                    id.number()
                )),
            }
        }
    }
}
