//! One queue pair: its state, and what its requester and its responder share.

use mad_core::Instant;
use mad_core::driver::CompletionStatus;
use mad_core::qp::{MigrationState, Psn, QpState, QpType};
use mad_core::verbs::{QpStatus, WorkKind};
use mad_core::wire::{Grh, Qpn};

use super::congestion::Notifications;
use super::output::{Output, Stop};
use super::requester::Requester;
use super::responder::Responder;
use super::sequence::Sequence;
use super::{Arrival, Discard, Event, Host, PKeys, Transmit, path};
use crate::packet::Headers;
use crate::packet::opcode::*;

/// The reserved bytes that follow a congestion notification's BTH.
const NOTIFICATION_LEN: usize = 16;

/// What a QP has left to do when [`advance`](QueuePair::advance) returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(clippy::exhaustive_enums, reason = "a caller must act on each")]
#[must_use]
pub enum Progress {
    /// Nothing, until a post, a transition, a packet or its deadline.
    Idle,
    /// It has sent a burst, and has more for when the other QPs have had a turn.
    More,
    /// It has more for when the link has room.
    Blocked,
}

/// The protocol of one RC, UC or UD queue pair, or of QP0 or QP1.
#[derive(Clone, Debug)]
pub struct QueuePair {
    number: Qpn,
    qp_type: QpType,
    status: QpStatus,
    requester: Requester,
    responder: Responder,
    notifications: Notifications,
    is_established: bool,
}

impl QueuePair {
    /// A QP in RESET that has this number on the wire.
    #[inline(never)]
    pub const fn new(number: Qpn, qp_type: QpType) -> Self {
        Self {
            number,
            qp_type,
            status: QpStatus::new(QpState::Reset),
            requester: Requester::new(Sequence(0)),
            responder: Responder::new(Sequence(0)),
            notifications: Notifications::NONE,
            is_established: false,
        }
    }

    /// Its number.
    pub const fn number(&self) -> Qpn {
        self.number
    }

    /// Its state.
    pub const fn state(&self) -> QpState {
        self.status.state()
    }

    /// Its state and attributes now.
    pub fn status(&self) -> QpStatus {
        self.status
            .with_send_psn(Psn::new(self.requester.unsent().0))
            .with_receive_psn(Psn::new(self.responder.expected().0))
    }

    /// The PSN before the oldest that is not acknowledged.
    pub fn last_acknowledged(&self) -> Psn {
        Psn::new(self.requester.unacknowledged().previous().0)
    }

    /// When it next has work of its own.
    #[inline]
    pub fn next_deadline(&self) -> Option<Instant> {
        crate::earliest(self.requester.deadline(), self.notifications.pause)
    }

    /// Takes a changed copy of its [`status`](Self::status), and checks nothing.
    ///
    /// The receive PSN counts only on entering RTR, the path MTU only until then, and the send PSN
    /// only on going from RTR to RTS. ERR flushes the posted work; after RESET the host discards
    /// it. MIGRATED moves an armed QP to its alternate path.
    pub fn modify(&mut self, host: &mut dyn Host, wanted: &QpStatus) {
        // Work that was posted in SQE or ERR is not carried into the next state.
        self.flush(host);
        let (from, was_armed) = (self.state(), self.is_armed());
        match (from, wanted.state()) {
            (_, QpState::Reset) => return *self = Self::new(self.number, self.qp_type),
            (_, QpState::Error) => return self.fail(host),
            (QpState::Init, QpState::Rtr) => {
                self.responder = Responder::new(Sequence(wanted.receive_psn().get()));
            }
            (QpState::Rtr, QpState::Rts) => {
                self.requester = Requester::new(Sequence(wanted.send_psn().get()));
            }
            _ => {}
        }
        let is_draining = self.status.is_draining() || from == QpState::Rts;
        let mtu = if self.takes_packets() { self.status.path_mtu() } else { wanted.path_mtu() };
        self.status =
            wanted.with_path_mtu(mtu).with_draining(wanted.state() == QpState::Sqd && is_draining);
        if was_armed && wanted.migration_state() == MigrationState::Migrated {
            self.migrate(host);
        }
        self.notice_drained(host);
    }

    fn notice_drained(&mut self, host: &mut dyn Host) {
        if self.status.is_draining() && self.requester.is_idle() {
            self.status = self.status.with_draining(false);
            host.raise(Event::SendQueueDrained);
        }
    }

