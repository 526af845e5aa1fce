//! What CQs and EQs share: a ring of entries that the card produces and doorbells consume.

use mad_core::qp::Access;

use super::board::Io;
use super::breach::{Breach, Rule};
use super::bytes::{bit, bits, put_word, quad, word};
use super::region::Regions;
use crate::device::transport::Span;

pub(super) const ENTRY_LEN: usize = 32;
/// Its last byte stays zero, which is the owner bit's value for software.
pub(super) type Entry = [u8; ENTRY_LEN];
/// The two kinds of context differ only between offsets 0x10 and 0x1c.
pub(super) type Context = [u8; 64];

const START: usize = 0x04;
const SIZE_AND_PAGE: usize = 0x0c;
const KEY: usize = 0x1c;
const CONSUMER: usize = 0x28;
const PRODUCER: usize = 0x2c;
const TRANSLATED: u32 = 18;
const IGNORES_OVERRUN: u32 = 17;

#[derive(Clone, Copy)]
pub(super) struct Ring {
    /// As the driver gave it.
    pub(super) context: Context,
    pd: u32,
    producer: u32,
    /// The entries written and not consumed.
    pub(super) unread: u32,
}

impl Ring {
    pub(super) fn new(
        context: Context,
        pd: u32,
        log_max: u8,
        regions: &Regions,
    ) -> Result<Self, Breach> {
        let mut ring = Self { context, pd: bits(pd, 23, 0), producer: 0, unread: 0 };
        Rule::BadParameter
            .unless(ring.log_len() <= log_max.into(), "the ring is over the limit")?;
        let is_aligned = ring.start().is_multiple_of(ENTRY_LEN as u64);
        Rule::BadParameter.unless(is_aligned, "the ring is not aligned to an entry")?;
        ring.check(regions, ring.start(), (ENTRY_LEN as u32) << ring.log_len())?;
        ring.producer = word(&context, PRODUCER) & ring.mask();
        ring.unread = ring.producer.wrapping_sub(word(&context, CONSUMER)) & ring.mask();
        Ok(ring)
    }

    /// The ring in the memory that `new` describes; `None` if the unread entries would not fit.
    /// The producer's index carries over, and the driver copies those entries to just before it.
    pub(super) fn resized(
        &self,
        new: &Context,
        log_max: u8,
        regions: &Regions,
    ) -> Result<Option<Self>, Breach> {
        let mut context = self.context;
        // The start, and the size in the byte after it.
        context[START..=SIZE_AND_PAGE].copy_from_slice(&new[START..=SIZE_AND_PAGE]);
        put_word(&mut context, KEY, word(new, KEY));
        let ring = Self::new(context, self.pd, log_max, regions)?;
        let producer = self.producer & ring.mask();
        Ok((self.unread <= ring.mask()).then_some(Self { producer, unread: self.unread, ..ring }))
    }

    fn flag(&self, position: u32) -> bool {
        bit(word(&self.context, 0), position)
    }

    /// How the driver asked for it to be armed at first.
    pub(super) fn initial_state(&self) -> u32 {
        bits(word(&self.context, 0), 11, 8)
    }

    fn start(&self) -> u64 {
        quad(&self.context, START)
    }

    fn log_len(&self) -> u32 {
        bits(word(&self.context, SIZE_AND_PAGE), 28, 24)
    }

    fn mask(&self) -> u32 {
        (1 << self.log_len()) - 1
    }

    pub(super) fn uar_page(&self) -> u32 {
        bits(word(&self.context, SIZE_AND_PAGE), 23, 0)
    }

    fn key(&self) -> Option<u32> {
        self.flag(TRANSLATED).then(|| word(&self.context, KEY))
    }

    fn consumer(&self) -> u32 {
        self.producer.wrapping_sub(self.unread) & self.mask()
    }

    fn check(&self, regions: &Regions, address: u64, len: u32) -> Result<(), Breach> {
        let check = |key| regions.check(self.pd, Span { key, address, len }, Access::LOCAL_WRITE);
        self.key().map_or(Ok(()), check)
    }

    /// One slot always stays empty. Owner bits play no part.
    pub(super) fn is_full(&self) -> bool {
        self.unread == self.mask() && !self.flag(IGNORES_OVERRUN)
    }

    pub(super) fn push(&mut self, io: &mut Io<'_>, entry: &Entry) -> Result<(), Breach> {
        let mut address = self.start().wrapping_add(u64::from(self.producer) * ENTRY_LEN as u64);
        self.check(io.regions, address, ENTRY_LEN as u32)?;
        if let Some(key) = self.key() {
            (address, _) = io.regions.locate(io.memory, key, address, ENTRY_LEN)?;
        }
        // The owner byte goes last, as a guest's CPU may be polling it.
        let (body, owner) = entry.split_at(ENTRY_LEN - 1);
        io.memory.write(io.bus, address, body)?;
        io.memory.write(io.bus, address + body.len() as u64, owner)?;
        self.producer = (self.producer + 1) & self.mask();
        self.unread = (self.unread + 1).min(self.mask());
        Ok(())
    }

    /// How far the consumer's index is from this one.
    pub(super) fn distance_to(&self, index: u32) -> u64 {
        (index.wrapping_sub(self.consumer()) & self.mask()).into()
    }

    pub(super) fn consume(&mut self, count: u64) -> Result<(), Breach> {
        let unread = u64::from(self.unread);
        self.unread = unread.saturating_sub(count) as u32;
        if count > unread && !self.flag(IGNORES_OVERRUN) {
            let particulars = format!("{count} entries were given back of {unread} written");
            return Err(Rule::ConsumerPastProducer.broken(particulars));
        }
        Ok(())
    }

    /// The context as it is now.
    pub(super) fn describe(&self, status: u32, state: u32) -> Context {
        let mut context = self.context;
        put_word(&mut context, 0, status << 28 | word(&self.context, 0) & 0x0fff_f0ff | state << 8);
        put_word(&mut context, CONSUMER, self.consumer());
        put_word(&mut context, PRODUCER, self.producer);
        context
    }
}
