//! Packets as the peer writes and reads them. It lays out the headers itself, so that it does not
//! share a mistake with a driver that is built on `hca-soft`.

use std::fmt;

use hca_soft::packet::{Crc32, Packet, SoftCrc};
use mad_core::GlobalRoute;
use mad_core::wire::{Bth, Grh, Lid, Lrh, NextHeader, Opcode, PKey, Qpn};

use super::check::{Failure, Outcome};

const ICRC_LEN: usize = 4;
const VCRC_LEN: usize = 2;

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Frame {
    pub(super) source: Lid,
    pub(super) destination: Lid,
    pub(super) service_level: u8,
    /// 0 or 15. No case maps a service level to another.
    pub(super) lane: u8,
    /// As the sender has it.
    pub(super) global: Option<GlobalRoute>,
    pub(super) opcode: u8,
    pub(super) is_solicited: bool,
    pub(super) pkey: PKey,
    pub(super) qpn: Qpn,
    /// 0 in a datagram, whose PSN nobody checks.
    pub(super) psn: u32,
    pub(super) body: Body,
}

/// The extended headers and the payload, without padding.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Body(pub(super) Vec<u8>);

impl fmt::Debug for Body {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes from {:02x?}", self.0.len(), &self.0[..self.0.len().min(28)])
    }
}

impl Frame {
    /// A changed copy.
    pub(super) fn but(&self, change: impl FnOnce(&mut Self)) -> Self {
        let mut copy = self.clone();
        change(&mut copy);
        copy
    }

    pub(super) fn to_bytes(&self) -> Vec<u8> {
        self.sealed_by(&mut SoftCrc)
    }

    pub(super) fn sealed_by(&self, icrc: &mut dyn Crc32) -> Vec<u8> {
        let padded = self.body.0.len().next_multiple_of(4);
        let transport_len = Bth::LEN + padded + ICRC_LEN;
        let grh = self.global.map(|route| grh_along(route, transport_len));
        let len = Lrh::LEN + grh.map_or(0, |_| Grh::LEN) + transport_len;
        let lrh = *Lrh::default()
            .set_virtual_lane(self.lane)
            .set_service_level(self.service_level)
            .set_next_header(grh.map_or(NextHeader::BTH, |_| NextHeader::GRH))
            .set_destination(self.destination)
            .set_packet_words((len / 4) as u16)
            .set_source(self.source);
        let bth = *Bth::default()
            .set_opcode(Opcode::new(self.opcode))
            .set_solicited(self.is_solicited)
            .set_migrated(true)
            .set_pad_count((padded - self.body.0.len()) as u8)
            .set_pkey(self.pkey)
            .set_destination_qp(self.qpn)
            .set_ack_request(self.opcode < 0x0d || matches!(self.opcode, 0x13 | 0x14))
            .set_psn(self.psn & 0xff_ffff);
        let grh = grh.as_ref().map_or(&[][..], |grh| grh.as_bytes());
        let mut bytes = [lrh.as_bytes(), grh, bth.as_bytes(), &self.body.0].concat();
        bytes.resize(len + VCRC_LEN, 0);
        Packet::parse(&mut bytes).expect("its lengths are right").seal(icrc);
        bytes
    }

    pub(super) fn parse(bytes: &[u8]) -> Outcome<Self> {
        let bad = |error| Failure::new(format_args!("the port has sent a bad packet: {error}"));
        let packet = Packet::parse(bytes).map_err(bad)?;
        packet.check_crcs(&mut SoftCrc).map_err(bad)?;
        let (lrh, bth, transport) = (packet.lrh(), packet.bth(), packet.transport());
        expect_eq!((lrh.link_version(), bth.version()), (0, 0));
        let global = packet.grh().map(|grh| {
            GlobalRoute::new(grh.source(), grh.destination())
                .with_traffic_class(grh.traffic_class())
                .with_flow_label(grh.flow_label())
                .with_hop_limit(grh.hop_limit())
        });
        expect_eq!(packet.grh(), global.map(|route| grh_along(route, transport.len() + ICRC_LEN)));
        Ok(Self {
            source: lrh.source(),
            destination: lrh.destination(),
            service_level: lrh.service_level(),
            lane: lrh.virtual_lane(),
            global,
            opcode: bth.opcode().get(),
            is_solicited: bth.solicited(),
            pkey: bth.pkey(),
            qpn: bth.destination_qp(),
            psn: if bth.opcode().get() >> 5 == 3 { 0 } else { bth.psn() },
            body: Body(transport[Bth::LEN..transport.len() - usize::from(bth.pad_count())].into()),
        })
    }
}

fn grh_along(route: GlobalRoute, payload_len: usize) -> Grh {
    *Grh::default()
        .set_version(Grh::VERSION)
        .set_traffic_class(route.traffic_class())
        .set_flow_label(route.flow_label())
        .set_payload_len(payload_len as u16)
        .set_next_header(Grh::NEXT_HEADER_BTH)
        .set_hop_limit(route.hop_limit())
        .set_source(route.local())
        .set_destination(route.remote())
}
