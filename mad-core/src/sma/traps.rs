//! The traps that an end port repeats until its SM represses them.

use crate::driver::Management;
use crate::wire::field::copy_prefix;
use crate::wire::{Class, Mad, Method, Notice, PortState};
use crate::{Address, Instant, Route};

/// The kinds of trap that can be open at once (policy). A further kind displaces the oldest.
pub(super) const MAX_OPEN: usize = 4;
/// The unit of the subnet timeout.
const TICK_NANOS: u32 = 4096;
/// The least time between repeats, 100 ms, for an SM that sets a tiny subnet timeout (policy).
const MIN_TICKS: u32 = 100_000_000u32.div_ceil(TICK_NANOS);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Closed,
    Unsent,
    Sent,
    /// The same kind of event has happened again since this TID was sent.
    Outdated,
}

#[derive(Clone, Copy, Debug)]
struct Trap {
    notice: Notice,
    due: Instant,
    /// The upper half of the TID stays 0, which is no agent's id.
    tid: u32,
    state: State,
}

impl Trap {
    fn open(&mut self, last_tid: &mut u32) {
        *last_tid = last_tid.wrapping_add(1);
        (self.tid, self.due, self.state) = (*last_tid, Instant::ZERO, State::Unsent);
    }
}

/// Events of one kind share one trap, so a storm of them cannot flood the SM.
#[derive(Debug)]
pub(super) struct Traps {
    slots: [Trap; MAX_OPEN],
    last_tid: u32,
}

impl Traps {
    pub(super) const NONE: Self = Self {
        slots: [Trap { notice: Notice::ZERO, due: Instant::ZERO, tid: 0, state: State::Closed };
            MAX_OPEN],
        last_tid: 0,
    };

    pub(super) fn add(&mut self, notice: &Notice) {
        // The trap of the same kind, or else a closed one, or else the oldest.
        let rank = |trap: &Trap| match trap.state {
            State::Closed => 1,
            _ if trap.notice.trap_number() == notice.trap_number() => 0,
            _ => trap.tid.saturating_add(1),
        };
        let [first, rest @ ..] = &mut self.slots;
        let trap = rest
            .iter_mut()
            .fold(first, |best, trap| if rank(trap) < rank(best) { trap } else { best });
        if rank(trap) != 0 {
            trap.open(&mut self.last_tid);
        } else if trap.state == State::Sent {
            trap.state = State::Outdated;
        }
        trap.notice = *notice;
    }

    pub(super) fn repress(&mut self, tid: u64) {
        for trap in self.slots.iter_mut().filter(|trap| tid == trap.tid.into()) {
            match trap.state {
                State::Outdated => trap.open(&mut self.last_tid),
                _ => trap.state = State::Closed,
            }
        }
    }

    /// The sooner of `earliest` and the next repeat.
    pub(super) fn next_deadline(&self, mut earliest: Option<Instant>) -> Option<Instant> {
        for trap in &self.slots {
            if trap.state != State::Closed && earliest.is_none_or(|other| trap.due < other) {
                earliest = Some(trap.due);
            }
        }
        earliest
    }

    pub(super) fn next(
        &mut self,
        now: Instant,
        device: &mut dyn Management,
        port: u8,
        mad: &mut Mad,
    ) -> Option<Address> {
        let trap =
            self.slots.iter_mut().find(|trap| trap.state != State::Closed && trap.due <= now)?;
        let info = device.port_info(port);
        if !info.sm_lid().is_unicast() || info.state() == PortState::DOWN {
            // There is nobody to tell, and an SM that finds the port later reads it afresh.
            self.slots.iter_mut().for_each(|trap| trap.state = State::Closed);
            return None;
        }
        let ticks = 1u32.wrapping_shl(info.subnet_timeout().into());
        trap.due = super::after(now, ticks.max(MIN_TICKS), TICK_NANOS);
        if trap.state == State::Unsent {
            trap.state = State::Sent;
        }

        trap.notice.set_issuer(info.lid());
        if trap.notice.is_generic() {
            trap.notice.set_producer(device.node_info(port).node_type().get().into());
        }
        mad.set_base_version(Mad::BASE_VERSION)
            .set_class(Class::SUBNET_LID_ROUTED)
            .set_class_version(Mad::SMP_CLASS_VERSION)
            .set_method(Method::TRAP)
            .set_tid(trap.tid.into())
            .set_attribute(&trap.notice);
        // The M_Key starts both PortInfo and an SMP's payload.
        copy_prefix(mad.payload_mut(), info.as_bytes().get(..size_of::<u64>())?);
        let route = Route::to(info.sm_lid()).with_service_level(info.sm_service_level());
        Some(Address::smi(route))
    }
}
