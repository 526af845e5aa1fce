//! Cuts the caller's storage into tables.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::Profile;
use crate::dma::Memory;
use crate::hw::PORTS;
use crate::hw::context::SEGMENT_PAGES;
use crate::pci::SavedConfig;
use crate::queue::{EntryRing, MadGeometry, Slot, pages_for};
use crate::records::{
    AhRecord, Attachment, CqRecord, PdRecord, PortTables, QpRecord, RegionRecord, SPECIAL_QPS,
};
use crate::runs::Runs;
use crate::table::Table;

/// The command inbox and outbox are the first two pages of the page table.
pub(crate) const MAILBOX_PAGES: u32 = 2;

/// An amount of, or a place in, each of the three things that are handed out in runs.
///
/// The event queue's share comes first, then each port's, then that of the data objects. Each
/// searches from the start of its own, so data objects can never keep a port from opening.
#[derive(Clone, Copy)]
pub(crate) struct Share {
    pub pages: u32,
    pub segments: u32,
    pub slots: u32,
}

impl Share {
    pub(crate) const EVENT_QUEUE: Self = Self { pages: MAILBOX_PAGES, segments: 0, slots: 0 };

    /// Adds room for this many objects, each of which may leave part of an MTT segment unused.
    const fn plus(self, objects: u32, pages: u32, slots: u32) -> Self {
        Self {
            pages: self.pages.wrapping_add(pages),
            segments: self.segments.wrapping_add(pages / SEGMENT_PAGES).wrapping_add(objects),
            slots: self.slots.wrapping_add(slots),
        }
    }

    /// Where the share of a port starts, counting ports from 0.
    pub(crate) const fn of_port(profile: &Profile, index: u32) -> Self {
        let mads = MadGeometry::new(profile.mad_depths());
        let cq_pages = pages_for(EntryRing::bytes_for(mads.cq_entries));
        let pages = pages_for(mads.len).wrapping_mul(2).wrapping_add(cq_pages);
        let slots = mads.queues.slots().wrapping_mul(2);
        Self::EVENT_QUEUE
            .plus(1, pages_for(EntryRing::bytes_for(event_queue_entries(profile))), 0)
            .plus(index.wrapping_mul(3), index.wrapping_mul(pages), index.wrapping_mul(slots))
    }

    pub(crate) const fn of_data(profile: &Profile) -> Self {
        Self::of_port(profile, PORTS)
    }
}

/// Policy: room for a completion and an error from each CQ, four events from each QP, and a link
/// that flaps.
pub(crate) const fn event_queue_entries(profile: &Profile) -> u32 {
    let objects = profile.cqs().wrapping_mul(2).wrapping_add(profile.qps().wrapping_mul(4));
    objects.wrapping_add(96).next_power_of_two()
}

/// The part of the arena whose size no profile changes.
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
pub(crate) struct Fixed {
    pub config: SavedConfig,
    pub ports: [PortTables; PORTS as usize],
}

pub(crate) struct Tables<'a> {
    pub fixed: &'a mut Fixed,
    pub pds: Table<'a, PdRecord>,
    pub regions: Table<'a, RegionRecord>,
    pub address_handles: Table<'a, AhRecord>,
    pub cqs: Table<'a, CqRecord>,
    pub qps: Table<'a, QpRecord>,
    pub attachments: Table<'a, Attachment>,
    pub slots: Table<'a, Slot>,
    /// For each slot of a data QP, the indices of the regions that it holds.
    pub holds: Table<'a, [u8; 4]>,
    pub page_runs: Runs<'a>,
    pub segment_runs: Runs<'a>,
    pub slot_runs: Runs<'a>,
}

/// How many records each table has.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    pds: u32,
    regions: u32,
    address_handles: u32,
    pub cqs: u32,
    pub qps: u32,
    attachments: u32,
    holds: u32,
    /// The slots that belong to QP0 and QP1, which hold no regions.
    pub mad_slots: u32,
    pub total: Share,
}

const fn bytes_for<T>(count: u32) -> usize {
    size_of::<T>().saturating_mul(count as usize)
}

