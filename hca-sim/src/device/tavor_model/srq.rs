//! Shared receive queues: their commands, their doorbell and their limit.
//!
//! They share the receive doorbell with QPs, and have the numbers that QPs may not. Their WQEs are
//! all of one size, and are linked in the order in which the driver freed them.

use mad_core::wire::Qpn;

use super::board::Io;
use super::breach::{Breach, Rule};
use super::bytes::{bits, put_word, word};
use super::command::{Answer, Command};
use super::doorbell::Doorbell;
use super::query::{MAX_WQE_LEN, SRQS};
use super::table::{Table, unknown};
use super::work_queue::{Work, WorkQueue};
use super::wqe::{self, Link, Tag, UNIT};
use crate::device::transport::Receive;

const WQE_BASE: usize = 0x00;
const WQE_SIZE: usize = 0x04;
const PD: usize = 0x08;
const WQE_KEY: usize = 0x0c;
const UAR_PAGE: usize = 0x10;
const LIMIT_AND_COUNT: usize = 0x14;

/// An empty segment with this key ends a list that is shorter than its WQE.
const END_OF_LIST: [u8; 8] = 0x100u64.to_be_bytes();

type Context = [u8; 32];

pub(super) struct SharedQueue {
    context: Context,
    /// The event comes once, when fewer WQEs than this are left.
    limit: u16,
    pub(super) queue: WorkQueue,
}

impl SharedQueue {
    pub(super) fn pd(&self) -> u32 {
        bits(word(&self.context, PD), 23, 0)
    }

    /// Whether the limit event is due. It disarms the limit.
    pub(super) fn take_limit_event(&mut self, wqes_left: usize) -> bool {
        let is_due = wqes_left < self.limit.into();
        if is_due {
            self.limit = 0;
        }
        is_due
    }

    fn wqe_size(&self) -> u8 {
        bits(word(&self.context, WQE_SIZE), 5, 0) as u8
    }
}

#[derive(Default)]
pub(super) struct SharedQueues(Table<SharedQueue>);

impl SharedQueues {
    pub(super) fn new(log_len: u8) -> Self {
        Self(Table::new(log_len, 1 << SRQS.log_reserved))
    }

    pub(super) fn get(&self, srqn: u32) -> Result<&SharedQueue, Breach> {
        self.0.get(srqn).ok_or_else(|| unknown("SRQ", srqn))
    }

    pub(super) fn get_mut(&mut self, srqn: u32) -> Result<&mut SharedQueue, Breach> {
        self.0.get_mut(srqn).ok_or_else(|| unknown("SRQ", srqn))
    }

    pub(super) fn create(&mut self, io: &mut Io<'_>, command: &Command) -> Answer {
        let (srqn, context) = (command.modifier, command.inbox(io)?);
        Rule::NumberOutOfRange.unless(self.0.index_of(srqn) == srqn, "past the SRQ table")?;
        let srq = SharedQueue { context, limit: 0, queue: WorkQueue::new(0, true) };
        Rule::BadParameter.unless(srq.wqe_size() > 0, "the size of its WQEs is 0")?;
        self.0.insert(srqn, srq)?;
        Ok(0)
    }

    pub(super) fn query(&self, srqn: u32, work: &Work) -> Result<Context, Breach> {
        let count = work.engine.shared_len(srqn).min(u16::MAX.into()) as u32;
        let &SharedQueue { mut context, limit, .. } = self.get(srqn)?;
        put_word(&mut context, LIMIT_AND_COUNT, u32::from(limit) << 16 | count);
        Ok(context)
    }

    pub(super) fn destroy(
        &mut self,
        io: &mut Io<'_>,
        command: &Command,
        work: &mut Work,
        user: Option<Qpn>,
    ) -> Answer {
        let (srqn, context) = (command.modifier, self.query(command.modifier, work)?);
        if let Some(qpn) = user {
            return Err(Rule::SrqInUse.broken(format!("QP {qpn} has not been reset")).into());
        }
        work.load -= self.get(srqn)?.queue.load;
        self.0.remove(srqn);
        work.engine.destroy_shared(srqn);
        command.optional_outbox(io, &context)
    }

    pub(super) fn arm(&mut self, command: &Command) -> Answer {
        let limit = u16::try_from(command.input);
        self.get_mut(command.modifier)?.limit =
            limit.map_err(|_| Rule::BadParameter.broken("the limit is over 65,535"))?;
        Ok(0)
    }

    /// A WQE that cannot be read is lost, with the rest of its doorbell's.
    pub(super) fn ring(
        &mut self,
        io: &mut Io<'_>,
        work: &mut Work,
        doorbell: Doorbell,
    ) -> Result<(), Breach> {
        let srqn = doorbell.queue_number();
        let srq = self.get_mut(srqn)?;
        doorbell.check_page(bits(word(&srq.context, UAR_PAGE), 23, 0))?;
        let mut link =
            Link { size: srq.wqe_size(), ..Link::in_receive_doorbell(doorbell.words[0]) };
        let wqe = &mut [0; MAX_WQE_LEN][..link.len()];
        for _ in 0..doorbell.receive_count() {
            let address = u64::from(word(&srq.context, WQE_BASE)) << 32 | u64::from(link.address);
            io.fetch(srq.pd(), word(&srq.context, WQE_KEY), address, wqe)?;
            srq.queue.take(link, &mut work.load)?;
            let segments = wqe.chunks(UNIT).skip(1);
            let used = segments.take_while(|segment| !segment.starts_with(&END_OF_LIST)).count();
            let spans = wqe::scatter_list(&wqe[..(1 + used) * UNIT]);
            let tag = Tag::new(link, wqe, true).pack();
            work.engine.post_shared(srqn, Receive { tag, spans });
            link.address = Link::in_header(wqe).address;
        }
        Ok(())
    }
}
