//! Writes packets in the form that tshark and Wireshark read: classic pcap.

use std::cell::RefCell;
use std::io::{self, Write};
use std::rc::Rc;

use mad_core::Instant;
use pcap_file::pcap::{PcapHeader, PcapPacket, PcapWriter};
use pcap_file::{DataLink, Endianness};

use crate::packet::Packet;

const ERF_HEADER_LEN: usize = 16;
const ERF_INFINIBAND: u8 = 21;
const ERF_VARYING_LENGTH: u8 = 1 << 2;

/// A capture under way. The first error ends it, and is kept for [`Capture::finish`].
pub(crate) struct Capture {
    encoder: PcapWriter<Encoded>,
    encoded: Encoded,
    output: io::Result<Box<dyn Write>>,
}

/// Gathers the fields of a record. The output gets it in one write, so a buffer never splits it.
#[derive(Clone, Default)]
struct Encoded(Rc<RefCell<Vec<u8>>>);

impl Write for Encoded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.borrow_mut().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Capture {
    pub(crate) fn start(mut output: Box<dyn Write>, datalink: DataLink) -> Self {
        let header = PcapHeader { datalink, endianness: Endianness::Little, ..Default::default() };
        let encoded = Encoded::default();
        let encoder = PcapWriter::with_header(encoded.clone(), header).expect("a Vec takes all");
        let output = output.write_all(&encoded.0.take()).map(|()| output);
        Self { encoder, encoded, output }
    }

    /// It holds ERF records, as tshark refuses the link type of raw InfiniBand.
    pub(crate) fn of_infiniband(output: Box<dyn Write>) -> Self {
        Self::start(output, DataLink::ERF)
    }

    pub(crate) fn record(&mut self, time: Instant, packet: &Packet) {
        self.write(time, erf_record(time, packet.as_bytes()));
    }

    pub(crate) fn write(&mut self, time: Instant, record: Vec<u8>) {
        let Ok(output) = &mut self.output else { return };
        self.encoded.0.borrow_mut().clear();
        let written = PcapPacket::new(time.since(Instant::ZERO), record.len() as u32, record)
            .map_err(io::Error::other)
            .and_then(|packet| self.encoder.write_packet(&packet).map_err(io::Error::other))
            .and_then(|_| output.write_all(&self.encoded.0.borrow()));
        if let Err(error) = written {
            self.output = Err(error);
        }
    }

    pub(crate) fn flush(&mut self) {
        if let Ok(Err(error)) = self.output.as_mut().map(Write::flush) {
            self.output = Err(error);
        }
    }

    pub(crate) fn finish(self) -> io::Result<()> {
        self.output?.flush()
    }
}

fn erf_record(time: Instant, packet: &[u8]) -> Vec<u8> {
    let time = time.since(Instant::ZERO);
    let binary_fraction = (u64::from(time.subsec_nanos()) << 32) / 1_000_000_000;
    let len = ERF_HEADER_LEN + packet.len();
    let mut record = Vec::with_capacity(len);
    record.extend((time.as_secs() << 32 | binary_fraction).to_le_bytes());
    record.extend([ERF_INFINIBAND, ERF_VARYING_LENGTH]);
    let records_lost = 0;
    for field in [len, records_lost, packet.len()] {
        record.extend((field as u16).to_be_bytes());
    }
    record.extend(packet);
    record
}
