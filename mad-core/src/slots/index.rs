//! A hash table with chaining. The keys stay with its user.

use super::NIL;

record! {
    pub(crate) struct Link {
        pub index: u32,
    }
}

impl Link {
    pub(crate) const NONE: Self = Self { index: NIL };
}

/// The bucket for a hash, of this many.
#[inline]
pub(crate) fn bucket_of(hash: u32, buckets: u32) -> u32 {
    (u64::from(hash).wrapping_mul(buckets.into()) >> 32) as u32
}

pub(crate) trait HashIndex {
    /// The first entry of the bucket for this hash.
    fn bucket(&mut self, hash: u32) -> Option<&mut Link>;

    /// The entry that follows this one in its bucket.
    fn next(&mut self, entry: u32) -> Option<&mut Link>;

    #[cfg_attr(target_pointer_width = "64", inline(always))]
    fn insert(&mut self, hash: u32, entry: u32) -> Option<()> {
        let first = core::mem::replace(self.bucket(hash)?, Link { index: entry });
        *self.next(entry)? = first;
        Some(())
    }

    #[cfg_attr(target_pointer_width = "64", inline(always))]
    fn remove(&mut self, hash: u32, entry: u32) -> Option<()> {
        let after = *self.next(entry)?;
        let mut link = self.bucket(hash)?;
        while link.index != entry {
            let next = link.index;
            link = self.next(next)?;
        }
        *link = after;
        Some(())
    }

    /// `has_key` gives `None` for an entry that is out of range, as the end of a bucket is.
    #[cfg_attr(target_pointer_width = "64", inline(always))]
    fn find(&mut self, hash: u32, has_key: impl Fn(&mut Self, u32) -> Option<bool>) -> Option<u32> {
        let mut entry = self.bucket(hash)?.index;
        while !has_key(self, entry)? {
            entry = self.next(entry)?.index;
        }
        Some(entry)
    }
}
