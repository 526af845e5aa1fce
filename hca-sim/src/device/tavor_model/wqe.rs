//! The layout of work queue entries.

use std::rc::Rc;

use mad_core::verbs::RemoteAddress;
use mad_core::wire::{QKey, Qpn};

use super::breach::{Breach, Rule};
use super::bytes::{bit, bits, quad, word};
use crate::device::transport::{Action, Destination, Piece, Send, Service, Span};

/// Sizes are in these units, and the first one is the header.
pub(super) const UNIT: usize = 16;
pub(super) const LINK_LEN: usize = 8;

const WRITE: u8 = 0x08;
const WRITE_WITH_IMMEDIATE: u8 = 0x09;
const SEND: u8 = 0x0a;
const SEND_WITH_IMMEDIATE: u8 = 0x0b;
const READ: u8 = 0x10;
const COMPARE_SWAP: u8 = 0x11;
const FETCH_ADD: u8 = 0x12;

/// Bits of the header's third word.
const SOLICITED: u32 = 1;
const SIGNALED: u32 = 3;
const KEEPS_SOURCE: u32 = 16;
const MANAGEMENT_LANE: u32 = 17;

const INLINE: u32 = 31;

/// A WQE's address, size and opcode. They are not in the WQE, but in its doorbell and in the
/// "next" segment of the WQE before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Link {
    pub(super) address: u32,
    /// 0 is no WQE.
    pub(super) size: u8,
    pub(super) opcode: u8,
    pub(super) is_fenced: bool,
    /// The WQE has a doorbell of its own (DBD).
    pub(super) has_doorbell: bool,
}

impl Link {
    /// The link in a WQE's first two words.
    pub(super) fn in_header(header: &[u8]) -> Self {
        let (first, second) = (word(header, 0), word(header, 4));
        Self {
            is_fenced: bit(second, 6),
            has_doorbell: bit(second, 7),
            ..Self::in_send_doorbell([first, second])
        }
    }

    pub(super) fn in_send_doorbell([first, second]: [u32; 2]) -> Self {
        Self {
            address: first & !0x3f,
            size: bits(second, 5, 0) as u8,
            opcode: bits(first, 4, 0) as u8,
            is_fenced: bit(first, 5),
            has_doorbell: true,
        }
    }

    /// As a receive WQE's link has it, where the opcode's place holds a constant 1.
    pub(super) fn in_receive_doorbell(first: u32) -> Self {
        Self::in_send_doorbell([first & !0x3f | 1, first])
    }

    pub(super) fn len(self) -> usize {
        usize::from(self.size) * UNIT
    }

    /// The address and the size, as a CQE has them.
    pub(super) fn name(self) -> u32 {
        self.address | u32::from(self.size)
    }
}

/// What the card must remember of a WQE to complete it. The engine carries it as a number.
#[derive(Clone, Copy)]
pub(super) struct Tag {
    pub(super) link: Link,
    pub(super) is_signaled: bool,
}

impl Tag {
    pub(super) fn new(link: Link, wqe: &[u8], signals_all: bool) -> Self {
        Self { link, is_signaled: signals_all || bit(word(wqe, 8), SIGNALED) }
    }

    pub(super) fn pack(self) -> u64 {
        let Link { opcode, is_fenced, has_doorbell, .. } = self.link;
        let rest = [opcode, is_fenced.into(), has_doorbell.into(), self.is_signaled.into()];
        u64::from(u32::from_be_bytes(rest)) << 32 | u64::from(self.link.name())
    }

    pub(super) fn unpack(packed: u64) -> Self {
        let [opcode, is_fenced, has_doorbell, is_signaled, .., low] = packed.to_be_bytes();
        let link = Link {
            address: packed as u32 & !0x3f,
            size: low & 0x3f,
            opcode,
            is_fenced: is_fenced != 0,
            has_doorbell: has_doorbell != 0,
        };
        Self { link, is_signaled: is_signaled != 0 }
    }
}

/// The segments of a WQE that have not been read yet.
struct Segments<'a>(&'a [u8]);

