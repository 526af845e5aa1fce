//! What ports support, which a dump does not say: it has only the rates that their links ran at.

use super::node::DEFAULT_VLS;
use super::{LinkRate, LinkSpeed, LinkWidth, Node, Topology};

pub(super) const MELLANOX: u32 = 0x2c9;

/// The device ids of Mellanox's adapters and switches, by the fastest speed that they have.
pub(super) const GENERATIONS: [(LinkSpeed, &[u16], &[u16]); 6] = [
    (LinkSpeed::Qdr, &[0x673c], &[0xbd36]),
    (LinkSpeed::Fdr, &[0x1003, 0x1007, 0x1011], &[0xc738]),
    (LinkSpeed::Edr, &[0x1013, 0x1017, 0x1019], &[0xcb20, 0xcf08]),
    (LinkSpeed::Hdr, &[0x101b], &[0xd2f0]),
    (LinkSpeed::Ndr, &[0x1021], &[0xd2f2]),
    (LinkSpeed::Xdr, &[0x1023], &[0xd2f4]),
];

/// A switch that shows more ports than this has been split into links of two lanes.
const MOST_UNSPLIT_PORTS: u8 = 65;

impl Node {
    /// The fastest speed of its model, if that is known.
    pub(super) fn speed_of_kind(&self) -> Option<LinkSpeed> {
        let is_it = |ids: &[u16]| self.vendor_id() == MELLANOX && ids.contains(&self.device_id());
        GENERATIONS
            .iter()
            .find(|(_, adapters, switches)| is_it(adapters) || is_it(switches))
            .map(|it| it.0)
    }

    /// What each external port supports, if its link's rate was measured and may be a degraded one.
    fn inferred_rates(&self) -> impl Iterator<Item = (u8, Option<LinkRate>, LinkRate)> {
        let speeds = self.cables().map(|(_, cable)| cable.rate.speed());
        let speed = speeds.chain(self.speed_of_kind()).max().unwrap_or(LinkSpeed::Sdr);
        self.numbered_ports().filter(|&(number, _)| number != 0).map(move |(number, port)| {
            let width = match port.rate().map(LinkRate::width) {
                Some(LinkWidth::X2) if self.port_count() > MOST_UNSPLIT_PORTS => LinkWidth::X2,
                width => width.unwrap_or(LinkWidth::X4).max(LinkWidth::X4),
            };
            // No link falls to FDR10; its cable was made for that.
            let own = port.rate().map(LinkRate::speed).filter(|&own| own == LinkSpeed::Fdr10);
            (number, port.rate(), LinkRate::new(width, own.unwrap_or(speed)))
        })
    }
}

impl Topology {
    /// The widest width and the fastest speed of each of a node's external ports.
    pub(crate) fn supported_rates(&self, node: &Node) -> impl Iterator<Item = (u8, LinkRate)> {
        let is_stated = !self.is_measured;
        node.inferred_rates().map(move |(number, own, inferred)| {
            let known = node.port(number).and_then(|port| port.supported);
            (number, known.or(own.filter(|_| is_stated)).unwrap_or(inferred))
        })
    }

    /// Whether a reader would take a link for degraded that is as it was designed.
    pub(super) fn has_exact_rates(&self) -> bool {
        let mut ports = self.nodes.iter().flat_map(Node::inferred_rates);
        !self.is_measured && ports.any(|(_, own, inferred)| own.is_some_and(|own| own != inferred))
    }

    /// The VLCap that both ends of a port's link have.
    pub(crate) fn shared_vls(&self, node: &Node, number: u8) -> u8 {
        let near = node.port(number);
        let far = near
            .and_then(|port| port.peer())
            .and_then(|it| self.nodes[it.node()].port(it.number()));
        near.into_iter().chain(far).map(|port| port.vl_capability).min().unwrap_or(DEFAULT_VLS)
    }
}
