//! The software HCA: a driver and its queues, over a [`Link`].

mod data;
mod host;
mod mad;
mod memory;
mod objects;
mod storage;
mod verbs;
mod work;

use core::ops::DerefMut;
use core::time::Duration;

use mad_core::driver::{
    Completions, DeviceEvent, Driver, DriverError, Interface, MadQp, Management, OpenedPort,
    PortAttributes, QueueDepths, SendRequest, WorkId,
};
use mad_core::qp::QpAttributes;
use mad_core::verbs::provider::{self, post_each, require};
use mad_core::verbs::{DeviceLimits, Verbs};
use mad_core::wire::{Capabilities, Gid, Guid, PKey, Qpn};
use mad_core::{Instant, LinkLayer};

use self::data::{DataPath, Schedule};
use self::mad::{MadPorts, MadQueues, MadSlot};
use self::objects::Objects;
use self::storage::{RESPONDER_RESOURCES, Slots};
pub use self::storage::{Storage, Tables};
use self::work::{MAX_INLINE, Pool};
use crate::transport::Discard;
use crate::{Link, MAX_PORTS, earliest};

/// The frames that one poll takes, so that a flood cannot keep it from returning (policy).
const FRAMES_PER_POLL: usize = 32;
/// How soon a full link is tried again (policy).
const LINK_RETRY: Duration = Duration::from_micros(100);
const NOT_OPEN: DriverError = DriverError::Invalid("the port is not open");

/// A channel adapter in software: a [`Driver`] with [`Verbs`], on a [`Link`] and in [`Tables`].
///
/// It works only while it is called. [`poll`](Self::poll) it beside the stack, when a frame has
/// come and at its [`next_deadline`](Self::next_deadline).
#[derive(Debug)]
pub struct Hca<L, S, B> {
    link: L,
    state: State<S, B>,
    now: Instant,
    /// The last poll left frames with the link.
    is_behind: bool,
}

/// All that is not the link's.
#[derive(Debug)]
struct State<S, B> {
    storage: S,
    bytes: B,
    objects: provider::State,
    pool: Pool,
    schedule: Schedule,
    mad_ports: MadPorts,
}

impl<S: DerefMut<Target: Storage>, B: AsMut<[u8]>> State<S, B> {
    fn split(&mut self) -> (DataPath<'_>, &mut MadPorts, &mut [MadSlot]) {
        let Slots { objects, contexts, groups, work, mads, .. } = self.storage.slots();
        let tables = provider::Objects::new(&mut self.objects, objects);
        let objects = Objects { tables, pool: &mut self.pool, work, bytes: self.bytes.as_mut() };
        (
            DataPath { objects, contexts, groups, schedule: &mut self.schedule },
            &mut self.mad_ports,
            mads,
        )
    }

    #[cfg_attr(not(target_pointer_width = "64"), inline(never))]
    fn data(&mut self) -> DataPath<'_> {
        self.split().0
    }

    fn mad_qp(&mut self, qp: MadQp) -> Result<(&mut MadQueues, &mut [MadSlot]), DriverError> {
        self.mad_ports.find(self.storage.slots().mads, qp).ok_or(NOT_OPEN)
    }
}

impl<L: Link, S: DerefMut<Target: Storage>, B: AsMut<[u8]>> Hca<L, S, B> {
    /// An HCA with no port open.
    ///
    /// [`Verbs::alloc_region`] takes from `bytes`, which may be `[]` if all memory is registered.
    /// QP numbers and R_Keys follow from `seed`, which should differ at each start, so that the
    /// peers of an earlier start miss them.
    pub fn new(link: L, mut tables: S, bytes: B, seed: u32) -> Self {
        let (mut slots, ports) = (tables.slots(), link.port_count());
        slots.clear();
        let has_smi = link.layer() == LinkLayer::InfiniBand;
        let limits = DeviceLimits::new(ports)
            .with_max_mtu(link.max_mtu())
            .with_max_queue_depth(slots.work.len())
            .with_max_cq_entries(1 << 20)
            .with_max_segments(slots.segments)
            .with_max_inline(MAX_INLINE)
            .with_max_srq_depth(if S::Target::HAS_SRQS { slots.work.len() } else { 0 })
            .with_max_srq_segments(slots.segments)
            .with_max_initiator_depth(16)
            .with_max_responder_resources(RESPONDER_RESOURCES as u8)
            .with_pkey_table_len((0..u16::MAX).map_while(|at| link.pkey(1, at)).count() as u16)
            // 67 ms, as an acknowledgement waits for the next poll.
            .with_ack_delay(14)
            .with_atomics(true)
            .with_path_migration(has_smi);
        let depth =
            slots.mads.len().checked_div(usize::from(ports) << u8::from(has_smi)).unwrap_or(0);
        let state = State {
            objects: provider::State::new(limits, seed),
            pool: Pool::new(slots.work),
            schedule: Schedule::IDLE,
            mad_ports: MadPorts { open: [None; MAX_PORTS], has_smi, depth },
            storage: tables,
            bytes,
        };
        Self { link, state, now: Instant::ZERO, is_behind: false }
    }

    /// Its link layer.
    pub fn link(&self) -> &L {
        &self.link
    }

    /// Its link layer, to change.
    pub fn link_mut(&mut self) -> &mut L {
        &mut self.link
    }

    /// Takes the frames that have come, and sends what is posted or due. It returns 0 if there was
    /// nothing to do.
    pub fn poll(&mut self, now: Instant) -> usize {
        self.now = now;
        self.link.poll(now);
        let frames = self.receive(FRAMES_PER_POLL);
        if !S::Target::HAS_QPS {
            return frames;
        }
        frames.saturating_add(self.state.data().advance(now, &mut self.link))
    }

