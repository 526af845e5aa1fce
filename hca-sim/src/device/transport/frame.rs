//! The opcodes and extended headers of the connected transports.

use std::time::Duration;

use mad_core::verbs::RemoteAddress;

pub(super) const RC: u8 = 0x00;
pub(super) const UC: u8 = 0x20;
const TRANSPORT_MASK: u8 = 0xe0;

/// A packet sequence number. They wrap at 24 bits, so two are compared by their distance.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Sequence(pub(super) u32);

impl Sequence {
    const MASK: u32 = 0xff_ffff;

    pub(super) fn plus(self, count: u32) -> Self {
        Self(self.0.wrapping_add(count) & Self::MASK)
    }

    pub(super) fn previous(self) -> Self {
        self.plus(Self::MASK)
    }

    /// How far this is after `earlier`, going forwards.
    pub(super) fn since(self, earlier: Self) -> u32 {
        self.0.wrapping_sub(earlier.0) & Self::MASK
    }

    pub(super) fn is_before(self, other: Self) -> bool {
        self.since(other) > Self::MASK / 2
    }
}

/// Where a packet stands in its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Position {
    pub(super) first: bool,
    pub(super) last: bool,
}

impl Position {
    pub(super) fn of(index: u32, count: u32) -> Self {
        Self { first: index == 0, last: index + 1 == count }
    }
}

/// The packets that a message of `len` bytes takes.
pub(super) fn packets_for(len: u64, mtu: usize) -> u32 {
    len.div_ceil(mtu as u64).max(1) as u32
}

/// What an acknowledgement says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Syndrome {
    Ack,
    /// With the code of the time to wait.
    ReceiverNotReady(u8),
    SequenceError,
    InvalidRequest,
    AccessError,
    OperationError,
}

impl Syndrome {
    fn syndrome(self) -> u8 {
        match self {
            // The credit count that says that credits are not in use.
            Self::Ack => 0x1f,
            Self::ReceiverNotReady(timer) => 0x20 | timer,
            Self::SequenceError => 0x60,
            Self::InvalidRequest => 0x61,
            Self::AccessError => 0x62,
            Self::OperationError => 0x63,
        }
    }

    fn from_syndrome(syndrome: u8) -> Option<Self> {
        let naks =
            [Self::SequenceError, Self::InvalidRequest, Self::AccessError, Self::OperationError];
        match syndrome >> 5 {
            0 => Some(Self::Ack),
            1 => Some(Self::ReceiverNotReady(syndrome & 0x1f)),
            _ => naks.into_iter().find(|nak| nak.syndrome() == syndrome),
        }
    }
}

/// The wait that a "receiver not ready" asks for. From code 2 on, every second one doubles.
pub(super) fn rnr_wait(code: u8) -> Duration {
    Duration::from_micros(match code {
        0 => 655_360,
        1 => 10,
        _ if code.is_multiple_of(2) => 10 << (code / 2),
        _ => 15 << (code / 2),
    })
}

/// A packet of a connected transport, without its BTH's other fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Frame<'a> {
    Send {
        position: Position,
        immediate: Option<u32>,
        data: &'a [u8],
    },
    /// The first packet has the target and the length of the whole.
    Write {
        position: Position,
        target: Option<(RemoteAddress, u32)>,
        immediate: Option<u32>,
        data: &'a [u8],
    },
    ReadRequest {
        source: RemoteAddress,
        len: u32,
    },
    /// Without `expected` it is a fetch and add.
    Atomic {
        target: RemoteAddress,
        operand: u64,
        expected: Option<u64>,
    },
    ReadResponse {
        position: Position,
        msn: u32,
        data: &'a [u8],
    },
    Ack {
        syndrome: Syndrome,
        msn: u32,
    },
    AtomicAck {
        msn: u32,
        old: u64,
    },
}

const SEND: u8 = 0x00;
const WRITE: u8 = 0x06;
const READ_REQUEST: u8 = 0x0c;
const READ_RESPONSE: u8 = 0x0d;
const ACK: u8 = 0x11;
const ATOMIC_ACK: u8 = 0x12;
const COMPARE_SWAP: u8 = 0x13;
const FETCH_ADD: u8 = 0x14;

/// The six opcodes of a send or a write, in order: the position, and whether an immediate follows.
const MESSAGE_OPCODES: [(Position, bool); 6] = [
    (Position { first: true, last: false }, false),
    (Position { first: false, last: false }, false),
    (Position { first: false, last: true }, false),
    (Position { first: false, last: true }, true),
    (Position { first: true, last: true }, false),
    (Position { first: true, last: true }, true),
];
const RESPONSE_OPCODES: [Position; 4] = [
    Position { first: true, last: false },
    Position { first: false, last: false },
    Position { first: false, last: true },
    Position { first: true, last: true },
];