    /// Enters ERR, and flushes the posted work.
    pub fn fail(&mut self, host: &mut dyn Host) {
        let is_news = self.state() != QpState::Error;
        self.status = self.status.with_state(QpState::Error).with_draining(false);
        self.flush(host);
        if is_news {
            host.raise(Event::LastReceive);
        }
    }

    /// Ends the oldest send with an error. RC enters ERR, and the others SQE.
    pub fn fail_send(&mut self, host: &mut dyn Host, status: CompletionStatus) {
        host.complete_send(status);
        if self.qp_type == QpType::Rc {
            return self.fail(host);
        }
        self.status = self.status.with_state(QpState::Sqe).with_draining(false);
        self.flush(host);
    }

    /// An armed QP whose retries have run out migrates instead.
    fn migrate_or_fail(&mut self, host: &mut dyn Host, status: CompletionStatus) {
        if !(status == CompletionStatus::RETRIES_EXCEEDED && self.is_armed() && self.migrate(host))
        {
            self.fail_send(host, status);
        }
    }

    fn flush(&mut self, host: &mut dyn Host) {
        if matches!(self.state(), QpState::Sqe | QpState::Error) {
            self.requester.abandon();
            while host.send(0).is_some() {
                host.complete_send(CompletionStatus::FLUSHED);
            }
        }
        while self.state() == QpState::Error
            && host.complete_receive(Err(CompletionStatus::FLUSHED))
        {}
    }

    fn is_armed(&self) -> bool {
        self.status.migration_state() == MigrationState::Armed
    }

    /// Makes the alternate path the current one, and says whether there was one.
    fn migrate(&mut self, host: &mut dyn Host) -> bool {
        let Some(migrated) = path::migrated(&self.status) else { return false };
        self.status = migrated;
        self.requester.start_over();
        host.raise(Event::PathMigrated);
        true
    }

    /// Whether it is in a state in which packets reach it.
    pub const fn takes_packets(&self) -> bool {
        matches!(self.state(), QpState::Rtr | QpState::Rts | QpState::Sqd | QpState::Sqe)
    }

    /// Does all that its state, the time and the link allow: it answers the peer, sends what is
    /// posted, retries and flushes.
    pub fn advance(
        &mut self,
        now: Instant,
        host: &mut dyn Host,
        link: &mut dyn Transmit,
    ) -> Progress {
        let out = &mut Output { link, number: self.number, sent: 0 };
        self.notifications.pause.take_if(|end| *end <= now);
        let answered = if self.takes_packets() { self.answer(host, out) } else { Ok(()) };
        if let Err(Stop::Failed(_)) = answered {
            self.fail(host);
        }
        let is_sending = matches!(self.state(), QpState::Rts | QpState::Sqd);
        let sent = if is_sending { self.send(now, host, out) } else { Ok(()) };
        if let Err(Stop::Failed(status)) = sent {
            self.fail_send(host, status);
        }
        self.flush(host);
        self.notice_drained(host);
        match answered.and(sent) {
            Err(Stop::Busy) => Progress::Blocked,
            Err(Stop::BurstSent) => Progress::More,
            _ => Progress::Idle,
        }
    }

    fn answer(&mut self, host: &mut dyn Host, out: &mut Output<'_>) -> Result<(), Stop> {
        if self.notifications.is_owed {
            let (mut headers, psn) = (Headers::new(CONGESTION_NOTIFICATION), Sequence(0));
            headers.bth.set_backward_congestion(true);
            let fill = &mut |into: &mut [u8]| {
                into.fill(0);
                Ok(())
            };
            // Its MigReq bit is reserved.
            let status = &self.status.with_migration_state(MigrationState::Armed);
            let sent = out.send_to_peer(status, &mut headers, psn, NOTIFICATION_LEN, fill);
            self.notifications.is_owed = sent == Err(Stop::Busy);
        }
        if self.responder.has_output() && self.notifications.pause.is_none() {
            self.responder.send(&self.status, host, out)?;
        }
        if self.notifications.is_owed { Err(Stop::Busy) } else { Ok(()) }
    }

