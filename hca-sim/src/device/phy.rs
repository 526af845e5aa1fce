//! A node's port as the hardware under a driver that is built on `hca-soft`.

use hca_soft::Phy;

use crate::device::chip::Chip;
use crate::packet::Packet;

/// Port 1 of a [`Chip`], for a driver that takes a [`Phy`].
#[derive(Debug)]
pub struct SimPhy {
    chip: Chip,
    port: u8,
    outgoing: Vec<u8>,
    incoming: Option<Packet>,
}

impl SimPhy {
    /// The port of this chip.
    pub fn new(chip: Chip) -> Self {
        Self { chip, port: 1, outgoing: Vec::new(), incoming: None }
    }

    pub(crate) fn on_port(&mut self, port: u8) -> &mut Self {
        self.port = port;
        self
    }

    /// For [`Device::chip`](crate::Device::chip).
    pub fn chip(&self) -> &Chip {
        &self.chip
    }

    /// For [`Device::chip_mut`](crate::Device::chip_mut).
    pub fn chip_mut(&mut self) -> &mut Chip {
        &mut self.chip
    }
}

impl Phy for SimPhy {
    fn is_up(&self) -> bool {
        self.chip.is_up(self.port)
    }

    fn restart(&mut self, is_enabled: bool) {
        self.chip.restart_link(self.port, is_enabled);
    }

    fn buffer(&mut self, len: usize) -> Option<&mut [u8]> {
        // Not zeros, as a real ring has what was last in it.
        self.outgoing.clear();
        self.outgoing.resize(len, 0xa5);
        Some(&mut self.outgoing)
    }

    fn transmit(&mut self, len: usize) -> bool {
        self.outgoing.get(..len).is_some_and(|packet| self.chip.transmit(self.port, packet))
    }

    fn receive(&mut self) -> Option<&[u8]> {
        self.incoming = self.chip.receive(self.port);
        self.incoming.as_ref().map(Packet::as_bytes)
    }
}
