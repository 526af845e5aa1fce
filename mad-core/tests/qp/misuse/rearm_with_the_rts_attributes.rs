use mad_core::qp::{AckTimeout, MigrationState, Psn, RetryCount, rc};

fn main() {
    let rearm = rc::RtsToRts::new().migration_state(MigrationState::Rearm);
    rearm.send_psn(Psn::new(0));
    rearm.timeout(AckTimeout::new(14));
    rearm.retry_count(RetryCount::new(7));
}
