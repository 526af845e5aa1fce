//! An `rdma_cm_id`: its addresses and its path, and its connection at the node's CM.

use std::net::SocketAddr;
use std::rc::Rc;

use hca_sim::Fabric;
use hca_sim::topology::PortId;
use mad_core::Route;
use mad_core::cm::{CmEvent, CmEventKind, CmId, Listen, Parameters, PortSpace, Request};
use mad_core::driver::find_pkey;
use mad_core::qp::{Access, AttributeMask, Psn, QpType, RetryCount, RnrRetryCount};
use mad_core::sa::{Query, SaEvent, SaEventKind, SaId};
use mad_core::wire::connection::{RejectReason, Rep, Req, SidrStatus};
use mad_core::wire::{Gid, PKey, PathRecord, QKey, Qpn};
use rustix::io::{Errno, Result};
use zerocopy::FromZeros;

use super::abi::{self, Address, DatagramTerms, Event, Kind, PrivateData, QpAttributes, Terms};
use super::ports::{Space, is_any};
use crate::server::host::FileId;
use crate::server::host::abi::errno;
use crate::server::host::uverbs::AhAttributes;

/// A node's connections and listeners, and as many of its queries and memberships (policy).
const SLOTS: usize = 4096;
/// Linux's for its own datagram services, and the one that subnet managers give IPoIB's groups.
const UDP_QKEY: QKey = QKey::new(0x0123_4567);
const IPOIB_QKEY: QKey = QKey::new(0xb1b);

/// `enum ibv_qp_state`.
const INIT: u32 = 1;
const RTR: u32 = 2;
const RTS: u32 = 3;

/// Starts the node's CM and SA client, if they have not been.
pub(super) fn start_services(fabric: &mut Fabric, port: PortId) -> Result<()> {
    let is_started = fabric.has_stack(port) && fabric.start_services(port, SLOTS).is_ok();
    is_started.then_some(()).ok_or(Errno::NODEV)
}

pub(super) struct Id {
    pub(super) channel: FileId,
    /// The program's name for it. A request has none until it is accepted.
    pub(super) uid: u64,
    /// The events that the program has read.
    pub(super) reported: u32,
    /// The first port of each adapter of its machine, the node that was asked for first.
    pub(super) adapters: Rc<[PortId]>,
    pub(super) space: (PortSpace, u16),
    pub(super) qp_type: QpType,
    pub(super) reuses_address: bool,
    pub(super) ack_timeout: Option<u8>,
    pub(super) source: Option<SocketAddr>,
    pub(super) destination: Option<SocketAddr>,
    pub(super) port: Option<PortId>,
    /// Only its GIDs and its P_Key, until `has_path`.
    path: PathRecord,
    has_path: bool,
    query: Option<SaId>,
    listeners: Vec<(PortId, CmId)>,
    connection: Option<CmId>,
    /// What has been agreed, from this side's point of view, and the first PSNs to receive and to send.
    agreed: Option<Terms>,
    psns: [u32; 2],
    /// The wait for an acknowledgement that the REQ has.
    path_timeout: u8,
    is_connected: bool,
    has_disconnected: bool,
}

impl Id {
    pub(super) fn new(
        channel: FileId,
        uid: u64,
        adapters: Rc<[PortId]>,
        space: (PortSpace, u16),
        qp_type: QpType,
        psn: u32,
    ) -> Self {
        Self {
            channel,
            uid,
            reported: 0,
            adapters,
            space,
            qp_type,
            reuses_address: false,
            ack_timeout: None,
            source: None,
            destination: None,
            port: None,
            path: PathRecord::default(),
            has_path: false,
            query: None,
            listeners: Vec::new(),
            connection: None,
            agreed: None,
            psns: [psn & 0xff_ffff, 0],
            path_timeout: 0,
            is_connected: false,
            has_disconnected: false,
        }
    }

    pub(super) fn port_space(&self) -> Space {
        (self.adapters.iter().map(|port| port.node()).min().unwrap_or(0), self.space.1)
    }

