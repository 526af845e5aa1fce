//! Forwarding in a switch: by directed route, by the linear table and by the multicast table.

use mad_core::directed::{self, Hop, Station};
use mad_core::wire::{Lid, Mad};

use super::{Chip, Forwarding, Loss};
use crate::packet::Packet;

impl Chip {
    #[inline(always)]
    pub(super) fn switch_packet(&mut self, input: u8, packet: &mut Packet) -> Option<Forwarding> {
        let destination = packet.lrh().destination();
        let is_own = (destination == Lid::PERMISSIVE && packet.is_management())
            || self.port(0).owns(destination);
        if !is_own {
            return self.relay(input, packet);
        }
        if packet.is_management()
            && let Some(mut smp) = packet.mad_mut().and_then(Mad::directed_mut)
        {
            let (station, pointer) = (Station::switch(self.node.port_count()), smp.hop_pointer());
            match directed::arrive(&mut smp, station, input).ok()? {
                Hop::Out(output) => {
                    if [packet.lrh().source(), destination] != [Lid::PERMISSIVE; 2] {
                        packet.edit_lrh(|lrh| {
                            lrh.set_source(Lid::PERMISSIVE).set_destination(Lid::PERMISSIVE)
                        });
                    }
                    return Some(Forwarding::Out(output));
                }
                Hop::ToLid(next) if !self.port(0).owns(next) => {
                    let own = self.port(0).info.lid();
                    packet.edit_lrh(|lrh| lrh.set_source(own).set_destination(next));
                    return self.route(input, packet).map(Forwarding::Out);
                }
                // Port 0's dispatcher moves the pointer itself.
                _ => _ = smp.set_hop_pointer(pointer),
            }
        }
        Some(Forwarding::In)
    }

    #[inline(never)]
    fn relay(&mut self, input: u8, packet: &mut Packet) -> Option<Forwarding> {
        if !packet.enter_switch(self.node.node_guid(), input) {
            let output = self.next_hop(packet.lrh().destination()).unwrap_or(input);
            self.port_mut(output).counters.lose(Loss::TooOld, 1);
            return Some(Forwarding::Looped);
        }
        let output = self.route(input, packet)?;
        if output == input {
            self.port_mut(input).counters.lose(Loss::Reflected, 1);
        }
        (output != input).then_some(Forwarding::Out(output))
    }

    /// The external port that the linear table has for a LID.
    #[inline]
    pub(crate) fn next_hop(&self, destination: Lid) -> Option<u8> {
        let output = *self.linear_forwarding.get(usize::from(destination.get()))?;
        (destination <= self.switch?.linear_top() && output != 0 && self.has_port(output))
            .then_some(output)
    }

    /// The one port by which the packet's DLID leaves. A multicast is copied to the outbox instead.
    pub(super) fn route(&mut self, input: u8, packet: &Packet) -> Option<u8> {
        let destination = packet.lrh().destination();
        if destination.is_multicast() {
            for output in 1..=self.node.port_count() {
                if output != input && self.forwards_multicast(destination, output) {
                    self.enqueue(input, output, packet.clone());
                }
            }
            return None;
        }
        let output = self.next_hop(destination);
        if output.is_none() {
            self.port_mut(input).counters.lose(Loss::NoRoute, 1);
        }
        output
    }
}
