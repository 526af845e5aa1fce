//! The base transport header, and the extended ones that its opcode calls for.

use mad_core::verbs::RemoteAddress;
use mad_core::wire::{Bth, Deth, Opcode, PKey, QKey, Qpn};

use super::opcode::*;
use super::{Error, put, take};

const DETH: u8 = 1;
const RETH: u8 = 1 << 1;
const ATOMIC_ETH: u8 = 1 << 2;
const AETH: u8 = 1 << 3;
const ATOMIC_ACK_ETH: u8 = 1 << 4;
const IMMEDIATE: u8 = 1 << 5;
const NO_PAYLOAD: u8 = 1 << 6;

/// The extended headers of an opcode, and their length. An unknown one has none.
#[cfg_attr(target_pointer_width = "64", inline)]
#[cfg_attr(not(target_pointer_width = "64"), inline(never))]
const fn layout(opcode: Opcode) -> (u8, usize) {
    match (opcode.get() & TRANSPORT, opcode.get() & !TRANSPORT) {
        (UD, SEND_ONLY) => (DETH, 8),
        (UD, SEND_ONLY_WITH_IMMEDIATE) => (DETH | IMMEDIATE, 12),
        (RC | UC, SEND_LAST_WITH_IMMEDIATE | SEND_ONLY_WITH_IMMEDIATE) => (IMMEDIATE, 4),
        (RC | UC, WRITE_FIRST | WRITE_ONLY) => (RETH, 16),
        (RC | UC, WRITE_LAST_WITH_IMMEDIATE) => (IMMEDIATE, 4),
        (RC | UC, WRITE_ONLY_WITH_IMMEDIATE) => (RETH | IMMEDIATE, 20),
        (RC, READ_REQUEST) => (RETH | NO_PAYLOAD, 16),
        (RC, READ_RESPONSE_FIRST | READ_RESPONSE_LAST | READ_RESPONSE_ONLY) => (AETH, 4),
        (RC, ACKNOWLEDGE) => (AETH | NO_PAYLOAD, 4),
        (RC, ATOMIC_ACKNOWLEDGE) => (AETH | ATOMIC_ACK_ETH | NO_PAYLOAD, 12),
        (RC, COMPARE_SWAP | FETCH_ADD) => (ATOMIC_ETH | NO_PAYLOAD, 28),
        _ => (0, 0),
    }
}

/// A packet's transport headers. Only the fields that the BTH's opcode calls for are read or written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Headers {
    /// The base transport header. Its pad count is set when it is written.
    pub bth: Bth,
    /// A datagram's Q_Key and source.
    pub deth: Deth,
    /// The memory that a write, a read or an atomic names.
    pub remote: RemoteAddress,
    /// The bytes of a whole write or read.
    pub dma_len: u32,
    /// What an atomic adds or swaps in, or in its acknowledgement what was there.
    pub operand: u64,
    /// What a compare and swap expects.
    pub compare: u64,
    /// What an acknowledgement says.
    pub syndrome: u8,
    /// The messages that an acknowledgement's sender has completed, 24 bits.
    pub msn: u32,
    /// The immediate data.
    pub immediate: u32,
}

impl Headers {
    /// Headers with this [opcode](super::opcode), and zeros in every other field.
    #[inline]
    pub fn new(opcode: u8) -> Self {
        Self {
            bth: *Bth::default().set_opcode(Opcode::new(opcode)),
            deth: Deth::default(),
            remote: RemoteAddress::new(0, 0),
            dma_len: 0,
            operand: 0,
            compare: 0,
            syndrome: 0,
            msn: 0,
            immediate: 0,
        }
    }

    /// Those of a datagram, such as a MAD, from one queue pair to another.
    #[inline]
    pub fn datagram(source: Qpn, destination: Qpn, pkey: PKey, qkey: QKey) -> Self {
        let mut headers = Self::new(UD | SEND_ONLY);
        headers.bth.set_pkey(pkey).set_destination_qp(destination);
        headers.deth.set_qkey(qkey).set_source_qp(source);
        headers
    }

