//! Data queue pairs: protection domains, memory, completion queues and work requests.
//!
//! A driver that has them gives [`Verbs`] from [`Driver::verbs`](crate::driver::Driver::verbs),
//! and builds them on [`provider`].
//!
//! A [`Region`] owns its memory, and a work request names memory only through a region. So safe
//! code can neither free nor hold a reference to bytes that the device may still use, even by
//! leaking a handle. Handles are plain values with a generation: a stale one gets an error.
//!
//! ```
//! use mad_core::driver::{DriverError, WorkId};
//! use mad_core::qp::Access;
//! use mad_core::verbs::{Pd, Qp, SendWork, Verbs};
//!
//! fn greet(verbs: &mut dyn Verbs, pd: Pd, connected: Qp) -> Result<(), DriverError> {
//!     let region = verbs.alloc_region(pd, 5, Access::NONE)?;
//!     verbs.region_bytes(region)?.copy_from_slice(b"hello");
//!     verbs.post_send(connected, &[SendWork::send(WorkId::new(1), &[region.all()])])?;
//!
//!     // Until its completion is polled, the send holds the region.
//!     assert!(verbs.free_region(region).is_err());
//!     Ok(())
//! }
//! ```

mod completion;
mod handles;
pub mod provider;
mod queue_pair;
mod work;

pub use completion::{AsyncEvent, Notify, WorkCompletion, WorkKind};
pub use handles::{
    AddressHandle, Cq, Handle, Pd, Qp, Region, RegisterError, RemoteAddress, Segment, Srq,
};
pub use queue_pair::{DeviceLimits, QpConfig, QpStatus, SrqConfig};
pub use work::{Datagram, Operation, Payload, ReceiveWork, SendWork};

use crate::Route;
use crate::driver::DriverError;
use crate::qp::{Access, QpAttributes};
use crate::wire::{Gid, Lid, Qpn};

const NO_SRQS: DriverError = DriverError::Unsupported("shared receive queues");
const NO_REGISTRATION: DriverError = DriverError::Unsupported("regions over the caller's memory");

/// A device with RC, UC and UD queue pairs.
///
/// Every method fails with [`DriverError::Stale`] for a handle that has been released. Releasing
/// something that is still used fails with [`DriverError::InUse`], which names the users, and
/// changes nothing. Only [`modify_qp`](Self::modify_qp) may answer [`DriverError::Again`].
///
/// A work request holds its regions and its address handle from its post until its completion is
/// polled, a later completion of the same queue is polled, or its QP is reset or destroyed.
pub trait Verbs {
    /// What the device can do.
    fn limits(&self) -> DeviceLimits;

    /// Makes a protection domain. A QP can use only the regions and address handles of its own.
    fn alloc_pd(&mut self) -> Result<Pd, DriverError>;

    /// Releases a domain that has no QPs, SRQs, regions or address handles left.
    fn dealloc_pd(&mut self, pd: Pd) -> Result<(), DriverError>;

    /// Allocates `len` zeroed bytes, at least one, that the device can reach. Remote write and
    /// atomic access need [`Access::LOCAL_WRITE`] too.
    fn alloc_region(&mut self, pd: Pd, len: usize, access: Access) -> Result<Region, DriverError>;

    /// Revokes the keys of a region that no work request holds, and then frees its memory.
    fn free_region(&mut self, region: Region) -> Result<(), DriverError>;

    /// Makes a region of the caller's own bytes, at least one, with no copy. The region has them
    /// until [`deregister_memory`](Self::deregister_memory). By default it is unsupported.
    #[doc(alias = "ibv_reg_mr")]
    fn register_memory(
        &mut self,
        pd: Pd,
        bytes: &'static mut [u8],
        access: Access,
    ) -> Result<Region, RegisterError> {
        let _ = (pd, access);
        Err(RegisterError::new(NO_REGISTRATION, bytes))
    }

