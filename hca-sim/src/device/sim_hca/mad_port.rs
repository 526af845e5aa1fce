//! The hardware's side of one port's QP0 and QP1, and their completion queue.
//!
//! As in `hca-soft`, a MAD becomes a packet when it is posted. One that arrives stays in its packet
//! until its completion is polled.

use std::collections::VecDeque;

use hca_soft::packet::Headers;
use hca_soft::transport::{self, Discard};
use mad_core::driver::{
    Completion, CompletionStatus, Completions, DriverError, Interface, QueueDepths, ReceiveInfo,
    SendRequest, WorkId,
};
use mad_core::qp::{QpAttributes, QpState};
use mad_core::verbs::QpStatus;
use mad_core::verbs::provider::{check_receiving, check_sending, require};
use mad_core::wire::{Grh, Lid, Lrh, Mad, PKey, QKey};

use crate::device::chip::{Chip, PKEY_TABLE_LEN};
use crate::device::transport::Queue;
use crate::fault::Site;
use crate::packet::Packet;

/// The vendor code of every failure but a flush.
pub(super) const VENDOR_CODE: u32 = 0x51;

pub(super) struct MadPort {
    pub(super) number: u8,
    depths: QueueDepths,
    qps: [MadQueues; 2],
    entries: VecDeque<Entry>,
    has_overrun: bool,
}

/// Posted receives. A run of equal ids is kept as a count, so that an idle node's thousand cost
/// nothing.
struct ReceiveQueue(VecDeque<(WorkId, usize)>);

impl ReceiveQueue {
    fn push(&mut self, id: WorkId, copies: usize) {
        match self.0.back_mut() {
            Some((last, count)) if *last == id => *count += copies,
            _ => self.0.push_back((id, copies)),
        }
    }

    #[inline]
    fn pop(&mut self) -> Option<WorkId> {
        match self.0.front_mut()? {
            (_, 1) => self.0.pop_front().map(|(id, _)| id),
            (id, count) => {
                *count -= 1;
                Some(*id)
            }
        }
    }
}

struct MadQueues {
    state: QpState,
    /// What the driver last asked for, which a failure does not change.
    recorded: QpState,
    qkey: QKey,
    psn: u32,
    /// By queue: what has been posted, and whose completion has not been polled.
    used: [u32; 2],
    receives: ReceiveQueue,
    /// The sends that were posted in SQD.
    held: Vec<Send>,
}

struct Send {
    id: WorkId,
    packet: Result<Packet, CompletionStatus>,
    exit_port: Option<u8>,
}

struct Entry {
    interface: Interface,
    queue: Queue,
    completion: Completion,
    /// Only for a receive that succeeded.
    packet: Option<Packet>,
}

impl MadQueues {
    fn new() -> Self {
        Self {
            state: QpState::Reset,
            recorded: QpState::Reset,
            qkey: QKey::new(0),
            psn: 0,
            used: [0; 2],
            receives: ReceiveQueue(VecDeque::with_capacity(1)),
            held: Vec::new(),
        }
    }

    /// Reserves as many of `offered` places as there are; an error if there is none.
    fn reserve(
        &mut self,
        queue: Queue,
        depth: usize,
        offered: usize,
    ) -> Result<usize, DriverError> {
        let used = &mut self.used[queue as usize];
        let taken = offered.min(depth - *used as usize);
        *used += taken as u32;
        match queue {
            _ if taken != 0 || offered == 0 => Ok(taken),
            Queue::Send => Err(DriverError::Exhausted("the send queue")),
            Queue::Receive => Err(DriverError::Exhausted("the receive queue")),
        }
    }
}

impl MadPort {
    pub(super) fn new(number: u8, depths: QueueDepths) -> Self {
        // A `VecDeque` would first grow to four entries, and an idle node needs one.
        let entries = VecDeque::with_capacity(1);
        Self {
            number,
            depths,
            qps: [MadQueues::new(), MadQueues::new()],
            entries,
            has_overrun: false,
        }
    }

    pub(super) fn has_pending_events(&self) -> bool {
        !self.entries.is_empty() || self.has_overrun
    }