    pub(super) fn qkey(&self) -> QKey {
        if self.space.0 == PortSpace::Ipoib { IPOIB_QKEY } else { UDP_QKEY }
    }

    pub(super) fn pkey(&self) -> PKey {
        self.path.pkey()
    }

    /// Takes the partition in which IPoIB's first interface would be.
    pub(super) fn attach(&mut self, fabric: &Fabric, port: PortId) {
        let pkey = fabric.pkey(port, 0).unwrap_or(PKey::DEFAULT);
        self.path
            .set_source_gid(fabric.gid(port, 0).unwrap_or_default())
            .set_pkey(PKey::new(pkey.get() | 0x8000));
        self.port = Some(port);
    }

    pub(super) fn set_destination(&mut self, address: SocketAddr, gid: Gid) {
        self.destination = Some(address);
        self.path.set_destination_gid(gid);
    }

    pub(super) fn is_idle(&self) -> bool {
        self.destination.is_none() && self.listeners.is_empty()
    }

    /// The node has lost its device. Says whether the id was on it.
    pub(super) fn forget(&mut self, node: usize) -> bool {
        self.listeners.retain(|(port, _)| port.node() != node);
        let was_there = self.port.take_if(|port| port.node() == node).is_some();
        if was_there {
            (self.query, self.connection) = (None, None);
        }
        was_there
    }

    pub(super) fn destroy(self, fabric: &mut Fabric) {
        for (port, id) in self.listeners.into_iter().chain(self.port.zip(self.connection)) {
            let _ = fabric.cm(port).destroy(id);
        }
        if let Some((port, query)) = self.port.zip(self.query) {
            let _ = fabric.sa(port).cancel(query);
        }
    }

    pub(super) fn route(&self, fabric: &Fabric) -> abi::Route {
        let guid = self.port.map_or(0, |port| fabric.topology().nodes()[port.node()].guid().get());
        abi::Route {
            node_guid: guid.to_be_bytes(),
            paths: [(&self.path).into(), abi::Path::new_zeroed()],
            source: Address::of(self.source),
            destination: Address::of(self.destination),
            path_count: self.has_path.into(),
            port: self.port.map_or(0, PortId::number),
            reserved: [0; 3],
        }
    }

    pub(super) fn resolve_route(&mut self, fabric: &mut Fabric, handle: u32) -> Result<()> {
        let ends =
            self.port.zip(self.destination).filter(|_| !self.has_path && self.query.is_none());
        let (port, destination) = ends.ok_or(Errno::INVAL)?;
        start_services(fabric, port)?;
        let query = Query::path_to_gid(self.path.destination_gid())
            .source(self.path.source_gid())
            .pkey(self.path.pkey())
            .service(self.space.0.service(destination.port()))
            .paths(1)
            .context(handle.into());
        self.query = Some(fabric.sa(port).get(port.number(), &query).map_err(errno)?);
        Ok(())
    }

    pub(super) fn take_path(&mut self, event: &SaEvent) -> Option<Event> {
        self.query.take_if(|query| *query == event.id())?;
        Some(match (event.record(), event.kind()) {
            (Some(path), SaEventKind::Answered) => {
                (self.path, self.has_path) = (path, true);
                Event::new(Kind::RouteResolved)
            }
            (_, SaEventKind::Failed(failure)) => Event::failed(Kind::RouteError, errno(failure)),
            _ => Event::failed(Kind::RouteError, Errno::PROTO),
        })
    }

