//! The counters of the performance class, and where its attributes keep them.

use std::fmt;
use std::str::FromStr;

use mad_core::driver::PortCounter;
use mad_core::wire::AttributeId;

/// One of a port's performance counters. It prints and parses as perfquery spells it.
///
/// ```
/// use hca_sim::PmaCounter;
///
/// assert_eq!("PortVLXmitWait3".parse(), Ok(PmaCounter::VlTransmitWait(3)));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum PmaCounter {
    /// One of PortCounters and PortCountersExtended.
    Port(PortCounter),
    /// Packets that arrived damaged.
    LocalPhysicalErrors,
    /// Packets that arrived malformed.
    MalformedPackets,
    /// Packets that found no buffer.
    BufferOverruns,
    /// Packets for which the switch had no route.
    DlidMappingErrors,
    /// Packets whose service level has no lane on their way out.
    VlMappingErrors,
    /// Packets that were routed to the port by which they came.
    LoopingErrors,
    /// Packets not sent because the port was not Active.
    InactiveDiscards,
    /// Packets not sent because they were longer than the link's MTU.
    NeighborMtuDiscards,
    /// Packets not sent because they had lived too long.
    SwitchLifetimeDiscards,
    /// Packets that waited too long at the head of their queue.
    HeadOfQueueDiscards,
    /// Packets received, of any opcode.
    OpReceivePackets,
    /// Their 4-byte words.
    OpReceiveData,
    /// Flow control packets sent.
    TransmitFlowPackets,
    /// Flow control packets received.
    ReceiveFlowPackets,
    /// Packets received on a virtual lane.
    VlPackets(u8),
    /// Their 4-byte words.
    VlData(u8),
    /// Times that a lane's flow control updates stayed away.
    VlFlowControlErrors(u8),
    /// Ticks in which a lane had data but could not send.
    VlTransmitWait(u8),
    /// 4-byte words sent on a service level.
    SlTransmitData(u8),
    /// 4-byte words received on a service level.
    SlReceiveData(u8),
}

/// A name that no counter has. It prints with those that there are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "the counters are {}and those of perfquery's -E, -D, -X, -S and its options for opcodes, \
     flow control and lanes",
    // LLVM unrolls a `join` of so many constants, and then takes minutes to optimize it.
    PortCounter::ALL.iter().flat_map(|counter| [counter.name(), ", "]).collect::<String>()
)]
#[non_exhaustive]
pub struct UnknownCounter;

impl From<PortCounter> for PmaCounter {
    fn from(counter: PortCounter) -> Self {
        Self::Port(counter)
    }
}

impl fmt::Display for PmaCounter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match *self {
            Self::Port(counter) => counter.name(),
            Self::LocalPhysicalErrors => "PortLocalPhysicalErrors",
            Self::MalformedPackets => "PortMalformedPktErrors",
            Self::BufferOverruns => "PortBufferOverrunErrors",
            Self::DlidMappingErrors => "PortDLIDMappingErrors",
            Self::VlMappingErrors => "PortVLMappingErrors",
            Self::LoopingErrors => "PortLoopingErrors",
            Self::InactiveDiscards => "PortInactiveDiscards",
            Self::NeighborMtuDiscards => "PortNeighborMTUDiscards",
            Self::SwitchLifetimeDiscards => "PortSwLifetimeLimitDiscards",
            Self::HeadOfQueueDiscards => "PortSwHOQLifetimeLimitDiscards",
            Self::OpReceivePackets => "PortOpRcvPkts",
            Self::OpReceiveData => "PortOpRcvData",
            Self::TransmitFlowPackets => "PortXmitFlowPkts",
            Self::ReceiveFlowPackets => "PortRcvFlowPkts",
            Self::VlPackets(lane) => return write!(f, "PortVLOpPackets{lane}"),
            Self::VlData(lane) => return write!(f, "PortVLOpData{lane}"),
            Self::VlFlowControlErrors(lane) => {
                return write!(f, "PortVLXmitFlowCtlUpdateErrors{lane}");
            }
            Self::VlTransmitWait(lane) => return write!(f, "PortVLXmitWait{lane}"),
            Self::SlTransmitData(level) => return write!(f, "XmtDataSL{level}"),
            Self::SlReceiveData(level) => return write!(f, "RcvDataSL{level}"),
        })
    }
}

impl FromStr for PmaCounter {
    type Err = UnknownCounter;

    fn from_str(name: &str) -> Result<Self, UnknownCounter> {
        let basic = PortCounter::ALL.iter().find(|it| it.name().eq_ignore_ascii_case(name));
        let detail = || {
            let all = DETAILS.into_iter().filter_map(fields).flatten();
            all.map(|field| field.counter).find(|it| it.to_string().eq_ignore_ascii_case(name))
        };
        basic.map(|&counter| counter.into()).or_else(detail).ok_or(UnknownCounter)
    }
}

