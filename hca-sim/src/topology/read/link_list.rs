//! Makes a fabric of iblinkinfo's output or of OpenSM's list, which have a row for each end of a link.

use std::collections::HashMap;

use mad_core::wire::{Guid, NodeType};

use super::link_syntax::{End, Heading, LinkRow};
use super::port_rate::PortRate;
use super::records::fit_description;
use super::wiring::link;
use crate::topology::error::{Location, Result};
use crate::topology::limits::MAX_PORTS;
use crate::topology::text::excerpt;
use crate::topology::{Builder, LinkRate, Node, PortId};

#[derive(Default)]
pub(super) struct LinkList {
    rows: Vec<Row>,
    /// By port GUID and port number.
    row_of: HashMap<(Guid, u8), usize>,
    heading: Option<Heading>,
}

struct Row {
    /// Its near end has a GUID and a description, from the heading if need be.
    link: LinkRow,
    guid: Guid,
    /// `--line` does not say.
    kind: Option<NodeType>,
    location: Location,
}

impl Row {
    fn description(&self) -> &[u8] {
        self.link.near.description.as_deref().unwrap_or_default()
    }

    /// Its near end as the row of its far end shows it, which without `--line` has no GUID.
    fn seen_from_afar(&self) -> End {
        let has_guid = self.link.far.as_ref().is_some_and(|far| far.guid.is_some());
        End { guid: has_guid.then_some(self.guid), ..self.link.near.clone() }
    }
}

fn label(end: &End) -> String {
    let description = excerpt(end.description.as_deref().unwrap_or_default());
    format!("port {} of \"{description}\" at LID {}", end.number, end.lid)
}

impl LinkList {
    pub(super) fn has_rows(&self) -> bool {
        !self.rows.is_empty()
    }

    pub(super) fn set_heading(&mut self, heading: Heading) {
        self.heading = Some(heading);
    }

    pub(super) fn add_row(&mut self, mut link: LinkRow, location: &Location) -> Result<()> {
        if self.rows.len() == MAX_PORTS {
            return Err(location.error(format!("more than the limit of {MAX_PORTS} ports")));
        }
        let (near, mut kind) = (&mut link.near, link.identity.map(|it| it.kind));
        // Only the rows of a switch have no GUID of their own.
        let heading = self.heading.as_ref().filter(|it| it.guid.is_some() != near.guid.is_some());
        if let Some(heading) = heading.filter(|_| near.description.is_none()) {
            (near.guid, kind) = (near.guid.or(heading.guid), Some(heading.kind));
            near.description = Some(heading.description.clone());
        }
        let guid = near.guid.filter(|_| near.description.is_some());
        let guid =
            guid.ok_or_else(|| location.error("this port's `Switch:` or `CA:` line is missing"))?;
        let index = *self.row_of.entry((guid, near.number)).or_insert(self.rows.len());
        match self.rows.get(index) {
            None => self.rows.push(Row { link, guid, kind, location: location.clone() }),
            Some(first) if first.link == link => {}
            Some(first) => {
                let (port, first) = (label(&link.near), &first.location);
                return Err(location.error(format!("{port} is listed differently at {first}")));
            }
        }
        Ok(())
    }

    pub(super) fn finish(&self, builder: &mut Builder, file: &Location) -> Result<()> {
        let ports = self.add_nodes(builder)?;
        let mut by_ends: HashMap<(End, &End), Vec<usize>> = HashMap::new();
        for (index, row) in self.rows.iter().enumerate() {
            if let Some(far) = &row.link.far {
                by_ends.entry((row.seen_from_afar(), far)).or_default().push(index);
            }
        }
        for (index, row) in self.rows.iter().enumerate() {
            let Some(far) = &row.link.far else { continue };
            let near = row.seen_from_afar();
            let cause = match by_ends.get(&(far.clone(), &near)).map(Vec::as_slice) {
                Some(&[reverse]) if reverse < index => continue,
                Some(&[reverse]) => {
                    let ends = [index, reverse].map(|row| (ports[row], &self.rows[row].link));
                    connect(builder, ends, &row.location)
                        .map_err(|error| error.at(&row.location))?;
                    continue;
                }
                Some(_) => {
                    "could be one of several; use `iblinkinfo --line`, which has their GUIDs"
                }
                None => {
                    "does not list its end of this link; the file is cut off, or has only some nodes"
                }
            };
            return Err(row.location.error(format!("{} {cause}", label(far))));
        }

        // iblinkinfo says where a link could be faster, so the others are as they should be.
        builder.is_measured = self.rows.iter().all(|row| row.link.identity.is_some());
        if !builder.is_measured && builder.nodes.iter().any(|node| !node.is_switch()) {
            let text = "iblinkinfo shows no node GUIDs, so hosts are given their port GUIDs";
            builder.warnings.add(Some(file), || text.into());
        }
        Ok(())
    }

