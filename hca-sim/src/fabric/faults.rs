//! Plants faults at ports.

use super::Fabric;
use crate::fault::{Aim, Fault};
use crate::topology::PortId;

impl Fabric {
    /// Makes something go wrong at a port.
    ///
    /// # Panics
    ///
    /// If the fault could never strike there: a link's fault at a port with no cable, a device's
    /// at a switch's external port, or [`Aim::matching`] for a fault that has no packet.
    #[track_caller]
    pub fn inject(&mut self, port: PortId, fault: Fault, aim: Aim) {
        let chip = self.chip_with(port);
        if fault.is_of_link() {
            assert!(
                chip.port(port.number()).peer.is_some(),
                "{} has no cable for {fault:?}",
                self.name(port)
            );
        } else {
            assert!(
                chip.end_ports().contains(&port.number()),
                "a switch has its {fault:?} at port 0"
            );
        }
        self.nodes[port.node()].chip_mut().faults.add(Some(port.number()), fault, aim);
    }

    /// Makes something go wrong everywhere, at this fraction of all chances; 0 turns it off. A
    /// packet has one chance, as it leaves its source, however far it goes.
    ///
    /// # Panics
    ///
    /// If the rate is not from 0 to 1.
    #[track_caller]
    pub fn inject_everywhere(&mut self, fault: Fault, rate: f64) {
        for node in &mut self.nodes {
            node.chip_mut().faults.add(None, fault, Aim::rate(rate));
        }
    }

    /// Withdraws every fault that has not struck yet. Pulled cables stay out.
    pub fn clear_faults(&mut self) {
        self.nodes.iter_mut().for_each(|node| node.chip_mut().faults.clear());
    }
}
