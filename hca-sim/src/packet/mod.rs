//! Packets as they are on a link.

mod crc;
mod describe;

use mad_core::Route;
use mad_core::wire::{Bth, Deth, Grh, Lid, Lrh, Mad, NextHeader, Opcode, Qpn};

const ICRC_LEN: usize = 4;
const VCRC_LEN: usize = 2;

/// One packet, from its LRH through its two CRCs. It prints as one decoded line, for people.
///
/// ```
/// use std::sync::mpsc;
/// use hca_sim::mad_core::wire::AttributeId;
/// use hca_sim::{Fabric, Topology};
///
/// let mut fabric = Fabric::new(Topology::fat_tree(2)?, 1);
/// let (log, packets) = mpsc::channel();
/// fabric.on_packet(move |_, _, packet| log.send(packet.clone()).unwrap());
/// fabric.bring_up()?;
///
/// let first = packets.recv()?;
/// assert!(first.has_valid_crcs());
/// assert_eq!(first.mad().unwrap().attribute_id(), AttributeId::NODE_INFO);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Packet {
    bytes: Vec<u8>,
    /// CRCs are computed only for packets that someone looks at or damages. Until then their
    /// place holds zeros, and the packet counts as undamaged.
    has_crcs: bool,
}

impl Packet {
    /// The packet with these bytes; `None` if they do not hold the headers that the LRH promises.
    pub fn from_bytes(bytes: impl Into<Vec<u8>>) -> Option<Self> {
        let packet = Self { bytes: bytes.into(), has_crcs: true };
        packet.is_well_formed().then_some(packet)
    }

    /// The packet that software has laid out from its LRH through the place of its ICRC.
    pub(crate) fn from_frame(mut bytes: Vec<u8>) -> Option<Self> {
        bytes.extend([0; VCRC_LEN]);
        let packet = Self { bytes, has_crcs: false };
        packet.is_well_formed().then_some(packet)
    }

    /// Puts headers around the `parts` of a payload, on virtual lane 0.
    pub(crate) fn assemble(source: Lid, route: &Route, mut bth: Bth, parts: &[&[u8]]) -> Self {
        let unpadded: usize = parts.iter().map(|part| part.len()).sum();
        let transport_len = Bth::LEN + unpadded.next_multiple_of(4) + ICRC_LEN;
        let frame_len = Lrh::LEN + route.global().map_or(0, |_| Grh::LEN) + transport_len;
        let mut bytes = Vec::with_capacity(frame_len + VCRC_LEN);

        let mut lrh = Lrh::default();
        lrh.set_service_level(route.service_level())
            .set_next_header(route.global().map_or(NextHeader::BTH, |_| NextHeader::GRH))
            .set_destination(route.lid())
            .set_packet_words((frame_len / 4) as u16)
            .set_source(source);
        bytes.extend(lrh.as_bytes());
        if let Some(global) = route.global() {
            let mut grh = Grh::default();
            grh.set_version(Grh::VERSION)
                .set_traffic_class(global.traffic_class())
                .set_flow_label(global.flow_label())
                .set_payload_len(transport_len as u16)
                .set_next_header(Grh::NEXT_HEADER_BTH)
                .set_hop_limit(global.hop_limit())
                .set_source(global.local())
                .set_destination(global.remote());
            bytes.extend(grh.as_bytes());
        }
        bytes.extend(bth.set_pad_count((unpadded.wrapping_neg() % 4) as u8).as_bytes());
        parts.iter().filter(|part| !part.is_empty()).for_each(|part| bytes.extend(*part));
        bytes.resize(frame_len - ICRC_LEN, 0);
        bytes.extend([0; ICRC_LEN + VCRC_LEN]);
        Self { bytes, has_crcs: false }
    }

    fn is_well_formed(&self) -> bool {
        Lrh::from_prefix(&self.bytes).is_some_and(|lrh| {
            matches!(lrh.next_header(), NextHeader::BTH | NextHeader::GRH)
                && usize::from(lrh.packet_words()) * 4 + VCRC_LEN == self.bytes.len()
                && self.bth_offset() + Bth::LEN + usize::from(self.bth().pad_count())
                    <= self.icrc_offset()
        })
    }

    fn bth_offset(&self) -> usize {
        Lrh::LEN + if self.lrh().next_header() == NextHeader::GRH { Grh::LEN } else { 0 }
    }

    fn icrc_offset(&self) -> usize {
        self.bytes.len() - ICRC_LEN - VCRC_LEN
    }

    /// All its bytes.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The local route header.
    pub fn lrh(&self) -> Lrh {
        Lrh::from_prefix(&self.bytes).expect("no packet is made without one")
    }

    /// The global route header, if it has one.
    pub fn grh(&self) -> Option<Grh> {
        Grh::from_prefix(self.bytes.get(Lrh::LEN..self.bth_offset())?)
    }

    /// The base transport header.
    pub fn bth(&self) -> Bth {
        self.bytes.get(self.bth_offset()..).and_then(Bth::from_prefix).unwrap_or_default()
    }

    /// The extended headers and the payload, without padding.
    pub(crate) fn body(&self) -> &[u8] {
        let end = self.icrc_offset() - usize::from(self.bth().pad_count());
        self.bytes.get(self.bth_offset() + Bth::LEN..end).unwrap_or_default()
    }

    /// The datagram header, if it is a datagram.
    pub fn deth(&self) -> Option<Deth> {
        let opcodes = [Opcode::UD_SEND_ONLY, Opcode::UD_SEND_ONLY_WITH_IMMEDIATE];
        opcodes.contains(&self.bth().opcode()).then(|| Deth::from_prefix(self.body()))?
    }

    /// The MAD, if it is a datagram of that size for QP0 or QP1.
    #[inline]
    pub fn mad(&self) -> Option<Mad> {
        const LEN: usize = Bth::LEN + Deth::LEN + Mad::LEN + ICRC_LEN + VCRC_LEN;
        let transport: &[u8; LEN] = self.bytes.get(self.bth_offset()..)?.try_into().ok()?;
        let bth = Bth::from_prefix(transport)?;
        let is_mad = bth.opcode() == Opcode::UD_SEND_ONLY
            && matches!(bth.destination_qp(), Qpn::SMI | Qpn::GSI)
            && bth.pad_count() == 0;
        if is_mad { Mad::from_prefix(&transport[Bth::LEN + Deth::LEN..]) } else { None }
    }

    pub(crate) fn is_management(&self) -> bool {
        self.lrh().virtual_lane() == Lrh::MANAGEMENT_LANE
    }

    /// Changes the LRH of a whole packet, as a port or a switch may.
    #[inline]
    pub(crate) fn edit_lrh(&mut self, edit: impl FnOnce(&mut Lrh) -> &mut Lrh) {
        let mut lrh = self.lrh();
        self.bytes[..Lrh::LEN].copy_from_slice(edit(&mut lrh).as_bytes());
        self.has_crcs = false;
    }

    /// Replaces what [`Self::mad`] gave.
    #[inline]
    pub(crate) fn replace_mad(&mut self, mad: &Mad) {
        let start = self.bth_offset() + Bth::LEN + Deth::LEN;
        self.bytes[start..start + Mad::LEN].copy_from_slice(mad.as_bytes());
        self.has_crcs = false;
    }

    /// Flips one bit, chosen by `random`, after the CRCs have been computed.
    pub(crate) fn corrupt(&mut self, random: u64) {
        self.seal();
        let bit = (random % (self.bytes.len() as u64 * 8)) as usize;
        self.bytes[bit / 8] ^= 1 << (bit % 8);
    }
}
