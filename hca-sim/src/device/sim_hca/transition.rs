//! Carries out a checked `modify_qp`, if the values and the hardware's own state allow.

use mad_core::Route;
use mad_core::driver::DriverError;
use mad_core::qp::{QpState, Transition};
use mad_core::verbs::provider::require;
use mad_core::wire::Qpn;

use super::SimHca;
use crate::device::chip::{Chip, PKEY_TABLE_LEN};
use crate::device::transport::check_migration_state;

pub(super) fn check_route(chip: &Chip, port: u8, route: &Route) -> Result<(), DriverError> {
    let is_own = route.global().is_none_or(|global| chip.gid_index(port, global.local()).is_some());
    require(is_own, "the route's local GID is not one of the port's")
}

impl SimHca {
    pub(super) fn carry_out(
        &mut self,
        qpn: Qpn,
        change: &Transition<'_>,
    ) -> Result<(), DriverError> {
        let mut status = self.engine.status(qpn).ok_or(DriverError::Stale("QP"))?;
        require(change.pkey_index() < Some(PKEY_TABLE_LEN), "the P_Key index is past the table")?;
        if let Some(route) = change.route() {
            check_route(&self.chip, change.port().unwrap_or(status.port()), &route)?;
        }
        if let Some(path) = change.alternate_path() {
            check_route(&self.chip, path.port(), &path.route())?;
        }
        if !matches!(change.to(), QpState::Reset | QpState::Error) {
            match status.state() {
                _ if status.is_draining() => Err("the send queue has not drained yet"),
                state if state == change.from() => Ok(()),
                QpState::Sqe => {
                    Err("a send error has put the QP in SQE; leave it with SqeToRts, which says so")
                }
                QpState::Error => Err("an error has put the QP in ERR; it must go through RESET"),
                _ => Err("the QP is not in the state that the transition leaves"),
            }
            .map_err(DriverError::Invalid)?;
        }
        if let Some(named) = change.migration_state() {
            check_migration_state(status.migration_state(), named, change.to())
                .map_err(DriverError::Invalid)?;
        }

        macro_rules! take {
            ($($given:ident => $with:ident,)*) => {$(
                if let Some(value) = change.$given() {
                    status = status.$with(value.into());
                }
            )*};
        }
        take! {
            access => with_access,
            pkey_index => with_pkey_index,
            port => with_port,
            qkey => with_qkey,
            route => with_route,
            path_mtu => with_path_mtu,
            timeout => with_timeout,
            retry_count => with_retry_count,
            rnr_retry_count => with_rnr_retry_count,
            receive_psn => with_receive_psn,
            initiator_depth => with_initiator_depth,
            alternate_path => with_alternate_path,
            min_rnr_timer => with_min_rnr_timer,
            send_psn => with_send_psn,
            responder_resources => with_responder_resources,
            migration_state => with_migration_state,
            destination_qp => with_destination_qp,
        }
        self.with_engine(|engine, env| engine.modify(env, qpn, &status.with_state(change.to())));
        Ok(())
    }
}
