//! A packet as one line of text.

use std::fmt;

use mad_core::wire::{Class, Mad, RmppType, Status};

use super::Packet;

impl fmt::Display for Packet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (lrh, bth) = (self.lrh(), self.bth());
        let mad = self.mad();
        match mad.as_ref().and_then(Mad::directed) {
            Some(smp) => write!(f, "path {}", smp.path())?,
            None => write!(f, "lid {} -> {}", lrh.source(), lrh.destination())?,
        }
        match mad {
            Some(mad) => describe_mad(&mad, f),
            None => write!(
                f,
                " opcode {:#04x} qp {} psn {} ({} bytes)",
                bth.opcode().get(),
                bth.destination_qp(),
                bth.psn(),
                self.body().len()
            ),
        }
    }
}

fn describe_mad(mad: &Mad, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    let class =
        if mad.class().is_subnet_management() { Class::SUBNET_LID_ROUTED } else { mad.class() };
    write!(f, " {class} {}", mad.method())?;
    match mad.attribute_id().name(class) {
        Some(name) => write!(f, "({name})")?,
        None => write!(f, "({})", mad.attribute_id())?,
    }
    write!(f, " modifier {:#x} tid {:#018x}", mad.modifier(), mad.tid())?;
    if let Some(rmpp) = mad.rmpp().filter(|rmpp| rmpp.is_active()) {
        let (kind, segment) = (rmpp.packet_type(), rmpp.segment());
        match kind {
            RmppType::DATA if rmpp.is_last() => write!(f, " RMPP {kind} {segment} (last)"),
            RmppType::DATA => write!(f, " RMPP {kind} {segment}"),
            RmppType::ACK => write!(f, " RMPP {kind} {segment} window {}", rmpp.length_or_window()),
            _ => write!(f, " RMPP {kind} ({})", rmpp.status()),
        }?;
    }
    match mad.status() {
        Status::OK => Ok(()),
        status => write!(f, " status: {status}"),
    }
}

#[cfg(test)]
mod tests {
    use mad_core::wire::{AttributeId, Method, RmppStatus};

    use super::*;

    struct Line(Mad);

    impl fmt::Display for Line {
        fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            describe_mad(&self.0, f)
        }
    }

    #[test]
    fn the_packets_of_a_transfer_can_be_told_apart() {
        let line = |kind, is_last| {
            let mut mad = Mad::new(Class::new(0x30), 1, Method::GET, AttributeId::new(0x10));
            let mut rmpp = mad.rmpp_mut().unwrap();
            rmpp.set_active(true).set_packet_type(kind).set_last(is_last).set_segment(3);
            rmpp.set_length_or_window(67).set_status(RmppStatus::TOO_MANY_RETRIES);
            let line = Line(mad).to_string();
            line.split_once(" RMPP ").unwrap().1.to_owned()
        };
        assert_eq!(line(RmppType::DATA, false), "DATA 3");
        assert_eq!(line(RmppType::DATA, true), "DATA 3 (last)");
        assert_eq!(line(RmppType::ACK, false), "ACK 3 window 67");
        assert_eq!(line(RmppType::ABORT, false), "ABORT (too many retries)");
    }
}