/// Takes records from the front of some bytes. zerocopy's `mut_from_` methods would leave a call to
/// `panic` in the image.
macro_rules! cut {
    ($rest:ident, $record:ty, $count:expr) => {{
        let len = bytes_for::<$record>($count);
        let bytes = $rest.split_off_mut(..len)?;
        let (chunks, _) = bytes.as_chunks_mut::<{ size_of::<$record>() }>();
        let records: &mut [$record] = zerocopy::transmute_mut!(chunks);
        records
    }};
}

impl Layout {
    pub(crate) const fn of(profile: &Profile) -> Self {
        let data = Share::of_data(profile);
        let queues = profile.cqs().wrapping_add(profile.qps());
        let with_queues = data.plus(queues, profile.queue_pages(), profile.work_requests());
        // A region's memory is in its own record, so it takes segments but no pages.
        let segments = with_queues.plus(profile.regions(), profile.region_pages(), 0).segments;
        Self {
            pds: profile.pds(),
            regions: profile.regions(),
            address_handles: profile.address_handles(),
            cqs: profile.cqs().wrapping_add(PORTS),
            qps: profile.qps().wrapping_add(SPECIAL_QPS),
            attachments: profile.multicast_attachments(),
            holds: profile.work_requests().wrapping_mul(profile.max_segments()),
            mad_slots: data.slots,
            total: Share { segments, ..with_queues },
        }
    }

    pub(crate) const fn len(&self) -> usize {
        size_of::<Fixed>()
            .saturating_add(bytes_for::<Memory>(self.total.pages))
            .saturating_add(bytes_for::<PdRecord>(self.pds))
            .saturating_add(bytes_for::<RegionRecord>(self.regions))
            .saturating_add(bytes_for::<AhRecord>(self.address_handles))
            .saturating_add(bytes_for::<CqRecord>(self.cqs))
            .saturating_add(bytes_for::<QpRecord>(self.qps))
            .saturating_add(bytes_for::<Attachment>(self.attachments))
            .saturating_add(bytes_for::<Slot>(self.total.slots))
            .saturating_add(bytes_for::<[u8; 4]>(self.holds))
            .saturating_add(self.total.pages as usize)
            .saturating_add(self.total.segments as usize)
            .saturating_add(self.total.slots as usize)
    }

    /// The page table, and the rest.
    #[inline]
    pub(crate) fn cut<'a>(&self, mut rest: &'a mut [u8]) -> Option<(&'a mut [Memory], Tables<'a>)> {
        let fixed = cut!(rest, Fixed, 1).first_mut()?;
        let pages = cut!(rest, Memory, self.total.pages);
        let tables = Tables {
            fixed,
            pds: Table::new(cut!(rest, PdRecord, self.pds), 0),
            regions: Table::new(cut!(rest, RegionRecord, self.regions), 0),
            address_handles: Table::new(cut!(rest, AhRecord, self.address_handles), 0),
            cqs: Table::new(cut!(rest, CqRecord, self.cqs), PORTS),
            qps: Table::new(cut!(rest, QpRecord, self.qps), SPECIAL_QPS),
            attachments: Table::new(cut!(rest, Attachment, self.attachments), 0),
            slots: Table::new(cut!(rest, Slot, self.total.slots), 0),
            holds: Table::new(cut!(rest, [u8; 4], self.holds), 0),
            page_runs: Runs(cut!(rest, u8, self.total.pages)),
            segment_runs: Runs(cut!(rest, u8, self.total.segments)),
            slot_runs: Runs(cut!(rest, u8, self.total.slots)),
        };
        Some((pages, tables))
    }
}

impl Profile {
    /// The bytes of storage that [`Mthca::start`](crate::Mthca::start) needs.
    pub const fn arena_len(&self) -> usize {
        Layout::of(self).len()
    }
}

impl Tables<'_> {
    /// Forgets every object. Their memory must have been freed.
    pub(crate) fn clear(&mut self) {
        for bytes in [
            self.pds.records.as_mut_bytes(),
            self.regions.records.as_mut_bytes(),
            self.address_handles.records.as_mut_bytes(),
            self.cqs.records.as_mut_bytes(),
            self.qps.records.as_mut_bytes(),
            self.attachments.records.as_mut_bytes(),
            self.page_runs.0,
            self.segment_runs.0,
            self.slot_runs.0,
        ] {
            bytes.fill(0);
        }
    }
}
