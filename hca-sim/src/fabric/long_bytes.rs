//! Makes a port's memory for RMPP follow the transfers that are under way.

use mad_core::wire::{Mad, RmppType};
use mad_core::{Limits, Port};

use super::Fabric;
use super::node::Running;
use crate::arena::Arena;
use crate::packet::Packet;
use crate::topology::PortId;

impl Fabric {
    /// Makes room for a long message of `bytes`, as far as `limit` allows, and says whether there
    /// was memory. From now on the port also grows for those that arrive, and shrinks when it
    /// holds none.
    // Not API: it is for `hca-sim-cli`, which pins this crate's version.
    #[doc(hidden)]
    pub fn reserve_long_bytes(&mut self, port: PortId, bytes: usize, limit: usize) -> bool {
        self.touch(port).long_bytes_limits.insert(port.number(), limit);
        reserve(self.port(port), bytes, limit)
    }
}

impl Running {
    /// Called before the port sees the packet, since it refuses a transfer that does not fit.
    #[inline]
    pub(super) fn reserve_long_bytes(&mut self, port: u8, packet: &Packet) {
        if !self.long_bytes_limits.is_empty()
            && let Some(mad) = packet.frame().mad()
            && let Some(rmpp) = mad.rmpp()
            && rmpp.is_active()
            && rmpp.packet_type() == RmppType::DATA
            && let end_port = self.driver.device.chip().end_port(port)
            && let Some(&limit) = self.long_bytes_limits.get(&end_port)
            && let Some(port) = self.layer.stack().port(end_port)
        {
            let announced = if rmpp.is_first() { rmpp.length_or_window() } else { 0 };
            reserve(port, announced as usize, limit);
        }
    }

    #[inline]
    pub(super) fn release_long_bytes(&mut self) {
        for &number in self.long_bytes_limits.keys() {
            if let Some(port) = self.layer.stack().port(number)
                && port.limits().long_bytes() > Limits::DEFAULT.long_bytes()
                && port.long_bytes_in_use() == 0
            {
                resize(port, Limits::DEFAULT.long_bytes());
            }
        }
    }
}

fn reserve(port: &mut Port<Arena>, bytes: usize, limit: usize) -> bool {
    // The last segment takes a whole block.
    let needed = port.long_bytes_in_use().saturating_add(bytes).saturating_add(Mad::LEN).min(limit);
    let present = port.limits().long_bytes();
    // By half at least, so that a transfer of unannounced length is not copied for each segment.
    needed <= present || resize(port, needed.max(present + present / 2).min(limit))
}

#[cold]
fn resize(port: &mut Port<Arena>, long_bytes: usize) -> bool {
    let limits = port.limits().with_long_bytes(long_bytes);
    Arena::try_new(limits).is_some_and(|arena| port.grow(limits, arena).is_ok())
}
