//! Packets as they are on a link.

mod describe;
mod trail;

use std::cell::RefCell;

use hca_soft::packet::{self, Headers, SoftCrc, frame_len};
use hca_soft::transport::Fill;
use mad_core::Route;
use mad_core::driver::CompletionStatus;
use mad_core::wire::{Bth, Deth, Grh, Lid, Lrh, Mad, Opcode};

const VCRC_LEN: usize = 2;
const CRCS_LEN: usize = 6;
/// More than a port has in flight (policy).
const MOST_SPARE: usize = 256;

thread_local! {
    /// The buffers of MADs that have been received. A burst overflows the allocator's own cache.
    static SPARE: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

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
#[derive(Clone, Debug)]
pub struct Packet {
    frame: packet::Packet<Vec<u8>>,
    /// A copy of the frame's, as each hop reads it many times.
    lrh: Lrh,
    /// CRCs are computed only for packets that someone looks at or damages. Until then their
    /// place holds zeros, and the packet counts as undamaged.
    has_crcs: bool,
    /// The switches that have passed it on.
    hops: u8,
    visited: Option<trail::Visited>,
}

impl Packet {
    /// The packet with these bytes; `None` if they do not hold the headers that the LRH promises.
    pub fn from_bytes(bytes: impl Into<Vec<u8>>) -> Option<Self> {
        Some(Self { has_crcs: true, ..Self::unsealed(packet::Packet::parse(bytes.into()).ok()?) })
    }

    /// The packet that software has laid out from its LRH through the place of its ICRC.
    pub(crate) fn from_frame(mut bytes: Vec<u8>) -> Option<Self> {
        bytes.extend([0; VCRC_LEN]);
        Some(Self { has_crcs: false, ..Self::from_bytes(bytes)? })
    }

    /// Puts headers around the `parts` of a payload, on virtual lane 0.
    pub(crate) fn assemble(source: Lid, route: &Route, mut bth: Bth, parts: &[&[u8]]) -> Self {
        let unpadded: usize = parts.iter().map(|part| part.len()).sum();
        let len = frame_len(route, Bth::LEN + unpadded.next_multiple_of(4));
        let mut frame = packet::Packet::frame(vec![0; len], source, route, 0);
        let mut rest = frame.transport_mut();
        bth.set_pad_count((unpadded.wrapping_neg() % 4) as u8);
        for part in [bth.as_bytes()].iter().chain(parts) {
            rest.split_off_mut(..part.len()).expect("it has room").copy_from_slice(part);
        }
        Self::unsealed(frame)
    }

    /// Puts headers around a payload of `len` bytes, which `fill` writes.
    #[inline]
    pub(crate) fn build(
        (source, route, lane): (Lid, &Route, u8),
        headers: &Headers,
        len: usize,
        fill: &mut Fill<'_>,
    ) -> Result<Self, CompletionStatus> {
        let bytes = vec![0; frame_len(route, headers.len_with(len))];
        let mut frame = packet::Packet::frame(bytes, source, route, lane);
        fill(headers.write(frame.transport_mut(), len).expect("it has room"))?;
        Ok(Self::unsealed(frame))
    }

    /// [`build`](Self::build) for a MAD, in a spare buffer if there is one.
    #[inline(always)]
    pub(crate) fn of_mad(
        (source, route, lane): (Lid, &Route, u8),
        headers: &Headers,
        mad: &[u8; Mad::LEN],
    ) -> Self {
        let mut bytes = SPARE.with_borrow_mut(Vec::pop).unwrap_or_default();
        bytes.resize(frame_len(route, Bth::LEN + Deth::LEN + Mad::LEN), 0);
        *bytes.last_chunk_mut().expect("it has room") = [0; CRCS_LEN];
        let mut frame = packet::Packet::frame(bytes, source, route, lane);
        headers.write(frame.transport_mut(), Mad::LEN).expect("it has room").copy_from_slice(mad);
        Self::unsealed(frame)
    }

    /// Drops a MAD's packet, and keeps its buffer for another.
    #[inline]
    pub(crate) fn recycle(self) {
        SPARE.with_borrow_mut(|spare| {
            if spare.len() < MOST_SPARE {
                spare.push(self.frame.into_inner());
            }
        });
    }

    fn unsealed(frame: packet::Packet<Vec<u8>>) -> Self {
        Self { lrh: frame.lrh(), frame, has_crcs: false, hops: 0, visited: None }
    }

    pub(crate) fn frame(&self) -> &packet::Packet<Vec<u8>> {
        &self.frame
    }

    /// All its bytes.
    pub fn as_bytes(&self) -> &[u8] {
        self.frame.as_bytes()
    }

    /// The local route header.
    pub fn lrh(&self) -> Lrh {
        self.lrh
    }

    /// The global route header, if it has one.
    pub fn grh(&self) -> Option<Grh> {
        self.frame.grh()
    }

    /// The base transport header.
    pub fn bth(&self) -> Bth {
        self.frame.bth()
    }

    /// The extended headers and the payload, without padding.
    pub(crate) fn body(&self) -> &[u8] {
        let transport = self.frame.transport();
        let end = transport.len().saturating_sub(self.bth().pad_count().into());
        transport.get(Bth::LEN..end).unwrap_or_default()
    }

    /// The datagram header, if it is a datagram.
    pub fn deth(&self) -> Option<Deth> {
        let opcodes = [Opcode::UD_SEND_ONLY, Opcode::UD_SEND_ONLY_WITH_IMMEDIATE];
        opcodes.contains(&self.bth().opcode()).then(|| Deth::from_prefix(self.body()))?
    }

    /// The MAD, if it is a datagram of that size for QP0 or QP1.
    #[inline]
    pub fn mad(&self) -> Option<Mad> {
        self.frame.mad().copied()
    }

    /// Whether both CRCs are those of its bytes.
    pub fn has_valid_crcs(&self) -> bool {
        self.frame.check_crcs(&mut SoftCrc).is_ok()
    }

    /// Whether a port accepts it.
    #[inline]
    pub(crate) fn is_whole(&self) -> bool {
        !self.has_crcs || self.has_valid_crcs()
    }

    /// Computes the CRCs, unless it has them.
    pub(crate) fn seal(&mut self) {
        if !std::mem::replace(&mut self.has_crcs, true) {
            self.frame.seal(&mut SoftCrc);
        }
    }

    pub(crate) fn is_management(&self) -> bool {
        self.lrh().virtual_lane() == Lrh::MANAGEMENT_LANE
    }

    /// Changes the LRH of a whole packet, as a port or a switch may.
    #[inline]
    pub(crate) fn edit_lrh(&mut self, edit: impl FnOnce(&mut Lrh) -> &mut Lrh) {
        self.frame.set_lrh(*edit(&mut self.lrh));
        self.has_crcs = false;
    }

    /// What [`Self::mad`] gives, for a switch to change.
    #[inline]
    pub(crate) fn mad_mut(&mut self) -> Option<&mut Mad> {
        self.has_crcs = false;
        self.frame.mad_mut()
    }

    /// Flips one bit, chosen by `random`, after the CRCs have been computed.
    pub(crate) fn corrupt(&mut self, random: u64) {
        self.seal();
        let bytes = self.frame.as_bytes_mut();
        let bit = (random % (bytes.len() as u64 * 8)) as usize;
        bytes[bit / 8] ^= 1 << (bit % 8);
        self.lrh = self.frame.lrh();
    }
}
