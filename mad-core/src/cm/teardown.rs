//! Ending a connection: REJ, DREQ, DREP, TIMEWAIT, and a user who lets go part-way.

use super::connection::{LapState, Progress};
use super::error::check_len;
use super::path::millis;
use super::queue_pair::Steps;
use super::receive::{Input, Refusal};
use super::{CmError, CmEventKind, Connection, ConnectionState as State};
use crate::Instant;
use crate::wire::connection::{Drep, Dreq, Rej, RejectReason, SidrStatus, Subject};
use crate::wire::{AttributeId, Mad};

impl Connection {
    /// Gives up whatever is open, and has a managed QP flushed.
    fn wind_down(&mut self, state: State) {
        self.stop_waiting();
        self.protection.stop();
        (self.state, self.lap) = (state, LapState::Idle);
        self.plan(Steps::HALT);
    }

    pub(super) fn become_idle(&mut self) {
        match self.state {
            // Its QP was flushed on the way here, and the user may have moved it since.
            State::Timewait => self.state = State::Idle,
            _ => self.wind_down(State::Idle),
        }
    }

    pub(super) fn enter_timewait(&mut self) {
        match self.state {
            State::DreqSent => {
                self.stop_waiting();
                self.state = State::Timewait;
            }
            _ => self.wind_down(State::Timewait),
        }
    }

    /// Starts the timer of a connection that awaits no message. A last reply must have left first,
    /// as only a poll knows the time.
    pub(super) fn start_idle_timer(&mut self, now: Instant) {
        if self.deadline.is_some() || self.owes_reply || self.progress != Progress::None {
            return;
        }
        match (self.state, self.lap) {
            (State::Timewait, _) => self.wait_from(now, millis(self.path.timeout)),
            (State::Established, LapState::Idle) => self.deadline = self.next_check(now),
            _ => {}
        }
    }

    /// Ends the user's part: no event follows, and the QP is not touched again.
    pub(super) fn let_go(&mut self) {
        (self.is_orphan, self.qp, self.steps) = (true, None, Steps::NONE);
    }

    pub(super) fn destroy(&mut self) {
        // Each of these holds in the state for which it is chosen.
        let _ = match self.state {
            State::ReqSent => {
                self.write_rej(Subject::OTHER, RejectReason::TIMEOUT, &[]);
                self.become_idle();
                Ok(())
            }
            State::ReqReceived | State::RepSent | State::RepReceived => {
                self.reject(RejectReason::CONSUMER, &[])
            }
            State::Established => self.send_dreq(&[]),
            State::DreqReceived => self.send_drep(&[]),
            State::SidrReqReceived => self.send_sidr_rep(Err(SidrStatus::REJECTED), &[]),
            State::Listening | State::SidrReqSent => {
                self.become_idle();
                Ok(())
            }
            State::Idle | State::DreqSent | State::Timewait => Ok(()),
        };
        self.let_go();
    }

    pub(super) fn reject(&mut self, reason: RejectReason, data: &[u8]) -> Result<(), CmError> {
        let is_rep_unsent = self.owes_reply && self.retries_left == self.max_retries;
        let subject = match self.state {
            State::RepSent if is_rep_unsent => Subject::REQ,
            State::ReqReceived => Subject::REQ,
            State::RepReceived => Subject::REP,
            State::RepSent => Subject::OTHER,
            _ => {
                return self.require(false, "only a peer's unconfirmed REQ or REP can be rejected");
            }
        };
        check_len(data, Rej::PRIVATE_DATA_LEN)?;
        self.write_rej(subject, reason, data);
        match subject {
            // The peer may have sent data already.
            Subject::OTHER => self.enter_timewait(),
            _ => self.become_idle(),
        }
        self.let_go();
        Ok(())
    }

