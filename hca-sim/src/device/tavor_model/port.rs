//! The ports, and the firmware's subnet and performance management agents.

use mad_core::driver::{Incoming, MadOutcome, PortEvent};
use mad_core::wire::{Bth, Capabilities, Deth, Guid, Lid, Lrh, Mad, Method, Mtu, Opcode, PKey};
use mad_core::{Address, Instant, Pma, Route, SmaResponder};

use super::breach::{Breach, Rule};
use super::bytes::{bit, bits, quad, word};
use super::command::{Answer, Command, Failure, status};
use super::eq::Event;
use super::{Bus, Card};
use crate::device::chip::{Arrival, Chip, GUID_TABLE_LEN, PKEY_TABLE_LEN};
use crate::packet::Packet;

const MAX_PORTS: u8 = 2;

/// Bits of the first word of INIT_IB's and SET_IB's mailboxes.
const CLEAR_QKEY_VIOLATIONS: u32 = 0;
const SET_PORT_GUID: u32 = 16;
const SET_NODE_GUID: u32 = 17;
const SET_SYSTEM_GUID: u32 = 18;
/// A bit of MAD_IFC's op modifier.
const SKIP_M_KEY: u32 = 0;

pub(super) struct Port {
    is_open: bool,
    sma: SmaResponder,
    /// What the firmware advertises, which the driver can add to but not take from.
    own_capabilities: Capabilities,
}

impl Port {
    pub(super) fn next_deadline(&self) -> Option<Instant> {
        self.sma.next_deadline().filter(|_| self.is_open)
    }
}

pub(super) fn offers_port(chip: &Chip, number: u8) -> bool {
    (1..=chip.node.port_count().min(MAX_PORTS)).contains(&number)
}

/// Holds every link down, and gives the ports that the card offers.
pub(super) fn power_on(chip: &mut Chip) -> Vec<Port> {
    let numbers = 1..=chip.node.port_count();
    for number in numbers.clone() {
        chip.set_powered(number, false);
        chip.port_mut(number)
            .info
            .set_mtu_capability(Mtu::BYTES_2048)
            .set_neighbor_mtu(Mtu::BYTES_2048);
    }
    let port = |number| Port {
        is_open: false,
        sma: SmaResponder::new(number),
        own_capabilities: chip.port(number).info.capabilities(),
    };
    numbers.take(MAX_PORTS.into()).map(port).collect()
}

impl Card {
    fn port_numbered(&self, number: u32) -> Result<u8, Breach> {
        let number = u8::try_from(number).ok().filter(|&number| offers_port(&self.chip, number));
        number.ok_or_else(|| Rule::BadParameter.broken("the card has no such port"))
    }

    fn port(&mut self, number: u8) -> &mut Port {
        &mut self.ports[usize::from(number) - 1]
    }

    fn set_open(&mut self, number: u8, is_open: bool) {
        if std::mem::replace(&mut self.port(number).is_open, is_open) != is_open {
            self.chip.set_powered(number, is_open);
        }
    }

    pub(super) fn reset_ports(&mut self) {
        for number in 1..=self.ports.len() as u8 {
            self.set_open(number, false);
            self.port(number).sma = SmaResponder::new(number);
            let capabilities = self.port(number).own_capabilities;
            self.chip.port_mut(number).info.set_capabilities(capabilities);
        }
    }

    pub(super) fn open_port(&mut self, bus: &mut dyn Bus, command: &Command) -> Answer {
        let number = self.port_numbered(command.modifier)?;
        let inbox: [u8; 0x28] = self.inbox(bus, command)?;
        let flags = word(&inbox, 0);
        let is_within_limits = (1..=Mtu::BYTES_2048.get().into()).contains(&bits(flags, 15, 12))
            && bits(word(&inbox, 4), 15, 0) <= GUID_TABLE_LEN.into()
            && bits(word(&inbox, 8), 15, 0) <= PKEY_TABLE_LEN.into();
        Rule::BadParameter.unless(is_within_limits, "the MTU or a table's size is out of range")?;
        let guid = |flag, at| bit(flags, flag).then(|| Guid::new(quad(&inbox, at)));
        if let Some(guid) = guid(SET_PORT_GUID, 0x10) {
            self.chip.port_mut(number).guid = guid;
        }
        if let Some(guid) = guid(SET_NODE_GUID, 0x18) {
            self.chip.node.set_node_guid(guid);
        }
        if let Some(guid) = guid(SET_SYSTEM_GUID, 0x20) {
            self.chip.node.set_system_image_guid(guid);
        }
        self.set_open(number, true);
        Ok(0)
    }

