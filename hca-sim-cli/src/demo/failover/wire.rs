//! What the packets of a connection show, in words.

use std::collections::BTreeSet;

use hca_sim::Packet;
use hca_sim::topology::PortId;
use mad_core::wire::{AttributeId, Class, Qpn, connection};

pub(super) struct Observer {
    /// The QP to which the data goes.
    receiver: Qpn,
    /// The port by which data has last left, and the PSNs that have.
    port: Option<u8>,
    seen: BTreeSet<u32>,
    /// A packet is being sent again and again.
    stuck: Option<(u32, u32)>,
}

impl Observer {
    pub(super) fn new(receiver: Qpn) -> Self {
        Self { receiver, port: None, seen: BTreeSet::new(), stuck: None }
    }

    /// What to say of the packet's sender, if anything has changed.
    pub(super) fn describe(&mut self, from: PortId, packet: &Packet) -> Option<String> {
        let port = from.number();
        let Some(mad) = packet.mad() else { return self.describe_data(port, packet) };
        let name = mad.attribute_id().name(Class::CONNECTION_MANAGEMENT);
        let name = name.filter(|_| mad.class() == Class::CONNECTION_MANAGEMENT)?;
        let meaning = if let Some(req) = connection::Req::of(&mad) {
            let [first, spare] = [req.primary(), req.alternate()]
                .map(|path| format!("LID {} to {}", path.local_lid(), path.remote_lid()));
            let (qpn, psn) = (req.qpn(), req.starting_psn());
            format!("connect to my QP {qpn}, PSN {psn:#x}; path {first}, alternate {spare}")
        } else if let Some(rep) = connection::Rep::of(&mad) {
            format!("accepted, with my QP {}, PSN {:#x}", rep.qpn(), rep.starting_psn())
        } else if let Some(lap) = connection::Lap::of(&mad) {
            format!("load the alternate path LID {} to {}", lap.local_lid(), lap.remote_lid())
        } else if let Some(apr) = connection::Apr::of(&mad) {
            apr.status().to_string()
        } else {
            match mad.attribute_id() {
                AttributeId::CM_RTU => "ready to use",
                AttributeId::CM_DREQ => "disconnect",
                AttributeId::CM_DREP => "disconnected",
                _ => "unexpected",
            }
            .into()
        };
        Some(format!("sends {name} by port {port}: {meaning}"))
    }

    fn describe_data(&mut self, port: u8, packet: &Packet) -> Option<String> {
        let bth = Some(packet.bth()).filter(|bth| bth.destination_qp() == self.receiver)?;
        let (psn, is_new) = (bth.psn(), self.seen.insert(bth.psn()));
        let repeats = self.stuck.take_if(|_| is_new || self.port != Some(port));
        if self.port.replace(port).is_some_and(|before| before != port) {
            let why = match repeats {
                Some((_, count)) => format!("has had no ACK to {count} retries, and "),
                None => String::new(),
            };
            return Some(format!("{why}sends PSN {psn:#x} by port {port}, with the MigReq bit"));
        }
        if !is_new {
            let (first, count) = self.stuck.get_or_insert((psn, 0));
            *count += u32::from(*first == psn);
        }
        None
    }
}
