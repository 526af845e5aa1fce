//! A packet that a link has accepted, and the checks of its keys.

use mad_core::driver::ReceiveInfo;
use mad_core::qp::QpType;
use mad_core::verbs::WorkKind;
use mad_core::wire::{Grh, Lid, Opcode, PKey, QKey, Qpn};

use super::Received;
use crate::packet::{Error, Headers, Packet};

/// The P_Key table of the port at which a packet has arrived: an entry, or `None` past the end.
pub type PKeys<'a> = dyn Fn(u16) -> Option<PKey> + 'a;

/// Why a packet was dropped without an answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Discard {
    /// It is of another partition.
    PKey,
    /// It is a datagram with the wrong Q_Key.
    QKey,
    /// It is a datagram, and no receive is posted.
    NoReceive,
    /// No QP of its transport and its path is ready for it.
    NoQp,
}

/// A packet for one of a port's queue pairs, in no link's terms.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Arrival<'a> {
    /// The port whose queue pairs get it.
    pub port: u8,
    /// Its transport headers.
    pub headers: Headers,
    /// What follows them, without the padding.
    pub payload: &'a [u8],
    /// What the link's headers say: its SLID, service level, path bits, physical port and VLAN.
    pub source: ReceiveInfo,
    /// The LMC of the port.
    pub lmc: u8,
    /// Its GRH. On Ethernet it is the IP header in that form.
    pub grh: Option<&'a Grh>,
    /// Whether a switch has marked it as having met congestion.
    pub is_marked: bool,
}

impl<'a> Arrival<'a> {
    /// The packet with these bytes from its BTH through its padding.
    ///
    /// # Errors
    ///
    /// As [`Headers::parse`].
    #[inline]
    pub fn new(port: u8, transport: &'a [u8], grh: Option<&'a Grh>) -> Result<Self, Error> {
        let (headers, payload) = Headers::parse(transport)?;
        let source = ReceiveInfo::new(0, Lid::UNASSIGNED, Qpn::new(0))
            .with_grh(grh.is_some())
            .with_arrival_port(port);
        Ok(Self { port, headers, payload, source, lmc: 0, grh, is_marked: false })
    }

    /// An InfiniBand packet, with its [`grh`](Packet::grh), at a port that has this LMC.
    ///
    /// # Errors
    ///
    /// As [`Headers::parse`].
    #[inline]
    pub fn of_packet(
        port: u8,
        lmc: u8,
        packet: &'a Packet<impl AsRef<[u8]>>,
        grh: Option<&'a Grh>,
    ) -> Result<Self, Error> {
        let (lrh, arrival) = (packet.lrh(), Self::new(port, packet.transport(), grh)?);
        let source = arrival
            .source
            .with_source_lid(lrh.source())
            .with_service_level(lrh.service_level())
            .with_path_bits(lrh.destination().get() as u8 & path_mask(lmc));
        Ok(Self { source, lmc, ..arrival })
    }

    /// `Ok` if the table's entry at this index admits it.
    pub(super) fn check_partition(&self, pkeys: &PKeys<'_>, index: u16) -> Result<(), Discard> {
        let is_admitted = pkeys(index).is_some_and(|own| own.admits(self.headers.bth.pkey()));
        if is_admitted { Ok(()) } else { Err(Discard::PKey) }
    }

    /// What a datagram QP with these keys would report of it. QP0 checks neither key, and QP1
    /// takes any P_Key of the table.
    ///
    /// # Errors
    ///
    /// It is no datagram, or has a wrong key.
    #[inline]
    pub fn check_datagram(
        &self,
        qp_type: QpType,
        qkey: QKey,
        pkey_index: u16,
        pkeys: &PKeys<'_>,
    ) -> Result<ReceiveInfo, Discard> {
        let Headers { bth, deth, .. } = &self.headers;
        if !matches!(bth.opcode(), Opcode::UD_SEND_ONLY | Opcode::UD_SEND_ONLY_WITH_IMMEDIATE) {
            return Err(Discard::NoQp);
        }
        let pkey_index = match qp_type {
            // It must work before there are partitions.
            QpType::Smi => 0,
            QpType::Gsi => {
                let index = (0..u16::MAX).map_while(pkeys).position(|own| own.admits(bth.pkey()));
                index.ok_or(Discard::PKey)? as u16
            }
            _ => self.check_partition(pkeys, pkey_index).map(|()| pkey_index)?,
        };
        if qp_type != QpType::Smi && deth.qkey() != qkey {
            return Err(Discard::QKey);
        }
        let length = Grh::LEN.saturating_add(self.payload.len()) as u32;
        let info = self.source.with_length(length).with_source_qp(deth.source_qp());
        Ok(info.with_pkey_index(pkey_index))
    }

    /// The end of a receive whose last packet this is.
    pub(super) fn received(&self, kind: WorkKind, info: ReceiveInfo) -> Received {
        let (bth, immediate) = (&self.headers.bth, self.headers.carried_immediate());
        Received {
            kind,
            info,
            immediate,
            is_solicited: bth.solicited(),
            opcode: bth.opcode().get(),
        }
    }
}

/// The bits of a LID that choose among those of a port.
pub(crate) const fn path_mask(lmc: u8) -> u8 {
    !u8::MAX.unbounded_shl(lmc as u32)
}