impl<'a> Segments<'a> {
    fn take(&mut self, len: usize) -> Result<&'a [u8], Breach> {
        let cut_short = || Rule::WqeNotReady.broken("its size ends within a segment");
        self.0.split_off(..len).ok_or_else(cut_short)
    }

    fn remote_address(&mut self) -> Result<RemoteAddress, Breach> {
        self.take(UNIT).map(|segment| RemoteAddress::new(quad(segment, 0), word(segment, 8)))
    }

    fn gather_list(mut self) -> Result<Vec<Piece>, Breach> {
        let mut pieces = Vec::with_capacity(self.0.len() / UNIT);
        while !self.0.is_empty() {
            let count = word(self.0, 0);
            pieces.push(if bit(count, INLINE) {
                let end = 4 + bits(count, 30, 0) as usize;
                Piece::Inline(self.take(end.next_multiple_of(UNIT))?[4..end].to_vec())
            } else {
                Piece::Memory(span(self.take(UNIT)?))
            });
        }
        Ok(pieces)
    }
}

fn span(segment: &[u8]) -> Span {
    let len = match bits(word(segment, 0), 30, 0) {
        0 => 1 << 31,
        len => len,
    };
    Span { len, key: word(segment, 4), address: quad(segment, 8) }
}

pub(super) fn scatter_list(wqe: &[u8]) -> Rc<[Span]> {
    wqe[UNIT..].chunks_exact(UNIT).map(span).collect()
}

/// `look_up` gives the route in the address vector at a key and an address.
pub(super) fn decode_send(
    wqe: &[u8],
    tag: Tag,
    service: Service,
    look_up: impl FnOnce(u32, u64) -> Result<mad_core::Route, Breach>,
) -> Result<Send, Breach> {
    let (flags, opcode) = (word(wqe, 8), tag.link.opcode);
    let mut segments = Segments(&wqe[UNIT..]);
    let is_send = matches!(opcode, SEND | SEND_WITH_IMMEDIATE);
    let destination = match service {
        Service::Management(..) => Destination::Raw {
            management_lane: bit(flags, MANAGEMENT_LANE),
            keeps_source: bit(flags, KEEPS_SOURCE),
        },
        Service::Ud if is_send => {
            let segment = segments.take(3 * UNIT)?;
            Destination::Datagram(mad_core::Address::new(
                look_up(word(segment, 4), quad(segment, 8))?,
                Qpn::new(word(segment, 32)),
                QKey::new(word(segment, 36)),
            ))
        }
        _ => Destination::Peer,
    };
    let action = match (opcode, service) {
        _ if is_send => Action::Send,
        (WRITE | WRITE_WITH_IMMEDIATE, Service::Rc | Service::Uc) => {
            Action::Write(segments.remote_address()?)
        }
        (READ, Service::Rc) => Action::Read(segments.remote_address()?),
        (COMPARE_SWAP | FETCH_ADD, Service::Rc) => {
            let (target, operands) = (segments.remote_address()?, segments.take(UNIT)?);
            let (operand, expected) = (quad(operands, 0), quad(operands, 8));
            match opcode {
                FETCH_ADD => Action::FetchAdd { target, addend: operand },
                _ => Action::CompareSwap { target, expected, new: operand },
            }
        }
        _ => return Err(Rule::WqeNotReady.broken(format!("the QP has no opcode {opcode:#x}"))),
    };
    // Drivers differ on the flag that goes with an immediate, so only the opcode counts. On the
    // MLX transport the immediate is among the headers, and this word is something else.
    let has_immediate = matches!(opcode, SEND_WITH_IMMEDIATE | WRITE_WITH_IMMEDIATE)
        && !matches!(destination, Destination::Raw { .. });
    let mut send = Send::new(tag.pack(), action, segments.gather_list()?);
    (send.destination, send.signaled) = (destination, tag.is_signaled);
    send.request.immediate = has_immediate.then(|| word(wqe, 12));
    (send.request.is_solicited, send.request.is_fenced) =
        (bit(flags, SOLICITED), tag.link.is_fenced);
    Ok(send)
}
