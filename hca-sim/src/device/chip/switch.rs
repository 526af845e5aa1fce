//! Forwarding in a switch: by directed route, by the linear table and by the multicast table.

use mad_core::directed::{self, Hop, Station};
use mad_core::driver::PortCounter;
use mad_core::wire::Lid;

use super::{Chip, Forwarding};
use crate::packet::Packet;

impl Chip {
    #[inline]
    pub(super) fn switch_packet(&mut self, input: u8, packet: &mut Packet) -> Option<Forwarding> {
        let destination = packet.lrh().destination();
        let is_own = (destination == Lid::PERMISSIVE && packet.is_management())
            || self.port(0).owns(destination);
        if !is_own {
            return self.route(input, packet).map(Forwarding::Out);
        }
        if packet.is_management()
            && let Some(mad) = &mut packet.mad()
            && let Some(mut smp) = mad.directed_mut()
        {
            let station = Station::switch(self.node.port_count());
            match directed::arrive(&mut smp, station, input).ok()? {
                Hop::Out(output) => {
                    packet.replace_mad(mad);
                    packet.edit_lrh(|lrh| {
                        lrh.set_source(Lid::PERMISSIVE).set_destination(Lid::PERMISSIVE)
                    });
                    return Some(Forwarding::Out(output));
                }
                Hop::ToLid(next) if !self.port(0).owns(next) => {
                    let own = self.port(0).info.lid();
                    packet.replace_mad(mad);
                    packet.edit_lrh(|lrh| lrh.set_source(own).set_destination(next));
                    return self.route(input, packet).map(Forwarding::Out);
                }
                // Port 0's dispatcher applies the rules itself, so it gets the SMP as it came.
                _ => {}
            }
        }
        Some(Forwarding::In(0))
    }

    /// The one port by which the packet's DLID leaves. A multicast is copied to the outbox instead.
    pub(super) fn route(&mut self, input: u8, packet: &Packet) -> Option<u8> {
        let destination = packet.lrh().destination();
        if destination.is_multicast() {
            for output in 1..=self.node.port_count() {
                if output != input && self.forwards_multicast(destination, output) {
                    self.transmit(input, output, packet.clone());
                }
            }
            return None;
        }
        let is_listed = self.switch.is_some_and(|switch| destination <= switch.linear_top());
        let output = self.linear_forwarding.get(usize::from(destination.get())).copied();
        let output = output.filter(|&output| is_listed && output != 0 && self.has_port(output));
        if output.is_none() {
            self.port_mut(input).count(PortCounter::ReceiveSwitchRelayErrors, 1);
        }
        output
    }
}
