//! The port as the device of the firmware's own interface.

use smoltcp::phy::{Device, DeviceCapabilities, RxToken};
use smoltcp::time::Instant;

use super::Ethernet;

/// A frame that is not RoCE's, on its way to the firmware's interface.
#[derive(Debug)]
pub struct PassedFrame<'a>(&'a [u8]);

impl RxToken for PassedFrame<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, take: F) -> R {
        take(self.0)
    }
}

impl<D: Device, B: AsMut<[u8]>, C> Device for Ethernet<D, B, C> {
    type RxToken<'a>
        = PassedFrame<'a>
    where
        Self: 'a;
    type TxToken<'a>
        = D::TxToken<'a>
    where
        Self: 'a;

    fn receive(&mut self, timestamp: Instant) -> Option<(PassedFrame<'_>, D::TxToken<'_>)> {
        let (buffer, len) = &mut self.passed;
        let frame = buffer.as_mut().get(..(*len)?)?;
        let reply = self.device.transmit(timestamp)?;
        *len = None;
        Some((PassedFrame(frame), reply))
    }

    fn transmit(&mut self, timestamp: Instant) -> Option<D::TxToken<'_>> {
        self.device.transmit(timestamp)
    }

    fn capabilities(&self) -> DeviceCapabilities {
        self.device.capabilities()
    }
}
