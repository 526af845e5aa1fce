//! The two traits of `mad-core`. Each call goes to code that is not generic, and so exists once.

use mad_core::driver::{
    Completions, DeviceEvent, Driver, DriverError, Incoming, MadOutcome, MadQp, OpenedPort,
    PortAttributes, QueueDepths, SendRequest, WorkId,
};
use mad_core::qp::{Access, QpAttributes};
use mad_core::verbs::{
    AddressHandle, AsyncEvent, Cq, DeviceLimits, Notify, Pd, Qp, QpConfig, QpStatus, ReceiveWork,
    Region, SendWork, Verbs, WorkCompletion,
};
use mad_core::wire::{Capabilities, Gid, Guid, Lid, Mad, PKey};
use mad_core::{Route, Storage};

use crate::{Mthca, Platform};

macro_rules! forward {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty => $target:ident;)*) => {$(
        fn $name(&mut self, $($argument: $type),*) -> Result<$output, DriverError> {
            self.with_card(|card| card.$target($($argument),*))
        }
    )*};
}

impl<P: Platform, S: Storage> Driver for Mthca<P, S> {
    forward! {
        fn open_port(port: u8, depths: QueueDepths) -> OpenedPort => open_port;
        fn query_port(port: u8) -> PortAttributes => query_port;
        fn modify_qp(qp: MadQp, attributes: &QpAttributes) -> () => modify_mad_qp;
        fn post_send(qp: MadQp, sends: &[SendRequest<'_>]) -> usize => send_mads;
        fn post_recv(qp: MadQp, ids: &[WorkId]) -> usize => receive_mads;
        fn poll_cq(port: u8, batch: &mut Completions<'_>) -> () => poll_port;
        fn arm(port: u8) -> () => arm_port;
        fn modify_capabilities(port: u8, set: Capabilities, clear: Capabilities) -> ()
            => modify_capabilities;
        fn gid(port: u8, index: u8) -> Option<Gid> => gid_entry;
        fn pkey(port: u8, index: u16) -> Option<PKey> => pkey_entry;
    }

    fn node_guid(&mut self, _: u8) -> Result<Guid, DriverError> {
        Ok(Self::node_guid(self))
    }

    fn close_port(&mut self, port: u8) {
        // It fails only for a port that is not open.
        let _ = self.with_card(|card| card.close_port(port));
    }

    fn process_mad(&mut self, port: u8, incoming: &Incoming, reply: &mut Mad) -> MadOutcome {
        self.with_card(|card| card.process_mad(port, incoming, reply)).unwrap_or(MadOutcome::Failed)
    }

    fn poll_event(&mut self, port: u8) -> Option<DeviceEvent> {
        self.with_card(|card| card.next_port_event(port)).ok()?
    }

    fn verbs(&mut self) -> Option<&mut dyn Verbs> {
        Some(self)
    }
}

impl<P: Platform, S: Storage> Verbs for Mthca<P, S> {
    forward! {
        fn alloc_pd() -> Pd => alloc_pd;
        fn dealloc_pd(pd: Pd) -> () => dealloc_pd;
        fn alloc_region(pd: Pd, len: usize, access: Access) -> Region => alloc_region;
        fn free_region(region: Region) -> () => free_region;
        fn read_region(region: Region, offset: usize, into: &mut [u8]) -> () => read_region;
        fn write_region(region: Region, offset: usize, from: &[u8]) -> () => write_region;
        fn create_ah(pd: Pd, port: u8, route: &Route) -> AddressHandle => create_ah;
        fn destroy_ah(handle: AddressHandle) -> () => destroy_ah;
        fn create_cq(entries: usize) -> Cq => create_cq;
        fn destroy_cq(cq: Cq) -> () => destroy_cq;
        fn arm_cq(cq: Cq, notify: Notify) -> () => arm_cq;
        fn poll_cq(cq: Cq, into: &mut [WorkCompletion]) -> usize => poll_cq;
        fn create_qp(config: &QpConfig) -> Qp => create_qp;
        fn destroy_qp(qp: Qp) -> () => destroy_qp;
        fn modify_qp(qp: Qp, attributes: &QpAttributes) -> () => modify_qp;
        fn query_qp(qp: Qp) -> QpStatus => query_qp;
        fn post_send(qp: Qp, work: &[SendWork<'_>]) -> usize => post_send;
        fn post_recv(qp: Qp, work: &[ReceiveWork<'_>]) -> usize => post_recv;
        fn attach_multicast(qp: Qp, group: Gid, lid: Lid) -> () => attach_multicast;
        fn detach_multicast(qp: Qp, group: Gid, lid: Lid) -> () => detach_multicast;
    }

    fn limits(&self) -> DeviceLimits {
        self.state().device_limits()
    }

    fn region_bytes(&mut self, region: Region) -> Result<&mut [u8], DriverError> {
        self.lend_region(region)
    }

    fn poll_event(&mut self) -> Option<AsyncEvent> {
        self.with_card(|card| card.next_async_event()).ok()?
    }

    fn poll_connection_event(&mut self) -> Option<AsyncEvent> {
        self.with_card(|card| card.next_connection_event()).ok()?
    }
}