    pub(super) fn write_rej(&mut self, subject: Subject, reason: RejectReason, data: &[u8]) {
        let mut rej = Rej::write(&mut self.reply, self.their_tid);
        rej.set_local_id(self.local_id)
            .set_remote_id(self.remote_id)
            .set_subject(subject)
            .set_reason(reason)
            .set_private_data(data);
        if reason == RejectReason::TIMEOUT {
            rej.set_information_len(8).set_node_guid(self.own_node);
        }
        self.owes_reply = true;
    }

    pub(super) fn take_rej(&mut self, rej: &Rej<&Mad>) -> Option<CmEventKind> {
        let is_stale = rej.reason() == RejectReason::STALE_CONNECTION;
        match self.state {
            // This answers a late repeat of the REQ, not the connection that came of the first.
            State::RepReceived | State::Established | State::DreqSent
                if rej.subject() == Subject::REQ =>
            {
                return None;
            }
            State::ReqSent | State::ReqReceived | State::RepSent if !is_stale => self.become_idle(),
            State::ReqSent
            | State::ReqReceived
            | State::RepSent
            | State::RepReceived
            | State::Established
            | State::DreqSent => self.enter_timewait(),
            _ => return None,
        }
        self.owes_reply = false;
        Some(CmEventKind::Rejected(rej.reason()))
    }

    pub(super) fn disconnect(&mut self) -> Result<(), CmError> {
        self.qp.ok_or(CmError::NotManaged)?;
        match self.state {
            State::DreqSent | State::Timewait | State::Idle => Ok(()),
            _ => self.send_dreq(&[]),
        }
    }

    pub(super) fn send_dreq(&mut self, data: &[u8]) -> Result<(), CmError> {
        self.require(
            self.state == State::Established,
            "only an established connection can disconnect",
        )?;
        check_len(data, Dreq::PRIVATE_DATA_LEN)?;
        let tid = self.next_tid();
        Dreq::write(&mut self.request, tid)
            .set_local_id(self.local_id)
            .set_remote_id(self.remote_id)
            .set_remote_qpn(self.terms.remote_qpn.unwrap_or_default())
            .set_private_data(data);
        self.wind_down(State::DreqSent);
        self.begin_request();
        Ok(())
    }

    pub(super) fn take_dreq(
        &mut self,
        input: &Input<'_>,
        dreq: &Dreq<&Mad>,
    ) -> Result<Option<CmEventKind>, Refusal> {
        match self.state {
            State::Idle => return Err(Refusal::Drep),
            _ if self.terms.local_qpn != Some(dreq.remote_qpn()) => return Ok(None),
            State::RepSent | State::Established | State::DreqSent => {}
            State::Timewait if self.reply.attribute_id() != AttributeId::CM_DREP => {
                return Err(Refusal::Drep);
            }
            State::Timewait => {
                self.repeat_reply(AttributeId::CM_DREP, input);
                return Ok(None);
            }
            _ => return Ok(None),
        }
        self.stop_waiting();
        self.protection.stop();
        self.answer_to(input);
        (self.state, self.lap, self.owes_reply) = (State::DreqReceived, LapState::Idle, false);
        if self.qp.is_none() && !self.is_orphan {
            return Ok(Some(CmEventKind::DisconnectRequest));
        }
        Ok(self.send_drep(&[]).ok().map(|()| CmEventKind::Disconnected))
    }

    pub(super) fn send_drep(&mut self, data: &[u8]) -> Result<(), CmError> {
        self.require(self.state == State::DreqReceived, "a DREP answers a DREQ")?;
        check_len(data, Drep::PRIVATE_DATA_LEN)?;
        Drep::write(&mut self.reply, self.their_tid)
            .set_local_id(self.local_id)
            .set_remote_id(self.remote_id)
            .set_private_data(data);
        self.owes_reply = true;
        self.enter_timewait();
        Ok(())
    }

    pub(super) fn take_drep(&mut self) -> Option<CmEventKind> {
        (self.state == State::DreqSent).then(|| {
            self.enter_timewait();
            CmEventKind::Disconnected
        })
    }
}
