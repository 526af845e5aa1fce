//! One queue pair: `hca-soft`'s transport, with queues that grow and the simulator's faults.

use hca_soft::transport::{self, Host as _, Progress, QueuePair, Transmit};
use mad_core::Instant;
use mad_core::driver::CompletionStatus;
use mad_core::qp::{QpState, QpType};
use mad_core::verbs::QpStatus;
use mad_core::wire::{Grh, Lrh, Qpn};

use super::link::ChipLink;
use super::queues::{QpHost, Queues, SharedQueues};
use super::{Destination, Env, Host, Service};
use crate::deadline::earliest;
use crate::device::chip::Arrival;
use crate::fault::Site;
use crate::packet::Packet;

/// Room for the headers that software adds to a raw packet's payload.
const RAW_HEADROOM: usize = 128;

pub(super) struct Qp {
    number: Qpn,
    service: Service,
    pub(super) transport: QueuePair,
    pub(super) queues: Queues,
    /// When it may go on sending, if the link has held it back.
    resume_at: Option<Instant>,
}

impl Qp {
    pub(super) fn new(number: Qpn, service: Service) -> Self {
        let transport = match service {
            Service::Rc => QueuePair::new(number, QpType::Rc),
            Service::Uc => QueuePair::new(number, QpType::Uc),
            Service::Ud => QueuePair::new(number, QpType::Ud),
            Service::Management(_, interface) => {
                QueuePair::new(interface.qpn(), interface.qp_type())
            }
        };
        Self { number, service, transport, queues: Queues::default(), resume_at: None }
    }

    #[inline]
    pub(super) fn deadline(&self) -> Option<Instant> {
        earliest(self.transport.next_deadline(), self.resume_at)
    }

    #[inline]
    fn split<'a>(
        &'a mut self,
        front: &'a mut dyn Host,
        shared: &'a mut SharedQueues,
    ) -> (&'a mut QueuePair, QpHost<'a>) {
        let (qpn, queues) = (self.number, &mut self.queues);
        (&mut self.transport, QpHost { qpn, queues, shared, front, is_struck: false })
    }

    pub(super) fn modify(
        &mut self,
        env: &mut Env<'_>,
        shared: &mut SharedQueues,
        wanted: &QpStatus,
    ) {
        let wanted = match self.service {
            Service::Management(port, _) => wanted.with_port(port),
            _ => *wanted,
        };
        let (transport, mut host) = self.split(env.host, shared);
        transport.modify(&mut host, &wanted);
        if wanted.state() == QpState::Reset {
            self.queues = Queues::default();
        }
        self.advance(env, shared);
    }

    pub(super) fn fail(&mut self, env: &mut Env<'_>, shared: &mut SharedQueues) {
        let (transport, mut host) = self.split(env.host, shared);
        transport.fail(&mut host);
    }

    /// Does all that the state and the time allow.
    pub(super) fn advance(&mut self, env: &mut Env<'_>, shared: &mut SharedQueues) {
        let (service, mut link) = (self.service, ChipLink { chip: env.chip, now: env.now });
        let (transport, mut host) = self.split(env.host, shared);
        let progress = match (service, host.queues.sends.front().map(|send| send.destination)) {
            (Service::Management(port, _), Some(Destination::Raw { .. })) => {
                advance_raw(transport, &mut host, &mut link, port)
            }
            _ => transport.advance(env.now, &mut host, &mut link),
        };
        self.resume_at =
            (progress != Progress::Idle).then(|| link.resume_at(self.transport.status().port()));
    }

    /// Takes a packet that is for it, and counts one with a wrong key.
    pub(super) fn receive(
        &mut self,
        env: &mut Env<'_>,
        shared: &mut SharedQueues,
        arrival: &Arrival,
        grh: Option<&Grh>,
    ) {
        let (port, packet) = (arrival.end_port, &arrival.packet);
        let lmc = env.chip.port(port).info.lmc();
        let Ok(mut parsed) = transport::Arrival::of_packet(port, lmc, packet.frame(), grh) else {
            return;
        };
        parsed.source = parsed.source.with_arrival_port(arrival.physical_port);
        let is_struck = !env.chip.faults.is_empty() && self.is_struck(env, &parsed, packet);
        let (transport, host) = self.split(env.host, shared);
        let pkeys = |index| env.chip.pkey(port, index);
        match transport.receive(env.now, &mut QpHost { is_struck, ..host }, &parsed, &pkeys) {
            Ok(()) if matches!(self.service, Service::Rc | Service::Uc) => {
                self.advance(env, shared);
            }
            Ok(()) => {}
            Err(reason) => env.chip.count_discard(port, packet, reason),
        }
    }

    pub(super) fn receive_multicast(
        &mut self,
        env: &mut Env<'_>,
        shared: &mut SharedQueues,
        arrival: &Arrival,
        grh: &Grh,
    ) {
        if self.service == Service::Ud {
            self.receive(env, shared, arrival, Some(grh));
        }
    }

    /// Whether the packet is a MAD that would fill a receive, and a fault fails that.
    #[cold]
    fn is_struck(
        &self,
        env: &mut Env<'_>,
        parsed: &transport::Arrival<'_>,
        packet: &Packet,
    ) -> bool {
        let Service::Management(port, interface) = self.service else { return false };
        let (qkey, pkeys) = (self.transport.status().qkey(), |index| env.chip.pkey(port, index));
        self.transport.takes_packets()
            && !self.queues.receives.is_empty()
            && parsed.check_datagram(interface.qp_type(), qkey, 0, &pkeys).is_ok()
            && env.chip.strike(port, Site::Receive, Some(&mut packet.clone())).is_some()
    }
}

/// Sends the packets that a card's driver has built itself, which need no transport.
fn advance_raw(
    transport: &mut QueuePair,
    host: &mut QpHost<'_>,
    link: &mut ChipLink<'_>,
    port: u8,
) -> Progress {
    while transport.state() == QpState::Rts
        && let Some(send) = host.queues.sends.front()
        && let Destination::Raw { management_lane, keeps_source } = send.destination
    {
        if link.is_full() {
            return Progress::Blocked;
        }
        let (len, mtu) = (send.request.len as usize, link.mtu(port).bytes().unwrap_or(256));
        let mut send_raw = || {
            let fits = len <= mtu + RAW_HEADROOM;
            let mut bytes =
                fits.then(|| vec![0; len]).ok_or(CompletionStatus::LOCAL_LENGTH_ERROR)?;
            host.gather(0, 0, &mut bytes)?;
            let mut packet =
                Packet::from_frame(bytes).ok_or(CompletionStatus::LOCAL_LENGTH_ERROR)?;
            let source = match packet.lrh().source() {
                source if keeps_source => source,
                path_bits => link.chip.port(port).source_lid(path_bits.get() as u8),
            };
            let lane = if management_lane { Lrh::MANAGEMENT_LANE } else { 0 };
            packet.edit_lrh(|lrh| lrh.set_source(source).set_virtual_lane(lane));
            link.chip.send_mad(port, packet, None)
        };
        match send_raw() {
            Ok(()) => host.complete_send(CompletionStatus::SUCCESS),
            Err(status) => transport.fail_send(host, status),
        }
    }
    transport.advance(link.now, host, link)
}
