//! Attaches UD QPs to multicast groups.
//!
//! The card's table has a bucket for each hash, and a chain of overflow entries behind it. The
//! driver never reads it back: a change rewrites the whole chain from the attachments. The index of
//! a group's first attachment gives the group its place in the chain and its overflow entry.

use mad_core::driver::DriverError;
use mad_core::verbs::Qp;
use mad_core::wire::Gid;

use crate::Result;
use crate::hca::Hca;
use crate::hw::context::Mgm;
use crate::hw::{command, register};

#[derive(Clone, Copy)]
pub(crate) struct Attachment {
    pub(super) qp: Qp,
    pub(super) group: Gid,
    hash: u16,
}

pub(crate) struct Groups<'a>(pub &'a mut [Option<Attachment>]);

impl Groups<'_> {
    /// The QPs of a group, with the indices of their attachments.
    fn members(&self, group: Gid) -> impl Iterator<Item = (usize, Qp)> {
        let attachments = self.0.iter().enumerate();
        attachments
            .filter_map(move |(at, one)| Some((at, one.filter(|one| one.group == group)?.qp)))
    }

    /// The index of an attachment.
    pub(crate) fn find(&self, qp: Qp, group: Gid) -> Option<usize> {
        self.members(group).find(|(_, member)| member.handle() == qp.handle()).map(|(at, _)| at)
    }

    /// Adds an attachment that is not there.
    pub(crate) fn attach(&mut self, hca: &mut Hca<'_>, qp: Qp, group: Gid) -> Result {
        if self.members(group).count() >= hca.setup.limits.group_members.into() {
            return Err(DriverError::Exhausted("the multicast group, which takes up to 56 QPs"));
        }
        let vacancy = self.0.iter_mut().enumerate().find(|(_, place)| place.is_none());
        let (index, place) =
            vacancy.ok_or(DriverError::Exhausted("the profile's multicast attachments"))?;
        hca.firmware.run_with(command::MGID_HASH, &group.octets())?;
        let hash = hca.bus().read(register::HCR_OUTPUT_LOW) as u16;
        if hash >= hca.setup.resources.multicast_buckets {
            let cause = "the firmware hashed a group to no bucket; restart the card";
            return Err(hca.bus().fail(DriverError::Device(cause)));
        }
        *place = Some(Attachment { qp, group, hash });
        self.write_chain(hca, hash).inspect_err(|_| self.detach(hca, index))
    }

    pub(super) fn detach(&mut self, hca: &mut Hca<'_>, index: usize) {
        if let Some(attachment) = self.0.get_mut(index).and_then(Option::take)
            && let Err(error) = self.write_chain(hca, attachment.hash)
        {
            // The card would go on delivering to a QP that can now be destroyed.
            hca.bus().fail(error);
        }
    }

    /// The last group with this hash whose first attachment comes before an index.
    fn group_before(&self, hash: u16, end: usize) -> Option<(usize, Gid)> {
        self.0.iter().enumerate().take(end).rev().find_map(|(index, attachment)| {
            let group = attachment.filter(|attachment| attachment.hash == hash)?.group;
            (self.members(group).next()?.0 == index).then_some((index, group))
        })
    }

    /// Writes the chain from its end, so that the card never follows a link to a stale entry.
    #[inline(never)]
    fn write_chain(&self, hca: &mut Hca<'_>, hash: u16) -> Result {
        let (mut current, mut next) = (self.group_before(hash, self.0.len()), 0u32);
        if current.is_none() {
            return hca.firmware.run_with(command::WRITE_MGM.on(hash.into()), &[]);
        }
        while let Some((index, group)) = current {
            let mut entry = Mgm::ZERO;
            entry
                .set(Mgm::NEXT, next << 6)
                .set(Mgm::GROUP, group.octets())
                .set_members(self.members(group).map(|(_, qp)| qp.number().get()));
            current = self.group_before(hash, index);
            next = match current {
                Some(_) => {
                    (index as u32).wrapping_add(hca.setup.resources.multicast_buckets.into())
                }
                None => hash.into(),
            };
            hca.firmware.run_with(command::WRITE_MGM.on(next), &entry.0)?;
        }
        Ok(())
    }
}
