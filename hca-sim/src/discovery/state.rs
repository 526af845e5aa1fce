//! Reads the tables and counters of the nodes that a survey has found.

use std::collections::BTreeMap;

use mad_core::wire::{
    Attribute, AttributeId, Capabilities, Class, GuidInfo, Lid, LinearForwardingTable, Mad, Method,
    MulticastForwardingTable, PKeyTable, PortCounters, PortInfo, PortState, SlToVlTable,
    VlArbitrationTable,
};
use mad_core::{AgentId, MadService};

use super::requests::{Answer, Requests};
use super::survey::Survey;
use crate::counter::{self, RECEIVE_ERROR_DETAILS, TRANSMIT_DISCARD_DETAILS};
use crate::topology::PortId;
use crate::topology::state::{self, Bytes, NodeState, SwitchState};

const FIRST_MLID: u16 = Lid::LAST_UNICAST.get() + 1;
const COUNTERS: [AttributeId; 4] = [
    AttributeId::PORT_COUNTERS,
    AttributeId::PORT_COUNTERS_EXTENDED,
    RECEIVE_ERROR_DETAILS,
    TRANSMIT_DISCARD_DETAILS,
];

/// What a request reads, and which block of it.
#[derive(Clone, Copy)]
pub(super) enum Part {
    Linear(usize),
    Multicast { block: u16, position: u8 },
    PKeys(usize),
    Guids(usize),
    SlToVl { input: usize },
    VlArbitration(u16),
    Counters(AttributeId),
}

pub(super) struct StateReader {
    pub(super) smps: Requests<(PortId, Part)>,
    pub(super) gmps: Requests<(PortId, Part)>,
    /// Of the nodes that have been asked so far. They are asked as the queues drain, to bound the memory.
    nodes: Vec<NodeState>,
}

/// Copies entries into a table, which grows to hold them.
fn put<T: Copy>(table: &mut Vec<T>, start: usize, entries: &[T], empty: T) {
    table.resize(table.len().max(start + entries.len()), empty);
    table[start..][..entries.len()].copy_from_slice(entries);
}

fn entries<const N: usize>(data: &[u8]) -> Vec<Bytes<N>> {
    data.chunks(N).map(Bytes::of).collect()
}

fn trim<T: PartialEq>(table: &mut Vec<T>, empty: &T) {
    table.truncate(table.iter().rposition(|entry| entry != empty).map_or(0, |last| last + 1));
}

impl StateReader {
    pub(super) fn new(smi: AgentId, gsi: AgentId) -> Self {
        Self { smps: Requests::new(smi), gmps: Requests::new(gsi), nodes: Vec::new() }
    }

    pub(super) fn is_done(&self, survey: &Survey) -> bool {
        self.nodes.len() == survey.nodes.len() && self.smps.is_idle() && self.gmps.is_idle()
    }

    pub(super) fn poll(&mut self, port: &mut dyn MadService, survey: &mut Survey) -> usize {
        let mut work = 0;
        loop {
            if self.nodes.len() < survey.nodes.len()
                && self.smps.wants_more()
                && self.gmps.wants_more()
            {
                self.ask_node(survey, self.nodes.len());
            } else if let Some((what, answer)) =
                self.smps.next(port).or_else(|| self.gmps.next(port))
            {
                survey.problems.extend(self.take(what, answer).err());
            } else {
                return work;
            }
            work += 1;
        }
    }