    /// The queue has room for all that can be posted, so only a fault makes it overrun.
    #[inline(always)]
    fn complete(&mut self, chip: &mut Chip, entry: Entry) {
        self.has_overrun =
            self.has_overrun || chip.strike(self.number, Site::Completion, None).is_some();
        if !self.has_overrun {
            self.entries.push_back(entry);
        }
    }

    #[cold]
    fn fail(
        &mut self,
        chip: &mut Chip,
        (interface, queue): (Interface, Queue),
        id: WorkId,
        status: CompletionStatus,
    ) {
        let code = if status == CompletionStatus::FLUSHED { 0 } else { VENDOR_CODE };
        let completion = Completion::failed(id, status, code);
        self.complete(chip, Entry { interface, queue, completion, packet: None });
    }

    pub(super) fn modify(
        &mut self,
        chip: &mut Chip,
        interface: Interface,
        attributes: &QpAttributes,
    ) -> Result<(), DriverError> {
        let qp = &mut self.qps[interface as usize];
        let change = attributes.check(interface.qp_type(), qp.recorded)?;
        require(change.pkey_index() < Some(PKEY_TABLE_LEN), "the P_Key index is past the table")?;
        transport::apply(&mut QpStatus::new(qp.state), &change)?;
        (qp.state, qp.recorded) = (change.to(), change.to());
        qp.qkey = change.qkey().unwrap_or(qp.qkey);
        qp.psn = change.send_psn().map_or(qp.psn, |psn| psn.get());
        if change.to() == QpState::Reset {
            *qp = MadQueues::new();
            self.entries.retain(|entry| entry.interface != interface);
        }
        self.follow_state(chip, interface);
        Ok(())
    }

    /// Sends or flushes what the QP's state no longer lets wait.
    fn follow_state(&mut self, chip: &mut Chip, interface: Interface) {
        for send in std::mem::take(&mut self.qps[interface as usize].held) {
            self.start(chip, interface, send);
        }
        while let qp = &mut self.qps[interface as usize]
            && qp.state == QpState::Error
            && let Some(id) = qp.receives.pop()
        {
            self.fail(chip, (interface, Queue::Receive), id, CompletionStatus::FLUSHED);
        }
    }

