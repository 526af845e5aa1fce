//! The bytes of regions: their keys, their places, and the lists that name them.

use core::ops::Range;

use mad_core::driver::{CompletionStatus, DriverError};
use mad_core::qp::Access;
use mad_core::verbs::provider::{Holds, Objects};
use mad_core::verbs::{Handle, Pd, RemoteAddress};

use super::storage::{Memory, Soft};

/// So that a program can keep any number in a region.
const ALIGNMENT: usize = 8;

/// The key has the region's index, and some of its generation so that it stays revoked.
pub(super) fn start_of(handle: Handle) -> RemoteAddress {
    let place = handle.index().wrapping_add(1);
    RemoteAddress::new(u64::from(place) << 32, place << 16 | handle.generation() & 0xffff)
}

/// The region's index and the offset in it, whether or not the key is right.
pub(super) fn place_of(at: RemoteAddress) -> (u32, usize) {
    ((at.key() >> 16).wrapping_sub(1), at.address() as u32 as usize)
}

impl Memory {
    /// These bytes of a region, whose bounds have been checked.
    pub(super) fn part<'a>(
        &'a mut self,
        all: &'a mut [u8],
        offset: usize,
        len: usize,
    ) -> Option<&'a mut [u8]> {
        let bytes = match self {
            Self::Allocated(start) => all.get_mut(*start..)?,
            Self::Registered(bytes) => bytes,
        };
        bytes.get_mut(offset..)?.get_mut(..len)
    }
}

pub(super) fn permits(
    objects: &mut Objects<'_, Soft>,
    pd: Pd,
    at: RemoteAddress,
    len: u32,
    need: Access,
) -> bool {
    let (index, offset) = place_of(at);
    objects.regions.at(index).is_some_and(|region| {
        region.id().remote().plus(offset as u64) == at
            && region.permits(pd, need)
            && region.check_bounds(offset, len as usize).is_ok()
    })
}

/// Calls `copy` on each part of `len` bytes from an offset of a request's list, with where the part
/// starts among them.
pub(super) fn walk(
    objects: &mut Objects<'_, Soft>,
    all: &mut [u8],
    holds: &Holds,
    bytes: Range<u32>,
    copy: &mut dyn FnMut(usize, &mut [u8]),
) -> Result<(), CompletionStatus> {
    let mut offset = bytes.start;
    while offset < bytes.end {
        let part = objects.locate(holds, offset).and_then(|(index, part)| {
            let len = part.len().min((bytes.end - offset) as usize);
            objects.regions.at(index)?.device.part(all, part.start, len)
        });
        let part = part.ok_or(CompletionStatus::LOCAL_PROTECTION_ERROR)?;
        copy(offset.wrapping_sub(bytes.start) as usize, part);
        offset += part.len() as u32;
    }
    Ok(())
}

/// Zeroes the first gap between the allocated regions that is long enough, and says where it is.
pub(super) fn allocate(
    objects: &mut Objects<'_, Soft>,
    all: &mut [u8],
    len: usize,
) -> Result<usize, DriverError> {
    let mut start = all.as_ptr().addr().wrapping_neg() % ALIGNMENT;
    loop {
        let (before, mut index) = (start, 0);
        while let Some(region) = objects.regions.next_from(&mut index) {
            if let Memory::Allocated(other) = objects.regions.get(region)?.device
                && other < start.saturating_add(len)
                && start < other + region.size()
            {
                start = other + region.size().next_multiple_of(ALIGNMENT);
            }
        }
        let gap = all.get_mut(start..).and_then(|rest| rest.get_mut(..len));
        let gap =
            gap.ok_or(DriverError::Exhausted("the bytes that the HCA was given for regions"))?;
        if start == before {
            gap.fill(0);
            return Ok(start);
        }
    }
}
