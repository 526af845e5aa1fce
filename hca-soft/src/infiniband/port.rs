//! One InfiniBand port's registers, and the rules by which packets pass it.

use mad_core::driver::{PortCounter, PortEvent, PortEvents};
use mad_core::wire::{
    Capabilities, Gid, Grh, Guid, Lid, LinkSpeeds, LinkWidths, Lrh, Mtu, Notice, PKey, PKeyTable,
    PhysicalState, PortInfo, PortState, Qpn,
};

use crate::Deliver;
use crate::packet::Packet;
use crate::transport::{Arrival, Discard, path_mask};

const ONE_LANE: u8 = 1;

pub(super) const TRANSMITTED: [PortCounter; 4] = [
    PortCounter::TransmitData,
    PortCounter::TransmitPackets,
    PortCounter::UnicastTransmitPackets,
    PortCounter::MulticastTransmitPackets,
];
pub(super) const RECEIVED: [PortCounter; 4] = [
    PortCounter::ReceiveData,
    PortCounter::ReceivePackets,
    PortCounter::UnicastReceivePackets,
    PortCounter::MulticastReceivePackets,
];

#[derive(Debug)]
pub(super) struct Port {
    pub(super) info: PortInfo,
    pub(super) guid: Guid,
    pub(super) pkeys: PKeyTable,
    pub(super) events: PortEvents,
    /// The latest change of its capabilities, and the latest of another kind.
    pub(super) notices: [Option<Notice>; 2],
    pub(super) counters: [u64; PortCounter::ALL.len()],
}

impl Port {
    pub(super) fn new(guid: Guid) -> Self {
        let mut port = Self {
            info: PortInfo::default(),
            guid,
            pkeys: [PKey::DEFAULT].into_iter().collect(),
            events: PortEvents::new(),
            notices: [None; 2],
            counters: [0; PortCounter::ALL.len()],
        };
        let capabilities = Capabilities::TRAP
            | Capabilities::CAPABILITY_NOTICE
            | Capabilities::CLIENT_REREGISTRATION
            | Capabilities::SYSTEM_IMAGE_GUID;
        port.info
            .set_state(PortState::DOWN)
            .set_physical_state(PhysicalState::POLLING)
            .set_link_down_default_state(PhysicalState::POLLING)
            .set_capabilities(capabilities)
            .set_gid_prefix(Gid::DEFAULT_PREFIX)
            .set_guid_capacity(1)
            .set_vl_capability(ONE_LANE)
            .set_operational_vls(ONE_LANE)
            .set_response_time(16);
        port.set_mtu(Mtu::BYTES_4096);
        port.set_rate(LinkWidths::X4, LinkSpeeds::SDR);
        port
    }

    pub(super) fn set_mtu(&mut self, mtu: Mtu) {
        self.info.set_mtu_capability(mtu).set_neighbor_mtu(mtu);
    }

    pub(super) fn set_rate(&mut self, width: LinkWidths, speed: LinkSpeeds) {
        self.info.set_width_supported(width).set_width_enabled(width).set_width_active(width);
        self.info.set_speed_supported(speed).set_speed_enabled(speed).set_speed_active(speed);
    }

    /// Down and Initialize follow the hardware. Only the SM takes a port further.
    pub(super) fn follow_link(&mut self, is_up: bool) {
        match (self.info.state() != PortState::DOWN, is_up) {
            _ if self.info.physical_state() == PhysicalState::DISABLED => {}
            (false, true) => {
                self.info
                    .set_state(PortState::INITIALIZE)
                    .set_physical_state(PhysicalState::LINK_UP);
            }
            (true, false) => {
                self.count(PortCounter::LinkDowned, 1);
                self.go_down(PhysicalState::POLLING);
            }
            _ => {}
        }
    }

    pub(super) fn go_down(&mut self, physical_state: PhysicalState) {
        self.info.set_state(PortState::DOWN).set_physical_state(physical_state);
        self.events.raise(PortEvent::Down);
    }

    pub(super) fn count(&mut self, counter: PortCounter, amount: u16) {
        if let Some(count) = self.counters.get_mut(counter as usize) {
            *count = count.saturating_add(amount.into());
        }
    }

    pub(super) fn count_packet(
        &mut self,
        lrh: Lrh,
        [data, all, unicast, multicast]: [PortCounter; 4],
    ) {
        self.count(data, lrh.packet_words());
        self.count(all, 1);
        self.count(if lrh.destination().is_multicast() { multicast } else { unicast }, 1);
    }

    pub(super) fn owns(&self, lid: Lid) -> bool {
        let mask = u16::from(path_mask(self.info.lmc()));
        lid.is_unicast() && (lid.get() ^ self.info.lid().get()) & !mask == 0
    }

    /// The default prefix always works too.
    pub(super) fn has_gid(&self, gid: Gid) -> bool {
        gid.guid() == self.guid
            && [self.info.gid_prefix(), Gid::DEFAULT_PREFIX].contains(&gid.prefix())
    }

    /// Its base LID with these path bits, as far as its LMC allows.
    pub(super) fn source_lid(&self, path_bits: u8) -> Lid {
        Lid::new(self.info.lid().get() | u16::from(path_bits & path_mask(self.info.lmc())))
    }

    fn is_addressed(&self, lrh: Lrh, grh: Option<&Grh>, qpn: Qpn) -> bool {
        let (lid, is_smp) = (lrh.destination(), lrh.virtual_lane() == Lrh::MANAGEMENT_LANE);
        if lrh.link_version() != 0 || is_smp != (qpn == Qpn::SMI) {
            return false;
        }
        let is_sound =
            |grh: &Grh| grh.version() == Grh::VERSION && grh.next_header() == Grh::NEXT_HEADER_BTH;
        match qpn {
            Qpn::SMI if lid == Lid::PERMISSIVE => true,
            Qpn::MULTICAST => lid.is_multicast() && grh.is_some_and(is_sound),
            _ => {
                self.owns(lid)
                    && grh.is_none_or(|grh| is_sound(grh) && self.has_gid(grh.destination()))
            }
        }
    }

    /// Whether its state lets in a packet on this lane. An Armed port receives, as its neighbour
    /// may be Active first.
    pub(super) fn is_open_to(&self, lrh: Lrh) -> bool {
        lrh.virtual_lane() == Lrh::MANAGEMENT_LANE || self.info.state() >= PortState::ARMED
    }

    /// Gives a whole packet to the queue pairs, if it is for them.
    pub(super) fn deliver(
        &mut self,
        number: u8,
        packet: &Packet<&[u8]>,
        deliver: &mut Deliver<'_>,
    ) {
        let (grh, qpn) = (packet.grh(), packet.bth().destination_qp());
        if !self.is_addressed(packet.lrh(), grh.as_ref(), qpn) {
            return;
        }
        let Ok(arrival) = Arrival::of_packet(number, self.info.lmc(), packet, grh.as_ref()) else {
            return;
        };
        let (outcome, info) =
            (deliver(&arrival, &|index| self.pkeys.entry(index.into())), self.info);
        match outcome {
            Err(Discard::PKey) => {
                self.info.set_pkey_violations(info.pkey_violations().saturating_add(1));
            }
            Err(Discard::QKey) => {
                self.info.set_qkey_violations(info.qkey_violations().saturating_add(1));
            }
            Err(Discard::NoReceive) if qpn == Qpn::SMI => self.count(PortCounter::Vl15Dropped, 1),
            _ => {}
        }
    }
}
