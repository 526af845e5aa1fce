//! InfiniBand's frame: the LRH, perhaps a GRH, and the two CRCs, which are stored low byte first.

use core::ops::Range;

use mad_core::Route;
use mad_core::wire::{Bth, Deth, Grh, Lid, Lrh, Mad, NextHeader, Opcode, Qpn};
use zerocopy::FromBytes;

use super::crc::vcrc;
use super::{Crc32, Error, Headers, SoftCrc, copy};

const ICRC_LEN: usize = 4;
const VCRC_LEN: usize = 2;
const CRCS_LEN: usize = ICRC_LEN + VCRC_LEN;
const MAD_OFFSET: usize = Bth::LEN + Deth::LEN;

/// The longest packet of RC, UC or UD: a global write of 4,096 bytes with immediate data.
pub const MAX_LEN: usize = Lrh::LEN + Grh::LEN + Bth::LEN + 20 + 4096 + CRCS_LEN;

/// The length of a packet on this route that has so many bytes from its BTH through its padding.
#[inline]
pub fn frame_len(route: &Route, transport_len: usize) -> usize {
    transport_len.saturating_add(Lrh::LEN + route.global().map_or(0, |_| Grh::LEN) + CRCS_LEN)
}

/// One packet, from its LRH through its VCRC, in a slice or a vector.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packet<B>(B);

impl<B: AsRef<[u8]>> Packet<B> {
    /// The packet in these bytes, whose CRCs are yet to be [checked](Self::check_crcs).
    ///
    /// # Errors
    ///
    /// They are not as many as the LRH says, or do not hold the headers that it promises.
    #[inline]
    pub fn parse(bytes: B) -> Result<Self, Error> {
        let packet = Self(bytes);
        packet.check_form().map(|()| packet)
    }

    fn check_form(&self) -> Result<(), Error> {
        let lrh = Lrh::from_prefix(self.as_bytes()).ok_or(Error::Short)?;
        if !matches!(lrh.next_header(), NextHeader::BTH | NextHeader::GRH) {
            return Err(Error::Unsupported);
        }
        if usize::from(lrh.packet_words()) * 4 + VCRC_LEN != self.as_bytes().len() {
            return Err(Error::Length);
        }
        let is_whole = self.transport().len() >= Bth::LEN + usize::from(self.bth().pad_count());
        if is_whole { Ok(()) } else { Err(Error::Short) }
    }

    /// All its bytes.
    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        self.0.as_ref()
    }

    /// The local route header.
    #[inline]
    pub fn lrh(&self) -> Lrh {
        Lrh::from_prefix(self.as_bytes()).unwrap_or_default()
    }

    /// The global route header, if it has one.
    #[inline]
    pub fn grh(&self) -> Option<Grh> {
        Grh::from_prefix(self.as_bytes().get(Lrh::LEN..self.transport_range().start)?)
    }

    /// The base transport header.
    #[inline]
    pub fn bth(&self) -> Bth {
        Bth::from_prefix(self.transport()).unwrap_or_default()
    }

    #[inline]
    fn transport_range(&self) -> Range<usize> {
        let start =
            Lrh::LEN + if self.lrh().next_header() == NextHeader::GRH { Grh::LEN } else { 0 };
        start..self.as_bytes().len().saturating_sub(CRCS_LEN)
    }

    /// The bytes from the BTH through the padding, for [`Headers::parse`].
    #[inline]
    pub fn transport(&self) -> &[u8] {
        self.as_bytes().get(self.transport_range()).unwrap_or_default()
    }

    /// The MAD, if it is a datagram of that size for QP0 or QP1.
    #[inline]
    pub fn mad(&self) -> Option<&Mad> {
        let transport = Some(self.transport()).filter(|transport| holds_mad(transport))?;
        Mad::ref_from_bytes(transport.get(MAD_OFFSET..)?).ok()
    }

    /// Gives its buffer back.
    #[inline]
    pub fn into_inner(self) -> B {
        self.0
    }

    /// The CRC over what no switch or router changes. The fields that they may change count as
    /// ones.
    fn icrc(&self, crc: &mut dyn Crc32) -> u32 {
        let (bytes, Range { start, end }) = (self.as_bytes(), self.transport_range());
        let mut head = [0; Lrh::LEN + Grh::LEN + Bth::LEN];
        copy(&mut head, bytes);
        let len = if start == Lrh::LEN {
            head[0] |= 0xf0;
            head[Lrh::LEN + 4] = 0xff;
            Lrh::LEN + Bth::LEN
        } else {
            // The GRH's traffic class, flow label and hop limit.
            let version = head[Lrh::LEN];
            head[..Lrh::LEN + 4].fill(0xff);
            (head[Lrh::LEN], head[Lrh::LEN + 7]) = (version | 0x0f, 0xff);
            head[Lrh::LEN + Grh::LEN + 4] = 0xff;
            head.len()
        };
        crc.checksum(head.get(..len).unwrap_or_default(), bytes.get(len..end).unwrap_or_default())
    }

    /// `Ok` if both CRCs are those of its bytes.
    ///
    /// # Errors
    ///
    /// The first that is not, or as [`parse`](Self::parse) if its bytes have been changed.
    pub fn check_crcs(&self, crc: &mut dyn Crc32) -> Result<(), Error> {
        let (covered, variant) = self.as_bytes().split_last_chunk().ok_or(Error::Short)?;
        if *variant != vcrc(covered).to_le_bytes() {
            return Err(Error::Vcrc);
        }
        self.check_form()?;
        let is_right = covered.last_chunk() == Some(&self.icrc(crc).to_le_bytes());
        if is_right { Ok(()) } else { Err(Error::Icrc) }
    }
}

