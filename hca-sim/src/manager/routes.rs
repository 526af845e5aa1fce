//! Forwarding tables by fewest hops, spread over the ports that tie.

use std::collections::{BTreeSet, VecDeque};

use mad_core::wire::LinearForwardingTable;

use super::lids::LidRange;
use crate::discovery::survey::Survey;
use crate::topology::PortId;

const UNREACHABLE: u8 = u8::MAX;

/// Switches are numbered here in the order in which the survey found them.
pub(super) struct Routes {
    /// For each switch, its index in the survey.
    pub(super) switches: Vec<usize>,
    /// For each switch, its ports that lead to a switch, and to which.
    trunks: Vec<Vec<(u8, usize)>>,
    /// For each switch, the LIDs that end at it, with their ports.
    endings: Vec<Vec<(LidRange, u8)>>,
    /// For each switch, the hops to each other.
    distances: Vec<Vec<u8>>,
    /// The highest LID.
    pub(super) top: usize,
}

impl Routes {
    pub(super) fn new(survey: &Survey, lids: &[(PortId, LidRange)]) -> Self {
        let switches: Vec<usize> =
            (0..survey.nodes.len()).filter(|&node| survey.nodes[node].is_switch()).collect();
        let number_of = |node: usize| switches.binary_search(&node).ok();

        let mut trunks = vec![Vec::new(); switches.len()];
        for (id, port) in survey.ports() {
            if let Some((near, far)) =
                number_of(id.node()).zip(port.peer.and_then(|peer| number_of(peer.node())))
            {
                trunks[near].push((id.number(), far));
            }
        }
        let mut endings = vec![Vec::new(); switches.len()];
        for &(id, range) in lids {
            if let Some(hop) = survey.last_hop(id)
                && let Some(switch) = number_of(hop.node())
            {
                endings[switch].push((range, hop.number()));
            }
        }
        let distances = (0..switches.len()).map(|from| distances_from(from, &trunks)).collect();
        let top = lids.iter().map(|(_, range)| range.numbers().end - 1).max().unwrap_or(0);
        Self { switches, trunks, endings, distances, top }
    }

    fn number_of(&self, node: usize) -> Option<usize> {
        self.switches.binary_search(&node).ok()
    }

    /// The blocks of the tables that have one of these LIDs and no route to it.
    pub(super) fn missing_blocks(
        &self,
        survey: &Survey,
        lids: &[(PortId, LidRange)],
    ) -> BTreeSet<usize> {
        let is_routed = |&(id, range): &(PortId, LidRange)| {
            let hop = survey.last_hop(id)?;
            Some(self.endings[self.number_of(hop.node())?].contains(&(range, hop.number())))
        };
        let missing = lids.iter().filter(|lid| is_routed(lid) == Some(false));
        missing
            .flat_map(|(_, range)| range.numbers())
            .map(|lid| lid / LinearForwardingTable::ENTRIES)
            .collect()
    }

    /// The first port by which a switch comes nearer to another. Both are given by their index in
    /// the survey.
    pub(super) fn trunk_towards(&self, from: usize, to: usize) -> Option<PortId> {
        let (switch, hops) = (self.number_of(from)?, &self.distances[self.number_of(to)?]);
        let &(port, _) = self.trunks[switch].iter().find(|(_, next)| hops[*next] < hops[switch])?;
        Some(PortId::new(from, port))
    }

    /// The ports by which switches send towards the last, on every route from the first that ties.
    /// Both are given by their index in the survey. `None` if there is no route.
    pub(super) fn trunks_between(&self, first: usize, last: usize) -> Option<BTreeSet<PortId>> {
        let (first, to_last) = (self.number_of(first)?, &self.distances[self.number_of(last)?]);
        let (mut exits, mut frontier) = (BTreeSet::new(), BTreeSet::from([first]));
        for hops_left in (0..Some(to_last[first]).filter(|&hops| hops != UNREACHABLE)?).rev() {
            for switch in std::mem::take(&mut frontier) {
                for &(port, next) in &self.trunks[switch] {
                    if to_last[next] == hops_left {
                        exits.insert(PortId::new(self.switches[switch], port));
                        frontier.insert(next);
                    }
                }
            }
        }
        Some(exits)
    }

    /// One switch's whole table, in whole blocks.
    pub(super) fn table(&self, switch: usize) -> Vec<u8> {
        let len = (self.top + 1).next_multiple_of(LinearForwardingTable::ENTRIES);
        let mut table = vec![LinearForwardingTable::NO_ROUTE; len];
        let mut turn = 0;
        let mut exits = Vec::new();
        for (target, endings) in self.endings.iter().enumerate() {
            let to_target = &self.distances[target];
            let is_nearer = |(_, next): &&(u8, usize)| to_target[*next] < to_target[switch];
            exits.clear();
            exits.extend(self.trunks[switch].iter().filter(is_nearer).map(|&(port, _)| port));
            for &(range, last_port) in endings {
                for entry in &mut table[range.numbers()] {
                    if target == switch {
                        *entry = last_port;
                    } else if !exits.is_empty() {
                        *entry = exits[turn % exits.len()];
                        turn += 1;
                    }
                }
            }
        }
        table
    }
}

fn distances_from(start: usize, trunks: &[Vec<(u8, usize)>]) -> Vec<u8> {
    let mut distances = vec![UNREACHABLE; trunks.len()];
    distances[start] = 0;
    let mut frontier = VecDeque::from([start]);
    while let Some(switch) = frontier.pop_front() {
        for &(_, next) in &trunks[switch] {
            if distances[next] == UNREACHABLE {
                // A survey reaches 63 hops, so no two switches are more than 126 apart.
                distances[next] = distances[switch] + 1;
                frontier.push_back(next);
            }
        }
    }
    distances
}
