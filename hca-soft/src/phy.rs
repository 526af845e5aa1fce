//! The hardware under an InfiniBand port.

/// Hardware that trains a link and moves whole packets, from the LRH through the VCRC.
pub trait Phy {
    /// Whether the link has trained.
    fn is_up(&self) -> bool;

    /// Trains the link afresh, or turns it off. By default it does nothing.
    fn restart(&mut self, is_enabled: bool) {
        let _ = is_enabled;
    }

    /// The place in which to build a packet of `len` bytes, at most
    /// [`MAX_LEN`](crate::packet::MAX_LEN); `None` if there is no room yet.
    fn buffer(&mut self, len: usize) -> Option<&mut [u8]>;

    /// Sends the first `len` bytes of the last [`buffer`](Self::buffer). `false` is a fault of the
    /// hardware, which fails the send.
    fn transmit(&mut self, len: usize) -> bool;

    /// Takes the oldest packet that has arrived. Its bytes may be anything.
    fn receive(&mut self) -> Option<&[u8]>;
}

/// The [`Phy`] of each of a node's ports. One `Phy` is such, and so is an array of them.
pub trait Phys {
    /// That of a port, from 1; `None` past the last.
    fn port(&mut self, number: u8) -> Option<&mut dyn Phy>;
}

impl<P: Phy> Phys for P {
    fn port(&mut self, number: u8) -> Option<&mut dyn Phy> {
        (number == 1).then_some(self)
    }
}

impl<P: Phy, const PORTS: usize> Phys for [P; PORTS] {
    fn port(&mut self, number: u8) -> Option<&mut dyn Phy> {
        Some(self.get_mut(usize::from(number).checked_sub(1)?)?)
    }
}
