//! The dynamic attribute set, and the checked form in which a driver reads it.

use super::{
    Access, AckTimeout, AlternatePath, AttributeMask, MigrationState, Psn, QpState, QpType,
    RetryCount, RnrRetryCount, RnrTimer, TransitionError,
};
use crate::Route;
use crate::wire::{Mtu, QKey, Qpn};

macro_rules! attributes {
    ($($(#[$meta:meta])* $name:ident: $type:ty = $flag:ident;)*) => {
        /// The argument of `modify_qp`: any set of attributes, not yet checked.
        ///
        /// It has no getters. A driver calls [`QpAttributes::check`] and reads the [`Transition`].
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct QpAttributes {
            state: Option<QpState>,
            current_state: Option<QpState>,
            $($name: Option<$type>,)*
        }

        impl QpAttributes {
            /// The empty set.
            pub const fn new() -> Self {
                Self { state: None, current_state: None, $($name: None,)* }
            }

            setters!($($(#[$meta])* $name($name: $type) => $name = Some($name);)*);

            /// The attributes that have been given.
            pub const fn mask(&self) -> AttributeMask {
                flag_if(self.state.is_some(), AttributeMask::STATE)
                    .union(flag_if(self.current_state.is_some(), AttributeMask::CUR_STATE))
                    $(.union(flag_if(self.$name.is_some(), AttributeMask::$flag)))*
            }
        }

        /// The type of each attribute under the name of its setter, for the builders.
        #[expect(non_camel_case_types)]
        pub(super) mod type_of {
            use super::*;
            $(pub(in crate::qp) type $name = $type;)*
        }

        /// The same for its flag.
        #[expect(non_upper_case_globals)]
        pub(super) mod flag_of {
            $(pub(in crate::qp) const $name: super::AttributeMask = super::AttributeMask::$flag;)*
        }

        /// Each getter gives `None` for an attribute that this call leaves alone.
        impl Transition<'_> {$(
            $(#[$meta])*
            pub const fn $name(&self) -> Option<$type> {
                self.attributes.$name
            }
        )*}
    };
}

const fn flag_if(given: bool, flag: AttributeMask) -> AttributeMask {
    if given { flag } else { AttributeMask::NONE }
}

attributes! {
    /// Whether to raise an event when the send queue has drained.
    notify_when_drained: bool = EN_SQD_ASYNC_NOTIFY;
    /// What the peer may do to local memory.
    access: Access = ACCESS_FLAGS;
    /// The primary path's entry of the P_Key table.
    pkey_index: u16 = PKEY_INDEX;
    /// The primary path's local port.
    port: u8 = PORT;
    /// The key that arriving datagrams must carry.
    qkey: QKey = QKEY;
    /// The primary path's way to the peer.
    route: Route = AV;
    /// The MTU of both paths.
    path_mtu: Mtu = PATH_MTU;
    /// The primary path's wait for an acknowledgement.
    timeout: AckTimeout = TIMEOUT;
    /// Retries after a timeout or a sequence error.
    retry_count: RetryCount = RETRY_CNT;
    /// Retries after "receiver not ready".
    rnr_retry_count: RnrRetryCount = RNR_RETRY;
    /// The first PSN expected from the peer.
    receive_psn: Psn = RQ_PSN;
    /// The reads and atomics that this end may have open.
    initiator_depth: u8 = MAX_QP_RD_ATOMIC;
    /// The path to migrate to. Loading it arms nothing: ask for [`MigrationState::Rearm`] too.
    alternate_path: AlternatePath = ALT_PATH;
    /// The wait that this end's "receiver not ready" asks for.
    min_rnr_timer: RnrTimer = MIN_RNR_TIMER;
    /// The first PSN sent.
    send_psn: Psn = SQ_PSN;
    /// The reads and atomics that the peer may have open.
    responder_resources: u8 = MAX_DEST_RD_ATOMIC;
    /// The state of path migration.
    migration_state: MigrationState = PATH_MIG_STATE;
    /// The peer's queue pair.
    destination_qp: Qpn = DEST_QPN;
}

impl QpAttributes {
    setters! {
        /// The state to enter. Without it the QP stays where it is.
        state(state: QpState) => state = Some(state);
        /// The state that the hardware is in, for when it has moved without telling the driver.
        current_state(state: QpState) => current_state = Some(state);
    }

    /// Checks the set against the state table, for a QP that the driver has `recorded` in some
    /// state. A [`current_state`](Self::current_state) overrides the record.
    ///
    /// # Errors
    ///
    /// There is no such transition, or it needs or forbids some of the attributes.
    pub fn check(
        &self,
        qp_type: QpType,
        recorded: QpState,
    ) -> Result<Transition<'_>, TransitionError> {
        let from = self.current_state.unwrap_or(recorded);
        let to = self.state.unwrap_or(from);
        let mask = self.mask();
        let verdict = TransitionError::new(qp_type, from, to, mask);
        let exists = qp_type.rule(from, to).is_some();
        if exists && verdict.missing().is_empty() && verdict.surplus().is_empty() {
            Ok(Transition { attributes: self, from, to })
        } else {
            Err(verdict)
        }
    }
}

properties! {
    /// Attributes that the state table has accepted.
    #[derive(Clone, Copy, Debug)]
    pub struct Transition<'a> {
        /// The state that the QP leaves. The driver chooses its command by this, not by its record.
        from: QpState;
        /// The state that the QP enters.
        to: QpState;
        ..
        attributes: &'a QpAttributes;
    }
}

impl Transition<'_> {
    /// The attributes that were given.
    pub const fn mask(&self) -> AttributeMask {
        self.attributes.mask()
    }
}
