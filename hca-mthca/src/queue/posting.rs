//! Writes WQEs, chains them and rings their doorbells.

use mad_core::driver::{DriverError, WorkId};
use mad_core::verbs::{Operation, Payload, SendWork};
use mad_core::wire::{Lid, Lrh};

use super::ring::{Purpose, Slot, WorkQueue};
use crate::Result;
use crate::hca::{Buffer, Hca};
use crate::hw::address::ICRC_LEN;
use crate::hw::wqe::{
    AtomicSegment, Control, DOORBELL_FENCE, DataSegment, DatagramSegment, RECEIVES_PER_DOORBELL,
    RemoteSegment, UNIT, link, opcode,
};
use crate::hw::{Doorbell, bits_if};

/// A gather or scatter list that fits the WQE.
pub(crate) type Gather<'a> = &'a mut dyn Iterator<Item = DataSegment>;

/// One WQE as it grows.
struct Wqe<'a> {
    buffer: &'a Buffer,
    start: u32,
    written: u32,
    data_len: u32,
}

impl<'a> Wqe<'a> {
    fn at(buffer: &'a Buffer, start: u32) -> Self {
        Self { buffer, start, written: 0, data_len: 0 }
    }

    fn next_in(queue: &WorkQueue<'a>, name: &'static str) -> Result<Self> {
        if queue.ring.posted >= queue.ring.entries {
            return Err(DriverError::Exhausted(name));
        }
        Ok(Self::at(queue.buffer, queue.ring.address(queue.ring.next())))
    }

    fn put(&mut self, hca: &mut Hca<'_>, bytes: &[u8]) {
        hca.memory.write(self.buffer, self.start.wrapping_add(self.written) as usize, bytes);
        self.written = self.written.wrapping_add(bytes.len() as u32);
    }

    fn put_data(&mut self, hca: &mut Hca<'_>, data: Gather<'_>) {
        // The card would take an empty segment for 2 GiB.
        for segment in data.filter(|segment| segment.get(DataSegment::COUNT) != 0) {
            self.put(hca, &segment.0);
            self.data_len = self.data_len.saturating_add(segment.get(DataSegment::COUNT));
        }
    }

    fn put_inline(&mut self, hca: &mut Hca<'_>, bytes: &[u8]) {
        if !bytes.is_empty() {
            self.put(hca, &(DataSegment::INLINE | bytes.len() as u32).to_be_bytes());
            self.put(hca, bytes);
        }
    }

    /// All of a receive but its first word, which is the link that it has already.
    fn put_receive(&mut self, hca: &mut Hca<'_>, id: WorkId, data: Gather<'_>) -> Slot {
        self.written = link::SIZE_WORD;
        self.put(hca, &link::OWN_DOORBELL.to_be_bytes());
        self.put(hca, &[0; 8]);
        self.put_data(hca, data);
        Slot { has_own_doorbell: true, ..self.slot(id, 0, Purpose::Signaled) }
    }

    fn slot(&self, id: WorkId, opcode: u8, purpose: Purpose) -> Slot {
        let (len, size) = (self.data_len, self.written.div_ceil(UNIT) as u8);
        Slot { id, len, size, opcode, purpose, has_own_doorbell: false }
    }
}

impl WorkQueue<'_> {
    /// Records the next WQE, and gives the address of the one before it.
    fn push(&mut self, slot: Slot) -> u32 {
        let entry = self.ring.next();
        if let Some(place) = self.slots.get_mut(entry as usize) {
            *place = slot;
        }
        self.ring.posted = self.ring.posted.wrapping_add(1);
        self.ring.address(self.ring.before(entry))
    }
}

/// A batch for one queue. The card hears of it at [`finish`](Self::finish).
#[derive(Default)]
pub(crate) struct Poster {
    /// The doorbell of the first WQE that has not been announced.
    doorbell: Option<(Doorbell, [u32; 2])>,
    receives: u32,
}

impl Poster {
    /// Adds a send to an RC, UC or UD queue. `data` stands for the work's segments, and `vector` is
    /// the key and the address of a datagram's address vector.
    pub(crate) fn send(
        &mut self,
        hca: &mut Hca<'_>,
        queue: WorkQueue<'_>,
        work: &SendWork<'_>,
        vector: (u32, u64),
        data: Gather<'_>,
    ) -> Result {
        let immediate = if work.immediate().is_some() { opcode::WITH_IMMEDIATE } else { 0 };
        let (opcode, remote, operands) = match work.operation() {
            Operation::Send => (opcode::SEND | immediate, None, None),
            Operation::Write(to) => (opcode::WRITE | immediate, Some(to), None),
            Operation::Read(from) => (opcode::READ, Some(from), None),
            Operation::CompareSwap { target, expected, new, .. } => {
                (opcode::COMPARE_SWAP, Some(target), Some((new, expected)))
            }
            Operation::FetchAdd { target, addend, .. } => {
                (opcode::FETCH_ADD, Some(target), Some((addend, 0)))
            }
            _ => return Err(DriverError::Unsupported("this operation")),
        };
        let mut wqe = Wqe::next_in(&queue, "the send queue")?;
        let flags = Control::ALWAYS
            | bits_if(work.is_signaled(), Control::SIGNALED)
            | bits_if(work.is_solicited(), Control::SOLICITED);
        let mut control = Control::ZERO;
        control.set(Control::FLAGS, flags).set(Control::IMMEDIATE, work.immediate().unwrap_or(0));
        wqe.put(hca, &control.0);
        if let Some(destination) = work.destination() {
            let mut segment = DatagramSegment::ZERO;
            segment
                .set(DatagramSegment::VECTOR_KEY, vector.0)
                .set(DatagramSegment::VECTOR_ADDRESS, vector.1)
                .set(DatagramSegment::QPN, destination.qpn().get())
                .set(DatagramSegment::QKEY, destination.qkey().get());
            wqe.put(hca, &segment.0);
        }
        if let Some(remote) = remote {
            let mut segment = RemoteSegment::ZERO;
            segment
                .set(RemoteSegment::ADDRESS, remote.address())
                .set(RemoteSegment::KEY, remote.key());
            wqe.put(hca, &segment.0);
        }
        if let Some((operand, compare)) = operands {
            let mut segment = AtomicSegment::ZERO;
            segment.set(AtomicSegment::SWAP_OR_ADD, operand).set(AtomicSegment::COMPARE, compare);
            wqe.put(hca, &segment.0);
        }
        match work.payload() {
            Payload::Inline(bytes) => wqe.put_inline(hca, bytes),
            _ => wqe.put_data(hca, data),
        }
        let purpose = if work.is_signaled() { Purpose::Signaled } else { Purpose::Unsignaled };
        self.link_send(hca, queue, wqe.slot(work.id(), opcode, purpose), work.is_fenced());
        Ok(())
    }

