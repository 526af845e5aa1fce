//! What a user can ask of the connection manager. A call that is refused changes nothing.

use super::actions::{Actions, Moves};
use super::alternate::{self, Purpose};
use super::error::check_len;
use super::failover::Policy;
use super::manager::Manager;
use super::path::Path;
use super::table::{Backlog, Key, owned};
use super::terms::Terms;
use super::{
    Cm, CmError, CmId, CmSlot, CmSlots, Connection, ConnectionState as State, Listen, Parameters,
    Request, handshake, ip, queue_pair, sidr, teardown,
};
use crate::driver::{Driver, DriverError};
use crate::hash::scramble;
use crate::qp::{MigrationState, Psn, QpType};
use crate::verbs::Qp;
use crate::wire::connection::{AprStatus, RejectReason, Rep, Req, SidrReq, SidrStatus};
use crate::wire::{PathRecord, QKey, Qpn};

const NO_MIGRATION: CmError = CmError::Driver(DriverError::Unsupported("path migration"));

/// Both levels.
impl<S: CmSlots + ?Sized> Cm<S> {
    /// Takes the REQs for a service id or a [`Listen`], on every port, until it is
    /// [destroyed](Self::destroy). Each comes as an event with a new id.
    ///
    /// # Errors
    ///
    /// [`CmError::ServiceTaken`] or [`CmError::Full`].
    pub fn listen(&mut self, service: impl Into<Listen>) -> Result<CmId, CmError> {
        listen(&mut self.manager(), &service.into(), false)
    }

    /// [`listen`](Self::listen) for SIDR_REQs.
    ///
    /// # Errors
    ///
    /// As that.
    pub fn listen_sidr(&mut self, service: impl Into<Listen>) -> Result<CmId, CmError> {
        let cm = &mut self.manager();
        cm.state.sidr = Some(&sidr::Enabled);
        listen(cm, &service.into(), true)
    }

    /// Asks for more time to answer a REQ, a REP or a LAP: 4.096 µs times two to the power
    /// `service_timeout`.
    ///
    /// # Errors
    ///
    /// No such message awaits an answer, or the data is longer than 222 bytes.
    pub fn send_mra(&mut self, id: CmId, service_timeout: u8, data: &[u8]) -> Result<(), CmError> {
        self.manager().call(id, |c| handshake::send_mra(c, service_timeout, data))
    }

    /// Rejects a peer's REQ or REP, until the connection is established, and ends its id as
    /// [`destroy`](Self::destroy) does. A user's own reason is [`RejectReason::CONSUMER`].
    ///
    /// # Errors
    ///
    /// There is none to reject, or the data is longer than 148 bytes.
    pub fn reject(&mut self, id: CmId, reason: RejectReason, data: &[u8]) -> Result<(), CmError> {
        self.manager().call(id, |c| teardown::reject(c, reason, data))
    }

    /// Proposes an alternate path, on the active side of an established connection. The answer is
    /// [`AlternateLoaded`](super::CmEventKind::AlternateLoaded), and a managed QP has then loaded it at
    /// both ends. A refusal changes nothing. After a timeout the peer may or may not have loaded
    /// the path, so send another.
    ///
    /// # Errors
    ///
    /// Each cause has its own: [`CmError::PassiveSide`], [`CmError::LapOpen`],
    /// [`CmError::WrongState`], [`CmError::AlternatePath`], or data longer than 168 bytes.
    pub fn send_lap(
        &mut self,
        driver: &mut dyn Driver,
        id: CmId,
        path: &PathRecord,
        data: &[u8],
    ) -> Result<(), CmError> {
        send_lap(&mut self.manager(), driver, id, path, data)
    }

    /// Ends an id at once, in any state and without blocking. The peer is told as the state
    /// requires, no event follows, and the CM never touches the QP again.
    ///
    /// # Errors
    ///
    /// [`CmError::Stale`].
    pub fn destroy(&mut self, id: CmId) -> Result<(), CmError> {
        let cm = &mut self.manager();
        let sidr = cm.state.sidr;
        cm.call(id, |c| match sidr.filter(|_| c.state == State::SidrReqReceived) {
            Some(sidr) => sidr.reject(c),
            None => teardown::destroy(c),
        })
    }

    /// Ends a request as if it had not come, so that its sender tries again.
    #[cfg(feature = "async")]
    pub(crate) fn ignore(&mut self, id: CmId) {
        let _ = self.manager().call(id, |c| Ok(teardown::ignore(c)));
    }
}