    /// Gives the port of each row.
    fn add_nodes(&self, builder: &mut Builder) -> Result<Vec<PortId>> {
        // A switch has one GUID for all its ports, and lists them all.
        let mut listed: HashMap<Guid, usize> = HashMap::new();
        self.rows.iter().for_each(|row| *listed.entry(row.guid).or_default() += 1);
        let kind_of = |row: &Row| match row.kind {
            Some(kind) => kind,
            None if listed[&row.guid] > 1 => NodeType::SWITCH,
            None => NodeType::CHANNEL_ADAPTER,
        };
        let (mut groups, mut group_of) = (Vec::<Vec<&Row>>::new(), HashMap::new());
        let mut ports = Vec::with_capacity(self.rows.len());
        for row in &self.rows {
            let key = match (row.link.identity, kind_of(row)) {
                (Some(identity), kind) => (kind, identity.guid.get(), &[][..]),
                (None, NodeType::SWITCH) => (NodeType::SWITCH, row.guid.get(), &[][..]),
                // The GUIDs of one card's ports usually differ as their numbers do.
                (None, kind) => (
                    kind,
                    row.guid.get().wrapping_sub(row.link.near.number.into()),
                    row.description(),
                ),
            };
            let index = *group_of.entry(key).or_insert(groups.len());
            groups.resize_with(groups.len().max(index + 1), Vec::new);
            groups[index].push(row);
            ports.push(PortId::new(index, row.link.near.number));
        }
        for rows in groups {
            let (first, highest) = (rows[0], rows.iter().map(|row| row.link.near.number).max());
            let node = match first.link.identity {
                Some(it) => Node::new(it.kind, it.guid, it.port_count)
                    .with_system_guid(it.system_guid)
                    .with_vendor_id(it.vendor_id)
                    .with_device_id(it.device_id),
                None => {
                    let guid = rows.iter().map(|row| row.guid).fold(first.guid, Guid::min);
                    Node::new(kind_of(first), guid, highest.unwrap_or(0))
                }
            };
            let node = node.with_description(fit_description(
                builder,
                first.description(),
                &first.location,
            ));
            builder.add(node).map_err(|error| error.at(&first.location))?;
        }
        for (row, &port) in self.rows.iter().zip(&ports) {
            builder
                .set_port(port, row.guid, row.link.near.lid, 0)
                .map_err(|it| it.at(&row.location))?;
            if row.link.has_manager && row.link.near.lid.is_unicast() {
                let is_switch = builder.nodes[port.node()].is_switch();
                builder.origin = Some(if is_switch { port.with_number(0) } else { port });
            }
        }
        Ok(ports)
    }
}

fn connect(
    builder: &mut Builder,
    ends: [(PortId, &LinkRow); 2],
    location: &Location,
) -> Result<()> {
    let rates = ends.map(|(port, row)| match row.rate {
        // OpenSM prints question marks for speeds that are newer than it is.
        PortRate::Printed(width, None) => {
            PortRate::Printed(width, builder.nodes[port.node()].speed_of_kind())
        }
        rate => rate,
    });
    link(builder, ends.map(|(port, _)| port), rates, location)?;
    for (port, row) in ends {
        if let (Some(rate), (width, speed)) = (builder.port(port)?.rate(), row.could_be)
            && row.could_be != (None, None)
        {
            let best = LinkRate::new(width.unwrap_or(rate.width()), speed.unwrap_or(rate.speed()));
            builder.set_supported(port, best)?;
        }
    }
    Ok(())
}