    /// Adds a send to QP0 or QP1. `data` is the whole packet, from this LRH to the MAD.
    pub(crate) fn packet(
        &mut self,
        hca: &mut Hca<'_>,
        queue: WorkQueue<'_>,
        (id, purpose): (WorkId, Purpose),
        lrh: &Lrh,
        data: Gather<'_>,
    ) -> Result {
        let mut wqe = Wqe::next_in(&queue, "the send queue")?;
        let flags = Control::SIGNALED
            | u32::from(lrh.service_level()) << 8
            | bits_if(lrh.source() == Lid::PERMISSIVE, Control::KEEP_SLID)
            | bits_if(lrh.virtual_lane() == Lrh::MANAGEMENT_LANE, Control::VL15);
        let mut control = Control::ZERO;
        control
            .set(Control::FLAGS, flags)
            .set(Control::IMMEDIATE, u32::from(lrh.destination().get()) << 16);
        wqe.put(hca, &control.0);
        wqe.put_data(hca, data);
        // The card puts the ICRC in their place.
        wqe.put_inline(hca, &[0; ICRC_LEN]);
        self.link_send(hca, queue, wqe.slot(id, opcode::SEND, purpose), false);
        Ok(())
    }

    fn link_send(&mut self, hca: &mut Hca<'_>, mut queue: WorkQueue<'_>, slot: Slot, fenced: bool) {
        let is_first = self.doorbell.is_none();
        let target = queue.ring.address(queue.ring.next()) | u32::from(slot.opcode);
        let previous = queue.push(Slot { has_own_doorbell: is_first, ..slot });
        let size = u32::from(slot.size);
        let flags = bits_if(is_first, link::OWN_DOORBELL) | bits_if(fenced, link::FENCE);
        // The card may be reading this link, and believes it as soon as it has a size.
        hca.memory.write_word(queue.buffer, previous, target);
        hca.bus().platform.write_barrier();
        hca.memory.write_word(queue.buffer, previous | link::SIZE_WORD, flags | size);

        let words = [target | bits_if(fenced, DOORBELL_FENCE), queue.qpn << 8 | size];
        self.doorbell.get_or_insert((Doorbell::Send, words));
    }

    pub(crate) fn receive(
        &mut self,
        hca: &mut Hca<'_>,
        mut queue: WorkQueue<'_>,
        id: WorkId,
        data: Gather<'_>,
    ) -> Result {
        let mut wqe = Wqe::next_in(&queue, "the receive queue")?;
        let slot = wqe.put_receive(hca, id, data);
        let (previous, size) = (queue.push(slot), u32::from(slot.size));
        hca.memory.write_word(queue.buffer, previous | link::SIZE_WORD, link::OWN_DOORBELL | size);
        self.count_receive(hca, wqe.start | size, queue.qpn);
        Ok(())
    }

    /// Adds the receive that has these bytes of a shared queue's buffer. All of its WQEs are of one
    /// size, so no link or doorbell has one.
    pub(crate) fn shared_receive(
        &mut self,
        hca: &mut Hca<'_>,
        (buffer, srqn): (&Buffer, u32),
        place: core::ops::Range<u32>,
        id: WorkId,
        data: Gather<'_>,
    ) -> Slot {
        let mut wqe = Wqe::at(buffer, place.start);
        let slot = wqe.put_receive(hca, id, data);
        if (wqe.written as usize) < place.len() {
            wqe.put(hca, &DataSegment::end_of_list().0);
        }
        self.count_receive(hca, place.start, srqn);
        slot
    }

    fn count_receive(&mut self, hca: &mut Hca<'_>, wqe: u32, queue: u32) {
        self.doorbell.get_or_insert((Doorbell::Receive, [wqe, queue << 8]));
        self.receives = self.receives.wrapping_add(1);
        if self.receives == RECEIVES_PER_DOORBELL {
            self.finish(hca);
        }
    }

    pub(crate) fn finish(&mut self, hca: &mut Hca<'_>) {
        let count = core::mem::take(&mut self.receives) % RECEIVES_PER_DOORBELL;
        if let Some((doorbell, [first, second])) = self.doorbell.take() {
            hca.bus().ring(doorbell, [first, second | count]);
        }
    }
}
