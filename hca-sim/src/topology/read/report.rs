//! Makes a fabric of `ibnetdiscover -p`, which lists ports and not nodes.
//!
//! Its GUIDs are port GUIDs. The lines of `-s` have node GUIDs, with the route to each: following
//! those routes through the rows tells which ports belong to which node.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use mad_core::wire::{Guid, NodeType};

use super::records::fit_description;
use super::report_syntax::{DrPath, End, Row};
use super::wiring::link;
use crate::topology::error::{Location, Result};
use crate::topology::limits::MAX_PORTS;
use crate::topology::text::excerpt;
use crate::topology::{Builder, Node, PortId};

#[derive(Default)]
pub(super) struct Report {
    rows: Vec<(Row, Location)>,
    /// By port GUID and port number.
    row_of: HashMap<(Guid, u8), usize>,
    dr_paths: Vec<(DrPath, Location)>,
}

/// What makes rows those of one node.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Identity<'a> {
    NodeGuid(Guid),
    /// Port GUID less port number, and description: how the ports of one card usually look.
    BaseGuid(u64, &'a [u8]),
}

/// The rows of one node.
struct Group<'a> {
    guid: Guid,
    first_row: usize,
    description: &'a [u8],
    port_count: u8,
}

impl Report {
    pub(super) fn has_rows(&self) -> bool {
        !self.rows.is_empty()
    }

    pub(super) fn last_dr_path(&self) -> Option<&Location> {
        self.dr_paths.last().map(|(_, location)| location)
    }

    pub(super) fn add_row(&mut self, row: Row, location: &Location) -> Result<()> {
        check_room(self.rows.len(), location)?;
        match self.row_of.entry((row.near.guid, row.near.number)) {
            Entry::Vacant(entry) => {
                entry.insert(self.rows.len());
                self.rows.push((row, location.clone()));
            }
            Entry::Occupied(entry) => {
                let (first, first_location) = &self.rows[*entry.get()];
                if *first != row {
                    return Err(location.error(format!(
                        "duplicate GUID: {} is listed differently at {first_location}",
                        label(row.near)
                    )));
                }
            }
        }
        Ok(())
    }

    pub(super) fn add_dr_path(&mut self, dr_path: DrPath, location: &Location) -> Result<()> {
        check_room(self.dr_paths.len(), location)?;
        self.dr_paths.push((dr_path, location.clone()));
        Ok(())
    }

    pub(super) fn finish(&self, builder: &mut Builder, file: &Location) -> Result<()> {
        let reverses = (0..self.rows.len()).map(|row| self.reverse(row));
        let reverses = reverses.collect::<Result<Vec<_>>>()?;
        self.check_last_switch()?;
        let node_guids = self.follow_routes()?;
        let (groups, node_of) = self.group(&reverses, &node_guids)?;

        for group in groups {
            let (row, location) = &self.rows[group.first_row];
            let description = fit_description(builder, group.description, location);
            let node = Node::new(row.near.kind, group.guid, group.port_count);
            builder.add(node.with_description(description)).map_err(|error| error.at(location))?;
        }
        let port_of = |row: usize| PortId::new(node_of[row], self.rows[row].0.near.number);
        for (index, (row, location)) in self.rows.iter().enumerate() {
            let port = port_of(index);
            builder.set_port(port, row.near.guid, row.near.lid, 0).map_err(|e| e.at(location))?;
            if let Some(reverse) = reverses[index].filter(|&reverse| index <= reverse) {
                let rates = [row.rate, self.rows[reverse].0.rate];
                link(builder, [port, port_of(reverse)], rates, location)
                    .map_err(|error| error.at(location))?;
            }
        }

        let is_guess =
            |end: End| end.kind != NodeType::SWITCH && !node_guids.contains_key(&end.guid);
        if self.rows.iter().any(|(row, _)| is_guess(row.near)) {
            let text = "`ibnetdiscover -p` has no node GUIDs, so hosts are given their port GUIDs; \
                        `ibnetdiscover -s -p` has them";
            builder.warnings.add(Some(file), || text.into());
        }
        Ok(())
    }

    /// The row of the link's other end.
    fn reverse(&self, index: usize) -> Result<Option<usize>> {
        let (row, location) = &self.rows[index];
        let Some(far) = row.far else { return Ok(None) };
        let reverse = *self.row_of.get(&(far.guid, far.number)).ok_or_else(|| {
            location
                .error(format!("{} has no row; the file is cut off or has lost a line", label(far)))
        })?;
        let (other, other_location) = &self.rows[reverse];
        if other.near != far || other.far != Some(row.near) {
            let cause =
                format!("this link contradicts the row of {} at {other_location}", label(far));
            return Err(location.error(cause));
        }
        Ok(Some(reverse))
    }

