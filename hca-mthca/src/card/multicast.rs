//! Attaches UD QPs to multicast groups.
//!
//! The card's table has a bucket for each hash, and a chain of overflow entries behind it. The
//! driver never reads it back: a change rewrites the whole chain from the attachments. A group's
//! first attachment is its leader, whose index gives the group its place in the chain and its
//! overflow entry.

use mad_core::driver::DriverError;
use mad_core::qp::QpType;
use mad_core::verbs::Qp;
use mad_core::wire::{Gid, Lid};

use super::{Card, require};
use crate::Result;
use crate::hw::context::Mgm;
use crate::hw::{command, register};
use crate::records::Attachment;

impl Card<'_> {
    /// The attachments to a group, with their indices.
    fn members(&self, group: [u8; 16]) -> impl Iterator<Item = (u32, &Attachment)> {
        (0..)
            .zip(self.tables.attachments.records.iter())
            .filter(move |(_, member)| member.generation != 0 && member.group == group)
    }

    /// Checks the arguments, and gives the attachment's index if there is one.
    fn find_attachment(&self, qp: Qp, group: Gid, lid: Lid) -> Result<Option<u32>> {
        let qp_type = self.tables.qps.find(qp.handle())?.qp_type();
        require(qp_type == QpType::Ud, "only a UD QP can be in a multicast group")?;
        require(matches!(group.octets(), [0xff, ..]), "the GID is not a multicast one")?;
        require(lid.is_multicast(), "the LID is not a multicast one")?;
        let mut members = self.members(group.octets());
        Ok(members.find(|(_, member)| member.qp == qp.handle().index()).map(|(index, _)| index))
    }

    pub(crate) fn attach_multicast(&mut self, qp: Qp, group: Gid, lid: Lid) -> Result {
        if self.find_attachment(qp, group, lid)?.is_some() {
            return Ok(());
        }
        let (index, group) = (self.tables.attachments.vacancy()?, group.octets());
        if self.members(group).count() >= self.state.limits.group_members.into() {
            return Err(DriverError::Exhausted("the multicast group, which takes up to 56 QPs"));
        }
        self.run_with(command::MGID_HASH, &group)?;
        let hash = self.bus.read_register(register::HCR_OUTPUT_LOW) as u16;
        if hash >= self.state.resources.multicast_buckets {
            let cause = "the firmware hashed a group to no bucket; restart the card";
            return Err(self.fail(DriverError::Device(cause)));
        }
        let (generation, qp) = (self.state.next_generation(), qp.handle().index());
        *self.tables.attachments.at(index)? = Attachment { generation, qp, group, hash };
        let qp = self.tables.qps.at(qp)?;
        qp.multicast_groups = qp.multicast_groups.wrapping_add(1);
        self.write_chain(hash).or_else(|error| self.detach(index).and(Err(error)))
    }

    pub(crate) fn detach_multicast(&mut self, qp: Qp, group: Gid, lid: Lid) -> Result {
        let index = self.find_attachment(qp, group, lid)?;
        self.detach(index.ok_or(DriverError::Invalid("the QP is not attached to that group"))?)
    }

    pub(super) fn detach_all(&mut self) -> Result {
        (0..self.tables.attachments.len()).try_for_each(|index| self.detach(index))
    }

    fn detach(&mut self, index: u32) -> Result {
        let attachment = core::mem::take(self.tables.attachments.at(index)?);
        if attachment.generation != 0 {
            let qp = self.tables.qps.at(attachment.qp)?;
            qp.multicast_groups = qp.multicast_groups.wrapping_sub(1);
            if let Err(error) = self.write_chain(attachment.hash) {
                // The card would go on delivering to a QP that can now be destroyed.
                self.fail(error);
            }
        }
        Ok(())
    }

    /// The last leader of a group with this hash that comes before an index.
    fn leader_before(&self, hash: u16, end: u32) -> Option<u32> {
        (0..end).rev().find(|&index| {
            self.tables.attachments.get(index).is_ok_and(|attachment| {
                attachment.hash == hash
                    && self
                        .members(attachment.group)
                        .next()
                        .is_some_and(|(first, _)| first == index)
            })
        })
    }

    /// Writes the chain from its end, so that the card never follows a link to a stale entry.
    #[inline(never)]
    fn write_chain(&mut self, hash: u16) -> Result {
        let (mut leader, mut next) =
            (self.leader_before(hash, self.tables.attachments.len()), 0u32);
        if leader.is_none() {
            return self.run_with(command::WRITE_MGM.on(hash.into()), &[]);
        }
        while let Some(index) = leader {
            let group = self.tables.attachments.get(index)?.group;
            let mut entry = Mgm::ZERO;
            let qps =
                self.members(group).filter_map(|(_, member)| self.tables.qps.get(member.qp).ok());
            entry
                .set(Mgm::NEXT, next << 6)
                .set(Mgm::GROUP, group)
                .set_members(qps.map(|qp| qp.queues.qpn));
            leader = self.leader_before(hash, index);
            next = match leader {
                Some(_) => index.wrapping_add(self.state.resources.multicast_buckets.into()),
                None => hash.into(),
            };
            self.run_with(command::WRITE_MGM.on(next), &entry.0)?;
        }
        Ok(())
    }
}
