//! What a data queue pair can be, and what one is.

use super::{Cq, Pd, Srq};
use crate::Route;
use crate::qp::{
    Access, AckTimeout, AlternatePath, MigrationState, Psn, QpState, QpType, RetryCount,
    RnrRetryCount, RnrTimer,
};
use crate::wire::{Lid, Mtu, QKey, Qpn};

properties! {
    /// What a device can do. A driver starts from [`DeviceLimits::new`], which promises the least.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    #[doc(alias = "ibv_device_attr")]
    pub struct DeviceLimits {
        /// Its physical ports.
        port_count: u8 = 1;
        /// The largest path MTU.
        max_mtu, with_max_mtu: Mtu = Mtu::BYTES_256;
        /// The most work requests in one queue.
        max_queue_depth, with_max_queue_depth: usize = 1;
        /// The most entries in one completion queue.
        max_cq_entries, with_max_cq_entries: usize = 1;
        /// The most segments in one work request.
        max_segments, with_max_segments: usize = 1;
        /// The most bytes of an inline payload.
        max_inline, with_max_inline: usize = 0;
        /// The most receives in one shared queue; 0 if the device has none.
        max_srq_depth, with_max_srq_depth: usize = 0;
        /// The most segments in one of those.
        max_srq_segments, with_max_srq_segments: usize = 1;
        /// The most reads and atomics that a QP may have open.
        max_initiator_depth, with_max_initiator_depth: u8 = 0;
        /// The most reads and atomics that a QP's peer may have open.
        max_responder_resources, with_max_responder_resources: u8 = 0;
        /// The entries in a port's P_Key table.
        pkey_table_len, with_pkey_table_len: u16 = 1;
        /// It acknowledges within 4.096 µs times two to this power.
        ack_delay, with_ack_delay: u8 = 0;
        /// Whether it has the atomic operations.
        has_atomics, with_atomics: bool = false;
        /// Whether its QPs can migrate to an alternate path.
        has_path_migration, with_path_migration: bool = false;
    }
}

impl DeviceLimits {
    /// A device with this many ports and no optional feature.
    pub const fn new(port_count: u8) -> Self {
        Self { port_count, ..Self::initial() }
    }
}

properties! {
    /// The shape of a new queue pair. A driver may round the sizes up.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    #[doc(alias = "ibv_qp_init_attr")]
    pub struct QpConfig {
        /// Its service.
        qp_type: QpType;
        /// Its protection domain.
        pd: Pd;
        /// Where its sends complete.
        send_cq, with_send_cq: Cq;
        /// Where its receives complete.
        receive_cq, with_receive_cq: Cq;
        /// The shared queue from which it takes its receives, if it has none of its own.
        srq: Option<Srq>;
        /// The sends that can be posted at once; 16 at first.
        send_depth, with_send_depth: usize;
        /// The receives that can be posted at once; 16 at first.
        receive_depth, with_receive_depth: usize;
        /// The most segments in one work request; 1 at first.
        max_segments, with_max_segments: usize;
        /// The most bytes of an inline payload; 0 at first.
        max_inline, with_max_inline: usize;
    }
}

impl QpConfig {
    /// An RC, UC or UD queue pair with both queues on one CQ.
    pub const fn new(qp_type: QpType, pd: Pd, cq: Cq) -> Self {
        Self {
            qp_type,
            pd,
            send_cq: cq,
            receive_cq: cq,
            srq: None,
            send_depth: 16,
            receive_depth: 16,
            max_segments: 1,
            max_inline: 0,
        }
    }

    setters! {
        /// Has it take its receives from a shared queue. They complete on its own receive CQ.
        with_srq(srq: Srq) => srq = Some(srq);
    }
}

properties! {
    /// The shape of a new shared receive queue.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    #[doc(alias = "ibv_srq_init_attr")]
    pub struct SrqConfig {
        /// Its protection domain.
        pd, with_pd: Pd;
        /// The receives that can be posted at once.
        depth, with_depth: usize;
        /// The most segments in one receive; 1 at first.
        max_segments, with_max_segments: usize;
    }
}

impl SrqConfig {
    /// A queue for this many receives into regions of this domain.
    pub const fn new(pd: Pd, depth: usize) -> Self {
        Self { pd, depth, max_segments: 1 }
    }
}

properties! {
    /// A queue pair as the hardware has it. What has not been set, or does not apply to the QP's
    /// type, has no meaning.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct QpStatus {
        /// Its state.
        state, with_state: QpState = QpState::Reset;
        /// Whether it is in SQD with sends still under way.
        is_draining, with_draining: bool = false;
        /// The state of path migration.
        migration_state, with_migration_state: MigrationState = MigrationState::Migrated;
        /// The current path's local port.
        port, with_port: u8 = 0;
        /// The current path's entry of the P_Key table.
        pkey_index, with_pkey_index: u16 = 0;
        /// The key that arriving datagrams must carry.
        qkey, with_qkey: QKey = QKey::new(0);
        /// What the peer may do to local memory.
        access, with_access: Access = Access::NONE;
        /// The current path's way to the peer.
        route, with_route: Route = Route::to(Lid::UNASSIGNED);
        /// The path to migrate to.
        alternate_path, with_alternate_path: Option<AlternatePath> = None;
        /// The MTU of both paths.
        path_mtu, with_path_mtu: Mtu = Mtu::BYTES_256;
        /// The peer's queue pair.
        destination_qp, with_destination_qp: Qpn = Qpn::new(0);
        /// The next new PSN to send.
        send_psn, with_send_psn: Psn = Psn::new(0);
        /// The next PSN expected.
        receive_psn, with_receive_psn: Psn = Psn::new(0);
        /// The current path's wait for an acknowledgement.
        timeout, with_timeout: AckTimeout = AckTimeout::new(0);
        /// Retries after a timeout or a sequence error.
        retry_count, with_retry_count: RetryCount = RetryCount::new(0);
        /// Retries after "receiver not ready".
        rnr_retry_count, with_rnr_retry_count: RnrRetryCount = RnrRetryCount::new(0);
        /// The wait that this end's "receiver not ready" asks for.
        min_rnr_timer, with_min_rnr_timer: RnrTimer = RnrTimer::new(0);
        /// The reads and atomics that this end may have open, as the device rounded it.
        initiator_depth, with_initiator_depth: u8 = 0;
        /// The reads and atomics that the peer may have open, as the device rounded it.
        responder_resources, with_responder_resources: u8 = 0;
    }
}

impl QpStatus {
    /// For drivers: a QP in this state with nothing set.
    pub const fn new(state: QpState) -> Self {
        Self { state, ..Self::initial() }
    }
}
