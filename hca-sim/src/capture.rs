//! Writes packets in the form that tshark and Wireshark read: classic pcap, holding ERF records.

use std::io::{self, Write};

use mad_core::Instant;
use pcap_file::pcap::{PcapHeader, PcapPacket, PcapWriter};
use pcap_file::{DataLink, Endianness};

use crate::packet::Packet;

const ERF_HEADER_LEN: usize = 16;
const ERF_INFINIBAND: u8 = 21;
const ERF_VARYING_LENGTH: u8 = 1 << 2;

/// A capture under way. The first error ends it, and is kept for [`Capture::finish`].
pub(crate) struct Capture(io::Result<PcapWriter<Box<dyn Write>>>);

impl Capture {
    pub(crate) fn start(output: Box<dyn Write>) -> Self {
        // tshark refuses the link type of raw InfiniBand.
        let header = PcapHeader {
            datalink: DataLink::ERF,
            endianness: Endianness::Little,
            ..Default::default()
        };
        Self(PcapWriter::with_header(output, header).map_err(io_error))
    }

    pub(crate) fn record(&mut self, time: Instant, packet: &Packet) {
        let Ok(writer) = &mut self.0 else { return };
        let record = erf_record(time, packet.as_bytes());
        let written = PcapPacket::new(time.since(Instant::ZERO), record.len() as u32, record)
            .map_err(io_error)
            .and_then(|packet| writer.write_packet(&packet).map_err(io_error));
        if let Err(error) = written {
            self.0 = Err(error);
        }
    }

    pub(crate) fn finish(self) -> io::Result<()> {
        self.0?.into_inner().flush()
    }
}

/// The operating system's own error if that is the cause, as the wrapper's text hides it.
fn io_error(error: impl std::error::Error) -> io::Error {
    match error.source().and_then(|source| source.downcast_ref::<io::Error>()) {
        Some(cause) => io::Error::new(cause.kind(), cause.to_string()),
        None => io::Error::other(error.to_string()),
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