pub(crate) const RECEIVE_ERROR_DETAILS: AttributeId = AttributeId::new(0x15);
pub(crate) const TRANSMIT_DISCARD_DETAILS: AttributeId = AttributeId::new(0x16);
const OP_RECEIVE_COUNTERS: AttributeId = AttributeId::new(0x17);
const FLOW_CONTROL_COUNTERS: AttributeId = AttributeId::new(0x18);
const VL_PACKETS: AttributeId = AttributeId::new(0x19);
const VL_DATA: AttributeId = AttributeId::new(0x1a);
const VL_FLOW_CONTROL_ERRORS: AttributeId = AttributeId::new(0x1b);
const VL_TRANSMIT_WAIT: AttributeId = AttributeId::new(0x1c);
const SL_TRANSMIT_DATA: AttributeId = AttributeId::new(0x36);
const SL_RECEIVE_DATA: AttributeId = AttributeId::new(0x37);
const DETAILS: [AttributeId; 10] = [
    RECEIVE_ERROR_DETAILS,
    TRANSMIT_DISCARD_DETAILS,
    OP_RECEIVE_COUNTERS,
    FLOW_CONTROL_COUNTERS,
    VL_PACKETS,
    VL_DATA,
    VL_FLOW_CONTROL_ERRORS,
    VL_TRANSMIT_WAIT,
    SL_TRANSMIT_DATA,
    SL_RECEIVE_DATA,
];

/// The bit of the PMA's CapabilityMask2 for the error counters of PortCountersExtended.
pub(crate) const EXTENDED_ERRORS: u32 = 1 << 1;

/// A counter's place in an attribute.
#[derive(Clone, Copy)]
pub(crate) struct Field {
    pub(crate) counter: PmaCounter,
    /// Its bit in CounterSelect, or from 16 in CounterSelect2.
    pub(crate) select: usize,
    offset: usize,
    bits: usize,
}

impl Field {
    pub(crate) fn read(&self, attribute: &[u8]) -> u64 {
        let bits =
            (self.offset..self.offset + self.bits).map(|at| attribute[at / 8] >> (7 - at % 8) & 1);
        bits.fold(0, |value, bit| value << 1 | u64::from(bit))
    }

    /// A counter stops at all ones.
    pub(crate) fn write(&self, attribute: &mut [u8], value: u64) {
        let value = value.min(u64::MAX >> (64 - self.bits));
        for (bit, place) in (self.offset..self.offset + self.bits).rev().enumerate() {
            let mask = 0x80 >> (place % 8);
            attribute[place / 8] &= !mask;
            attribute[place / 8] |= if value >> bit & 1 != 0 { mask } else { 0 };
        }
    }
}

/// Counters of one width, side by side.
fn row(
    (offset, bits, select): (usize, usize, usize),
    counters: impl IntoIterator<Item = impl Into<PmaCounter>>,
) -> Vec<Field> {
    let field = |(index, counter)| Field {
        counter,
        select: select + index,
        offset: offset + index * bits,
        bits,
    };
    counters.into_iter().map(Into::into).enumerate().map(field).collect()
}

/// The counters of an attribute; `None` if it is not one of counters.
pub(crate) fn fields(attribute: AttributeId) -> Option<Vec<Field>> {
    use PmaCounter::*;
    let of = |bits, counters: &[PmaCounter]| row((32, bits, 0), counters.iter().copied());
    let each = |bits, counter: fn(u8) -> PmaCounter| row((32, bits, 0), (0..16).map(counter));
    // `PortCounter` has the order of PortCounters, and then the counts by destination.
    let all = |range: std::ops::Range<usize>| PortCounter::ALL[range].iter().copied();
    Some(match attribute {
        AttributeId::PORT_COUNTERS => {
            let rows = [
                (32, 16, 0..1),
                (48, 8, 1..3),
                (64, 16, 3..7),
                (128, 8, 7..9),
                (152, 4, 9..11),
                (176, 16, 11..12),
                (192, 32, 12..17),
            ];
            rows.map(|(offset, bits, range)| row((offset, bits, range.start), all(range))).concat()
        }
        AttributeId::PORT_COUNTERS_EXTENDED => {
            let traffic = row((64, 64, 0), all(12..16).chain(all(17..21)));
            [traffic, row((576, 64, 16), all(0..12).chain(all(16..17)))].concat()
        }
        RECEIVE_ERROR_DETAILS => of(
            16,
            &[
                LocalPhysicalErrors,
                MalformedPackets,
                BufferOverruns,
                DlidMappingErrors,
                VlMappingErrors,
                LoopingErrors,
            ],
        ),
        TRANSMIT_DISCARD_DETAILS => of(
            16,
            &[InactiveDiscards, NeighborMtuDiscards, SwitchLifetimeDiscards, HeadOfQueueDiscards],
        ),
        OP_RECEIVE_COUNTERS => of(32, &[OpReceivePackets, OpReceiveData]),
        FLOW_CONTROL_COUNTERS => of(32, &[TransmitFlowPackets, ReceiveFlowPackets]),
        VL_PACKETS => each(16, VlPackets),
        VL_DATA => each(32, VlData),
        VL_FLOW_CONTROL_ERRORS => each(2, VlFlowControlErrors),
        VL_TRANSMIT_WAIT => each(16, VlTransmitWait),
        SL_TRANSMIT_DATA => each(32, SlTransmitData),
        SL_RECEIVE_DATA => each(32, SlReceiveData),
        _ => return None,
    })
}
