//! Shared receive queues: their commands, their doorbell and their limit.
//!
//! They share the receive doorbell with QPs, and have the numbers that QPs may not. Their WQEs are
//! all of one size, and are linked in the order in which the driver freed them.

use super::breach::{Breach, Rule};
use super::bytes::{bits, put_word, word};
use super::command::{Answer, Command};
use super::doorbell::check_page;
use super::eq::Event;
use super::posting::receive_count;
use super::qp::WorkQueue;
use super::query::MAX_WQE_LEN;
use super::table::unknown;
use super::wqe::{self, Link, Tag, UNIT};
use super::{Bus, Card};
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
    pub(super) work: WorkQueue,
}

impl SharedQueue {
    pub(super) fn pd(&self) -> u32 {
        bits(word(&self.context, PD), 23, 0)
    }

    fn wqe_size(&self) -> u8 {
        bits(word(&self.context, WQE_SIZE), 5, 0) as u8
    }
}

impl Card {
    fn srq(&mut self, srqn: u32) -> Result<&mut SharedQueue, Breach> {
        self.hca.srqs.get_mut(srqn).ok_or_else(|| unknown("SRQ", srqn))
    }

    pub(super) fn create_srq(&mut self, bus: &mut dyn Bus, command: &Command) -> Answer {
        let (srqn, context) = (command.modifier, self.inbox(bus, command)?);
        Rule::NumberOutOfRange
            .unless(self.hca.srqs.index_of(srqn) == srqn, "past the SRQ table")?;
        let srq = SharedQueue { context, limit: 0, work: WorkQueue::new(0, true) };
        Rule::BadParameter.unless(srq.wqe_size() > 0, "the size of its WQEs is 0")?;
        self.hca.srqs.insert(srqn, srq)?;
        Ok(0)
    }

    fn describe_srq(&mut self, srqn: u32) -> Result<Context, Breach> {
        let count = self.hca.engine.shared_len(srqn).min(u16::MAX.into()) as u32;
        let &mut SharedQueue { mut context, limit, .. } = self.srq(srqn)?;
        put_word(&mut context, LIMIT_AND_COUNT, u32::from(limit) << 16 | count);
        Ok(context)
    }

    pub(super) fn query_srq(&mut self, bus: &mut dyn Bus, command: &Command) -> Answer {
        let context = self.describe_srq(command.modifier)?;
        self.outbox(bus, command, &context)
    }

    pub(super) fn destroy_srq(&mut self, bus: &mut dyn Bus, command: &Command) -> Answer {
        let srqn = command.modifier;
        let context = self.describe_srq(srqn)?;
        if let Some((qpn, _)) = self.hca.qps.iter().find(|(_, qp)| qp.srqn == Some(srqn)) {
            return Err(Rule::SrqInUse.broken(format!("QP {qpn:#x} has not been reset")).into());
        }
        self.hca.load -= self.srq(srqn)?.work.load;
        self.hca.srqs.remove(srqn);
        self.hca.engine.destroy_shared(srqn);
        self.optional_outbox(bus, command, &context)
    }

    pub(super) fn arm_srq(&mut self, _: &mut dyn Bus, command: &Command) -> Answer {
        let limit = u16::try_from(command.input);
        self.srq(command.modifier)?.limit =
            limit.map_err(|_| Rule::BadParameter.broken("the limit is over 65,535"))?;
        Ok(0)
    }

    pub(super) fn check_srq_limit(&mut self, bus: &mut dyn Bus, srqn: u32) {
        if let Some(srq) = self.hca.srqs.get_mut(srqn)
            && self.hca.engine.shared_len(srqn) < srq.limit.into()
        {
            srq.limit = 0;
            self.raise(bus, Event::SrqLimit { srqn });
        }
    }

    /// A WQE that cannot be read is lost, with the rest of its doorbell's.
    pub(super) fn ring_shared(
        &mut self,
        bus: &mut dyn Bus,
        page: u32,
        [first, second]: [u32; 2],
    ) -> Result<(), Breach> {
        let srqn = second >> 8;
        let srq = self.srq(srqn)?;
        let (context, pd, size, mut work) = (srq.context, srq.pd(), srq.wqe_size(), srq.work);
        check_page(page, bits(word(&context, UAR_PAGE), 23, 0))?;
        let mut link = Link { size, ..Link::in_receive_doorbell(first) };
        let wqe = &mut [0; MAX_WQE_LEN][..link.len()];
        let walked = (0..receive_count(second)).try_for_each(|_| {
            let address = u64::from(word(&context, WQE_BASE)) << 32 | u64::from(link.address);
            self.memory.fetch(bus, pd, word(&context, WQE_KEY), address, wqe)?;
            work.take(link, &mut self.hca.load)?;
            let segments = wqe.chunks(UNIT).skip(1);
            let used = segments.take_while(|segment| !segment.starts_with(&END_OF_LIST)).count();
            let spans = wqe::scatter_list(&wqe[..(1 + used) * UNIT]);
            let tag = Tag::new(link, wqe, true).pack();
            self.hca.engine.post_shared(srqn, Receive { tag, spans });
            link.address = Link::in_header(wqe).address;
            Ok(())
        });
        self.srq(srqn)?.work = work;
        walked
    }
}
