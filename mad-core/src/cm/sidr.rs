//! Service id resolution: which UD queue pair gives a service.

use super::engine::Engine;
use super::error::check_len;
use super::index::Key;
use super::path::Path;
use super::receive::{Input, Refusal};
use super::{CmError, CmEventKind, CmId, Connection, ConnectionState as State, Request};
use crate::driver::Driver;
use crate::qp::QpType;
use crate::wire::connection::{SidrRep, SidrReq, SidrStatus};
use crate::wire::{Mad, QKey, Qpn};

impl Engine<'_> {
    #[inline(never)]
    pub(super) fn send_sidr_req(
        &mut self,
        driver: &mut dyn Driver,
        request: &Request<'_>,
    ) -> Result<CmId, CmError> {
        check_len(request.parameters.private_data, SidrReq::PRIVATE_DATA_LEN)?;
        let path = Path::resolve(request.path, self.state, driver).map_err(CmError::Path)?;
        self.create(|asker| {
            (asker.state, asker.is_active, asker.path) = (State::SidrReqSent, true, path);
            (asker.service, asker.context) = (request.service, request.parameters.context);
            asker.terms.qp_type = QpType::Ud;
            asker.set_patience(request.response_timeout, request.max_retries);
            let tid = asker.next_tid();
            SidrReq::write(&mut asker.request, tid)
                .set_request_id(asker.local_id)
                .set_pkey(request.path.pkey())
                .set_service(request.service)
                .set_private_data(request.parameters.private_data);
            asker.begin_request();
            Ok(())
        })
    }

    pub(super) fn take_sidr_req(
        &mut self,
        input: &Input<'_>,
        req: &SidrReq<&Mad>,
    ) -> Result<(), Refusal> {
        if self.find(Key::Sidr(input.source.lid(), req.request_id())).is_some() {
            return Ok(());
        }
        self.find(Key::Listener(req.service(), true))
            .ok_or(Refusal::SidrRep(SidrStatus::UNSUPPORTED))?;
        let created = self.create(|asked| {
            (asked.state, asked.service) = (State::SidrReqReceived, req.service());
            (asked.remote_id, asked.path.port) = (req.request_id(), input.port);
            asked.terms.qp_type = QpType::Ud;
            asked.answer_to(input);
            Ok(())
        });
        let id = created.map_err(|_| Refusal::SidrRep(SidrStatus::NO_QP))?;
        self.raise(id.index, CmEventKind::SidrRequest, Some(input.mad));
        Ok(())
    }
}

impl Connection {
    pub(super) fn send_sidr_rep(
        &mut self,
        answer: Result<(Qpn, QKey), SidrStatus>,
        data: &[u8],
    ) -> Result<(), CmError> {
        self.require(self.state == State::SidrReqReceived, "a SIDR_REP answers a SIDR_REQ")?;
        check_len(data, SidrRep::PRIVATE_DATA_LEN)?;
        let (qpn, qkey) = answer.unwrap_or_default();
        let status = match answer {
            Ok(_) => SidrStatus::OK,
            Err(SidrStatus::OK) => SidrStatus::REJECTED,
            Err(status) => status,
        };
        SidrRep::write(&mut self.reply, self.their_tid)
            .set_request_id(self.remote_id)
            .set_status(status)
            .set_qpn(qpn)
            .set_service(self.service)
            .set_qkey(qkey)
            .set_private_data(data);
        self.owes_reply = true;
        self.become_idle();
        self.let_go();
        Ok(())
    }

    pub(super) fn take_sidr_rep(&mut self, rep: &SidrRep<&Mad>) -> Option<CmEventKind> {
        (self.state == State::SidrReqSent).then(|| {
            self.become_idle();
            CmEventKind::SidrReply(match rep.status() {
                SidrStatus::OK => Ok((rep.qpn(), rep.qkey())),
                refusal => Err(refusal),
            })
        })
    }
}
