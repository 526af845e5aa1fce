//! Writes WQEs, chains them and rings their doorbells.

use mad_core::driver::{DriverError, WorkId};
use mad_core::verbs::{Operation, Payload, SendWork};
use mad_core::wire::{Lid, Lrh};

use super::{Ring, Slot, WorkQueues};
use crate::Result;
use crate::bus::{Buffer, Bus};
use crate::hw::address::{Headers, ICRC_LEN};
use crate::hw::wqe::{
    AtomicSegment, Control, DOORBELL_FENCE, DataSegment, DatagramSegment, RECEIVES_PER_DOORBELL,
    RemoteSegment, UNIT, link, opcode,
};
use crate::hw::{Doorbell, bits_if};
use crate::table::Table;

/// A gather or scatter list. It must fit the WQE.
type Gather<'a> = &'a mut dyn Iterator<Item = DataSegment>;

/// One WQE as it grows.
struct Wqe {
    buffer: Buffer,
    start: u32,
    written: u32,
    data_len: u32,
}

impl Wqe {
    fn next_in(ring: &Ring, buffer: Buffer, name: &'static str) -> Result<Self> {
        if ring.is_full() {
            return Err(DriverError::Exhausted(name));
        }
        Ok(Self { buffer, start: ring.address(ring.next()), written: 0, data_len: 0 })
    }

    fn put(&mut self, bus: &mut Bus<'_>, bytes: &[u8]) {
        bus.write(self.buffer, self.start.wrapping_add(self.written), bytes);
        self.written = self.written.wrapping_add(bytes.len() as u32);
    }

    fn put_data(&mut self, bus: &mut Bus<'_>, data: Gather<'_>) {
        // The card would take an empty segment for 2 GiB.
        for segment in data.filter(|segment| segment.get(DataSegment::COUNT) != 0) {
            self.put(bus, &segment.0);
            self.data_len = self.data_len.saturating_add(segment.get(DataSegment::COUNT));
        }
    }

    fn put_inline(&mut self, bus: &mut Bus<'_>, bytes: &[u8]) {
        if !bytes.is_empty() {
            self.put(bus, &(DataSegment::INLINE | bytes.len() as u32).to_be_bytes());
            self.put(bus, bytes);
        }
    }

    fn size(&self) -> u32 {
        self.written.div_ceil(UNIT)
    }

    fn slot(&self, id: WorkId, opcode: u8, flags: u8) -> Slot {
        let (len, size) = (self.data_len, self.size() as u8);
        Slot { id: id.get(), len, size, opcode, flags, ..Slot::default() }
    }
}