    /// The headers and the payload in the bytes from a BTH through the padding.
    ///
    /// # Errors
    ///
    /// The bytes do not hold what the opcode calls for, or the transport version is not 0.
    #[inline]
    pub fn parse(bytes: &[u8]) -> Result<(Self, &[u8]), Error> {
        let bth = Bth::from_prefix(bytes).ok_or(Error::Short)?;
        let (parts, len) = layout(bth.opcode());
        let end = bytes.len().saturating_sub(bth.pad_count().into());
        let payload = bytes.get(Bth::LEN + len..end).ok_or(Error::Short)?;
        if bth.version() != 0 {
            return Err(Error::Unsupported);
        }
        if parts & NO_PAYLOAD != 0 && !payload.is_empty() {
            return Err(Error::Length);
        }
        let mut headers = Self { bth, ..Self::new(0) };
        let rest = &mut bytes.get(Bth::LEN..).unwrap_or_default();
        if parts & DETH != 0 {
            headers.deth = Deth::from_prefix(&take::<8>(rest)).unwrap_or_default();
        }
        if parts & (RETH | ATOMIC_ETH) != 0 {
            let address = u64::from_be_bytes(take(rest));
            headers.remote = RemoteAddress::new(address, u32::from_be_bytes(take(rest)));
        }
        if parts & RETH != 0 {
            headers.dma_len = u32::from_be_bytes(take(rest));
        }
        if parts & AETH != 0 {
            let aeth = u32::from_be_bytes(take(rest));
            (headers.syndrome, headers.msn) = ((aeth >> 24) as u8, aeth & 0xff_ffff);
        }
        if parts & (ATOMIC_ETH | ATOMIC_ACK_ETH) != 0 {
            headers.operand = u64::from_be_bytes(take(rest));
        }
        if parts & ATOMIC_ETH != 0 {
            headers.compare = u64::from_be_bytes(take(rest));
        }
        if parts & IMMEDIATE != 0 {
            headers.immediate = u32::from_be_bytes(take(rest));
        }
        Ok((headers, payload))
    }

    /// The immediate data, if the opcode has any.
    #[inline]
    pub fn carried_immediate(&self) -> Option<u32> {
        (layout(self.bth.opcode()).0 & IMMEDIATE != 0).then_some(self.immediate)
    }

    /// The bytes that they take with a payload and its padding.
    #[inline]
    pub fn len_with(&self, payload_len: usize) -> usize {
        payload_len.saturating_add(Bth::LEN + layout(self.bth.opcode()).1 + 3) & !3
    }

    /// Writes them and the padding into [`len_with`](Self::len_with) bytes, and gives the place of
    /// the payload.
    ///
    /// # Errors
    ///
    /// There are fewer bytes.
    #[inline]
    pub fn write<'a>(
        &self,
        mut into: &'a mut [u8],
        payload_len: usize,
    ) -> Result<&'a mut [u8], Error> {
        let (parts, pad) = (layout(self.bth.opcode()).0, payload_len.wrapping_neg() % 4);
        into = into.get_mut(..self.len_with(payload_len)).ok_or(Error::Short)?;
        if let Some(last) = into.last_chunk_mut() {
            *last = [0; 4];
        }
        let rest = &mut into;
        put(rest, { self.bth }.set_pad_count(pad as u8).as_bytes());
        if parts & DETH != 0 {
            put(rest, self.deth.as_bytes());
        }
        if parts & (RETH | ATOMIC_ETH) != 0 {
            put(rest, &self.remote.address().to_be_bytes());
            put(rest, &self.remote.key().to_be_bytes());
        }
        if parts & RETH != 0 {
            put(rest, &self.dma_len.to_be_bytes());
        }
        if parts & AETH != 0 {
            put(rest, &(u32::from(self.syndrome) << 24 | self.msn & 0xff_ffff).to_be_bytes());
        }
        if parts & (ATOMIC_ETH | ATOMIC_ACK_ETH) != 0 {
            put(rest, &self.operand.to_be_bytes());
        }
        if parts & ATOMIC_ETH != 0 {
            put(rest, &self.compare.to_be_bytes());
        }
        if parts & IMMEDIATE != 0 {
            put(rest, &self.immediate.to_be_bytes());
        }
        into.get_mut(..payload_len).ok_or(Error::Short)
    }
}
