//! The link layer: MADs become packets, and packets that pass the port's checks become MADs.

use hca_soft::Phy;
use hca_soft::packet::{Headers, Packet, SoftCrc, frame_len};
use mad_core::driver::{
    Completions, DriverError, Interface, PortCounter, ReceiveInfo, SendRequest,
};
use mad_core::wire::{Deth, Gid, Grh, Lid, Lrh, Mad, PKey, PortState, Qpn};

use crate::management::Registers;

/// A MAD for one of the two QPs.
pub(crate) struct Arrival {
    pub(crate) interface: Interface,
    pub(crate) info: ReceiveInfo,
    pub(crate) grh: Grh,
    pub(crate) mad: Mad,
}

impl<P: Phy> Registers<P> {
    /// The bits of a LID that choose among the port's own.
    fn path_mask(&self) -> u16 {
        (1 << self.info.lmc()) - 1
    }

    /// Says whether the send succeeded. A packet that the port's state forbids is lost in silence.
    pub(crate) fn transmit(
        &mut self,
        interface: Interface,
        send: &SendRequest<'_>,
    ) -> Result<bool, DriverError> {
        let (to, is_smp) = (send.address(), interface == Interface::Smi);
        let least = if is_smp { PortState::INITIALIZE } else { PortState::ACTIVE };
        if self.info.state() < least {
            self.count(PortCounter::TransmitDiscards, 1);
            return Ok(true);
        }
        let path_bits = u16::from(to.route().path_bits()) & self.path_mask();
        let source = match to.lid() {
            Lid::PERMISSIVE if is_smp => Lid::PERMISSIVE,
            _ => Lid::new(self.info.lid().get() | path_bits),
        };
        let Some(&pkey) = self.pkeys.get(usize::from(to.pkey_index())) else { return Ok(false) };
        let qkey = to.qkey().or_own(interface.qkey());
        let headers = Headers::datagram(interface.qpn(), to.qpn(), pkey, qkey);

        let len = frame_len(&to.route(), headers.len_with(send.payload().len()));
        let buffer = self.phy.buffer(len).ok_or(DriverError::Again)?;
        // It puts a packet for QP0 on VL 15.
        let packet = Packet::build(buffer, source, &to.route(), &headers, send.payload());
        let is_sent = packet.is_ok() && self.phy.transmit(len);
        if is_sent {
            self.count(PortCounter::TransmitPackets, 1);
            self.count(PortCounter::TransmitData, len as u64 / 4);
        }
        Ok(is_sent)
    }

    /// Takes a packet from the hardware, if it has one, and gives the MAD in it, if that may enter.
    pub(crate) fn receive(&mut self) -> Option<Option<Arrival>> {
        let packet = Packet::parse(self.phy.receive()?);
        let Some(packet) = packet.ok().filter(|it| it.check_crcs(&mut SoftCrc).is_ok()) else {
            self.count(PortCounter::ReceiveErrors, 1);
            return Some(None);
        };
        let (lrh, grh, mad) = (packet.lrh(), packet.grh(), packet.mad().copied());
        let headers = Headers::parse(packet.transport()).map(|(headers, _)| headers);
        self.count(PortCounter::ReceivePackets, 1);
        self.count(PortCounter::ReceiveData, lrh.packet_words().into());
        Some(mad.zip(headers.ok()).and_then(|(mad, headers)| self.admit(lrh, grh, &headers, mad)))
    }

    fn admit(&self, lrh: Lrh, grh: Option<Grh>, headers: &Headers, mad: Mad) -> Option<Arrival> {
        let (to, deth) = (lrh.destination(), headers.deth);
        let is_own = to.is_unicast() && to.get() & !self.path_mask() == self.info.lid().get();
        let is_on_vl15 = lrh.virtual_lane() == Lrh::MANAGEMENT_LANE;
        let (interface, pkey_index) = match headers.bth.destination_qp() {
            // QP0 checks no key, as it must work before the SM has given any out.
            Qpn::SMI if is_on_vl15 && (is_own || to == Lid::PERMISSIVE) => (Interface::Smi, 0),
            Qpn::GSI if !is_on_vl15 && is_own && self.info.state() >= PortState::ARMED => {
                (Interface::Gsi, self.check_keys(headers.bth.pkey(), deth)?)
            }
            _ => return None,
        };
        let info = ReceiveInfo::new(Completions::BUFFER_LEN as u32, lrh.source(), deth.source_qp())
            .with_service_level(lrh.service_level())
            .with_path_bits((to.get() & self.path_mask()) as u8)
            .with_pkey_index(pkey_index)
            .with_grh(grh.is_some());
        let has_own_gid = grh.is_none_or(|grh| self.owns(grh.destination()));
        has_own_gid.then(|| Arrival { interface, info, grh: grh.unwrap_or_default(), mad })
    }

    /// The P_Key index under which QP1 takes a packet.
    fn check_keys(&self, pkey: PKey, deth: Deth) -> Option<u16> {
        let index = self.pkeys.iter().position(|own| own.admits(pkey))?;
        (deth.qkey() == Interface::Gsi.qkey()).then_some(index as u16)
    }

    fn owns(&self, gid: Gid) -> bool {
        [self.info.gid_prefix(), Gid::DEFAULT_PREFIX]
            .map(|it| Gid::new(it, self.guid))
            .contains(&gid)
    }
}