    /// A switch's rows count down to port 1, whether its ports are linked or not.
    fn check_last_switch(&self) -> Result<()> {
        match self.rows.last() {
            Some((Row { near, .. }, location))
                if near.kind == NodeType::SWITCH && !self.row_of.contains_key(&(near.guid, 1)) =>
            {
                Err(location.error(format!("the file is cut off after {}", label(*near))))
            }
            _ => Ok(()),
        }
    }

    /// The node GUID for each port GUID that a route leads to.
    fn follow_routes(&self) -> Result<HashMap<Guid, Guid>> {
        let mut node_guids = HashMap::new();
        let Some((origin, _)) = self.dr_paths.iter().find(|(dr_path, _)| dr_path.path.is_empty())
        else {
            return Ok(node_guids);
        };
        let kinds: HashMap<Guid, NodeType> =
            self.rows.iter().map(|(row, _)| (row.near.guid, row.near.kind)).collect();
        // The origin's rows come last, unless the file was sorted.
        let find_origin = |known: &HashMap<Guid, Guid>| {
            self.rows.iter().rev().map(|(row, _)| row.near).find(|end| {
                let fits = end.kind == NodeType::SWITCH || end.number == origin.number;
                end.kind == origin.kind && fits && !known.contains_key(&end.guid)
            })
        };
        let likely_origin = find_origin(&node_guids).map(|end| end.guid);

        let mut reached: HashMap<&[u8], Guid> = HashMap::new();
        for (dr_path, location) in &self.dr_paths {
            // Nearly every switch has its node GUID as its port GUID.
            let is_listed_switch = dr_path.kind == NodeType::SWITCH
                && kinds.get(&dr_path.node_guid) == Some(&NodeType::SWITCH);
            let port_guid = match dr_path.path.split_last() {
                _ if is_listed_switch => Some(dr_path.node_guid),
                None => likely_origin,
                Some((&exit, before)) => reached
                    .get(before)
                    .and_then(|&guid| self.rows[*self.row_of.get(&(guid, exit))?].0.far)
                    .filter(|far| far.kind == dr_path.kind)
                    .filter(|far| far.kind == NodeType::SWITCH || far.number == dr_path.number)
                    .map(|far| far.guid),
            };
            let guid = dr_path.node_guid;
            let port_guid = port_guid.ok_or_else(|| {
                location.error(format!(
                    "no row leads to node {guid} by this route; is the file cut off?"
                ))
            })?;
            reached.insert(&dr_path.path, port_guid);
            if (is_listed_switch || !dr_path.path.is_empty())
                && let Some(other) = node_guids.insert(port_guid, guid).filter(|&old| old != guid)
            {
                return Err(
                    location.error(format!("port {port_guid} is on both {other} and {guid}"))
                );
            }
        }
        if let Some(end) = find_origin(&node_guids) {
            node_guids.insert(end.guid, origin.node_guid);
        }
        Ok(node_guids)
    }

    /// The nodes in the order of their first rows, and the node of each row.
    fn group(
        &self,
        reverses: &[Option<usize>],
        node_guids: &HashMap<Guid, Guid>,
    ) -> Result<(Vec<Group<'_>>, Vec<usize>)> {
        let mut groups: Vec<Group<'_>> = Vec::new();
        let mut group_of = HashMap::new();
        let mut node_of = Vec::with_capacity(self.rows.len());
        for (index, (row, location)) in self.rows.iter().enumerate() {
            let description = match reverses[index].map(|reverse| &self.rows[reverse]) {
                None => &row.descriptions,
                Some((reverse, other)) => row.description(reverse).ok_or_else(|| {
                    location.error(format!("the descriptions differ from those at {other}"))
                })?,
            };
            let End { kind, guid, number, .. } = row.near;
            let known =
                node_guids.get(&guid).copied().or((kind == NodeType::SWITCH).then_some(guid));
            let identity = known.map_or(
                Identity::BaseGuid(guid.get().wrapping_sub(number.into()), description),
                Identity::NodeGuid,
            );
            let guid = known.unwrap_or(guid);
            let node = *group_of.entry((kind, identity)).or_insert_with(|| {
                groups.push(Group { guid, first_row: index, description, port_count: 0 });
                groups.len() - 1
            });

            let group = &mut groups[node];
            if group.description != description {
                return Err(location.error(format!(
                    "duplicate GUID {guid}: \"{}\" has it here, and \"{}\" at {}",
                    excerpt(description),
                    excerpt(group.description),
                    self.rows[group.first_row].1
                )));
            }
            group.guid = group.guid.min(guid);
            group.port_count = group.port_count.max(number);
            node_of.push(node);
        }
        Ok((groups, node_of))
    }
}

fn label(end: End) -> String {
    format!("port {} of {} {}", end.number, end.kind, end.guid)
}

fn check_room(count: usize, location: &Location) -> Result<()> {
    if count == MAX_PORTS {
        return Err(location.error(format!("more than the limit of {MAX_PORTS} ports")));
    }
    Ok(())
}