    /// Revokes the keys of such a region if no work request holds it, and gives its bytes back. It
    /// works even after the device has been restarted.
    #[doc(alias = "ibv_dereg_mr")]
    fn deregister_memory(&mut self, region: Region) -> Result<&'static mut [u8], DriverError> {
        let _ = region;
        Err(NO_REGISTRATION)
    }

    /// Some of the region's own bytes, to fill or read with no copy.
    ///
    /// It is refused whenever the device could touch them: while a posted segment overlaps them,
    /// and always if the region allows remote access. If other parts of the region are posted, it
    /// looks at each segment that the device has.
    fn region_part(
        &mut self,
        region: Region,
        offset: usize,
        len: usize,
    ) -> Result<&mut [u8], DriverError>;

    /// The [`region_part`](Self::region_part) that is all of the region.
    fn region_bytes(&mut self, region: Region) -> Result<&mut [u8], DriverError> {
        self.region_part(region, 0, region.size())
    }

    /// Copies bytes out of a region, at any time. Those that the device is writing may be torn.
    fn read_region(
        &mut self,
        region: Region,
        offset: usize,
        into: &mut [u8],
    ) -> Result<(), DriverError>;

    /// Copies bytes into a region, at any time.
    fn write_region(
        &mut self,
        region: Region,
        offset: usize,
        from: &[u8],
    ) -> Result<(), DriverError>;

    /// Makes the address of a UD send. A global route's local GID must be one of the port's.
    fn create_ah(&mut self, pd: Pd, port: u8, route: &Route) -> Result<AddressHandle, DriverError>;

    /// Releases an address handle that no work request holds.
    fn destroy_ah(&mut self, handle: AddressHandle) -> Result<(), DriverError>;

    /// Makes a completion queue with room for at least `entries`.
    fn create_cq(&mut self, entries: usize) -> Result<Cq, DriverError>;

    /// Releases a completion queue that no QP uses.
    fn destroy_cq(&mut self, cq: Cq) -> Result<(), DriverError>;

    /// Asks for one [`AsyncEvent::Completion`] when the queue has a completion of that kind, at
    /// once if it has one already.
    fn arm_cq(&mut self, cq: Cq, notify: Notify) -> Result<(), DriverError>;

    /// Moves the oldest completions to the start of `into`, and says how many. An overrun is an
    /// error once the completions from before it have been taken.
    fn poll_cq(&mut self, cq: Cq, into: &mut [WorkCompletion]) -> Result<usize, DriverError>;

    /// Makes a shared receive queue, for [`QpConfig::with_srq`]. By default it is unsupported.
    ///
    /// ```
    /// use core::error::Error;
    /// use mad_core::driver::WorkId;
    /// use mad_core::qp::{Access, QpType};
    /// use mad_core::verbs::*;
    ///
    /// fn share(verbs: &mut dyn Verbs, pd: Pd, cq: Cq) -> Result<Qp, Box<dyn Error>> {
    ///     let pool = verbs.register_memory(pd, vec![0; 8192].leak(), Access::LOCAL_WRITE)?;
    ///     let srq = verbs.create_srq(&SrqConfig::new(pd, 8))?;
    ///     for n in 0..8 {
    ///         let buffer = [pool.segment(n * 1024, 1024)];
    ///         verbs.post_srq_recv(srq, &[ReceiveWork::new(WorkId::new(n as u64), &buffer)])?;
    ///     }
    ///     verbs.arm_srq(srq, 2)?; // One SrqLimitReached when fewer than two are left.
    ///     Ok(verbs.create_qp(&QpConfig::new(QpType::Rc, pd, cq).with_srq(srq))?)
    /// }
    /// ```
    fn create_srq(&mut self, config: &SrqConfig) -> Result<Srq, DriverError> {
        let _ = config;
        Err(NO_SRQS)
    }

    /// Releases a shared receive queue that no QP uses. Its receives are discarded.
    fn destroy_srq(&mut self, srq: Srq) -> Result<(), DriverError> {
        let _ = srq;
        Err(NO_SRQS)
    }

    /// Posts receives to a shared queue, as [`post_recv`](Self::post_recv) does to a QP.
    ///
    /// Each holds its regions until its own completion is polled. If the QP that took it is reset
    /// or destroyed before that, it goes back to the end of the queue.
    fn post_srq_recv(&mut self, srq: Srq, work: &[ReceiveWork<'_>]) -> Result<usize, DriverError> {
        let _ = (srq, work);
        Err(NO_SRQS)
    }

    /// Asks for one [`AsyncEvent::SrqLimitReached`] when a message leaves the queue with fewer
    /// receives than `limit`. A limit of 0 asks for none.
    fn arm_srq(&mut self, srq: Srq, limit: usize) -> Result<(), DriverError> {
        let _ = (srq, limit);
        Err(NO_SRQS)
    }

    /// Makes a queue pair, in RESET.
    fn create_qp(&mut self, config: &QpConfig) -> Result<Qp, DriverError>;

    /// Stops and releases a queue pair that is attached to no multicast group. Its posted work
    /// and unpolled completions are discarded.
    fn destroy_qp(&mut self, qp: Qp) -> Result<(), DriverError>;

    /// Carries out a transition, as [`Driver::modify_qp`](crate::driver::Driver::modify_qp) does.
    fn modify_qp(&mut self, qp: Qp, attributes: &QpAttributes) -> Result<(), DriverError>;

    /// Asks the hardware for the QP's state, and brings the driver's record up to date.
    fn query_qp(&mut self, qp: Qp) -> Result<QpStatus, DriverError>;

    /// Posts sends in order, with one doorbell, and says how many it took. It stops before one
    /// that it refuses, and gives the reason if that is the first. The QP must have reached RTS.
    fn post_send(&mut self, qp: Qp, work: &[SendWork<'_>]) -> Result<usize, DriverError>;

    /// Posts receives as [`post_send`](Self::post_send) does sends. The QP must have left RESET.
    /// On a UD QP the data starts 40 bytes into the buffer, after the place for a GRH.
    fn post_recv(&mut self, qp: Qp, work: &[ReceiveWork<'_>]) -> Result<usize, DriverError>;

    /// For the connection manager: posts an RDMA write of no bytes on a connected QP in RTS, whose
    /// packet arms the peer or has it follow a migration. It gives no completion, even if it fails,
    /// and takes none of the send queue's depth. It is refused as
    /// [exhausted](DriverError::Exhausted) until an earlier one has ended, and may be until the
    /// sends before that have been polled.
    ///
    /// A device that has path migration needs it. By default it is unsupported.
    fn probe(&mut self, qp: Qp) -> Result<(), DriverError> {
        let _ = qp;
        Err(DriverError::Unsupported("probes"))
    }

    /// Has a UD QP receive a multicast group's packets. Attaching twice is the same as once.
    fn attach_multicast(&mut self, qp: Qp, group: Gid, lid: Lid) -> Result<(), DriverError>;

    /// Undoes [`attach_multicast`](Self::attach_multicast).
    fn detach_multicast(&mut self, qp: Qp, group: Gid, lid: Lid) -> Result<(), DriverError>;

    /// The next event of a data QP, a CQ or an SRQ. Each event is given once. Repeats of one that
    /// has not been taken merge with it, and those of a released object are dropped.
    #[doc(alias = "ibv_get_async_event")]
    fn poll_event(&mut self) -> Option<AsyncEvent>;

    /// For the connection manager: it owns the connection of the QP with this number, if there is
    /// one, until that next returns to RESET. Its [`AsyncEvent::Established`] and
    /// [`AsyncEvent::PathMigrated`] go to the CM, and the application hears of them from there.
    fn claim_connection(&mut self, qpn: Qpn);

    /// For the connection manager: [`poll_event`](Self::poll_event) for the events that it owns.
    /// It also gets [`AsyncEvent::QpFailed`] whenever the driver learns that such a QP may be in
    /// ERR, by an event or by a failed completion.
    fn poll_connection_event(&mut self) -> Option<AsyncEvent>;
}

static_assertions::assert_obj_safe!(Verbs);
