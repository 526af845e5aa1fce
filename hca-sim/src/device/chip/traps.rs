//! The errors that a node reports to its subnet manager.

use mad_core::driver::{Management, PortCounter};
use mad_core::wire::{Notice, TrapNumber};

use super::{Chip, Direction, Loss};
use crate::packet::Packet;

const URGENT: u8 = 1;
const SECURITY: u8 = 2;
const LINK_INTEGRITY: TrapNumber = TrapNumber::new(129);
const BUFFER_OVERRUN: TrapNumber = TrapNumber::new(130);
const FLOW_CONTROL_WATCHDOG: TrapNumber = TrapNumber::new(131);
const SWITCH_BAD_PKEY: TrapNumber = TrapNumber::new(259);

fn notice(severity: u8, number: TrapNumber, parts: &[&[u8]]) -> Notice {
    let mut notice =
        *Notice::default().set_generic(true).set_severity(severity).set_trap_number(number);
    let details = parts.concat();
    notice.details_mut()[..details.len()].copy_from_slice(&details);
    notice
}

/// How the traps 257 to 259 name a packet: its two LIDs, the key, and its SL, QPs and GIDs.
fn offender(packet: &Packet, key: &[u8]) -> Vec<u8> {
    let lrh = packet.lrh();
    let lids = [lrh.source(), lrh.destination()].map(|lid| lid.get().to_be_bytes());
    let source = packet.deth().map_or(0, |deth| deth.source_qp().get());
    let qps = [u32::from(lrh.service_level()) << 28 | source, packet.bth().destination_qp().get()];
    let gids = packet.grh().map(|grh| [grh.source().octets(), grh.destination().octets()]);
    let (qps, gids) = (qps.map(u32::to_be_bytes), gids.unwrap_or_default());
    [lids.as_flattened(), key, qps.as_flattened(), gids.as_flattened()].concat()
}

impl Chip {
    /// Counts packets that were lost as they arrived, and sends a trap if that passes a threshold.
    #[cold]
    pub(crate) fn lose_arrivals(&mut self, number: u8, loss: Loss, packets: u64) {
        let port = self.port_mut(number);
        port.counters.lose(loss, packets);
        // Physical errors must exceed their threshold, and overruns only reach theirs.
        let (trap, limit, counters): (_, _, &[_]) = match loss {
            Loss::Damaged => (
                LINK_INTEGRITY,
                port.info.physical_error_threshold() + 1,
                &[PortCounter::LocalLinkIntegrityErrors, PortCounter::LinkErrorRecoveries],
            ),
            Loss::Overrun => (
                BUFFER_OVERRUN,
                port.info.overrun_error_threshold().max(1),
                &[PortCounter::ExcessiveBufferOverruns],
            ),
            Loss::FlowControl(_) => (FLOW_CONTROL_WATCHDOG, 1, &[]),
            _ => return,
        };
        let times @ 1.. = port.counters.reach(loss, packets, limit) else { return };
        counters.iter().for_each(|&counter| port.count(counter, times));
        let own = self.end_port(number);
        let lid = self.port(own).info.lid().get().to_be_bytes();
        self.queue_notice(own, &notice(URGENT, trap, &[&[0; 2], &lid, &[number]]));
    }

    /// An end port has refused a packet for its P_Key.
    #[cold]
    pub(crate) fn refuse_pkey(&mut self, port: u8, packet: &Packet) {
        let info = &mut self.port_mut(port).info;
        info.set_pkey_violations(info.pkey_violations().saturating_add(1));
        self.report_key(port, TrapNumber::BAD_PKEY, packet, packet.bth().pkey().get().into());
    }

    /// An end port has refused a datagram for its Q_Key.
    #[cold]
    pub(crate) fn refuse_qkey(&mut self, port: u8, packet: &Packet) {
        let info = &mut self.port_mut(port).info;
        info.set_qkey_violations(info.qkey_violations().saturating_add(1));
        let key = packet.deth().map_or(0, |deth| deth.qkey().get());
        self.report_key(port, TrapNumber::BAD_QKEY, packet, key);
    }

    fn report_key(&mut self, port: u8, number: TrapNumber, packet: &Packet, key: u32) {
        let offender = offender(packet, &key.to_be_bytes());
        self.queue_notice(port, &notice(SECURITY, number, &[&[0; 2], &offender]));
    }

    /// A switch's external port has refused a packet for its P_Key.
    #[cold]
    pub(super) fn refuse_partition(&mut self, port: u8, direction: Direction, packet: &Packet) {
        let counter = match direction {
            Direction::Transmit => PortCounter::TransmitConstraintErrors,
            Direction::Receive => PortCounter::ReceiveConstraintErrors,
        };
        self.port_mut(port).count(counter, 1);
        // DataValid has a bit for each of the LIDs, the key, the SL, the QPs and the GIDs.
        let valid = 0x2f | packet.deth().map_or(0, |_| 0x10) | packet.grh().map_or(0, |_| 0xc0);
        let offender = offender(packet, &packet.bth().pkey().get().to_be_bytes());
        let lid = self.port(0).info.lid().get().to_be_bytes();
        let details: [&[u8]; 4] = [&[0, valid], &offender, &lid, &[port]];
        self.queue_notice(0, &notice(SECURITY, SWITCH_BAD_PKEY, &details));
    }
}
