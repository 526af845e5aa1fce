//! The smallest driver: one port of a device that only moves packets, as an FPGA's link might.
//!
//! Implement [`Link`] for your hardware and give a [`Device`] to a [`Stack`](mad_core::Stack),
//! which runs the software SMA and PMA on it. `queues.rs` is the driver, and `management.rs` is
//! what those agents need.
//!
//! It has one LID, one GUID, one P_Key and one data lane. It counts nothing, and a packet to its
//! own LID goes to the link like any other.

#![no_std]

mod management;
mod queues;

use mad_core::wire::{Grh, Guid, Lid, Mad, PKey, QKey, Qpn};

use crate::management::Registers;
use crate::queues::Qp;

/// The hardware. It trains the link, and turns a [`Packet`] into bytes with CRCs and back.
pub trait Link {
    /// Whether the link has trained.
    fn is_up(&self) -> bool;

    /// Trains the link afresh, or turns it off.
    fn restart(&mut self, is_enabled: bool);

    /// Sends a packet, on VL 15 if it is from QP0. `false` is a fault of the hardware.
    fn transmit(&mut self, packet: &Packet) -> bool;

    /// The oldest packet that has arrived.
    fn receive(&mut self) -> Option<Packet>;
}

/// A MAD and its headers.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the fields are those of the wire")]
pub struct Packet {
    pub source: Lid,
    pub destination: Lid,
    pub service_level: u8,
    pub grh: Option<Grh>,
    pub pkey: PKey,
    pub source_qp: Qpn,
    pub destination_qp: Qpn,
    pub qkey: QKey,
    pub mad: Mad,
}

/// The driver of a [`Link`], which is its port 1.
#[derive(Debug)]
pub struct Device<L> {
    registers: Registers<L>,
    /// QP0 and QP1, while the port is open.
    qps: Option<[Qp; 2]>,
}

impl<L: Link> Device<L> {
    /// A node whose port has the same GUID as itself.
    pub fn new(link: L, guid: Guid) -> Self {
        Self { registers: Registers::new(link, guid), qps: None }
    }
}
