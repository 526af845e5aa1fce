//! The traps that an end port repeats until its SM represses them.

use crate::driver::Management;
use crate::wire::{AttributeId, Mad, Method, Notice, PortState};
use crate::{Address, Instant, Route};

/// The kinds of trap that can be open at once (policy). A further kind displaces the oldest.
pub(super) const MAX_OPEN: usize = 4;
/// The least time between repeats, for an SM that sets a tiny subnet timeout (policy).
const MIN_INTERVAL_NANOS: u64 = 100_000_000;

#[derive(Debug)]
struct Trap {
    notice: Notice,
    due: Instant,
    /// The upper half of the TID stays 0, which is no agent's id.
    tid: u32,
    /// The same kind of event has happened again since this TID was first sent.
    happened_again: bool,
}

/// Events of one kind share one trap, so a storm of them cannot flood the SM.
#[derive(Debug)]
pub(super) struct Traps {
    open: [Option<Trap>; MAX_OPEN],
    last_tid: u32,
}

impl Traps {
    pub(super) const fn new() -> Self {
        Self { open: [const { None }; MAX_OPEN], last_tid: 0 }
    }

    pub(super) fn add(&mut self, notice: &Notice) {
        let kind = notice.trap_number();
        if let Some(trap) = self.open.iter_mut().flatten().find(|t| t.notice.trap_number() == kind)
        {
            trap.notice = *notice;
            trap.happened_again = trap.due != Instant::ZERO;
            return;
        }
        self.last_tid = self.last_tid.wrapping_add(1);
        if let Some(place) = self.open.iter_mut().min_by_key(|place| place.as_ref().map(|t| t.tid))
        {
            let tid = self.last_tid;
            *place = Some(Trap { notice: *notice, due: Instant::ZERO, tid, happened_again: false });
        }
    }

    pub(super) fn repress(&mut self, tid: u64) {
        let repressed =
            self.open.iter_mut().find_map(|place| place.take_if(|t| tid == t.tid.into()));
        if let Some(trap) = repressed.filter(|trap| trap.happened_again) {
            self.add(&trap.notice);
        }
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        self.open.iter().flatten().map(|trap| trap.due).min()
    }

    pub(super) fn next(
        &mut self,
        now: Instant,
        device: &mut dyn Management,
        port: u8,
    ) -> Option<(Mad, Address)> {
        let trap = self.open.iter_mut().flatten().find(|trap| trap.due <= now)?;
        let info = device.port_info(port);
        if !info.sm_lid().is_unicast() || info.state() == PortState::DOWN {
            // There is nobody to tell, and an SM that finds the port later reads it afresh.
            self.open = [const { None }; MAX_OPEN];
            return None;
        }
        let interval = 4096u64.wrapping_shl(info.subnet_timeout().into());
        trap.due = now.plus_nanos(interval.max(MIN_INTERVAL_NANOS));

        trap.notice.set_issuer(info.lid());
        if trap.notice.is_generic() {
            trap.notice.set_producer(device.node_info(port).node_type().get().into());
        }
        let mut mad = Mad::lid_routed_smp(Method::TRAP, AttributeId::NOTICE, 0);
        mad.set_tid(trap.tid.into()).set_attribute(&trap.notice);
        mad.smp_mut()?.set_m_key(info.m_key());
        let route = Route::to(info.sm_lid()).with_service_level(info.sm_service_level());
        Some((mad, Address::smi(route)))
    }
}