fn offset_in<T: PartialEq>(opcodes: &[T], wanted: &T) -> u8 {
    opcodes.iter().position(|candidate| candidate == wanted).unwrap_or_default() as u8
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let (taken, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(*taken)
}

fn take_u32(bytes: &mut &[u8]) -> Option<u32> {
    take(bytes).map(u32::from_be_bytes)
}

fn take_u64(bytes: &mut &[u8]) -> Option<u64> {
    take(bytes).map(u64::from_be_bytes)
}

fn take_address(bytes: &mut &[u8]) -> Option<RemoteAddress> {
    Some(RemoteAddress::new(take_u64(bytes)?, take_u32(bytes)?))
}

impl<'a> Frame<'a> {
    /// The operation's part of the opcode, the extended headers, and the payload.
    pub(super) fn encode(&self) -> (u8, Vec<u8>, &'a [u8]) {
        let address =
            |at: RemoteAddress| [&at.address().to_be_bytes()[..], &at.key().to_be_bytes()].concat();
        let with_len =
            |(at, len): (RemoteAddress, u32)| [address(at), len.to_be_bytes().into()].concat();
        let aeth = |syndrome: Syndrome, msn: u32| {
            (u32::from(syndrome.syndrome()) << 24 | msn & Sequence::MASK).to_be_bytes().to_vec()
        };
        let message =
            |base: u8, position: Position, immediate: Option<u32>, mut headers: Vec<u8>| {
                let immediate = immediate.filter(|_| position.last);
                headers.extend(immediate.iter().flat_map(|value| value.to_be_bytes()));
                (base + offset_in(&MESSAGE_OPCODES, &(position, immediate.is_some())), headers)
            };
        let (opcode, headers) = match *self {
            Self::Send { position, immediate, .. } => {
                message(SEND, position, immediate, Vec::new())
            }
            Self::Write { position, target, immediate, .. } => {
                let headers = target.filter(|_| position.first).map(with_len).unwrap_or_default();
                message(WRITE, position, immediate, headers)
            }
            Self::ReadRequest { source, len } => (READ_REQUEST, with_len((source, len))),
            Self::Atomic { target, operand, expected } => {
                let operands = [operand, expected.unwrap_or(0)].map(u64::to_be_bytes).concat();
                (expected.map_or(FETCH_ADD, |_| COMPARE_SWAP), [address(target), operands].concat())
            }
            Self::ReadResponse { position, msn, .. } => {
                let headers = if position.first || position.last {
                    aeth(Syndrome::Ack, msn)
                } else {
                    Vec::new()
                };
                (READ_RESPONSE + offset_in(&RESPONSE_OPCODES, &position), headers)
            }
            Self::Ack { syndrome, msn } => (ACK, aeth(syndrome, msn)),
            Self::AtomicAck { msn, old } => {
                (ATOMIC_ACK, [aeth(Syndrome::Ack, msn), old.to_be_bytes().into()].concat())
            }
        };
        let data = match *self {
            Self::Send { data, .. }
            | Self::Write { data, .. }
            | Self::ReadResponse { data, .. } => data,
            _ => &[],
        };
        (opcode, headers, data)
    }

    /// `None` if it is of another transport, or is cut short.
    pub(super) fn decode(transport: u8, opcode: u8, mut body: &'a [u8]) -> Option<Self> {
        let operation = opcode & !TRANSPORT_MASK;
        if opcode & TRANSPORT_MASK != transport || (transport == UC && operation >= READ_REQUEST) {
            return None;
        }
        let bytes = &mut body;
        Some(match operation {
            SEND..READ_REQUEST => {
                let (position, has_immediate) = MESSAGE_OPCODES[usize::from(operation % WRITE)];
                let target = match operation >= WRITE && position.first {
                    true => Some((take_address(bytes)?, take_u32(bytes)?)),
                    false => None,
                };
                let immediate = if has_immediate { Some(take_u32(bytes)?) } else { None };
                match operation < WRITE {
                    true => Self::Send { position, immediate, data: body },
                    false => Self::Write { position, target, immediate, data: body },
                }
            }
            READ_REQUEST => {
                Self::ReadRequest { source: take_address(bytes)?, len: take_u32(bytes)? }
            }
            READ_RESPONSE..ACK => {
                let position = RESPONSE_OPCODES[usize::from(operation - READ_RESPONSE)];
                let aeth = if position.first || position.last { take_u32(bytes)? } else { 0 };
                Self::ReadResponse { position, msn: aeth & Sequence::MASK, data: body }
            }
            ACK => {
                let aeth = take_u32(bytes)?;
                Self::Ack {
                    syndrome: Syndrome::from_syndrome((aeth >> 24) as u8)?,
                    msn: aeth & Sequence::MASK,
                }
            }
            ATOMIC_ACK => {
                Self::AtomicAck { msn: take_u32(bytes)? & Sequence::MASK, old: take_u64(bytes)? }
            }
            COMPARE_SWAP | FETCH_ADD => Self::Atomic {
                target: take_address(bytes)?,
                operand: take_u64(bytes)?,
                expected: Some(take_u64(bytes)?).filter(|_| operation == COMPARE_SWAP),
            },
            _ => return None,
        })
    }
}
