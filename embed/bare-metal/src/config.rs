//! The sizes of all the node's memory, and the type of the stack that has them.

use embed_services::EchoServer;
use hca_mthca::{PAGE_LEN, Profile};
use mad_core::cm::CmSlot;
use mad_core::driver::QueueDepths;
use mad_core::sa::SaSlot;
use mad_core::{Limits, Stack, StackPort};

pub const PORTS: usize = 2;
pub const DEPTHS: QueueDepths = QueueDepths::new(8, 16);
pub const LIMITS: Limits = Limits::SMALL.with_sends(8).with_receives(16);
/// Room for one connection, whose endpoint is like one of a server's.
pub const PROFILE: Profile = Profile::new(DEPTHS)
    .with_pds(1)
    .with_regions(1)
    .with_region_pages(EchoServer::REGION_LEN.div_ceil(PAGE_LEN) as u32)
    .with_cqs(1)
    .with_qps(1)
    .with_work_requests(EchoServer::WORK_REQUESTS as u32)
    .with_queue_pages(2);
pub const SA_SLOTS: usize = 1;
pub const CM_SLOTS: usize = 2;

/// The bytes of the driver's tables and the ports'.
pub const MEMORY_LEN: usize = PROFILE.arena_len() + PORTS * LIMITS.arena_len();
pub const DMA_PAGES: usize = 32;

pub type Arena = &'static mut [u8];
pub type NodeStack = Stack<Arena, Ports, [SaSlot; SA_SLOTS], [CmSlot; CM_SLOTS]>;

/// As many as the card has.
pub struct Ports(pub [StackPort<Arena>; PORTS], pub usize);

impl AsRef<[StackPort<Arena>]> for Ports {
    fn as_ref(&self) -> &[StackPort<Arena>] {
        &self.0[..self.1]
    }
}

impl AsMut<[StackPort<Arena>]> for Ports {
    fn as_mut(&mut self) -> &mut [StackPort<Arena>] {
        &mut self.0[..self.1]
    }
}
