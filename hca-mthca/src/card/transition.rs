//! Moves a queue pair between states, and asks which it is in.

use mad_core::driver::DriverError;
use mad_core::qp::{QpAttributes, QpState, QpType, Transition};
use mad_core::verbs::{Qp, QpStatus};
use mad_core::wire::Mtu;

use super::{Card, require};
use crate::Result;
use crate::hw::address::AddressVector;
use crate::hw::command;
use crate::hw::qp_context::{QpContext, Surroundings, command_for};
use crate::records::QpRecord;

impl Card<'_> {
    pub(crate) fn modify_qp(&mut self, qp: Qp, attributes: &QpAttributes) -> Result {
        self.modify(self.tables.qps.index_of(qp.handle())?, attributes)
    }

    pub(super) fn modify(&mut self, index: u32, attributes: &QpAttributes) -> Result {
        // A migration changes the port whose GIDs a new route is checked against.
        self.drain_events()?;
        let qp = self.tables.qps.get(index)?;
        let (qp_type, recorded, port, qpn) = (qp.qp_type(), qp.state(), qp.port, qp.queues.qpn);
        let change = attributes.check(qp_type, recorded)?;
        self.check_values(&change)?;
        // A link is up only while its QP0 can receive.
        let (is_smi, to) = (qp_type == QpType::Smi, change.to());
        let starts_link = is_smi && to == QpState::Rtr;
        match (recorded, to) {
            (QpState::Reset, QpState::Reset) => return Ok(()),
            (_, QpState::Reset) => {
                self.run(command_for(&change, qpn))?;
                self.discard_work(index)?;
            }
            // The card's QP0 is in RTR already, and only software uses what INIT sets on it.
            (QpState::Init, QpState::Init | QpState::Rtr)
                if is_smi && self.port(port)?.awaits_link => {}
            _ => {
                self.write_context(index, &change)?;
                self.run_with_inbox(command_for(&change, qpn))?;
            }
        }
        if starts_link {
            // The QP cannot be moved back, so after a failure a repeat takes up the work here.
            self.port(port)?.awaits_link = true;
            self.start_link(port)?;
            self.port(port)?.awaits_link = false;
        }
        remember(self.tables.qps.at(index)?, &change);
        if is_smi && matches!(to, QpState::Reset | QpState::Error) {
            self.stop_link(port)?;
        }
        Ok(())
    }

    fn check_values(&self, change: &Transition<'_>) -> Result {
        let (limits, alternate) = (self.state.device_limits(), change.alternate_path());
        let is_port = |port: u8| (1..=limits.port_count()).contains(&port);
        let is_pkey = |index: u16| index < limits.pkey_table_len();
        let is_mtu = |mtu: Mtu| (Mtu::BYTES_256..=limits.max_mtu()).contains(&mtu);
        if alternate.is_some() && !limits.has_path_migration() {
            return Err(DriverError::Unsupported("path migration on this card"));
        }
        require(change.port().is_none_or(is_port), "the port is not one of the card's")?;
        require(change.pkey_index().is_none_or(is_pkey), "the P_Key index is past the table")?;
        require(
            alternate.is_none_or(|path| is_port(path.port())),
            "the alternate port is not one of the card's",
        )?;
        require(
            alternate.is_none_or(|path| is_pkey(path.pkey_index())),
            "the alternate P_Key index is past the table",
        )?;
        require(
            change.path_mtu().is_none_or(is_mtu),
            "the path MTU is not from 256 to DeviceLimits::max_mtu",
        )?;
        require(
            change.initiator_depth().is_none_or(|depth| depth <= limits.max_initiator_depth()),
            "the initiator depth is above DeviceLimits::max_initiator_depth",
        )?;
        require(
            change.responder_resources().is_none_or(|n| n <= limits.max_responder_resources()),
            "the responder resources are above DeviceLimits::max_responder_resources",
        )
    }

    #[inline(never)]
    fn write_context(&mut self, index: u32, change: &Transition<'_>) -> Result {
        let qp = self.tables.qps.get(index)?;
        let mut with = Surroundings {
            uar: self.state.resources.uar.into(),
            pd: self.pd_number_of(qp),
            send_cq: self.tables.cqs.get(qp.send_cq)?.queue.cqn,
            receive_cq: self.tables.cqs.get(qp.receive_cq)?.queue.cqn,
            rdb: self.state.resources.rdb_of(qp.queues.qpn),
            primary: AddressVector::ZERO,
            alternate: AddressVector::ZERO,
        };
        if let Some(route) = change.route() {
            let port = change.port().unwrap_or(qp.port);
            with.primary = AddressVector::along(self.local_route(port, &route)?);
        }
        if let Some(path) = change.alternate_path() {
            with.alternate = AddressVector::along(self.local_route(path.port(), &path.route())?);
        }
        let mut context = QpContext::ZERO;
        context.encode(&qp.facts(), change, &with);
        self.fill_inbox(&context.0)
    }

    pub(crate) fn query_qp(&mut self, qp: Qp) -> Result<QpStatus> {
        let record = self.tables.qps.find(qp.handle())?;
        if record.state() == QpState::Reset {
            return Ok(QpStatus::new(QpState::Reset));
        }
        let mut context = QpContext::ZERO;
        self.query(command::QUERY_QP.on(record.queues.qpn), &mut context.0)?;
        // Only the driver resets a QP. Believing otherwise would free its memory with no command.
        match context.decode(&|port, index| self.gid(port, index)) {
            Some(status) if status.state() != QpState::Reset => {
                self.tables.qps.at(qp.handle().index())?.set_state(status.state());
                Ok(status)
            }
            _ => Err(self.fail(DriverError::Device(
                "the card reported a QP state that cannot be true; restart it",
            ))),
        }
    }
}

/// Keeps what later transitions, and the headers of QP0 and QP1, depend on.
fn remember(qp: &mut QpRecord, change: &Transition<'_>) {
    qp.set_state(change.to());
    qp.port = change.port().unwrap_or(qp.port);
    qp.alternate_port = change.alternate_path().map_or(qp.alternate_port, |path| path.port());
    qp.access = change.access().map_or(qp.access, |access| access.bits());
    qp.responder_resources = change.responder_resources().unwrap_or(qp.responder_resources);
    qp.pkey_index = change.pkey_index().unwrap_or(qp.pkey_index);
    qp.qkey = change.qkey().map_or(qp.qkey, |qkey| qkey.get());
    qp.send_psn = change.send_psn().map_or(qp.send_psn, |psn| psn.get());
}
