//! A request to the SA, the ways in which it chooses records, and the records of its answer.

use mad_core::Address;
use mad_core::wire::{Mad, Mtu, PKey, Rate, Selector, Status};

/// The longest answer, which bounds the work that one query can cause (policy).
pub(super) const MAX_TABLE_BYTES: usize = 64 << 20;
/// The most services, and the most subscriptions (policy).
pub(super) const MAX_RECORDS: usize = 1 << 17;

pub(super) struct Query<'a> {
    pub(super) mad: &'a Mad,
    /// The component mask.
    pub(super) mask: u64,
    /// It has the SA's key.
    pub(super) is_trusted: bool,
    pub(super) source: Address,
}

impl Query<'_> {
    /// Whether it gives all of these components.
    pub(super) fn has(&self, components: u64) -> bool {
        self.mask & components == components
    }

    /// Whether a record has the values of the components that the query gives, for a record whose
    /// components have these lengths in bytes.
    pub(super) fn matches(&self, record: &[u8], lengths: &[usize]) -> bool {
        let (wanted, mut end) = (&self.mad.as_bytes()[Mad::SA_DATA_OFFSET..], 0);
        (0..).zip(lengths).all(|(bit, len)| {
            end += len;
            !self.has(1 << bit) || record[end - len..end] == wanted[end - len..end]
        })
    }

    /// What it asks of an MTU, a rate or a lifetime, whose selector and value are `components`.
    pub(super) fn bound<T>(&self, components: u64, selector: Selector, value: T) -> Bound<T> {
        Bound(if self.has(components) { selector } else { Selector::BEST }, value)
    }
}

pub(super) fn is_default_partition(pkey: PKey) -> bool {
    pkey.partition() == PKey::DEFAULT.partition()
}

/// A value that has a next lower one.
pub(super) trait Stepped: Copy + Ord {
    /// `None` for the lowest.
    fn lower(self) -> Option<Self>;

    fn is_valid(self) -> bool {
        true
    }
}

impl Stepped for u8 {
    fn lower(self) -> Option<Self> {
        self.checked_sub(1)
    }
}

impl Stepped for Mtu {
    fn lower(self) -> Option<Self> {
        self.get().lower().map(Self::new)
    }

    fn is_valid(self) -> bool {
        self >= Self::BYTES_256
    }
}

impl Stepped for Rate {
    fn lower(self) -> Option<Self> {
        Some(Self::at_most(self.gigabits()? - 1))
    }

    fn is_valid(self) -> bool {
        self.gigabits().is_some()
    }
}

pub(super) struct Bound<T>(Selector, T);

impl<T: Stepped> Bound<T> {
    pub(super) fn admits(&self, value: T) -> bool {
        match self.0 {
            Selector::GREATER_THAN => value > self.1,
            Selector::LESS_THAN => value < self.1,
            Selector::EXACTLY => value == self.1,
            _ => true,
        }
    }

    /// The highest value up to `best` that it admits.
    pub(super) fn choose(&self, best: T) -> Option<T> {
        let candidates = [Some(best), Some(self.1), self.1.lower()].into_iter().flatten();
        candidates.filter(|&it| it <= best && it.is_valid() && self.admits(it)).max()
    }
}

/// Records as they go on the wire.
#[derive(Default)]
pub(super) struct Table {
    pub(super) bytes: Vec<u8>,
    pub(super) stride: usize,
}

impl Table {
    pub(super) fn of(records: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Result<Self, Status> {
        let mut table = Self::default();
        records.into_iter().try_for_each(|record| table.push(record.as_ref()))?;
        Ok(table)
    }

    pub(super) fn push(&mut self, record: &[u8]) -> Result<(), Status> {
        self.stride = record.len().next_multiple_of(8);
        let end = self.bytes.len() + self.stride;
        if end > MAX_TABLE_BYTES {
            return Err(Status::SA_NO_RESOURCES);
        }
        self.bytes.extend(record);
        self.bytes.resize(end, 0);
        Ok(())
    }

    pub(super) fn len(&self) -> usize {
        self.bytes.len().checked_div(self.stride).unwrap_or(0)
    }
}
