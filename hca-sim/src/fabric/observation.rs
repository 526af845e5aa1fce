//! Watching a fabric: captures, packet observers and statistics.

use std::collections::BTreeMap;
use std::io::{self, Write};

use mad_core::{Counter, Instant};

use super::Fabric;
use crate::capture::Capture;
use crate::packet::Packet;
use crate::topology::PortId;

pub(super) type Observer = Box<dyn FnMut(Instant, PortId, &Packet)>;

impl Fabric {
    /// Writes every packet from now on, once, as it leaves its source, in a pcap form that tshark
    /// and Wireshark read. A packet that a fault strikes on its way is recorded as it was sent.
    ///
    /// Give it a buffered writer, and call [`finish_capture`](Self::finish_capture).
    pub fn capture(&mut self, output: impl Write + 'static) {
        self.capture = Some(Capture::of_infiniband(Box::new(output)));
    }

    /// Flushes the capture, if there is one, so that a reader who follows it has every packet. An
    /// error ends the capture, and [`finish_capture`](Self::finish_capture) returns it.
    pub fn flush_capture(&mut self) {
        self.capture.iter_mut().for_each(Capture::flush);
    }

    /// Ends the capture, if there is one, and flushes it.
    ///
    /// # Errors
    ///
    /// The first error that writing met.
    pub fn finish_capture(&mut self) -> io::Result<()> {
        self.capture.take().map_or(Ok(()), Capture::finish)
    }

    /// Shows `observer` what a capture would record: the time, the port by which each packet left
    /// its source, and the packet.
    pub fn on_packet(&mut self, observer: impl FnMut(Instant, PortId, &Packet) + 'static) {
        self.observers.push(Box::new(observer));
    }

    /// The sum of one counter over every port's MAD layer.
    pub fn total(&self, counter: Counter) -> u64 {
        self.nodes.iter().filter_map(|node| Some(node.running()?.layer.total(counter))).sum()
    }

    /// Every [`total`](Self::total) by its [name](Counter::name), and `packets_sent`,
    /// `packets_dropped` (by [`Fault::Drop`](crate::Fault::Drop)), `packets_looped` and
    /// `faults_struck`. Later releases may add keys.
    pub fn statistics(&self) -> BTreeMap<&'static str, u64> {
        let own = [
            ("packets_sent", self.packets_sent),
            ("packets_dropped", self.packets_dropped),
            ("packets_looped", self.loops.packets),
            ("faults_struck", self.nodes.iter().map(|node| node.chip().faults.struck).sum()),
        ];
        Counter::ALL
            .iter()
            .map(|&counter| (counter.name(), self.total(counter)))
            .chain(own)
            .collect()
    }
}
