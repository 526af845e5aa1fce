//! Plants faults at ports.

use mad_core::driver::PortCounter;

use super::Fabric;
use crate::fault::{Aim, Fault, Site};
use crate::packet::Packet;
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
        } else if fault.site() != Site::Request {
            assert!(
                chip.end_ports().contains(&port.number()),
                "a switch has its {fault:?} at port 0"
            );
        }
        self.count_traffic_at(port);
        self.nodes[port.node()].chip_mut().faults.add(Some(port.number()), fault, aim);
        self.count_traffic_at(port);
    }

    /// Makes something go wrong everywhere, at this fraction of all chances; 0 turns it off. A
    /// packet has one chance, as it leaves its source, however far it goes; a fault of the
    /// arriving side has one at each port.
    ///
    /// # Panics
    ///
    /// If the rate is not from 0 to 1.
    #[track_caller]
    pub fn inject_everywhere(&mut self, fault: Fault, rate: f64) {
        self.count_all_traffic();
        for node in &mut self.nodes {
            node.chip_mut().faults.add(None, fault, Aim::rate(rate));
        }
        self.count_all_traffic();
    }

    /// The faults that wait: each with its port, or `None` for everywhere, and with its rate unless
    /// it strikes only once.
    pub fn faults(&self) -> impl Iterator<Item = (Option<PortId>, Fault, Option<f64>)> {
        self.nodes.iter().enumerate().flat_map(|(index, node)| {
            let own =
                node.chip().faults.waiting().filter(move |(port, ..)| port.is_some() || index == 0);
            own.map(move |(port, fault, rate)| (port.map(|it| PortId::new(index, it)), fault, rate))
        })
    }

    /// Withdraws every fault that has not struck yet. Pulled cables stay out.
    pub fn clear_faults(&mut self) {
        self.count_all_traffic();
        self.nodes.iter_mut().for_each(|node| node.chip_mut().faults.clear());
    }

    /// Whether [`Fault::IgnoreRequest`] strikes a packet that has reached its node.
    #[cold]
    pub(super) fn is_ignored(&mut self, at: PortId, packet: &mut Packet) -> bool {
        let chip = self.nodes[at.node()].chip_mut();
        let mut ports = vec![at.number(), chip.end_port(at.number())];
        ports.dedup();
        let is_ignored = packet.mad().is_some_and(|mad| !mad.is_response())
            && ports.iter().any(|&port| chip.strike(port, Site::Request, Some(packet)).is_some());
        if is_ignored && packet.is_management() {
            chip.port_mut(at.number()).count(PortCounter::Vl15Dropped, 1);
        }
        is_ignored
    }
}