    #[inline]
    pub(super) fn post_sends(
        &mut self,
        chip: &mut Chip,
        interface: Interface,
        requests: &[SendRequest<'_>],
    ) -> Result<usize, DriverError> {
        let qp = &mut self.qps[interface as usize];
        check_sending(qp.recorded)?;
        let taken = qp.reserve(Queue::Send, self.depths.send(), requests.len())?;
        for request in &requests[..taken] {
            let packet = self.build(chip, interface, request);
            let send = Send { id: request.id(), packet, exit_port: request.exit_port() };
            self.start(chip, interface, send);
        }
        Ok(taken)
    }

    #[inline(always)]
    fn build(
        &mut self,
        chip: &Chip,
        interface: Interface,
        request: &SendRequest<'_>,
    ) -> Result<Packet, CompletionStatus> {
        let (qp, to) = (&mut self.qps[interface as usize], request.address());
        let mad = request.payload().try_into().or(Err(CompletionStatus::LOCAL_LENGTH_ERROR))?;
        let (route, is_smp) = (to.route(), interface == Interface::Smi);
        let pkey =
            if is_smp { Some(PKey::DEFAULT) } else { chip.pkey(self.number, to.pkey_index()) };
        let pkey = pkey.ok_or(CompletionStatus::LOCAL_QP_OPERATION_ERROR)?;
        let mut headers =
            Headers::datagram(interface.qpn(), to.qpn(), pkey, to.qkey().or_own(qp.qkey));
        headers.bth.set_psn(qp.psn);
        qp.psn = (qp.psn + 1) & 0xff_ffff;
        let source = match route.lid() {
            Lid::PERMISSIVE if is_smp => Lid::PERMISSIVE,
            _ => chip.port(self.number).source_lid(route.path_bits()),
        };
        let lane = if is_smp { Lrh::MANAGEMENT_LANE } else { 0 };
        Ok(Packet::of_mad((source, &route, lane), &headers, mad))
    }

    #[inline(always)]
    fn start(&mut self, chip: &mut Chip, interface: Interface, send: Send) {
        let (qp, id, queue) = (&mut self.qps[interface as usize], send.id, Queue::Send);
        let sent = match qp.state {
            QpState::Rts => {
                send.packet.and_then(|it| chip.send_mad(self.number, it, send.exit_port))
            }
            QpState::Sqd => return qp.held.push(send),
            _ => Err(CompletionStatus::FLUSHED),
        };
        let Err(status) = sent else {
            let completion = Completion::sent(id);
            return self.complete(chip, Entry { interface, queue, completion, packet: None });
        };
        if qp.state == QpState::Rts {
            qp.state = QpState::Sqe;
        }
        self.fail(chip, (interface, queue), id, status);
    }

    #[inline]
    pub(super) fn post_receives(
        &mut self,
        chip: &mut Chip,
        interface: Interface,
        ids: &[WorkId],
    ) -> Result<usize, DriverError> {
        let qp = &mut self.qps[interface as usize];
        check_receiving(qp.recorded)?;
        let taken = qp.reserve(Queue::Receive, self.depths.receive(), ids.len())?;
        ids[..taken].chunk_by(WorkId::eq).for_each(|run| qp.receives.push(run[0], run.len()));
        if qp.state == QpState::Error {
            self.follow_state(chip, interface);
        }
        Ok(taken)
    }

    /// Takes a packet that has come to this physical port for one of the two QPs.
    #[inline]
    pub(super) fn receive(
        &mut self,
        chip: &mut Chip,
        (interface, physical_port): (Interface, u8),
        mut packet: Packet,
    ) {
        let (id, info) = match self.admit(chip, interface, &packet) {
            Ok(admitted) => admitted,
            Err(reason) => return chip.count_discard(self.number, &packet, reason),
        };
        let (queue, info) = (Queue::Receive, info.with_arrival_port(physical_port));
        let status = if chip.strike(self.number, Site::Receive, Some(&mut packet)).is_some() {
            CompletionStatus::LOCAL_PROTECTION_ERROR
        } else if info.length() as usize > Completions::BUFFER_LEN {
            CompletionStatus::LOCAL_LENGTH_ERROR
        } else {
            let completion = Completion::received(id, info);
            return self
                .complete(chip, Entry { interface, queue, completion, packet: Some(packet) });
        };
        self.fail(chip, (interface, queue), id, status);
        self.qps[interface as usize].state = QpState::Error;
        self.follow_state(chip, interface);
    }

    #[inline(always)]
    fn admit(
        &mut self,
        chip: &Chip,
        interface: Interface,
        packet: &Packet,
    ) -> Result<(WorkId, ReceiveInfo), Discard> {
        let (qp, port, grh) = (&mut self.qps[interface as usize], self.number, packet.grh());
        if matches!(qp.state, QpState::Reset | QpState::Init | QpState::Error) {
            return Err(Discard::NoQp);
        }
        let lmc = chip.port(port).info.lmc();
        let arrival = transport::Arrival::of_packet(port, lmc, packet.frame(), grh.as_ref());
        let (arrival, pkeys) = (arrival.or(Err(Discard::NoQp))?, |index| chip.pkey(port, index));
        let info = arrival.check_datagram(interface.qp_type(), qp.qkey, 0, &pkeys)?;
        Ok((qp.receives.pop().ok_or(Discard::NoReceive)?, info))
    }

    #[inline]
    pub(super) fn poll(&mut self, batch: &mut Completions<'_>) -> Result<(), DriverError> {
        while batch.room() != 0
            && let Some(Entry { interface, queue, completion, packet }) = self.entries.pop_front()
        {
            self.qps[interface as usize].used[queue as usize] -= 1;
            if let (Some(into), Some(packet), Some(info)) =
                (batch.push(completion), packet, completion.receive())
            {
                let ((grh, payload), body) = (into.split_at_mut(Grh::LEN), packet.body());
                packet.grh().inspect(|it| grh.copy_from_slice(it.as_bytes()));
                let len = (info.length() as usize - Grh::LEN).min(Mad::LEN);
                payload[..len].copy_from_slice(&body[body.len() - len..]);
                packet.recycle();
            }
        }
        match self.has_overrun && self.entries.is_empty() {
            true => Err(DriverError::Device("the completion queue overran")),
            false => Ok(()),
        }
    }
}
