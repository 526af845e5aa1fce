//! RMPP, with the test as the peer.

mod receiving;
mod sending;

use mad_core::wire::{Class, Mad, Method, RmppStatus, RmppType};
use mad_core::*;

use crate::rig::*;

const SA: Class = Class::SUBNET_ADMINISTRATION;
const GET_TABLE: Method = Method::new(0x12);
const TID: u64 = 0x1234_0000_0001;

fn data(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8 + 1).collect()
}

/// Headers, with a class header that is not zero, and `len` bytes of data.
fn message(class: Class, method: Method, len: usize) -> Vec<u8> {
    let mut header = *mad(class, method).set_tid(TID);
    header.as_bytes_mut()[37..].fill(0xc1);
    [&header.as_bytes()[..class.rmpp_header_len().unwrap()], &data(len)].concat()
}

/// The segments of an SA message, made here from the rules and not by the port.
fn segments(method: Method, tid: u64, len: usize) -> Vec<Mad> {
    let (whole, count) = (message(SA, method, len), len.div_ceil(200).max(1));
    let padding = count * 200 - len;
    let segment = |number: usize| {
        let piece = &whole[56 + (number - 1) * 200..whole.len().min(56 + number * 200)];
        let mut mad = Mad::from_prefix(&[&whole[..56], piece, &[0; 200]].concat()).unwrap();
        let length = if number == 1 {
            count * 220 - padding
        } else if number == count {
            220 - padding
        } else {
            0
        };
        let flags = 1 | u8::from(number == 1) << 1 | u8::from(number == count) << 2;
        let header =
            [[1, 1, flags, 0], (number as u32).to_be_bytes(), (length as u32).to_be_bytes()];
        mad.set_tid(tid).as_bytes_mut()[24..36].copy_from_slice(header.as_flattened());
        mad
    };
    (1..=count).map(segment).collect()
}

fn edited(mut mad: Mad, edit: impl FnOnce(&mut wire::Rmpp<&mut Mad>)) -> Mad {
    edit(&mut mad.rmpp_mut().unwrap());
    mad
}

/// What the peer would send back against this packet.
fn control(against: &Mad, kind: RmppType, status: u8, segment: u32, window: u32) -> Mad {
    let mut mad = *against;
    mad.set_method(Method::new(against.method().get() ^ 0x80));
    edited(mad, |header| {
        header
            .set_packet_type(kind)
            .set_status(RmppStatus::new(status))
            .set_first(false)
            .set_last(false);
        header.set_segment(segment).set_length_or_window(window);
    })
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Seen {
    Data(u32),
    Ack(u32, u32),
    Stop(u8),
    Abort(u8),
}

impl Rig {
    /// Runs, and takes what has been transmitted since the last look.
    fn seen(&mut self) -> Vec<Seen> {
        self.run();
        let describe = |sent: crate::mock::Sent| {
            let header = sent.mad.rmpp().filter(|header| header.is_active())?;
            assert_eq!(header.version(), 1);
            Some(match header.packet_type() {
                RmppType::DATA => Seen::Data(header.segment()),
                RmppType::ACK => Seen::Ack(header.segment(), header.length_or_window()),
                RmppType::STOP => Seen::Stop(header.status().get()),
                _ => Seen::Abort(header.status().get()),
            })
        };
        self.mock.wire.drain(..).filter_map(describe).collect()
    }

    /// The data of each long message that waits, with its headers checked.
    fn messages(&mut self, agent: AgentId) -> Vec<Vec<u8>> {
        let mut all = Vec::new();
        while let Some(event) = self.port.next_event(agent) {
            let Event::Received(received) = event else { continue };
            let mut whole = vec![0; received.message_len() + 9];
            assert_eq!(
                self.port.read_message(&received, 0, &mut whole),
                Ok(received.message_len())
            );
            assert_eq!(whole[..56], received.mad().as_bytes()[..56]);
            all.push(whole[56..received.message_len()].to_vec());
        }
        all
    }
}