    pub(super) fn listen(&mut self, fabric: &mut Fabric, handle: u32, backlog: u32) -> Result<()> {
        let mut address = self.source.filter(|_| self.is_idle()).ok_or(Errno::INVAL)?;
        if is_any(address.ip()) {
            address.set_ip([0; 4].into());
        }
        let backlog = if backlog.cast_signed() > 0 { backlog.min(1024) } else { 1024 };
        let listen =
            Listen::ip(address).port_space(self.space.0).context(handle.into()).backlog(backlog);
        for port in self.port.map_or_else(|| self.adapters.to_vec(), |port| vec![port]) {
            if start_services(fabric, port).is_err() {
                continue;
            }
            let cm = fabric.cm(port);
            match if self.qp_type == QpType::Ud {
                cm.listen_sidr(listen)
            } else {
                cm.listen(listen)
            } {
                Ok(id) => self.listeners.push((port, id)),
                Err(error) => {
                    self.listeners.drain(..).for_each(|(port, id)| _ = fabric.cm(port).destroy(id));
                    return Err(Some(errno(error))
                        .filter(|&it| it != Errno::BUSY)
                        .unwrap_or(Errno::ADDRINUSE));
                }
            }
        }
        if self.listeners.is_empty() { Err(Errno::NODEV) } else { Ok(()) }
    }

    pub(super) fn listening_nodes(&self) -> impl Iterator<Item = usize> {
        self.listeners.iter().map(|(port, _)| port.node())
    }

    /// Makes this new id the one of a request that has come to a listener.
    pub(super) fn take_request(
        &mut self,
        fabric: &mut Fabric,
        node: usize,
        request: &CmEvent,
    ) -> Option<Event> {
        let connection = fabric.cm(PortId::new(node, 1)).connection(request.id()).ok()?;
        let (port, path, qp_type) =
            (PortId::new(node, connection.port()), *connection.path(), connection.qp_type());
        self.attach(fabric, port);
        (self.connection, self.qp_type) = (Some(request.id()), qp_type);
        (self.destination, self.source) = request.ip_addresses().unzip();
        let (event, data) =
            (Event::new(Kind::ConnectRequest), PrivateData::of(request.private_data()));
        if qp_type == QpType::Ud {
            return Some(event.with(&DatagramTerms { data, ..DatagramTerms::new_zeroed() }));
        }
        let req = Req::of(request.message()?)?;
        let terms = Terms {
            qpn: req.qpn().get(),
            data,
            has_srq: req.has_srq().into(),
            responder_resources: req.initiator_depth(),
            initiator_depth: req.responder_resources(),
            has_flow_control: req.has_flow_control().into(),
            retry_count: req.retry_count(),
            rnr_retry_count: req.rnr_retry_count(),
            ..Terms::new_zeroed()
        };
        (self.path, self.has_path, self.agreed) = (path, true, Some(terms));
        (self.psns[1], self.path_timeout) = (req.starting_psn(), req.primary().ack_timeout());
        Some(event.with(&terms))
    }

