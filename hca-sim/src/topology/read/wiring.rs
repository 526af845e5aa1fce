//! Holds the port lines until every node is known, then checks them against each other.

use std::collections::HashMap;

use mad_core::wire::Guid;

use super::comment::PortDetails;
use super::name::Name;
use super::port_rate::{Enabled, PortRate};
use super::syntax::PortLine;
use crate::topology::error::{Location, Result};
use crate::topology::limits::MAX_PORTS;
use crate::topology::port_table::PortTable;
use crate::topology::{Builder, PortId, TopologyError};

/// How a node was declared.
pub(super) struct Declaration {
    pub(super) location: Location,
    /// Whether ibnetdiscover wrote it, and so listed all its links.
    pub(super) dumped: bool,
    pub(super) enabled: Enabled,
}

/// What a port's line says of its link.
#[derive(PartialEq)]
struct LinkEnd {
    peer: Name,
    peer_number: Option<u8>,
    peer_guid: Option<Guid>,
    details: PortDetails,
}

struct PortRecord {
    port: PortId,
    end: LinkEnd,
    location: Location,
}

#[derive(Default)]
pub(super) struct Wiring {
    /// In the order of the nodes.
    declarations: Vec<Declaration>,
    names: HashMap<Name, usize>,
    aliases: HashMap<Name, (PortId, PortRate)>,
    records: Vec<PortRecord>,
    record_of: PortTable<Option<usize>>,
}

impl Wiring {
    pub(super) fn check_unused(&self, name: &Name) -> Result<()> {
        self.names.get(name).map_or(Ok(()), |&index| {
            let first = &self.declarations[index].location;
            Err(TopologyError::new(format!("duplicate node {name}, first declared at {first}")))
        })
    }

    pub(super) fn declare(&mut self, name: Name, port_count: u8, declaration: Declaration) {
        self.record_of.add_node(port_count);
        self.names.insert(name, self.declarations.len());
        self.declarations.push(declaration);
    }

    pub(super) fn add_alias(&mut self, name: Name, port: PortId, rate: PortRate) -> Result<()> {
        if self.aliases.len() == MAX_PORTS {
            return Err(TopologyError::new(format!("more than the limit of {MAX_PORTS} aliases")));
        }
        if self.aliases.contains_key(&name) {
            return Err(TopologyError::new(format!("duplicate alias {name}")));
        }
        self.aliases.insert(name, (port, rate));
        Ok(())
    }

    pub(super) fn alias(&self, name: &Name) -> Option<PortId> {
        self.aliases.get(name).map(|&(port, _)| port)
    }

    pub(super) fn add_port(
        &mut self,
        port: PortId,
        peer: Name,
        line: &PortLine<'_>,
        location: &Location,
    ) -> Result<()> {
        let PortLine { peer_number, peer_guid, details, .. } = *line;
        let end = LinkEnd { peer, peer_number, peer_guid, details };
        match self.record_of[port].map(|index| &self.records[index]) {
            None => {
                self.record_of[port] = Some(self.records.len());
                self.records.push(PortRecord { port, end, location: location.clone() });
            }
            Some(first) if first.end != end => {
                let (number, first) = (port.number(), &first.location);
                let cause = format!("port {number} is listed twice, and differently at {first}");
                return Err(location.error(cause));
            }
            Some(_) => {}
        }
        Ok(())
    }

    pub(super) fn connect(&self, builder: &mut Builder) -> Result<()> {
        self.records.iter().try_for_each(|record| {
            self.connect_one(builder, record).map_err(|error| error.at(&record.location))
        })
    }

    fn connect_one(&self, builder: &mut Builder, near: &PortRecord) -> Result<()> {
        let (peer, alias_rate) = self.resolve(&near.end)?;
        let peer_lid = builder.port(peer)?.lid();
        let far = self.record_of[peer].map(|index| &self.records[index]);
        let details = near.end.details;

        let names_by_id = near.end.peer.is_id();
        let is_dump =
            self.declarations[peer.node()].dumped || (names_by_id && details.peer_lid.is_some());
        if far.is_none() && is_dump && peer.number() != 0 {
            return Err(TopologyError::new(format!(
                "{} does not list its end of this link; the file is cut off or has lost a line",
                builder.label(peer)
            )));
        }
        if let Some(guid) = near.end.peer_guid {
            builder.set_port_guid(peer, guid)?;
        }

        if builder.port(near.port)?.peer() != Some(peer) {
            let far_rate = far.map_or(alias_rate, |far| far.end.details.rate);
            let rates =
                [self.with_defaults(near.port, details.rate), self.with_defaults(peer, far_rate)];
            link(builder, [near.port, peer], rates, &near.location)?;
        }

        if let Some(lid) = details.peer_lid.filter(|&lid| lid != peer_lid && far.is_some()) {
            let label = builder.label(peer);
            builder.warnings.add(Some(&near.location), || {
                format!("{label} has LID {lid} here and {peer_lid} in its record; using {peer_lid}")
            });
        }
        Ok(())
    }

    /// The port at the far end, and the rate on that port's alias line.
    fn resolve(&self, end: &LinkEnd) -> Result<(PortId, PortRate)> {
        let name = &end.peer;
        if let Some(&alias) = self.aliases.get(name) {
            return Ok(alias);
        }
        let node = self.names.get(name).ok_or_else(|| {
            let cause = if name.is_id() {
                "the file is cut off or has lost that node"
            } else {
                "the name is misspelt or the file is cut off"
            };
            TopologyError::new(format!("the peer {name} is not declared; {cause}"))
        })?;
        Ok((PortId::new(*node, end.peer_number.unwrap_or(1)), PortRate::default()))
    }

    fn with_defaults(&self, port: PortId, rate: PortRate) -> PortRate {
        match rate {
            PortRate::Enabled(own) => {
                PortRate::Enabled(own.or(self.declarations[port.node()].enabled))
            }
            PortRate::Printed(..) => rate,
        }
    }

    /// The nodes' names, other than ids.
    pub(super) fn into_names(self) -> Vec<(Vec<u8>, usize)> {
        self.names.iter().filter_map(|(name, &index)| Some((name.text()?.into(), index))).collect()
    }
}

/// Links two ports at the rate that they negotiate.
pub(super) fn link(
    builder: &mut Builder,
    [a, b]: [PortId; 2],
    [near, far]: [PortRate; 2],
    location: &Location,
) -> Result<()> {
    let rate = near.negotiate(far);
    builder.link(a, b, rate)?;

    if near.or_from(far) != far.or_from(near) {
        builder.warn_of_rates(
            [(a, near.or_from(far)), (b, far.or_from(near))],
            rate,
            Some(location),
        );
    } else if near.is_unknown() || far.is_unknown() {
        let message = || format!("ibnetdiscover did not know this link's rate; using {rate}");
        builder.warnings.add(Some(location), message);
    }
    Ok(())
}
