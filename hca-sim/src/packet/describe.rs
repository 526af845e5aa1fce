//! A packet as one line of text.

use std::fmt;

use mad_core::wire::{Class, Mad, Status};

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
    match mad.status() {
        Status::OK => Ok(()),
        status => write!(f, " status: {status}"),
    }
}
