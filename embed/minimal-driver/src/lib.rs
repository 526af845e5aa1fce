//! The smallest driver: one port of a device that only moves packets, as an FPGA's link might.
//!
//! Implement [`Phy`] for your hardware and give a [`Device`] to a [`Stack`](mad_core::Stack), which
//! runs the software SMA and PMA on it. `queues.rs` is the driver, `packets.rs` is the link layer,
//! and `management.rs` is what those agents need.
//!
//! It has one GUID, four P_Keys and one data lane. A packet to its own LID goes to the link like any
//! other, and the switch sends it back.

#![no_std]

mod management;
mod packets;
mod queues;

pub use hca_soft::Phy;
use mad_core::wire::Guid;

use crate::management::Registers;
use crate::queues::Qp;

/// The driver of a [`Phy`], which is its port 1.
#[derive(Debug)]
pub struct Device<P> {
    registers: Registers<P>,
    /// QP0 and QP1, while the port is open.
    qps: Option<[Qp; 2]>,
}

impl<P: Phy> Device<P> {
    /// A node whose port has the same GUID as itself.
    pub fn new(phy: P, guid: Guid) -> Self {
        Self { registers: Registers::new(phy, guid), qps: None }
    }

    /// The hardware.
    pub fn phy(&self) -> &P {
        &self.registers.phy
    }

    /// The hardware, to change.
    pub fn phy_mut(&mut self) -> &mut P {
        &mut self.registers.phy
    }
}
