//! BAR2: the pages of doorbells (UAR).

use std::collections::BTreeMap;

use super::breach::{Breach, Rule};
use super::bytes::{bits, word};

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

    /// The doorbell that this write to BAR2 completes, if it does.
    pub(super) fn write(&mut self, offset: u64, from: &[u8]) -> Result<Option<Doorbell>, Breach> {
        let page_len = 4096 << self.page_order;
        let (page, offset, first) = ((offset / page_len) as u32, offset % page_len, word(from, 0));
        match (self.halves.remove(&page), offset.is_multiple_of(8), from.len()) {
            (None, true, 8) => Ok(Some(Doorbell { page, offset, words: [first, word(from, 4)] })),
            (None, true, _) => {
                self.halves.insert(page, (offset, first));
                Ok(None)
            }
            (Some((start, half)), false, 4) if start + 4 == offset => {
                Ok(Some(Doorbell { page, offset: start, words: [half, first] }))
            }
            _ => Err(Rule::TornDoorbell
                .broken(format!("the write at {offset:#x} of page {page} does not pair up"))),
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Doorbell {
    page: u32,
    /// Within the page.
    pub(super) offset: u64,
    pub(super) words: [u32; 2],
}

impl Doorbell {
    pub(super) fn check_page(self, own: u32) -> Result<(), Breach> {
        if self.page == own {
            return Ok(());
        }
        Err(Rule::WrongUarPage
            .broken(format!("rung on page {}, but the context has {own}", self.page)))
    }

    /// The QP or the SRQ of a send or receive doorbell.
    pub(super) fn queue_number(self) -> u32 {
        self.words[1] >> 8
    }

    /// The WQEs that a receive doorbell is for.
    pub(super) fn receive_count(self) -> u32 {
        match bits(self.words[1], 7, 0) {
            0 => 256,
            count => count,
        }
    }
}