/// Managed connections, whose QPs the CM moves.
impl<S: CmSlots + ?Sized> Cm<S> {
    /// Connects an RC or UC queue pair that is in RESET, INIT or ERR. It is in INIT on return, so
    /// receives can be posted; sends can from [`Established`](super::CmEventKind::Established) on.
    ///
    /// # Errors
    ///
    /// The path, the QP or a value is unsuitable, or there is no free slot.
    pub fn connect(
        &mut self,
        driver: &mut dyn Driver,
        qp: Qp,
        request: &Request<'_>,
    ) -> Result<CmId, CmError> {
        send_req(&mut self.manager(), driver, qp.qp_type(), (qp.number(), Some(qp)), request)
    }

    /// Answers a [`Request`](super::CmEventKind::Request) with a queue pair, which is treated as
    /// in [`connect`](Self::connect).
    ///
    /// # Errors
    ///
    /// The QP or a value is unsuitable, or the peer has given up. The request still awaits an
    /// answer unless it is the last.
    pub fn accept(
        &mut self,
        driver: &mut dyn Driver,
        id: CmId,
        qp: Qp,
        parameters: &Parameters<'_>,
    ) -> Result<(), CmError> {
        send_rep(&mut self.manager(), driver, id, (qp.number(), Some(qp)), parameters)
    }

    /// Sends a DREQ and moves the QP to ERR, which flushes its work. Both sides hear
    /// [`Disconnected`](super::CmEventKind::Disconnected). If either is already disconnecting it
    /// does nothing.
    ///
    /// # Errors
    ///
    /// The connection is not managed, or not yet established.
    pub fn disconnect(&mut self, id: CmId) -> Result<(), CmError> {
        self.manager().call(id, teardown::disconnect)
    }

    /// Moves an armed QP to its alternate path now. The peer follows at once.
    ///
    /// # Errors
    ///
    /// [`CmError::NoAlternatePath`] or [`CmError::NotArmed`], or the driver's.
    pub fn migrate(&mut self, driver: &mut dyn Driver, id: CmId) -> Result<(), CmError> {
        let is_armed = self.is_armed(driver, id)?;
        let mut cm = self.manager();
        let is_busy = owned(cm.slots, id)?.work.is_pending();
        cm.call(id, |c| {
            c.require(c.is_established(), "only an established connection can migrate")?;
            c.alternate_path().ok_or(CmError::NoAlternatePath)?;
            if is_busy || !is_armed {
                return Err(CmError::NotArmed);
            }
            Ok(queue_pair::change_path(Moves::MIGRATE, c, driver)?)
        })
    }

    /// Whether the QP would survive the loss of its path: it is ARMED, with another to go to. The
    /// CM arms it with no traffic of the user's, one round trip after a path is loaded.
    ///
    /// # Errors
    ///
    /// The connection is not managed, or the driver's.
    pub fn is_armed(&self, driver: &mut dyn Driver, id: CmId) -> Result<bool, CmError> {
        let c = self.connection(id)?;
        let qp = c.qp.ok_or(CmError::NotManaged)?;
        Ok(c.is_established()
            && c.alternate_path().is_some()
            && queue_pair::migration_state(driver, qp)? == MigrationState::Armed)
    }

    /// Has every [protected](Request::protected) connection ask the SA about its paths now, as it
    /// does by itself when a local port changes. In a [`Stack`](crate::Stack) that has an SA client,
    /// so it does on a notice that a port has come or gone.
    pub fn check_paths(&mut self) {
        self.manager().check_paths(None);
    }
}

/// Single messages, for a user who moves the QP.
impl<S: CmSlots + ?Sized> Cm<S> {
    /// Asks for a connection for this RC or UC queue pair. The answer is
    /// [`Reply`](super::CmEventKind::Reply), a rejection or a timeout.
    ///
    /// # Errors
    ///
    /// As [`connect`](Self::connect).
    pub fn send_req(
        &mut self,
        driver: &mut dyn Driver,
        qp_type: QpType,
        qpn: Qpn,
        request: &Request<'_>,
    ) -> Result<CmId, CmError> {
        send_req(&mut self.manager(), driver, qp_type, (qpn, None), request)
    }

    /// Accepts a request. Take the QP to RTR before the next poll, which sends the REP.
    ///
    /// # Errors
    ///
    /// As [`accept`](Self::accept).
    pub fn send_rep(
        &mut self,
        driver: &mut dyn Driver,
        id: CmId,
        qpn: Qpn,
        parameters: &Parameters<'_>,
    ) -> Result<(), CmError> {
        send_rep(&mut self.manager(), driver, id, (qpn, None), parameters)
    }

    /// Answers a REP, which establishes the connection at this end at once.
    ///
    /// # Errors
    ///
    /// No REP awaits an answer, or the data is longer than 224 bytes.
    pub fn send_rtu(&mut self, id: CmId, data: &[u8]) -> Result<(), CmError> {
        self.manager().call(id, |c| handshake::send_rtu(c, data))
    }

