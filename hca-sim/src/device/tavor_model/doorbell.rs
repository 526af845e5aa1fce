//! BAR2: the pages of doorbells (UAR).

use std::collections::BTreeMap;

use super::breach::{Breach, Rule};
use super::bytes::word;
use super::query::SRQS;
use super::{Bus, Card};

#[derive(Default)]
pub(super) struct Doorbells {
    /// Log2 of a page's length in units of 4 KiB.
    page_order: u8,
    /// For each page, the offset and the value of a first word that waits for its second.
    halves: BTreeMap<u32, (u64, u32)>,
}

impl Doorbells {
    pub(super) fn new(page_order: u8) -> Result<Self, Breach> {
        Rule::BadParameter.unless(page_order <= 11, "a UAR page is larger than BAR2")?;
        Ok(Self { page_order, halves: BTreeMap::new() })
    }

    /// The offset and the words of the doorbell that this write completes.
    fn assemble(
        &mut self,
        page: u32,
        offset: u64,
        from: &[u8],
    ) -> Result<Option<(u64, [u32; 2])>, Breach> {
        let first = word(from, 0);
        match (self.halves.remove(&page), offset.is_multiple_of(8), from.len()) {
            (None, true, 8) => Ok(Some((offset, [first, word(from, 4)]))),
            (None, true, _) => {
                self.halves.insert(page, (offset, first));
                Ok(None)
            }
            (Some((start, half)), false, 4) if start + 4 == offset => {
                Ok(Some((start, [half, first])))
            }
            _ => Err(Rule::TornDoorbell
                .broken(format!("the write at {offset:#x} of page {page} does not pair up"))),
        }
    }
}

pub(super) fn check_page(rung: u32, own: u32) -> Result<(), Breach> {
    if rung == own {
        return Ok(());
    }
    Err(Rule::WrongUarPage.broken(format!("rung on page {rung}, but the context has {own}")))
}

impl Card {
    pub(super) fn write_doorbell(&mut self, bus: &mut dyn Bus, offset: u64, from: &[u8]) {
        let page_len = 4096 << self.hca.doorbells.page_order;
        let page = (offset / page_len) as u32;
        let assembled = self.hca.doorbells.assemble(page, offset % page_len, from);
        let Some((offset, words)) = self.breaches.check(assembled).flatten() else { return };
        let (name, result) = match offset {
            0x10 => ("send", self.ring_send(bus, page, words)),
            0x18 if words[1] >> 8 < 1 << SRQS.log_max => {
                ("SRQ", self.ring_shared(bus, page, words))
            }
            0x18 => ("receive", self.ring_receive(bus, page, words)),
            0x20 => ("CQ", self.ring_cq(bus, page, words)),
            0x28 => ("EQ", self.ring_eq(bus, page, words)),
            _ => ("a", Err(Rule::UnknownDoorbell.broken(format!("none is at {offset:#x}")))),
        };
        if let Err(breach) = result {
            let [first, second] = words;
            let breach = breach.during(format_args!("{name} doorbell {first:08x} {second:08x}"));
            self.breaches.record(breach);
        }
        self.deliver_reports(bus);
    }
}