    pub(super) fn close_port(&mut self, _: &mut dyn Bus, command: &Command) -> Answer {
        self.set_open(self.port_numbered(command.modifier)?, false);
        Ok(0)
    }

    pub(super) fn configure_port(&mut self, bus: &mut dyn Bus, command: &Command) -> Answer {
        let number = self.port_numbered(command.modifier)?;
        let inbox: [u8; 0x10] = self.inbox(bus, command)?;
        if bit(word(&inbox, 0), CLEAR_QKEY_VIOLATIONS) {
            self.chip.port_mut(number).info.set_qkey_violations(0);
        }
        if bit(word(&inbox, 0), SET_SYSTEM_GUID) {
            self.chip.node.set_system_image_guid(Guid::new(quad(&inbox, 8)));
        }
        let wanted =
            Capabilities::from_bits_retain(word(&inbox, 4)) | self.port(number).own_capabilities;
        self.chip.modify_capabilities(
            number,
            wanted,
            Capabilities::from_bits_retain(!wanted.bits()),
        );
        Ok(0)
    }

    pub(super) fn process_mad(&mut self, bus: &mut dyn Bus, command: &Command) -> Answer {
        let number = self.port_numbered(bits(command.modifier, 7, 0))?;
        let mut request = Mad::default();
        self.memory.read(bus, command.input, request.as_bytes_mut())?;
        // Of the details that may follow the MAD, the agents need only the SLID, which is here too.
        let source = Address::smi(Lid::new((command.modifier >> 16) as u16));
        let mut reply = Mad::default();
        let outcome = match request.class().is_subnet_management() {
            true => {
                let skips_key = bit(command.op_modifier, SKIP_M_KEY);
                self.answer_smp(&Incoming::new(request, source, number), skips_key, &mut reply)
            }
            false => {
                let incoming = Incoming::new(request, source, number);
                Pma::respond(&mut self.chip, number, &incoming, &mut reply)
            }
        };
        match outcome {
            MadOutcome::Reply => {
                // The direction bit is the driver's to set; Linux takes it for an error here.
                let direction = request.raw_status() ^ request.status().get();
                reply.set_raw_status(reply.status().get() | direction);
                self.outbox(bus, command, reply.as_bytes())
            }
            MadOutcome::Consumed if request.method() == Method::TRAP_REPRESS => {
                self.outbox(bus, command, request.as_bytes())
            }
            _ => Err(Failure::Status(status::NO_REPLY)),
        }
    }

    fn answer_smp(&mut self, incoming: &Incoming, skips_key: bool, reply: &mut Mad) -> MadOutcome {
        let sma = &mut self.ports[usize::from(incoming.arrival_port()) - 1].sma;
        match skips_key {
            true => sma.respond_without_key(&mut self.chip, incoming, reply),
            false => sma.respond(self.now, &mut self.chip, incoming, reply),
        }
    }

    /// Passes on the ports' events and traps, and says whether there were any.
    pub(super) fn run_ports(&mut self, bus: &mut dyn Bus) -> bool {
        let mut was_busy = false;
        for number in 1..=self.ports.len() as u8 {
            let is_open = self.port(number).is_open;
            while let Some(event) = self.chip.port_mut(number).events.take() {
                // The driver learns of the others by watching the Sets that it passes on.
                if is_open && matches!(event, PortEvent::Down | PortEvent::Active) {
                    let is_active = event == PortEvent::Active;
                    was_busy |= self.raise(bus, Event::Port { number, is_active });
                }
            }
            while is_open
                && let Some((trap, _)) =
                    self.ports[usize::from(number) - 1].sma.next_trap(self.now, &mut self.chip)
            {
                let packet = trap_packet(&trap, self.chip.port(number).info.lid());
                let mut arrival = Arrival { end_port: number, physical_port: number, packet };
                self.with_engine(bus, |engine, env| engine.receive(env, &mut arrival));
                was_busy = true;
            }
        }
        was_busy
    }
}

/// The firmware cannot send. It gives a trap to QP0 from LID 0, for the driver to forward.
fn trap_packet(trap: &Mad, own_lid: Lid) -> Packet {
    let mut bth = Bth::default();
    bth.set_opcode(Opcode::UD_SEND_ONLY).set_pkey(PKey::DEFAULT);
    let deth = Deth::default();
    let parts = [deth.as_bytes(), trap.as_bytes()];
    let mut packet = Packet::assemble(Lid::UNASSIGNED, &Route::to(own_lid), bth, &parts);
    packet.edit_lrh(|lrh| lrh.set_virtual_lane(Lrh::MANAGEMENT_LANE));
    packet
}