    /// Asks to disconnect. A managed QP goes to ERR.
    ///
    /// # Errors
    ///
    /// It is not established, or the data is longer than 220 bytes.
    pub fn send_dreq(&mut self, id: CmId, data: &[u8]) -> Result<(), CmError> {
        self.manager().call(id, |c| teardown::send_dreq(c, data))
    }

    /// Answers a DREQ, and enters TIMEWAIT.
    ///
    /// # Errors
    ///
    /// No DREQ awaits an answer, or the data is longer than 224 bytes.
    pub fn send_drep(&mut self, id: CmId, data: &[u8]) -> Result<(), CmError> {
        self.manager().call(id, |c| teardown::send_drep(c, data))
    }

    /// Answers a LAP. [`AprStatus::LOADED`] adopts the path: apply
    /// [`rearm_attributes`](super::Connection::rearm_attributes) before the next poll.
    ///
    /// # Errors
    ///
    /// No LAP awaits an answer, or the data is longer than 148 bytes.
    pub fn send_apr(&mut self, id: CmId, status: AprStatus, data: &[u8]) -> Result<(), CmError> {
        self.manager().call(id, |c| alternate::send_apr(c, status, data))
    }

    /// Says that data has come before the RTU, which establishes the connection with no event. The
    /// CM hears that by itself for a QP of the device's [`Verbs`](crate::verbs::Verbs).
    ///
    /// # Errors
    ///
    /// [`CmError::AlreadyEstablished`], or no REP has been sent.
    pub fn notify_established(&mut self, id: CmId) -> Result<(), CmError> {
        self.manager().call(id, handshake::establish)
    }

    /// Says that the QP has moved to its alternate path, so that later messages take it. The CM
    /// hears that by itself for a QP of the device's [`Verbs`](crate::verbs::Verbs).
    ///
    /// # Errors
    ///
    /// [`CmError::NoAlternatePath`] or [`CmError::Managed`].
    pub fn notify_migrated(&mut self, id: CmId) -> Result<(), CmError> {
        self.manager().call(id, |c| match c.qp {
            Some(_) => Err(CmError::Managed),
            None => Ok(alternate::migrated(c)?.telling(None)),
        })
    }

    /// Asks which UD queue pair gives the request's service. Of the request it uses the path, the
    /// private data (216 bytes), the context, the response timeout and the retries.
    ///
    /// # Errors
    ///
    /// The path is unsuitable, the data is too long, or there is no free slot.
    pub fn send_sidr_req(
        &mut self,
        driver: &mut dyn Driver,
        request: &Request<'_>,
    ) -> Result<CmId, CmError> {
        send_sidr_req(&mut self.manager(), driver, request)
    }

    /// Answers a SIDR_REQ with a queue pair and its key, or refuses it. That ends the id.
    ///
    /// # Errors
    ///
    /// No SIDR_REQ awaits an answer, or the data is longer than 136 bytes.
    pub fn send_sidr_rep(
        &mut self,
        id: CmId,
        answer: Result<(Qpn, QKey), SidrStatus>,
        data: &[u8],
    ) -> Result<(), CmError> {
        self.manager().call(id, |c| sidr::send_rep(c, answer, data))
    }
}

fn listen(cm: &mut Manager<'_>, listen: &Listen, is_sidr: bool) -> Result<CmId, CmError> {
    let service = listen.target.service(is_sidr);
    if cm.find(&Key::listener(service, is_sidr)).is_some() {
        return Err(CmError::ServiceTaken);
    }
    cm.create(|CmSlot { connection: c, backlog, .. }, _| {
        (c.state, c.service, c.context) = (State::Listening, service, listen.context);
        *backlog = Backlog::Of(listen.target.ip(), listen.backlog);
        c.terms.qp_type = if is_sidr { QpType::Ud } else { QpType::Rc };
        Ok(Actions::NONE)
    })
}

/// A QP's number, and the QP if the CM is to move it.
type LocalQp = (Qpn, Option<Qp>);

/// Gives a connection this side's QP and parameters, and takes a managed QP to INIT.
fn adopt(
    (c, policy): (&mut Connection, &mut Policy),
    driver: &mut dyn Driver,
    (qpn, qp): LocalQp,
    parameters: &Parameters<'_>,
    (seed, interval): (u64, u64),
) -> Result<(), CmError> {
    let psn = Psn::new(scramble(seed ^ u64::from(c.exchange.local_id)) as u32);
    let terms = c.terms.with_local(driver, c.paths.current.port, (qpn, psn), parameters)?;
    if let Some(qp) = qp {
        queue_pair::initialize(driver, qp, &terms.init(&c.paths.current))?;
    }
    if let Some(verbs) = driver.verbs() {
        verbs.claim_connection(qpn);
    }
    (c.terms, c.qp, c.context) = (terms, qp, parameters.context.unwrap_or(c.context));
    *policy = Policy::new(interval, parameters.reports_armed);
    Ok(())
}