    fn parameters<'a>(&self, handle: u32, terms: &'a Terms) -> Parameters<'a> {
        Parameters::new()
            .private_data(terms.data.get())
            .context(handle.into())
            .receive_psn(Psn::new(self.psns[0]))
            .responder_resources(terms.responder_resources)
            .initiator_depth(terms.initiator_depth)
            .rnr_retry_count(RnrRetryCount::new(terms.rnr_retry_count))
    }

    pub(super) fn connect(
        &mut self,
        fabric: &mut Fabric,
        handle: u32,
        terms: &Terms,
    ) -> Result<()> {
        let is_ready = self.has_path
            && self.connection.is_none()
            && self.agreed.is_none()
            && terms.is_valid != 0;
        let (Some(port), Some(source), Some(destination), true) =
            (self.port, self.source, self.destination, is_ready)
        else {
            return Err(Errno::INVAL);
        };
        let request = Request::ip(source, destination, &self.path)
            .port_space(self.space.0)
            .parameters(self.parameters(handle, terms))
            .retry_count(RetryCount::new(terms.retry_count));
        let (cm, driver) = fabric.cm_and_driver(port);
        let sent = match self.qp_type {
            QpType::Ud => cm.send_sidr_req(driver, &request),
            qp_type => cm.send_req(driver, qp_type, Qpn::new(terms.qpn & 0xff_ffff), &request),
        };
        self.connection = Some(sent.map_err(errno)?);
        self.agreed = Some(Terms { qpn: 0, retry_count: terms.retry_count.min(7), ..*terms });
        self.path_timeout = (self.path.packet_life() + 1).min(31);
        Ok(())
    }

    /// Without valid terms, it is the active side's answer to a REP.
    pub(super) fn accept(&mut self, fabric: &mut Fabric, handle: u32, terms: &Terms) -> Result<()> {
        let (port, id) = self.port.zip(self.connection).ok_or(Errno::INVAL)?;
        let ((cm, driver), qpn) = (fabric.cm_and_driver(port), Qpn::new(terms.qpn & 0xff_ffff));
        let sent = match self.qp_type {
            QpType::Ud => {
                let qkey = if terms.qkey == 0 { self.qkey() } else { QKey::new(terms.qkey) };
                cm.send_sidr_rep(id, Ok((qpn, qkey)), terms.data.get())
            }
            _ if terms.is_valid == 0 => cm.send_rtu(id, &[]),
            _ => cm.send_rep(driver, id, qpn, &self.parameters(handle, terms).refuse_alternate()),
        };
        self.is_connected |= sent.is_ok() && terms.is_valid == 0;
        sent.map_err(errno)
    }

    pub(super) fn reject(&mut self, fabric: &mut Fabric, reason: u8, data: &[u8]) -> Result<()> {
        let (port, id) = self.port.zip(self.connection).ok_or(Errno::INVAL)?;
        let reason =
            if reason == 0 { RejectReason::CONSUMER } else { RejectReason::new(reason.into()) };
        let sent = match self.qp_type {
            QpType::Ud => fabric.cm(port).send_sidr_rep(id, Err(SidrStatus::REJECTED), data),
            _ => fabric.cm(port).reject(id, reason, data),
        };
        sent.map_err(errno)
    }

    /// As in Linux, it asks or answers, and succeeds if there is nothing left to do.
    pub(super) fn disconnect(&mut self, fabric: &mut Fabric) -> Result<()> {
        let port = self.port.filter(|_| self.agreed.is_some()).ok_or(Errno::INVAL)?;
        if let Some(id) = self.connection {
            let _ =
                fabric.cm(port).send_dreq(id, &[]).or_else(|_| fabric.cm(port).send_drep(id, &[]));
        }
        Ok(())
    }

    pub(super) fn notify_established(&mut self, fabric: &mut Fabric) -> Result<Event> {
        let (port, id) = self.port.zip(self.connection).ok_or(Errno::INVAL)?;
        fabric.cm(port).notify_established(id).map_err(errno)?;
        self.is_connected = true;
        Ok(Event::new(Kind::Established))
    }

    pub(super) fn take_event(&mut self, fabric: &Fabric, event: &CmEvent) -> Option<Event> {
        let port = self.port.filter(|_| self.connection == Some(event.id()))?;
        self.connection.take_if(|_| event.is_last());
        let data = PrivateData::of(event.private_data());
        Some(match event.kind() {
            CmEventKind::Reply => {
                let rep = Rep::of(event.message()?)?;
                let terms = Terms {
                    qpn: rep.qpn().get(),
                    data,
                    has_srq: rep.has_srq().into(),
                    responder_resources: rep.initiator_depth(),
                    initiator_depth: rep.responder_resources(),
                    has_flow_control: rep.has_flow_control().into(),
                    rnr_retry_count: rep.rnr_retry_count(),
                    ..Terms::new_zeroed()
                };
                self.agreed = Some(Terms { retry_count: self.agreed?.retry_count, ..terms });
                self.psns[1] = rep.starting_psn();
                Event::new(Kind::ConnectResponse).with(&terms)
            }
            CmEventKind::Established => {
                self.is_connected = true;
                Event::new(Kind::Established)
            }
            CmEventKind::Rejected(reason) => {
                Event { status: reason.get().into(), ..Event::new(Kind::Rejected) }
                    .with(&Terms { data, ..Terms::new_zeroed() })
            }
            CmEventKind::TimedOut if !self.is_connected => {
                Event::failed(Kind::Unreachable, Errno::TIMEDOUT)
            }
            CmEventKind::TimedOut => Event::failed(Kind::Disconnected, Errno::TIMEDOUT),
            CmEventKind::DisconnectRequest | CmEventKind::Disconnected => {
                // Requests that cross give both.
                (!std::mem::replace(&mut self.has_disconnected, true))
                    .then(|| Event::new(Kind::Disconnected))?
            }
            CmEventKind::TimewaitEnded if self.is_connected => Event::new(Kind::TimewaitExit),
            CmEventKind::SidrReply(Ok((qpn, qkey))) => {
                let address = self.address(fabric, port);
                let terms = DatagramTerms {
                    qpn: qpn.get(),
                    qkey: qkey.get(),
                    address,
                    data,
                    reserved: [0; 7],
                };
                Event::new(Kind::Established).with(&terms)
            }
            CmEventKind::SidrReply(Err(status)) => {
                Event { status: status.get().into(), ..Event::new(Kind::Unreachable) }
                    .with(&DatagramTerms { data, ..DatagramTerms::new_zeroed() })
            }
            _ => return None,
        })
    }

    fn address(&self, fabric: &Fabric, port: PortId) -> AhAttributes {
        AhAttributes::of(fabric, port, &Route::along(&self.path, fabric.port_info(port).lmc()))
    }

    /// librdmacm asks for all of them before it sends its REP, which is too early for the CM to say.
    pub(super) fn qp_attributes(&self, fabric: &mut Fabric, state: u32) -> Result<QpAttributes> {
        use AttributeMask as Mask;
        let port = self.port.ok_or(Errno::INVAL)?;
        let is_reliable = self.qp_type == QpType::Rc;
        let if_reliable = |mask| if is_reliable { mask } else { Mask::NONE };
        let mut it = QpAttributes { state, port: port.number(), ..QpAttributes::new_zeroed() };
        let mask = match (state, self.agreed.filter(|terms| terms.qpn != 0)) {
            (INIT, _) => {
                start_services(fabric, port)?;
                let index = find_pkey(fabric.cm_and_driver(port).1, port.number(), self.pkey());
                it.pkey_indices[0] = index.map_err(errno)?;
                it.qkey = self.qkey().get();
                it.access = self
                    .agreed
                    .map_or(Access::NONE, |terms| match terms.responder_resources {
                        0 => Access::REMOTE_WRITE,
                        _ => Access::REMOTE_WRITE | Access::REMOTE_READ | Access::REMOTE_ATOMIC,
                    })
                    .bits();
                Mask::PKEY_INDEX
                    | Mask::PORT
                    | if self.qp_type == QpType::Ud { Mask::QKEY } else { Mask::ACCESS_FLAGS }
            }
            (RTR, Some(terms)) => {
                (it.routes[0], it.path_mtu) =
                    (self.address(fabric, port), self.path.mtu().get().into());
                (it.destination_qp, it.receive_psn) = (terms.qpn, self.psns[0]);
                it.responder_resources = terms.responder_resources;
                let always = Mask::AV | Mask::PATH_MTU | Mask::DEST_QPN | Mask::RQ_PSN;
                always | if_reliable(Mask::MAX_DEST_RD_ATOMIC | Mask::MIN_RNR_TIMER)
            }
            (RTS, Some(terms)) => {
                (it.send_psn, it.timeout) =
                    (self.psns[1], self.ack_timeout.unwrap_or(self.path_timeout));
                (it.retry_count, it.rnr_retry_count) = (terms.retry_count, terms.rnr_retry_count);
                it.initiator_depth = terms.initiator_depth;
                Mask::SQ_PSN
                    | if_reliable(
                        Mask::TIMEOUT | Mask::RETRY_CNT | Mask::RNR_RETRY | Mask::MAX_QP_RD_ATOMIC,
                    )
            }
            _ => return Err(Errno::INVAL),
        };
        Ok(QpAttributes { mask: (Mask::STATE | mask).bits(), ..it })
    }
}
