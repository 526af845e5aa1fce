//! What a user can ask of the connection manager. A call that is refused changes nothing.

use super::offer::LocalQp;
use super::{Cm, CmError, CmId, CmSlots, Parameters, Request};
use crate::driver::Driver;
use crate::qp::QpType;
use crate::verbs::Qp;
use crate::wire::connection::{AprStatus, RejectReason, SidrStatus};
use crate::wire::{PathRecord, QKey, Qpn, ServiceId};

/// Both levels.
impl<S: CmSlots> Cm<S> {
    /// Takes the REQs for a service, on every port, until it is
    /// [destroyed](Self::destroy). Each comes as an event with a new id.
    ///
    /// # Errors
    ///
    /// [`CmError::ServiceTaken`] or [`CmError::Full`].
    pub fn listen(&mut self, service: ServiceId) -> Result<CmId, CmError> {
        self.engine().listen(service, false)
    }

    /// [`listen`](Self::listen) for SIDR_REQs.
    ///
    /// # Errors
    ///
    /// As that.
    pub fn listen_sidr(&mut self, service: ServiceId) -> Result<CmId, CmError> {
        self.engine().listen(service, true)
    }

    /// Asks for more time to answer a REQ, a REP or a LAP: 4.096 µs times two to the power
    /// `service_timeout`.
    ///
    /// # Errors
    ///
    /// No such message awaits an answer, or the data is longer than 222 bytes.
    pub fn send_mra(&mut self, id: CmId, service_timeout: u8, data: &[u8]) -> Result<(), CmError> {
        self.engine().change(id, |connection| connection.send_mra(service_timeout, data))
    }

    /// Rejects a peer's REQ or REP, until the connection is established, and ends its id as
    /// [`destroy`](Self::destroy) does. A user's own reason is [`RejectReason::CONSUMER`].
    ///
    /// # Errors
    ///
    /// There is none to reject, or the data is longer than 148 bytes.
    pub fn reject(&mut self, id: CmId, reason: RejectReason, data: &[u8]) -> Result<(), CmError> {
        self.engine().change(id, |connection| connection.reject(reason, data))
    }

    /// Proposes an alternate path, on the active side of an established connection. The answer is
    /// [`AlternateLoaded`](super::CmEventKind::AlternateLoaded), and a managed QP is then rearmed at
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
        self.engine().send_lap(driver, id, path, data)
    }

    /// Ends an id at once, in any state and without blocking. The peer is told as the state
    /// requires, no event follows, and the CM never touches the QP again.
    ///
    /// # Errors
    ///
    /// [`CmError::Stale`].
    pub fn destroy(&mut self, id: CmId) -> Result<(), CmError> {
        self.engine().change(id, |connection| {
            connection.destroy();
            Ok(())
        })
    }
}

/// Managed connections, whose QPs the CM moves.
impl<S: CmSlots> Cm<S> {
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
        self.engine().send_req(driver, LocalQp::managed(qp), request)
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
        self.engine().send_rep(driver, id, LocalQp::managed(qp), parameters)
    }

    /// Sends a DREQ and moves the QP to ERR, which flushes its work. Both sides hear
    /// [`Disconnected`](super::CmEventKind::Disconnected). If either is already disconnecting it
    /// does nothing.
    ///
    /// # Errors
    ///
    /// The connection is not managed, or not yet established.
    pub fn disconnect(&mut self, id: CmId) -> Result<(), CmError> {
        self.engine().change(id, |connection| connection.disconnect())
    }

    /// Moves an armed QP to its alternate path now. The peer follows at the next packet.
    ///
    /// # Errors
    ///
    /// [`CmError::NoAlternatePath`] or [`CmError::NotArmed`], or the driver's.
    pub fn migrate(&mut self, driver: &mut dyn Driver, id: CmId) -> Result<(), CmError> {
        self.engine().change(id, |connection| connection.migrate_on_request(driver))
    }

    /// Has every [protected](Request::protected) connection ask the SA about its paths now, as it
    /// does by itself when a local port changes. Call it on a notice that a port has come or gone.
    pub fn check_paths(&mut self) {
        self.engine().check_all_paths();
    }
}

/// Single messages, for a user who moves the QP.
impl<S: CmSlots> Cm<S> {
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
        self.engine().send_req(driver, LocalQp { number: qpn, qp_type, managed: None }, request)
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
        let qp_type = self.connection(id)?.qp_type();
        self.engine().send_rep(
            driver,
            id,
            LocalQp { number: qpn, qp_type, managed: None },
            parameters,
        )
    }

    /// Answers a REP, which establishes the connection at this end at once.
    ///
    /// # Errors
    ///
    /// No REP awaits an answer, or the data is longer than 224 bytes.
    pub fn send_rtu(&mut self, id: CmId, data: &[u8]) -> Result<(), CmError> {
        self.engine().change(id, |connection| connection.send_rtu(data))
    }

    /// Asks to disconnect. A managed QP goes to ERR.
    ///
    /// # Errors
    ///
    /// It is not established, or the data is longer than 220 bytes.
    pub fn send_dreq(&mut self, id: CmId, data: &[u8]) -> Result<(), CmError> {
        self.engine().change(id, |connection| connection.send_dreq(data))
    }

    /// Answers a DREQ, and enters TIMEWAIT.
    ///
    /// # Errors
    ///
    /// No DREQ awaits an answer, or the data is longer than 224 bytes.
    pub fn send_drep(&mut self, id: CmId, data: &[u8]) -> Result<(), CmError> {
        self.engine().change(id, |connection| connection.send_drep(data))
    }

    /// Answers a LAP. [`AprStatus::LOADED`] adopts the path: apply
    /// [`rearm_attributes`](super::Connection::rearm_attributes) before the next poll.
    ///
    /// # Errors
    ///
    /// No LAP awaits an answer, or the data is longer than 148 bytes.
    pub fn send_apr(&mut self, id: CmId, status: AprStatus, data: &[u8]) -> Result<(), CmError> {
        self.engine().change(id, |connection| connection.send_apr(status, data))
    }

    /// Says that data has come before the RTU, which establishes the connection with no event. The
    /// CM hears that by itself for a QP of the device's [`Verbs`](crate::verbs::Verbs).
    ///
    /// # Errors
    ///
    /// [`CmError::AlreadyEstablished`], or no REP has been sent.
    pub fn notify_established(&mut self, id: CmId) -> Result<(), CmError> {
        self.engine().change(id, |connection| connection.establish())
    }

    /// Says that the QP has moved to its alternate path, so that later messages take it. The CM
    /// hears that by itself for a QP of the device's [`Verbs`](crate::verbs::Verbs).
    ///
    /// # Errors
    ///
    /// [`CmError::NoAlternatePath`] or [`CmError::Managed`].
    pub fn notify_migrated(&mut self, id: CmId) -> Result<(), CmError> {
        self.engine().change(id, |connection| match connection.qp {
            Some(_) => Err(CmError::Managed),
            None => connection.note_migration(),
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
        self.engine().send_sidr_req(driver, request)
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
        self.engine().change(id, |connection| connection.send_sidr_rep(answer, data))
    }
}
