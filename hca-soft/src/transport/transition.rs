//! The checks of a `modify_qp` that depend on the state which the QP is really in.

use mad_core::driver::DriverError;
use mad_core::qp::{MigrationState, QpState, Transition};
use mad_core::verbs::QpStatus;
use mad_core::verbs::provider::require;

/// Whether software may name a migration state in a transition to `to`. The rules are those of
/// Linux's rdmavt, the strictest driver known.
///
/// # Errors
///
/// It may not.
pub const fn check_migration_state(
    current: MigrationState,
    named: MigrationState,
    to: QpState,
) -> Result<(), DriverError> {
    use MigrationState::{Armed, Migrated, Rearm};
    Err(DriverError::Invalid(match (current, named, to) {
        (_, Armed, _) => "only the device enters ARMED; ask for REARM",
        (Armed, Rearm, _) => "the QP is ARMED; give it the alternate path without REARM",
        (Rearm, Migrated, _) => "the QP is in REARM, and cannot migrate until it is ARMED",
        (_, Rearm, QpState::Rts) | (_, Migrated, QpState::Rts | QpState::Sqd) => return Ok(()),
        _ => "REARM can be asked for only in RTS, and MIGRATED only in RTS and SQD",
    }))
}

/// `Ok` if a QP that is really in this state can make a transition.
pub(crate) fn check_state(state: QpState, change: &Transition<'_>) -> Result<(), DriverError> {
    let is_from_any = matches!(change.to(), QpState::Reset | QpState::Error);
    let otherwise = match state {
        QpState::Sqe => "a send error has put the QP in SQE; leave it with SqeToRts, which says so",
        QpState::Error => "an error has put the QP in ERR; it must go through RESET",
        _ => "the QP is not in the state that the transition leaves",
    };
    require(is_from_any || state == change.from(), otherwise)
}

/// Changes a copy of a QP's [`status`](super::QueuePair::status) as a transition says, for
/// [`modify`](super::QueuePair::modify).
///
/// # Errors
///
/// The QP has left the state that the transition starts from, or is draining. A device with path
/// migration calls [`check_migration_state`] first.
pub fn apply(status: &mut QpStatus, change: &Transition<'_>) -> Result<(), DriverError> {
    let is_ending = matches!(change.to(), QpState::Reset | QpState::Error);
    require(is_ending || !status.is_draining(), "the send queue has not drained yet")?;
    check_state(status.state(), change)?;
    macro_rules! take {
        ($($given:ident => $with:ident,)*) => {$(
            if let Some(value) = change.$given() {
                *status = status.$with(value.into());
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
    *status = status.with_state(change.to());
    Ok(())
}
