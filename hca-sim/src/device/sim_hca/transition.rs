//! Carries out a checked `modify_qp`, if the values and the hardware's own state allow.

use hca_soft::transport;
use mad_core::Route;
use mad_core::driver::DriverError;
use mad_core::qp::Transition;
use mad_core::verbs::provider::require;
use mad_core::wire::Qpn;

use super::SimHca;
use crate::device::chip::{Chip, PKEY_TABLE_LEN};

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
        let mut status = self.data().engine.status(qpn).ok_or(DriverError::Stale("QP"))?;
        require(change.pkey_index() < Some(PKEY_TABLE_LEN), "the P_Key index is past the table")?;
        if let Some(route) = change.route() {
            check_route(&self.chip, change.port().unwrap_or(status.port()), &route)?;
        }
        if let Some(path) = change.alternate_path() {
            check_route(&self.chip, path.port(), &path.route())?;
        }
        if let Some(named) = change.migration_state() {
            transport::check_migration_state(status.migration_state(), named, change.to())?;
        }
        transport::apply(&mut status, change)?;
        self.with_engine(|engine, env| engine.modify(env, qpn, &status));
        Ok(())
    }
}