impl<B: AsRef<[u8]> + AsMut<[u8]>> Packet<B> {
    /// Writes an LRH and perhaps a GRH into exactly [`frame_len`] bytes. The
    /// [transport's bytes](Self::transport_mut) and the [CRCs](Self::seal) are left to write.
    #[inline]
    pub fn frame(mut bytes: B, source: Lid, route: &Route, lane: u8) -> Self {
        let (into, mut lrh) = (bytes.as_mut(), Lrh::default());
        let len = into.len().saturating_sub(VCRC_LEN);
        lrh.set_virtual_lane(lane)
            .set_service_level(route.service_level())
            .set_next_header(route.global().map_or(NextHeader::BTH, |_| NextHeader::GRH))
            .set_destination(route.lid())
            .set_packet_words((len / 4) as u16)
            .set_source(source);
        if let Some((global, into)) = route.global().zip(into.get_mut(Lrh::LEN..)) {
            copy(into, global.header(len.saturating_sub(Lrh::LEN + Grh::LEN) as u16).as_bytes());
        }
        let mut packet = Self(bytes);
        packet.set_lrh(lrh);
        packet
    }

    /// All its bytes, to change.
    #[inline]
    pub fn as_bytes_mut(&mut self) -> &mut [u8] {
        self.0.as_mut()
    }

    /// Replaces the local route header.
    #[inline]
    pub fn set_lrh(&mut self, lrh: Lrh) {
        put(self.as_bytes_mut(), lrh.as_bytes());
    }

    /// The bytes from the BTH through the padding, for [`Headers::write`].
    #[inline]
    pub fn transport_mut(&mut self) -> &mut [u8] {
        let range = self.transport_range();
        self.as_bytes_mut().get_mut(range).unwrap_or_default()
    }

    /// The [MAD](Self::mad), to change in place.
    #[inline]
    pub fn mad_mut(&mut self) -> Option<&mut Mad> {
        let transport = Some(self.transport_mut()).filter(|transport| holds_mad(transport))?;
        Mad::mut_from_bytes(transport.get_mut(MAD_OFFSET..)?).ok()
    }

    /// Computes both CRCs.
    pub fn seal(&mut self, crc: &mut dyn Crc32) {
        let icrc = self.icrc(crc);
        if let Some((covered, variant)) = self.as_bytes_mut().split_last_chunk_mut()
            && let Some(invariant) = covered.last_chunk_mut()
        {
            *invariant = icrc.to_le_bytes();
            *variant = vcrc(covered).to_le_bytes();
        }
    }
}

#[inline(always)]
fn holds_mad(transport: &[u8]) -> bool {
    Bth::from_prefix(transport).is_some_and(|bth| {
        transport.len() == MAD_OFFSET + Mad::LEN
            && bth.opcode() == Opcode::UD_SEND_ONLY
            && matches!(bth.destination_qp(), Qpn::SMI | Qpn::GSI)
            && bth.pad_count() == 0
    })
}

#[inline(always)]
fn put(into: &mut [u8], bytes: &[u8]) {
    if let Some(place) = into.get_mut(..bytes.len()) {
        copy(place, bytes);
    }
}

impl<'a> Packet<&'a mut [u8]> {
    /// Builds a whole packet at the start of a buffer: on lane 15 if it is for QP0, and else on 0.
    ///
    /// # Errors
    ///
    /// The buffer is too short, or the packet would be longer than [`MAX_LEN`].
    pub fn build(
        buffer: &'a mut [u8],
        source: Lid,
        route: &Route,
        headers: &Headers,
        payload: &[u8],
    ) -> Result<Self, Error> {
        let len = frame_len(route, headers.len_with(payload.len()));
        if len > MAX_LEN {
            return Err(Error::Length);
        }
        let lane = if headers.bth.destination_qp() == Qpn::SMI { Lrh::MANAGEMENT_LANE } else { 0 };
        let mut packet =
            Self::frame(buffer.get_mut(..len).ok_or(Error::Short)?, source, route, lane);
        copy(headers.write(packet.transport_mut(), payload.len())?, payload);
        packet.seal(&mut SoftCrc);
        Ok(packet)
    }
}
