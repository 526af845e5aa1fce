//! The layout of completion queue entries, and how many WQEs one error CQE stands for.

use mad_core::driver::{CompletionStatus, Interface};
use mad_core::wire::{Opcode, Qpn};

use super::backend::Report;
use super::board::Io;
use super::bytes::put_word;
use super::context::QueuePair;
use super::ring::Entry;
use super::wqe::Tag;
use crate::device::transport::{Done, Queue, Service};

fn syndrome(status: CompletionStatus) -> u8 {
    match status {
        CompletionStatus::LOCAL_LENGTH_ERROR => 0x01,
        CompletionStatus::LOCAL_PROTECTION_ERROR => 0x04,
        CompletionStatus::FLUSHED => 0x05,
        CompletionStatus::BAD_RESPONSE => 0x10,
        CompletionStatus::LOCAL_ACCESS_ERROR => 0x11,
        CompletionStatus::REMOTE_INVALID_REQUEST => 0x12,
        CompletionStatus::REMOTE_ACCESS_ERROR => 0x13,
        CompletionStatus::REMOTE_OPERATION_ERROR => 0x14,
        CompletionStatus::RETRIES_EXCEEDED => 0x15,
        CompletionStatus::RNR_RETRIES_EXCEEDED => 0x16,
        // A local QP operation error.
        _ => 0x02,
    }
}

/// `doorbells` is the number of DBD links that an error CQE reaches across.
pub(super) fn encode(qpn: Qpn, service: Service, done: &Done, doorbells: u16) -> Entry {
    let link = Tag::unpack(done.tag).link;
    let mut entry = Entry::default();
    put_word(&mut entry, 0, qpn.get());
    put_word(&mut entry, 24, link.name());
    if done.status != CompletionStatus::SUCCESS {
        put_word(&mut entry, 16, u32::from(syndrome(done.status)) << 24 | u32::from(doorbells));
        entry[28] = if done.queue == Queue::Send { 0xff } else { 0xfe };
        return entry;
    }
    put_word(&mut entry, 20, done.length);
    let Some((source, opcode)) = done.source else {
        (entry[28], entry[29]) = (link.opcode, 0x80);
        return entry;
    };
    put_word(&mut entry, 8, source.source_qp().get());
    put_word(&mut entry, 12, source.source_lid().get().into());
    entry[12] = source.service_level() << 4;
    entry[13] = u8::from(source.has_grh()) << 7 | source.path_bits();
    let (opcode, immediate) = match service {
        // The P_Key index has no field of its own, and passes for an immediate.
        Service::Management(_, Interface::Gsi) => {
            (Opcode::UD_SEND_ONLY_WITH_IMMEDIATE.get(), u32::from(source.pkey_index()) << 16)
        }
        _ => (opcode, done.immediate.unwrap_or(0)),
    };
    put_word(&mut entry, 16, immediate);
    entry[28] = opcode;
    entry
}

/// The WQEs after a failed one that its CQE flushes, and the DBD links among them.
///
/// The driver finds them by their links. It always goes to the end of a chain, so those must
/// get no CQE. It goes on to the next doorbell's if the count says so, which it may only where
/// the link is there.
pub(super) fn flushed_by(
    io: &mut Io<'_>,
    qpn: Qpn,
    qp: &QueuePair,
    failed: &Done,
    later: &[(Qpn, Report)],
) -> (usize, u16) {
    let (mut covered, mut doorbells) = (0, 0);
    let mut last = Tag::unpack(failed.tag).link;
    for (other, report) in later {
        let Report::Done(done) = report else { break };
        if (*other, done.queue) != (qpn, failed.queue) {
            break;
        }
        let link = Tag::unpack(done.tag).link;
        if link.has_doorbell {
            if doorbells == u16::MAX || !qp.is_linked(io, last.address, link) {
                break;
            }
            doorbells += 1;
        }
        (covered, last) = (covered + 1, link);
    }
    (covered, doorbells)
}
