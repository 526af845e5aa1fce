//! Remembers the SA's recent reports. It sends one again when its ReportResp is lost, and other
//! reports can come between.

use super::slot::SaSlot;
use crate::hash::scramble;
use crate::wire::Notice;

/// Each of the client's slots lends room for this many (policy).
pub(super) const REPORTS_PER_SLOT: usize = 16;
/// An SA numbers its reports in order. One whose TID is lower by less than this is older (policy).
const LATE_WINDOW: u32 = 1 << 20;

#[derive(Clone, Copy)]
pub(super) struct Report {
    /// A hash of who sent it and of what it is about.
    subject: u32,
    tid: u32,
}

impl Report {
    pub(super) const NONE: Self = Self { subject: 0, tid: 0 };
}

/// A ring that runs through the slots.
pub(super) struct Reports {
    next: u32,
    len: u32,
}

impl Reports {
    pub(super) const EMPTY: Self = Self { next: 0, len: 0 };

    /// Remembers a report if it is news: neither a repeat, nor a late one that a later report on the
    /// same port or group has outdated. `source` tells apart the SAs that a client hears.
    pub(super) fn admit(
        &mut self,
        slots: &mut [SaSlot],
        source: u64,
        tid: u64,
        notice: &Notice,
    ) -> Option<()> {
        // 64 and 65 are about a port, and 66 and 67 about a group, so the GID says all.
        let (about, window) = match notice.gid() {
            Some(gid) => (scramble(gid.prefix()) ^ gid.guid().get(), LATE_WINDOW),
            None => (notice.trap_number().get().into(), 1),
        };
        let subject = scramble(scramble(about) ^ scramble(source) ^ tid >> 32) as u32;
        let report = Report { subject, tid: tid as u32 };
        let mut known = slots.iter().flat_map(|slot| &slot.reports).take(self.len as usize);
        if known.any(|old| old.subject == subject && old.tid.wrapping_sub(report.tid) < window) {
            return None;
        }
        let position = self.next as usize;
        let slot = slots.get_mut(position / REPORTS_PER_SLOT)?;
        *slot.reports.get_mut(position % REPORTS_PER_SLOT)? = report;
        self.next = self.next.wrapping_add(1);
        self.len = self.len.max(self.next);
        if self.next as usize / REPORTS_PER_SLOT == slots.len() {
            self.next = 0;
        }
        Some(())
    }
}
