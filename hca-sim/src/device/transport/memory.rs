//! Gathering from and scattering to the host's memory.

use mad_core::driver::CompletionStatus;
use mad_core::qp::Access;
use mad_core::wire::Qpn;

use super::{Host, Piece, Queue, Span};

/// The part of `span` that lies within `len` bytes from `offset` of a list in which it starts at
/// `start`, and where that part starts among those bytes.
fn overlap(span: Span, start: u64, offset: u64, len: usize) -> Option<(Span, usize)> {
    let from = offset.max(start);
    let to = (offset + len as u64).min(start + u64::from(span.len));
    (from < to).then(|| {
        let address = span.address.wrapping_add(from - start);
        (Span { key: span.key, address, len: (to - from) as u32 }, (from - offset) as usize)
    })
}

/// Copies from `offset` of a gather list that has that many bytes.
#[inline]
pub(super) fn gather(
    host: &mut dyn Host,
    qpn: Qpn,
    pieces: &[Piece],
    offset: u64,
    bytes: &mut [u8],
) -> Result<(), CompletionStatus> {
    let mut start = 0;
    for piece in pieces {
        let whole = match piece {
            Piece::Memory(span) => *span,
            Piece::Inline(inline) => Span { key: 0, address: 0, len: inline.len() as u32 },
        };
        if let Some((part, at)) = overlap(whole, start, offset, bytes.len()) {
            let into = &mut bytes[at..][..part.len as usize];
            match piece {
                Piece::Inline(inline) => {
                    into.copy_from_slice(&inline[part.address as usize..][..into.len()]);
                }
                Piece::Memory(_)
                    if host.permits(qpn, part, Access::NONE)
                        && host.read(part.key, part.address, into) => {}
                Piece::Memory(_) => return Err(CompletionStatus::LOCAL_PROTECTION_ERROR),
            }
        }
        start += piece.len();
    }
    Ok(())
}

/// Writes `bytes` at `offset` of a scatter list. Nothing is written if they do not fit.
#[inline]
pub(super) fn scatter(
    host: &mut dyn Host,
    (qpn, queue): (Qpn, Queue),
    spans: &[Span],
    offset: u64,
    bytes: &[u8],
) -> Result<(), CompletionStatus> {
    if offset + bytes.len() as u64 > spans.iter().map(|span| u64::from(span.len)).sum() {
        return Err(CompletionStatus::LOCAL_LENGTH_ERROR);
    }
    let mut start = 0;
    for &span in spans {
        if let Some((part, at)) = overlap(span, start, offset, bytes.len()) {
            let from = &bytes[at..][..part.len as usize];
            let is_permitted = match queue {
                Queue::Send => host.permits(qpn, part, Access::LOCAL_WRITE),
                Queue::Receive => host.permits_receive(qpn, part),
            };
            if !(is_permitted && host.write(part.key, part.address, from)) {
                return Err(CompletionStatus::LOCAL_PROTECTION_ERROR);
            }
        }
        start += u64::from(span.len);
    }
    Ok(())
}
