//! Firmware for an FPGA whose gateware has the one QP. It lacks only the connection manager.
//!
//! The gateware hands the CPU the frames that it does not take itself: ARP, and those for QP1.

use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use hca_soft::ethernet::Ethernet;
use hca_soft::ethernet::smoltcp::phy::Device;
use hca_soft::{Hca, Tables};
use mad_core::cm::{Cm, CmError, CmEvent, CmEventKind, CmId, CmSlot, Listen, Parameters};
use mad_core::qp::{Psn, QpState, QpType};
use mad_core::wire::connection::RejectReason;
use mad_core::wire::{Mtu, Qpn};
use mad_core::{Instant, Limits, Port, PortConfig};

pub(crate) const QPN: Qpn = Qpn::new(0x11);
const LIMITS: Limits = Limits::SMALL.with_receives(8);

type Arena = [u8; LIMITS.arena_len()];
/// With no QPs, the HCA links neither verbs nor the transport.
type OnlyQp1 = Tables<0, 0, 0, 1, 0, 4>;

/// What the gateware is told of its connection.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Registers {
    pub(crate) peer: IpAddr,
    pub(crate) peer_qp: Qpn,
    pub(crate) mtu: Mtu,
    pub(crate) receive_psn: Psn,
    pub(crate) send_psn: Psn,
    pub(crate) may_send: bool,
}

pub(crate) struct Firmware<D> {
    pub(crate) hca: Hca<Ethernet<D>, Box<OnlyQp1>, [u8; 0]>,
    pub(crate) registers: Option<Registers>,
    port: Port<Arena>,
    cm: Cm<[CmSlot; 3]>,
    connection: Option<CmId>,
}

impl<D: Device> Firmware<D> {
    pub(crate) fn start(
        link: Ethernet<D>,
        service: u16,
        seed: u64,
    ) -> Result<Self, Box<dyn core::error::Error>> {
        let mut hca = Hca::new(link, Box::new(OnlyQp1::EMPTY), [], 0);
        let (config, arena) = (PortConfig::new(1, LIMITS), [0; LIMITS.arena_len()]);
        let mut port = Port::open(Instant::ZERO, &mut hca, config, arena)?;
        let mut cm = Cm::without_failover([CmSlot::EMPTY; 3], seed);
        cm.attach(&mut port, &mut hca)?;
        cm.listen(Listen::ip(SocketAddr::new(Ipv4Addr::UNSPECIFIED.into(), service)))?;
        Ok(Self { hca, registers: None, port, cm, connection: None })
    }

    /// Says when to poll next if no frame comes.
    pub(crate) fn poll(&mut self, now: Instant) -> Option<Instant> {
        self.hca.poll(now);
        self.port.poll(now, &mut self.hca, 16);
        self.cm.poll(now, &mut self.port, &mut self.hca, 16);
        while let Some(event) = self.cm.next_event() {
            if self.handle(&event).is_err() {
                let _ = self.cm.destroy(event.id());
                self.connection.take_if(|id| *id == event.id());
            }
            self.registers = self.connection.and(self.registers);
        }
        [self.hca.next_deadline(), self.port.next_deadline(), self.cm.next_deadline()]
            .into_iter()
            .flatten()
            .min()
    }

    fn handle(&mut self, event: &CmEvent) -> Result<(), CmError> {
        let (cm, id) = (&mut self.cm, event.id());
        match event.kind() {
            CmEventKind::Request if self.connection.is_some() => {
                cm.reject(id, RejectReason::NO_QP, &[])?;
            }
            CmEventKind::Request => {
                cm.send_rep(&mut self.hca, id, QPN, &Parameters::new())?;
                (self.connection, self.registers) = (Some(id), registers_of(cm, id));
            }
            _ if self.connection != Some(id) => {}
            CmEventKind::Established => self.registers.iter_mut().for_each(|it| it.may_send = true),
            CmEventKind::DisconnectRequest => {
                self.connection = None;
                cm.send_drep(id, &[])?;
            }
            _ if event.is_last() => self.connection = None,
            _ => {}
        }
        Ok(())
    }
}

/// The CM gives what a card's QP would be given, in the attributes of its two transitions.
fn registers_of(cm: &Cm<[CmSlot; 3]>, id: CmId) -> Option<Registers> {
    let connection = cm.connection(id).ok()?;
    let (rtr, rts) = (connection.rtr_attributes().ok()?, connection.rts_attributes().ok()?);
    let (rtr, rts) =
        (rtr.check(QpType::Rc, QpState::Init).ok()?, rts.check(QpType::Rc, QpState::Rtr).ok()?);
    Some(Registers {
        peer: Ipv6Addr::from(rtr.route()?.global()?.remote().octets()).to_canonical(),
        peer_qp: rtr.destination_qp()?,
        mtu: rtr.path_mtu()?,
        receive_psn: rtr.receive_psn()?,
        send_psn: rts.send_psn()?,
        may_send: false,
    })
}
