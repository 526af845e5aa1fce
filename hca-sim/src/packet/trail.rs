//! Where a packet has been, so that one in a forwarding loop can be ended. On a real fabric the loop
//! runs out of credits, and its packets time out.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use mad_core::wire::Guid;

use super::Packet;

/// The switches' ports at which the copies of one multicast have arrived. They share it, as in a
/// loop they would multiply long before any had used up its hops.
pub(super) type Visited = Arc<Mutex<BTreeSet<(Guid, u8)>>>;

impl Packet {
    /// Says whether the packet may go on through this switch.
    #[inline]
    pub(crate) fn enter_switch(&mut self, switch: Guid, port: u8) -> bool {
        if self.lrh().destination().is_multicast() {
            return self
                .visited
                .get_or_insert_default()
                .lock()
                .is_ok_and(|mut it| it.insert((switch, port)));
        }
        // No route is as long, as directed routes reach 63 hops in each direction.
        self.hops = self.hops.saturating_add(1);
        self.hops < u8::MAX
    }

    /// A second packet with the same bytes, which goes its own way.
    pub(crate) fn duplicate(&self) -> Self {
        Self { visited: None, ..self.clone() }
    }
}

impl PartialEq for Packet {
    fn eq(&self, other: &Self) -> bool {
        self.as_bytes() == other.as_bytes()
    }
}

impl Eq for Packet {}
