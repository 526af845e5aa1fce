//! Automatic path migration: MIGRATED, REARM and ARMED, and the MigReq bit that joins two QPs' states.
//!
//! A QP sets the bit while it is MIGRATED. So a packet without it says that the peer has an
//! alternate path, and one with it tells an ARMED QP that the peer has moved there.

use mad_core::qp::{AlternatePath, MigrationState, QpState};

use super::qp::Qp;
use super::{Env, QpEvent};
use crate::device::chip::Arrival;

/// Whether software may name a migration state in a transition to `to`. The rules are those of
/// Linux's rdmavt, the strictest driver known.
pub(crate) fn check_migration_state(
    current: MigrationState,
    named: MigrationState,
    to: QpState,
) -> Result<(), &'static str> {
    use MigrationState::{Armed, Migrated, Rearm};
    match (current, named, to) {
        (_, Armed, _) => Err("only the device enters ARMED; ask for REARM"),
        (Armed, Rearm, _) => Err("the QP is ARMED; give it the alternate path without REARM"),
        (Rearm, Migrated, _) => Err("the QP is in REARM, and cannot migrate until it is ARMED"),
        (_, Rearm, QpState::Rts) | (_, Migrated, QpState::Rts | QpState::Sqd) => Ok(()),
        _ => Err("REARM can be asked for only in RTS, and MIGRATED only in RTS and SQD"),
    }
}

fn arrived_on(env: &Env<'_>, arrival: &Arrival, path: &AlternatePath) -> bool {
    let (lrh, route) = (arrival.packet.lrh(), path.route());
    let gids = arrival.packet.grh().map(|grh| (grh.destination(), grh.source()));
    arrival.end_port == path.port()
        && lrh.source() == route.lid()
        && lrh.destination() == env.chip.port(path.port()).source_lid(route.path_bits())
        && gids == route.global().map(|global| (global.local(), global.remote()))
}

impl Qp {
    pub(super) fn is_armed(&self) -> bool {
        self.attributes.migration_state() == MigrationState::Armed
    }

    /// Makes the alternate path the current one, and says whether there was one.
    pub(super) fn migrate(&mut self, env: &mut Env<'_>) -> bool {
        let Some(path) = self.attributes.alternate_path() else { return false };
        self.attributes = self
            .attributes
            .with_port(path.port())
            .with_route(path.route())
            .with_pkey_index(path.pkey_index())
            .with_timeout(path.timeout())
            .with_alternate_path(None)
            .with_migration_state(MigrationState::Migrated);
        self.requester.resend_all();
        env.host.raise(self.number, QpEvent::Migrated);
        true
    }

    /// Acts on a packet's MigReq bit, and says whether the packet is of the path that is now current.
    pub(super) fn follow_peer(&mut self, env: &mut Env<'_>, arrival: &Arrival) -> bool {
        let peer_has_migrated = arrival.packet.bth().migrated();
        if peer_has_migrated && self.is_armed() {
            let alternate = self.attributes.alternate_path();
            if alternate.is_some_and(|path| arrived_on(env, arrival, &path)) {
                return self.migrate(env);
            }
            env.host.raise(self.number, QpEvent::MigrationFailed);
            return false;
        }
        let is_current = arrival.end_port == self.port()
            && arrival.packet.lrh().source() == self.attributes.route().lid();
        if is_current
            && !peer_has_migrated
            && self.attributes.migration_state() == MigrationState::Rearm
        {
            self.attributes = self.attributes.with_migration_state(MigrationState::Armed);
        }
        is_current
    }
}
