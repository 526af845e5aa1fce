//! A chip whose device has a link layer and registers of its own, and needs only the cables.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use mad_core::wire::{Gid, PKey};

use super::{Chip, Exit, LinkChange, Loss};
use crate::fault::Site;
use crate::packet::Packet;

/// The packets that wait at a port for its device (policy).
const INBOX_LEN: usize = 4096;

#[derive(Default)]
pub(crate) struct Raw {
    inboxes: BTreeMap<u8, VecDeque<Packet>>,
    /// The links that have gone down since the device last ran. They read as down until it has, as
    /// a PHY's status does, so that a device that polls misses no flap.
    pub(crate) latched_down: BTreeSet<u8>,
    /// What the far ends of these ports' cables are to count.
    pub(crate) far_errors: Vec<(u8, Loss)>,
    /// Copies of the driver's tables, by port.
    pub(crate) tables: BTreeMap<u8, (Vec<Gid>, Vec<PKey>)>,
    /// Whether they have been copied since the last SMP came.
    pub(crate) has_fresh_tables: bool,
}

/// Each method panics if the node has no such port.
impl Chip {
    /// Whether the port's link has trained.
    #[track_caller]
    pub fn is_up(&self, port: u8) -> bool {
        self.expect_port(port);
        self.port(port).has_link
            && self.raw.as_ref().is_none_or(|raw| !raw.latched_down.contains(&port))
    }

    /// Takes the port's link down, and lets it train again if `is_enabled`. What is sent in the next
    /// few microseconds still leaves, as the answer to the SMP that asked for this must.
    #[track_caller]
    pub fn restart_link(&mut self, port: u8, is_enabled: bool) {
        self.expect_port(port);
        self.port_mut(port).is_powered = is_enabled;
        self.link_changes.push((port, LinkChange::Retrain));
    }

    /// Puts a packet, from its LRH through its VCRC, on the port's cable. The far end discards one
    /// that is malformed or has a bad CRC, and counts it in PortRcvErrors.
    ///
    /// It gives `false` if [`Fault::SendError`](crate::Fault::SendError) has failed the send.
    #[track_caller]
    pub fn transmit(&mut self, port: u8, bytes: &[u8]) -> bool {
        self.expect_port(port);
        let has_link = self.port(port).has_link;
        let Some(mut packet) = Packet::from_bytes(bytes) else {
            if let Some(raw) = self.raw.as_mut().filter(|_| has_link) {
                raw.far_errors.push((port, Loss::Malformed));
            }
            return true;
        };
        if packet.mad().is_some() && self.strike(port, Site::Send, Some(&mut packet)).is_some() {
            return false;
        }
        self.outbox.extend(has_link.then_some((Exit::Own(port), packet)));
        true
    }

    /// The oldest packet that has come to the port, as it came: nothing has checked its CRCs or
    /// its address. Up to 4,096 wait, and the far end counts the rest in PortXmitDiscards.
    #[track_caller]
    pub fn receive(&mut self, port: u8) -> Option<Packet> {
        self.expect_port(port);
        self.raw.as_mut()?.inboxes.get_mut(&port)?.pop_front()
    }

    pub(crate) fn keep(&mut self, port: u8, packet: Packet) {
        let raw = self.raw.get_or_insert_default();
        match raw.inboxes.entry(port).or_default() {
            inbox if inbox.len() < INBOX_LEN => inbox.push_back(packet),
            // On a real link the sender would get no credit, and time the packet out.
            _ => raw.far_errors.push((port, Loss::Stalled)),
        }
    }

    #[track_caller]
    fn expect_port(&self, port: u8) {
        assert!(self.has_port(port), "the topology gives the node no port {port}");
    }
}
