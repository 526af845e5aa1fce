//! Forwarding in a switch: by directed route, by the linear table and by the multicast table.

use mad_core::directed::{self, Hop, Station};
use mad_core::driver::PortCounter;
use mad_core::wire::Lid;

use super::{Arrival, Chip};
use crate::Packet;

impl Chip {
    pub(super) fn switch_packet(&mut self, input: u8, mut packet: Packet) -> Option<Arrival> {
        let destination = packet.lrh().destination();
        let is_own = self.port(0).owns(destination)
            || (destination == Lid::PERMISSIVE && packet.is_management());
        if !is_own {
            self.forward(input, packet);
            return None;
        }
        if packet.is_management()
            && let Some(mut mad) = packet.mad()
            && let Some(mut smp) = mad.directed_mut()
        {
            let station = Station::switch(self.node.port_count());
            match directed::arrive(&mut smp, station, input).ok()? {
                Hop::Out(output) => {
                    packet.replace_mad(&mad);
                    packet.edit_lrh(|lrh| {
                        lrh.set_source(Lid::PERMISSIVE).set_destination(Lid::PERMISSIVE)
                    });
                    self.transmit(input, output, packet);
                    return None;
                }
                Hop::ToLid(next) if !self.port(0).owns(next) => {
                    let own = self.port(0).info.lid();
                    packet.replace_mad(&mad);
                    packet.edit_lrh(|lrh| lrh.set_source(own).set_destination(next));
                    self.forward(input, packet);
                    return None;
                }
                // Port 0's dispatcher applies the rules itself, so it gets the SMP as it came.
                _ => {}
            }
        }
        Some(Arrival { end_port: 0, physical_port: input, packet })
    }

    /// Sends a packet on by its DLID.
    pub(super) fn forward(&mut self, input: u8, packet: Packet) {
        let destination = packet.lrh().destination();
        if destination.is_multicast() {
            for output in 1..=self.node.port_count() {
                if output != input && self.forwards_multicast(destination, output) {
                    self.transmit(input, output, packet.clone());
                }
            }
            return;
        }
        let is_listed = self.switch.is_some_and(|switch| destination <= switch.linear_top());
        match self.linear_forwarding.get(usize::from(destination.to_u16())) {
            Some(&output) if is_listed && output != 0 && self.has_port(output) => {
                self.transmit(input, output, packet);
            }
            _ => self.port_mut(input).count(PortCounter::ReceiveSwitchRelayErrors, 1),
        }
    }
}