    fn ask_node(&mut self, survey: &Survey, index: usize) {
        let (node, own) = (&survey.nodes[index], PortId::new(index, 0));
        let mut state = NodeState {
            partition_capacity: node.info.partition_capacity().max(1),
            ..NodeState::default()
        };
        if let Some((info, path)) = node.switch.zip(survey.path(own)) {
            let top = usize::from(info.linear_top().min(Lid::LAST_UNICAST).get());
            for block in 0..=top / LinearForwardingTable::ENTRIES {
                self.smps.get::<LinearForwardingTable>(
                    path,
                    block as u32,
                    (own, Part::Linear(block)),
                );
            }
            let used = info
                .multicast_top()
                .get()
                .checked_sub(FIRST_MLID)
                .map_or(u16::MAX, |last| last + 1);
            let mlids = info.multicast_capacity().min(used).min(Lid::PERMISSIVE.get() - FIRST_MLID);
            for block in 0..mlids.div_ceil(MulticastForwardingTable::ENTRIES as u16) {
                for position in 0..=node.info.port_count() / 16 {
                    let (modifier, part) = (
                        u32::from(position) << 28 | u32::from(block),
                        Part::Multicast { block, position },
                    );
                    self.smps.get::<MulticastForwardingTable>(path, modifier, (own, part));
                }
            }
            state.switch = Some(SwitchState {
                switch_info: Bytes::of(info.as_bytes()),
                linear_forwarding: Vec::new(),
                multicast_forwarding: BTreeMap::new(),
            });
        }
        for (number, port) in (0..=u8::MAX).zip(&node.ports) {
            let (id, Some(mut info)) = (own.with_number(number), port.info) else { continue };
            self.ask_port(survey, id, &info);
            state.ports.push(state::PortState {
                number,
                port_info: Bytes::of(info.set_m_key(0).set_local_port(0).as_bytes()),
                supported: survey
                    .supported_rate(id)
                    .filter(|_| number != 0)
                    .map(|it| it.to_string()),
                pkeys: Vec::new(),
                guids: Vec::new(),
                sl_to_vl: Vec::new(),
                vl_arbitration: BTreeMap::new(),
                counters: BTreeMap::new(),
            });
        }
        self.nodes.push(state);
    }

    fn ask_port(&mut self, survey: &Survey, id: PortId, info: &PortInfo) {
        let (node, number) = (&survey.nodes[id.node()], u32::from(id.number()));
        let Some((path, end_port)) = survey.path(id).zip(node.end_port(id.number()).info) else {
            return;
        };
        let external = node.switch.filter(|_| number != 0);
        let pkeys = external
            .map_or(node.info.partition_capacity(), |it| it.partition_enforcement_capacity());
        // An adapter's tables are those of the port that the SMP comes to.
        let named = if node.is_switch() { number } else { 0 };
        for block in 0..usize::from(pkeys).div_ceil(PKeyTable::ENTRIES) {
            self.smps.get::<PKeyTable>(path, named << 16 | block as u32, (id, Part::PKeys(block)));
        }
        let guids = if external.is_some() { 0 } else { info.guid_capacity() };
        for block in 0..usize::from(guids).div_ceil(GuidInfo::ENTRIES) {
            self.smps.get::<GuidInfo>(path, block as u32, (id, Part::Guids(block)));
        }
        if end_port.capabilities().contains(Capabilities::SL_MAPPING) {
            for input in 0..=if node.is_switch() { node.info.port_count() } else { 0 } {
                let part = Part::SlToVl { input: input.into() };
                self.smps.get::<SlToVlTable>(path, u32::from(input) << 8 | named, (id, part));
            }
        }
        for (first, capacity) in
            [(1, info.vl_arbitration_low_capacity()), (3, info.vl_arbitration_high_capacity())]
        {
            for block in
                (first..).take(usize::from(capacity.min(64)).div_ceil(VlArbitrationTable::ENTRIES))
            {
                let modifier = u32::from(block) << 16 | named;
                self.smps.get::<VlArbitrationTable>(
                    path,
                    modifier,
                    (id, Part::VlArbitration(block)),
                );
            }
        }

        // Counters are read by LID, which works only once a manager has brought the ports up.
        let is_routed =
            |info: PortInfo| info.state() == PortState::ACTIVE && info.sm_lid().is_unicast();
        let origin = survey.origin.and_then(|origin| survey.port(origin).info);
        if is_routed(end_port) && origin.is_some_and(is_routed) {
            for attribute in COUNTERS {
                let mut get = Mad::new(Class::PERFORMANCE, 1, Method::GET, attribute);
                get.as_bytes_mut()[PortCounters::OFFSET + 1] = id.number();
                self.gmps.push(&get, end_port.lid(), (id, Part::Counters(attribute)));
            }
        }
    }

