//! Asking for more time to answer, and giving it.

use super::connection::{LapState, Progress};
use super::error::check_len;
use super::path::millis;
use super::{CmError, CmEventKind, Connection, ConnectionState as State};
use crate::Instant;
use crate::wire::Mad;
use crate::wire::connection::{Mra, Subject};

impl Connection {
    pub(super) fn send_mra(&mut self, service_timeout: u8, data: &[u8]) -> Result<(), CmError> {
        let subject = match (self.state, self.lap) {
            (State::ReqReceived, _) => Subject::REQ,
            (State::RepReceived, _) => Subject::REP,
            (State::Established, LapState::Received) => Subject::OTHER,
            _ => return self.require(false, "an MRA is for an unanswered REQ, REP or LAP"),
        };
        check_len(data, Mra::PRIVATE_DATA_LEN)?;
        Mra::write(&mut self.reply, self.their_tid)
            .set_local_id(self.local_id)
            .set_remote_id(self.remote_id)
            .set_subject(subject)
            .set_service_timeout(service_timeout.min(31))
            .set_private_data(data);
        self.owes_reply = true;
        Ok(())
    }

    pub(super) fn take_mra(&mut self, mra: &Mra<&Mad>, now: Instant) -> Option<CmEventKind> {
        let awaited = match (self.state, self.lap) {
            (State::ReqSent, _) => Subject::REQ,
            (State::RepSent, _) => Subject::REP,
            (State::Established, LapState::Sent) => Subject::OTHER,
            _ => return None,
        };
        if mra.subject() != awaited || core::mem::replace(&mut self.has_had_mra, true) {
            return None;
        }
        match self.state {
            State::RepSent => self.owes_reply = false,
            _ => self.progress = Progress::Acknowledged,
        }
        self.wait = millis(mra.service_timeout()).saturating_add(millis(self.path.timeout));
        self.wait_from(now, self.wait);
        Some(CmEventKind::Delayed)
    }
}
