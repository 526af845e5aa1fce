//! Turns a profile into the sizes of the driver's tables, and gives each user its part of them.
//!
//! The event queue's pages and MTT segments come first, then each port's, then those of data
//! queues and of regions. So data objects can never keep a port from opening.

use mad_core::qp::QpType;

use crate::arena::{self, DataLengths, Lengths};
use crate::data::Zones;
use crate::hca::Zone;
use crate::hw::PORTS;
use crate::hw::context::SEGMENT_PAGES;
use crate::placement::{Counts, SPECIAL_QPS};
use crate::queue::{MadGeometry, ring_len};
use crate::{PAGE_LEN, Profile};

const fn pages_for(len: u32) -> u32 {
    len.div_ceil(PAGE_LEN as u32)
}

/// How much of the tables some users take together.
#[derive(Clone, Copy)]
struct Extent {
    blocks: u32,
    segments: u32,
    keys: u32,
}

impl Extent {
    const NONE: Self = Self { blocks: 0, segments: 0, keys: 0 };

    /// Adds this many buffers, each of which may leave part of an MTT segment unused.
    const fn plus(self, buffers: u32, blocks: u32, pages: u32) -> Self {
        Self {
            blocks: self.blocks.wrapping_add(blocks),
            segments: self.segments.wrapping_add(pages / SEGMENT_PAGES).wrapping_add(buffers),
            keys: self.keys.wrapping_add(buffers),
        }
    }

    const fn zone_until(self, end: Self) -> Zone {
        Zone { blocks: self.blocks..end.blocks, first_segment: self.segments }
    }
}

/// The event queue and the first so many ports.
const fn with_ports(profile: &Profile, ports: u32) -> Extent {
    let mads = MadGeometry::new(profile.mad_depths());
    let qps = pages_for(mads.qp.len(QpType::Gsi)).wrapping_mul(2);
    let pages = qps.wrapping_add(pages_for(ring_len(mads.cq_entries))).wrapping_mul(ports);
    let eq = pages_for(ring_len(event_queue_entries(profile)));
    Extent::NONE.plus(1, eq, eq).plus(ports.wrapping_mul(3), pages, pages)
}

const fn with_queues(profile: &Profile) -> Extent {
    let queues = profile.cqs().wrapping_add(profile.qps()).wrapping_add(profile.srqs());
    with_ports(profile, PORTS).plus(queues, profile.queue_pages(), profile.queue_pages())
}

const fn with_regions(profile: &Profile) -> Extent {
    with_queues(profile).plus(profile.regions(), profile.regions(), profile.region_pages())
}

/// Policy: room for two events from each CQ and SRQ, four from each QP, and a link that flaps.
pub(crate) const fn event_queue_entries(profile: &Profile) -> u32 {
    let queues = profile.cqs().wrapping_add(profile.srqs()).wrapping_mul(2);
    queues.wrapping_add(profile.qps().wrapping_mul(4)).wrapping_add(96).next_power_of_two()
}

pub(crate) const fn event_queue_zone(profile: &Profile) -> Zone {
    Extent::NONE.zone_until(with_ports(profile, 0))
}

pub(crate) const fn port_zone(profile: &Profile, port: u8) -> Zone {
    with_ports(profile, port.wrapping_sub(1) as u32).zone_until(with_ports(profile, port as u32))
}

pub(crate) const fn data_zones(profile: &Profile) -> Zones {
    Zones {
        queues: with_ports(profile, PORTS).zone_until(with_queues(profile)),
        regions: with_queues(profile).zone_until(with_regions(profile)),
    }
}

/// What the card's own tables must hold.
pub(crate) const fn counts(profile: &Profile) -> Counts {
    let Extent { segments, keys, .. } = with_regions(profile);
    Counts {
        qps: profile.qps().wrapping_add(SPECIAL_QPS),
        cqs: profile.cqs().wrapping_add(PORTS),
        srqs: profile.srqs(),
        pds: profile.pds(),
        keys,
        segments,
        multicast_attachments: profile.multicast_attachments(),
        responder_resources: profile.responder_resources(),
    }
}

#[inline(always)]
pub(crate) const fn lengths(profile: &Profile) -> (Lengths, DataLengths) {
    let Extent { blocks, segments, keys } = with_regions(profile);
    // An SRQ keeps one entry free, and a QP one for a probe.
    let slots = profile.work_requests().wrapping_add(profile.srqs()).wrapping_add(profile.qps());
    let base = Lengths {
        config: 1,
        ports: PORTS,
        mad_slots: MadGeometry::new(profile.mad_depths()).qp.slots().wrapping_mul(SPECIAL_QPS),
        blocks,
        taken_blocks: blocks,
        taken_segments: segments,
        taken_mpts: keys,
    };
    let data = DataLengths {
        state: profile.has_data() as u32,
        pds: profile.pds(),
        regions: profile.regions(),
        address_handles: profile.address_handles(),
        cqs: profile.cqs(),
        srqs: profile.srqs(),
        qps: profile.qps(),
        // A request is checked and held before its queue is found to be full.
        holds: slots.wrapping_add(profile.has_data() as u32).wrapping_mul(profile.max_segments()),
        attachments: profile.multicast_attachments(),
        slots,
        requests: slots,
        taken_slots: slots,
    };
    (base, data)
}

impl Profile {
    /// The bytes of storage that [`Mthca::start`](crate::Mthca::start) needs.
    pub const fn arena_len(&self) -> usize {
        let (base, data) = lengths(self);
        arena::len(&base, &data)
    }
}