/// A batch for one of a QP's queues. The card hears of it at [`finish`](Self::finish).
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
        (bus, slots, queues): (&mut Bus<'_>, &mut Table<'_, Slot>, &mut WorkQueues),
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
        let mut wqe = Wqe::next_in(&queues.send, queues.buffer, "the send queue")?;
        let flags = Control::ALWAYS
            | bits_if(work.is_signaled(), Control::SIGNALED)
            | bits_if(work.is_solicited(), Control::SOLICITED);
        let mut control = Control::ZERO;
        control.set(Control::FLAGS, flags).set(Control::IMMEDIATE, work.immediate().unwrap_or(0));
        wqe.put(bus, &control.0);
        if let Some(destination) = work.destination() {
            let mut segment = DatagramSegment::ZERO;
            segment
                .set(DatagramSegment::VECTOR_KEY, vector.0)
                .set(DatagramSegment::VECTOR_ADDRESS, vector.1)
                .set(DatagramSegment::QPN, destination.qpn().get())
                .set(DatagramSegment::QKEY, destination.qkey().get());
            wqe.put(bus, &segment.0);
        }
        if let Some(remote) = remote {
            let mut segment = RemoteSegment::ZERO;
            segment
                .set(RemoteSegment::ADDRESS, remote.address())
                .set(RemoteSegment::KEY, remote.key());
            wqe.put(bus, &segment.0);
        }
        if let Some((operand, compare)) = operands {
            let mut segment = AtomicSegment::ZERO;
            segment.set(AtomicSegment::SWAP_OR_ADD, operand).set(AtomicSegment::COMPARE, compare);
            wqe.put(bus, &segment.0);
        }
        match work.payload() {
            Payload::Inline(bytes) => wqe.put_inline(bus, bytes),
            _ => wqe.put_data(bus, data),
        }
        let slot = wqe.slot(work.id(), opcode, if work.is_signaled() { Slot::SIGNALED } else { 0 });
        self.link_send((bus, slots, queues), slot, work.is_fenced())
    }

    /// Adds a send to QP0 or QP1. `data` is the whole packet, from these headers to the MAD.
    pub(crate) fn packet(
        &mut self,
        (bus, slots, queues): (&mut Bus<'_>, &mut Table<'_, Slot>, &mut WorkQueues),
        id: WorkId,
        Headers { lrh, .. }: &Headers,
        data: Gather<'_>,
    ) -> Result {
        let mut wqe = Wqe::next_in(&queues.send, queues.buffer, "the send queue")?;
        let flags = Control::SIGNALED
            | u32::from(lrh.service_level()) << 8
            | bits_if(lrh.source() == Lid::PERMISSIVE, Control::KEEP_SLID)
            | bits_if(lrh.virtual_lane() == Lrh::MANAGEMENT_LANE, Control::VL15);
        let mut control = Control::ZERO;
        control
            .set(Control::FLAGS, flags)
            .set(Control::IMMEDIATE, u32::from(lrh.destination().get()) << 16);
        wqe.put(bus, &control.0);
        wqe.put_data(bus, data);
        // The card puts the ICRC in their place.
        wqe.put_inline(bus, &[0; ICRC_LEN]);
        self.link_send((bus, slots, queues), wqe.slot(id, opcode::SEND, Slot::SIGNALED), false)
    }

    fn link_send(
        &mut self,
        (bus, slots, queues): (&mut Bus<'_>, &mut Table<'_, Slot>, &mut WorkQueues),
        mut slot: Slot,
        is_fenced: bool,
    ) -> Result {
        let (ring, is_first) = (&mut queues.send, self.doorbell.is_none());
        let entry = ring.next();
        if is_first {
            slot.flags |= Slot::OWN_DOORBELL;
        }
        *slots.at(ring.slot(entry))? = slot;
        ring.posted = ring.posted.wrapping_add(1);

        let (target, size) = (ring.address(entry) | u32::from(slot.opcode), u32::from(slot.size));
        let flags = bits_if(is_first, link::OWN_DOORBELL) | bits_if(is_fenced, link::FENCE);
        let previous = ring.address(ring.before(entry));
        // The card may be reading this link, and believes it as soon as it has a size.
        bus.write_word(queues.buffer, previous, target);
        bus.platform.write_barrier();
        bus.write_word(queues.buffer, previous | link::SIZE_WORD, flags | size);

        let words = [target | bits_if(is_fenced, DOORBELL_FENCE), queues.qpn << 8 | size];
        self.doorbell.get_or_insert((Doorbell::Send, words));
        Ok(())
    }

    pub(crate) fn receive(
        &mut self,
        (bus, slots, queues): (&mut Bus<'_>, &mut Table<'_, Slot>, &mut WorkQueues),
        id: WorkId,
        data: Gather<'_>,
    ) -> Result {
        let ring = &mut queues.receive;
        let mut wqe = Wqe::next_in(ring, queues.buffer, "the receive queue")?;
        // The first word is the permanent link.
        wqe.written = link::SIZE_WORD;
        wqe.put(bus, &link::OWN_DOORBELL.to_be_bytes());
        wqe.put(bus, &[0; 8]);
        wqe.put_data(bus, data);

        let entry = ring.next();
        *slots.at(ring.slot(entry))? = wqe.slot(id, 0, Slot::SIGNALED | Slot::OWN_DOORBELL);
        ring.posted = ring.posted.wrapping_add(1);
        let previous = ring.address(ring.before(entry));
        bus.write_word(queues.buffer, previous | link::SIZE_WORD, link::OWN_DOORBELL | wqe.size());

        self.doorbell.get_or_insert((Doorbell::Receive, [wqe.start | wqe.size(), queues.qpn << 8]));
        self.receives = self.receives.wrapping_add(1);
        if self.receives == RECEIVES_PER_DOORBELL {
            self.finish(bus);
        }
        Ok(())
    }

    pub(crate) fn finish(&mut self, bus: &mut Bus<'_>) {
        let count = core::mem::take(&mut self.receives) % RECEIVES_PER_DOORBELL;
        if let Some((doorbell, [first, second])) = self.doorbell.take() {
            bus.ring(doorbell, [first, second | count]);
        }
    }
}