#[inline(never)]
fn send_req(
    cm: &mut Manager<'_>,
    driver: &mut dyn Driver,
    qp_type: QpType,
    qp @ (qpn, managed): LocalQp,
    request: &Request<'_>,
) -> Result<CmId, CmError> {
    let data = ip::private_data::<{ Req::PRIVATE_DATA_LEN }>(request)?;
    if !matches!(qp_type, QpType::Rc | QpType::Uc) {
        return Err(CmError::WrongQpType(qp_type));
    }
    if request.check_interval != 0 && managed.is_none() {
        return Err(CmError::NotManaged);
    }
    if (request.alternate.is_some() || request.check_interval != 0) && !cm.can_migrate(driver) {
        return Err(NO_MIGRATION);
    }
    if cm.find(&Key::local_qp(qpn)).is_some() {
        return Err(CmError::QpInUse);
    }
    let (seed, failover) = (cm.state.table.seed, cm.state.failover.zip(request.alternate));
    cm.create(|CmSlot { connection: c, policy, .. }, ports| {
        let path = Path::resolve(*request.path, request.vlan, ports, driver);
        (c.paths.current, c.terms) = (path.map_err(CmError::Path)?, Terms::new(qp_type));
        let added = failover.map(|(it, record)| it.add_alternate(c, record, ports, driver));
        let starts_on_other = added.transpose().map_err(CmError::AlternatePath)? == Some(true);
        adopt((c, policy), driver, qp, &request.parameters, (seed, request.check_interval))?;
        let actions = handshake::send_req(c, request, &data);
        failover.filter(|_| starts_on_other).inspect(|(it, _)| it.try_other_path(c));
        Ok(actions)
    })
}

#[inline(never)]
fn send_rep(
    cm: &mut Manager<'_>,
    driver: &mut dyn Driver,
    id: CmId,
    qp @ (qpn, managed): LocalQp,
    parameters: &Parameters<'_>,
) -> Result<(), CmError> {
    let (is_in_use, seed) = (cm.find(&Key::local_qp(qpn)).is_some(), cm.state.table.seed);
    let CmSlot { connection: c, policy, .. } = owned(cm.slots, id)?;
    c.require(c.state == State::ReqReceived, "only a REQ can be accepted")?;
    check_len(parameters.private_data, Rep::PRIVATE_DATA_LEN)?;
    if let Some(qp) = managed.filter(|qp| qp.qp_type() != c.terms.qp_type) {
        return Err(CmError::WrongQpType(qp.qp_type()));
    }
    if is_in_use {
        return Err(CmError::QpInUse);
    }
    adopt((c, policy), driver, qp, parameters, (seed, 0))?;
    let can_migrate = cm.can_migrate(driver);
    cm.call(id, |c| Ok(handshake::send_rep(c, parameters, can_migrate)))
}

#[inline(never)]
fn send_lap(
    cm: &mut Manager<'_>,
    driver: &mut dyn Driver,
    id: CmId,
    record: &PathRecord,
    data: &[u8],
) -> Result<(), CmError> {
    let can_migrate = cm.can_migrate(driver);
    let CmSlot { connection: c, policy, work, .. } = owned(cm.slots, id)?;
    alternate::check_lap(c, data)?;
    if work.actions.moves.contains(Moves::LOAD) {
        return Err(CmError::LapOpen);
    }
    if !can_migrate {
        return Err(NO_MIGRATION);
    }
    let path = c.paths.current.resolve_alternate(record, &cm.state.ports, driver);
    let path = path.map_err(CmError::AlternatePath)?;
    policy.yield_to_user();
    cm.call(id, |c| Ok(alternate::send_lap(c, &path, (Purpose::User, None), data)))
}

#[inline(never)]
fn send_sidr_req(
    cm: &mut Manager<'_>,
    driver: &mut dyn Driver,
    request: &Request<'_>,
) -> Result<CmId, CmError> {
    let data = ip::private_data::<{ SidrReq::PRIVATE_DATA_LEN }>(request)?;
    cm.state.sidr = Some(&sidr::Enabled);
    cm.create(|slot, ports| {
        let path = Path::resolve(*request.path, request.vlan, ports, driver);
        slot.connection.paths.current = path.map_err(CmError::Path)?;
        Ok(sidr::send_req(&mut slot.connection, request, &data))
    })
}