    fn send(
        &mut self,
        now: Instant,
        host: &mut dyn Host,
        out: &mut Output<'_>,
    ) -> Result<(), Stop> {
        if self.qp_type != QpType::Rc {
            return match self.notifications.pause {
                Some(_) => Ok(()),
                None => self.requester.send_unreliable(self.qp_type, &self.status, host, out),
            };
        }
        if let Err(status) = self.requester.expire(now, &self.status) {
            self.migrate_or_fail(host, status);
        }
        match self.state() {
            QpState::Error => Ok(()),
            _ => self.requester.send_reliable(now, &self.status, host, out),
        }
    }

    /// Takes a packet that has its number. What that calls for leaves at the next
    /// [`advance`](Self::advance), so one acknowledgement can serve several packets.
    ///
    /// # Errors
    ///
    /// The packet is not for it.
    pub fn receive(
        &mut self,
        now: Instant,
        host: &mut dyn Host,
        arrival: &Arrival<'_>,
        pkeys: &PKeys<'_>,
    ) -> Result<(), Discard> {
        let opcode = arrival.headers.bth.opcode().get();
        match (self.qp_type, opcode) {
            _ if !self.takes_packets() => return Err(Discard::NoQp),
            (QpType::Rc | QpType::Uc, CONGESTION_NOTIFICATION) => {
                self.check_current_path(arrival, pkeys)?;
                self.requester.slow_down();
                self.notifications.hear(now);
                return Ok(());
            }
            (QpType::Rc, RC..UC) => {}
            (QpType::Uc, _) if (UC..UC | READ_REQUEST).contains(&opcode) => {}
            (QpType::Rc | QpType::Uc, _) => return Err(Discard::NoQp),
            _ => return self.receive_datagram(host, arrival, pkeys),
        }
        self.follow_peer(host, arrival, pkeys)?;
        if arrival.is_marked {
            self.notifications.see_mark(now);
        }
        if matches!(opcode, READ_RESPONSE_FIRST..=ATOMIC_ACKNOWLEDGE) {
            if let Err(status) = self.requester.receive(now, &self.status, host, arrival) {
                self.migrate_or_fail(host, status);
            }
            return Ok(());
        }
        if self.state() == QpState::Rtr && !core::mem::replace(&mut self.is_established, true) {
            host.raise(Event::Established);
        }
        self.responder.receive(&self.status, host, arrival);
        Ok(())
    }

    fn check_current_path(&self, arrival: &Arrival<'_>, pkeys: &PKeys<'_>) -> Result<(), Discard> {
        if !path::is_on_current(&self.status, arrival) {
            return Err(Discard::NoQp);
        }
        arrival.check_partition(pkeys, self.status.pkey_index())
    }

    /// Acts on a packet's MigReq bit. `Ok` if the packet is of the path that is then current.
    fn follow_peer(
        &mut self,
        host: &mut dyn Host,
        arrival: &Arrival<'_>,
        pkeys: &PKeys<'_>,
    ) -> Result<(), Discard> {
        let peer_has_migrated = arrival.headers.bth.migrated();
        if peer_has_migrated && self.is_armed() {
            let index = path::is_on_alternate(&self.status, arrival);
            arrival.check_partition(pkeys, index.unwrap_or(self.status.pkey_index()))?;
            if index.is_some() && self.migrate(host) {
                return Ok(());
            }
            host.raise(Event::MigrationFailed);
            return Err(Discard::NoQp);
        }
        self.check_current_path(arrival, pkeys)?;
        if !peer_has_migrated && self.status.migration_state() == MigrationState::Rearm {
            self.status = self.status.with_migration_state(MigrationState::Armed);
        }
        Ok(())
    }

    fn receive_datagram(
        &mut self,
        host: &mut dyn Host,
        arrival: &Arrival<'_>,
        pkeys: &PKeys<'_>,
    ) -> Result<(), Discard> {
        let status = &self.status;
        if arrival.port != status.port() {
            return Err(Discard::NoQp);
        }
        let info =
            arrival.check_datagram(self.qp_type, status.qkey(), status.pkey_index(), pkeys)?;
        if !host.take_receive() {
            return Err(Discard::NoReceive);
        }
        let written = host
            .fill(Grh::LEN as u32, arrival.payload)
            .and_then(|()| arrival.grh.map_or(Ok(()), |grh| host.fill(0, grh.as_bytes())));
        let received = arrival.received(WorkKind::Receive, info);
        host.complete_receive(written.map(|()| &received));
        if written.is_err() {
            self.fail(host);
        }
        Ok(())
    }
}