    /// Fails with the problem, unless a node need not have that part.
    fn take(&mut self, (id, part): (PortId, Part), answer: Answer) -> Result<(), String> {
        let mad = match (answer, part) {
            (Ok(mad), _) => mad,
            (Err(failure), _) if failure.is_unsupported => return Ok(()),
            // A base port 0 has no counters or lanes, and devices refuse that in their own ways.
            (_, Part::Counters(_) | Part::SlToVl { .. } | Part::VlArbitration(_))
                if id.number() == 0 =>
            {
                return Ok(());
            }
            (_, Part::Counters(attribute)) if attribute != PortCounters::ID => return Ok(()),
            (Err(failure), _) => return Err(failure.text),
        };
        let (node, attribute) = (&mut self.nodes[id.node()], &mad.as_bytes()[PortInfo::OFFSET..]);
        let port = node.ports.binary_search_by_key(&id.number(), |port| port.number).ok();
        match (part, &mut node.switch, port.map(|index| &mut node.ports[index]), &attribute[..64]) {
            (Part::Linear(block), Some(switch), _, data) => {
                put(
                    &mut switch.linear_forwarding,
                    block * data.len(),
                    data,
                    LinearForwardingTable::NO_ROUTE,
                );
            }
            (Part::Multicast { block, position }, Some(switch), _, data) => {
                let first = FIRST_MLID + block * MulticastForwardingTable::ENTRIES as u16;
                for (lid, &mask) in (first..Lid::PERMISSIVE.get()).zip(data.as_chunks().0) {
                    for bit in (0..16).filter(|bit| u16::from_be_bytes(mask) >> bit & 1 != 0) {
                        switch
                            .multicast_forwarding
                            .entry(lid)
                            .or_default()
                            .push(position * 16 + bit);
                    }
                }
            }
            (Part::PKeys(block), _, Some(port), data) => {
                put(&mut port.pkeys, block * PKeyTable::ENTRIES, &entries(data), Bytes::ZERO);
                trim(&mut port.pkeys, &Bytes::ZERO);
            }
            (Part::Guids(block), _, Some(port), data) => {
                let aliases = &entries(data)[usize::from(block == 0)..];
                put(
                    &mut port.guids,
                    (block * GuidInfo::ENTRIES).saturating_sub(1),
                    aliases,
                    Bytes::ZERO,
                );
                trim(&mut port.guids, &Bytes::ZERO);
            }
            (Part::SlToVl { input }, _, Some(port), data) => {
                put(&mut port.sl_to_vl, input, &[Bytes::of(data)], Bytes::ZERO);
            }
            (Part::VlArbitration(block), _, Some(port), data) => {
                port.vl_arbitration
                    .extend(Some((block, Bytes::of(data))).filter(|it| it.1 != Bytes::ZERO));
            }
            (Part::Counters(id), _, Some(port), _) => {
                // Where two attributes have a counter, the narrower may have stopped at all ones.
                for field in counter::fields(id).unwrap_or_default() {
                    if let value @ 1.. = field.read(attribute) {
                        let count = port.counters.entry(field.counter.to_string()).or_default();
                        *count = value.max(*count);
                    }
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// What has been read of each node, within the bounds that the node states.
    pub(super) fn states(&self, survey: &Survey) -> impl Iterator<Item = NodeState> {
        self.nodes.iter().cloned().zip(&survey.nodes).map(|(mut state, node)| {
            let last = node.info.port_count();
            if let Some(switch) = &mut state.switch {
                trim(&mut switch.linear_forwarding, &LinearForwardingTable::NO_ROUTE);
                for ports in switch.multicast_forwarding.values_mut() {
                    ports.retain(|&port| port <= last);
                    ports.sort_unstable();
                }
            }
            for port in &mut state.ports {
                port.pkeys.truncate(u16::MAX.into());
                port.guids.truncate(usize::from(u8::MAX) - 1);
                let is_shared = port.sl_to_vl.windows(2).all(|pair| pair[0] == pair[1]);
                let len =
                    if is_shared { port.sl_to_vl.len().min(1) } else { usize::from(last) + 1 };
                port.sl_to_vl.resize(len, Bytes::ZERO);
            }
            state
        })
    }
}