    /// When to poll next if no frame comes; `None` if there is no need. It may be in the past. Ask
    /// again after any post or transition.
    pub fn next_deadline(&self) -> Option<Instant> {
        let schedule = &self.state.schedule;
        if self.is_behind || schedule.has_news || self.link.has_looped_packet() {
            return Some(self.now);
        }
        let retry = schedule.has_ready().then(|| self.now + LINK_RETRY);
        earliest(earliest(schedule.deadline, retry), self.link.next_deadline())
    }

    /// Takes up to so many frames. It stops once QP0 or QP1 is full, so that the rest of a burst
    /// waits with the link until the stack has been polled.
    fn receive(&mut self, most: usize) -> usize {
        let ((mut data, mad_ports, mads), now) = (self.state.split(), self.now);
        let (mut frames, mut is_full) = (0, false);
        while frames < most && !is_full {
            let has_frame = self.link.receive(&mut |arrival, pkeys| {
                let interface = match arrival.headers.bth.destination_qp() {
                    Qpn::SMI => Interface::Smi,
                    Qpn::GSI => Interface::Gsi,
                    _ if S::Target::HAS_QPS => return data.receive(now, arrival, pkeys),
                    _ => return Err(Discard::NoQp),
                };
                let qp = MadQp::new(arrival.port, interface);
                let (queues, slots) = mad_ports.find(mads, qp).ok_or(Discard::NoQp)?;
                queues
                    .receive(slots, interface, arrival, pkeys)
                    .map(|()| is_full = queues.is_full())
            });
            if !has_frame {
                break;
            }
            frames += 1;
        }
        self.is_behind = is_full || frames == most;
        frames
    }

    fn check_port(&self, port: u8) -> Result<(), DriverError> {
        let is_own = (1..=self.link.port_count()).contains(&port);
        if is_own { Ok(()) } else { Err(DriverError::NoSuchPort(port)) }
    }

    fn mad_port(&mut self, port: u8) -> Result<&mut Option<[MadQueues; 2]>, DriverError> {
        self.check_port(port)?;
        let place = self.state.mad_ports.open.get_mut(usize::from(port).wrapping_sub(1));
        place.ok_or(DriverError::NoSuchPort(port))
    }
}

impl<L: Link, S: DerefMut<Target: Storage>, B: AsMut<[u8]>> Driver for Hca<L, S, B> {
    fn open_port(&mut self, port: u8, _: QueueDepths) -> Result<OpenedPort, DriverError> {
        let MadPorts { has_smi, depth, .. } = self.state.mad_ports;
        let qps = self.mad_port(port)?;
        require(qps.is_none(), "the port is already open")?;
        require(depth != 0, "the Tables have too few MADS")?;
        *qps = Some([MadQueues::RESET; 2]);
        let depth = u16::try_from(depth).unwrap_or(u16::MAX);
        let depths = QueueDepths::new(depth, depth);
        Ok(if has_smi { OpenedPort::new(depths) } else { OpenedPort::ethernet(depths) })
    }

    fn query_port(&mut self, port: u8) -> Result<PortAttributes, DriverError> {
        self.check_port(port).map(|()| self.link.attributes(port))
    }

    fn close_port(&mut self, port: u8) {
        if let Ok(qps) = self.mad_port(port) {
            *qps = None;
        }
    }

    fn modify_qp(&mut self, qp: MadQp, attributes: &QpAttributes) -> Result<(), DriverError> {
        self.state.mad_qp(qp)?.0.modify(qp.interface(), attributes)
    }

    fn post_send(&mut self, qp: MadQp, sends: &[SendRequest<'_>]) -> Result<usize, DriverError> {
        post_each(sends, |send| {
            let (queues, slots) = self.state.mad_qp(qp)?;
            queues.send(slots, &mut self.link, qp, send)?;
            if self.link.has_looped_packet() {
                self.receive(1);
            }
            Ok(())
        })
    }

    fn post_recv(&mut self, qp: MadQp, ids: &[WorkId]) -> Result<usize, DriverError> {
        let (queues, slots) = self.state.mad_qp(qp)?;
        post_each(ids, |&id| queues.post_receive(slots, id))
    }

    fn poll_cq(&mut self, port: u8, batch: &mut Completions<'_>) -> Result<(), DriverError> {
        self.mad_port(port)?.as_ref().ok_or(NOT_OPEN)?;
        for interface in [Interface::Smi, Interface::Gsi] {
            if let Ok((queues, slots)) = self.state.mad_qp(MadQp::new(port, interface)) {
                queues.poll(slots, batch);
            }
        }
        Ok(())
    }

    fn poll_event(&mut self, port: u8) -> Option<DeviceEvent> {
        self.check_port(port).ok()?;
        self.link.poll_event(port).map(DeviceEvent::Port)
    }

    fn modify_capabilities(
        &mut self,
        port: u8,
        set: Capabilities,
        clear: Capabilities,
    ) -> Result<(), DriverError> {
        self.check_port(port).map(|()| self.link.modify_capabilities(port, set, clear))
    }

    fn node_guid(&mut self, _: u8) -> Result<Guid, DriverError> {
        Ok(self.link.node_guid())
    }

    fn gid(&mut self, port: u8, index: u8) -> Result<Option<Gid>, DriverError> {
        self.check_port(port).map(|()| self.link.gid(port, index))
    }

    fn pkey(&mut self, port: u8, index: u16) -> Result<Option<PKey>, DriverError> {
        self.check_port(port).map(|()| self.link.pkey(port, index))
    }

    fn management(&mut self) -> Option<&mut dyn Management> {
        self.link.management()
    }

    fn verbs(&mut self) -> Option<&mut dyn Verbs> {
        if S::Target::HAS_QPS { Some(self) } else { None }
    }
}
