//! The ports, and the firmware's subnet and performance management agents.

use mad_core::driver::{Incoming, MadOutcome, PortEvent};
use mad_core::wire::{Bth, Capabilities, Deth, Guid, Lid, Lrh, Mad, Method, Mtu, Opcode, PKey};
use mad_core::{Address, Instant, Pma, Route, SmaResponder};

use super::board::Io;
use super::breach::{Breach, Rule};
use super::bytes::{bit, bits, quad, word};
use super::command::{Answer, Command, Failure, Status};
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

struct Port {
    is_open: bool,
    sma: SmaResponder,
    /// What the firmware advertises, which the driver can add to but not take from.
    own_capabilities: Capabilities,
}

pub(super) struct Ports(Vec<Port>);

pub(super) fn offers_port(chip: &Chip, number: u8) -> bool {
    (1..=chip.node.port_count().min(MAX_PORTS)).contains(&number)
}

fn port_numbered(chip: &Chip, number: u32) -> Result<u8, Breach> {
    let number = u8::try_from(number).ok().filter(|&number| offers_port(chip, number));
    number.ok_or_else(|| Rule::BadParameter.broken("the card has no such port"))
}

impl Ports {
    /// Holds every link down.
    pub(super) fn power_on(chip: &mut Chip) -> Self {
        let numbers = 1..=chip.node.port_count();
        // A copy of another card may have tables of other sizes.
        chip.node.set_partition_capacity(PKEY_TABLE_LEN);
        for number in numbers.clone() {
            chip.set_powered(number, false);
            chip.port_mut(number)
                .info
                .set_guid_capacity(GUID_TABLE_LEN)
                .set_mtu_capability(Mtu::BYTES_2048)
                .set_neighbor_mtu(Mtu::BYTES_2048);
        }
        let port = |number| Port {
            is_open: false,
            sma: SmaResponder::new(number),
            own_capabilities: chip.port(number).info.capabilities(),
        };
        Self(numbers.take(MAX_PORTS.into()).map(port).collect())
    }

    pub(super) fn count(&self) -> u8 {
        self.0.len() as u8
    }

    fn port(&mut self, number: u8) -> &mut Port {
        &mut self.0[usize::from(number) - 1]
    }

    fn set_open(&mut self, chip: &mut Chip, number: u8, is_open: bool) {
        match (std::mem::replace(&mut self.port(number).is_open, is_open), is_open) {
            (false, true) => chip.set_powered(number, true),
            // The link falls even if the port is opened again at once.
            (true, false) => chip.restart_link(number, false),
            _ => {}
        }
    }

    pub(super) fn reset(&mut self, chip: &mut Chip) {
        for number in 1..=self.count() {
            self.set_open(chip, number, false);
            self.port(number).sma = SmaResponder::new(number);
            chip.port_mut(number).info.set_capabilities(self.port(number).own_capabilities);
        }
    }

    pub(super) fn open(&mut self, io: &mut Io<'_>, command: &Command) -> Answer {
        let number = port_numbered(io.chip, command.modifier)?;
        let inbox: [u8; 0x28] = command.inbox(io)?;
        let flags = word(&inbox, 0);
        let is_within_limits = (1..=Mtu::BYTES_2048.get().into()).contains(&bits(flags, 15, 12))
            && bits(word(&inbox, 4), 15, 0) <= GUID_TABLE_LEN.into()
            && bits(word(&inbox, 8), 15, 0) <= PKEY_TABLE_LEN.into();
        Rule::BadParameter.unless(is_within_limits, "the MTU or a table's size is out of range")?;
        let guid = |flag, at| bit(flags, flag).then(|| Guid::new(quad(&inbox, at)));
        if let Some(guid) = guid(SET_PORT_GUID, 0x10) {
            io.chip.port_mut(number).guid = guid;
        }
        if let Some(guid) = guid(SET_NODE_GUID, 0x18) {
            io.chip.node.set_node_guid(guid);
        }
        if let Some(guid) = guid(SET_SYSTEM_GUID, 0x20) {
            io.chip.node.set_system_image_guid(guid);
        }
        self.set_open(io.chip, number, true);
        Ok(0)
    }

    pub(super) fn close(&mut self, io: &mut Io<'_>, command: &Command) -> Answer {
        let number = port_numbered(io.chip, command.modifier)?;
        self.set_open(io.chip, number, false);
        Ok(0)
    }

    pub(super) fn configure(&mut self, io: &mut Io<'_>, command: &Command) -> Answer {
        let number = port_numbered(io.chip, command.modifier)?;
        let inbox: [u8; 0x10] = command.inbox(io)?;
        if bit(word(&inbox, 0), CLEAR_QKEY_VIOLATIONS) {
            io.chip.port_mut(number).info.set_qkey_violations(0);
        }
        if bit(word(&inbox, 0), SET_SYSTEM_GUID) {
            io.chip.node.set_system_image_guid(Guid::new(quad(&inbox, 8)));
        }
        let wanted =
            Capabilities::from_bits_retain(word(&inbox, 4)) | self.port(number).own_capabilities;
        io.chip.modify_capabilities(number, wanted, Capabilities::from_bits_retain(!wanted.bits()));
        Ok(0)
    }

    pub(super) fn process_mad(&mut self, io: &mut Io<'_>, command: &Command) -> Answer {
        let number = port_numbered(io.chip, bits(command.modifier, 7, 0))?;
        let (mut request, mut reply) = (Mad::default(), Mad::default());
        io.memory.read(io.bus, command.input, request.as_bytes_mut())?;
        // Of the details that may follow the MAD, the agents need only the SLID, which is here too.
        let source = Address::smi(Lid::new((command.modifier >> 16) as u16));
        let (incoming, sma) = (&Incoming::new(request, source, number), &mut self.port(number).sma);
        let outcome = match (request.smp(), bit(command.op_modifier, SKIP_M_KEY)) {
            _ if io.chip.process_mad(number, incoming, &mut reply) == MadOutcome::Reply => {
                MadOutcome::Reply
            }
            (None, _) => Pma::respond(io.chip, number, incoming, &mut reply),
            (_, true) => sma.respond_without_key(io.chip, incoming, &mut reply),
            (_, false) => sma.respond(io.now, io.chip, incoming, &mut reply),
        };
        match outcome {
            MadOutcome::Reply => {
                // The direction bit is the driver's to set; Linux takes it for an error here.
                let direction = request.raw_status() ^ request.status().get();
                reply.set_raw_status(reply.status().get() | direction);
                command.outbox(io, reply.as_bytes())
            }
            MadOutcome::Consumed if request.method() == Method::TRAP_REPRESS => {
                command.outbox(io, request.as_bytes())
            }
            _ => Err(Failure::Status(Status::NO_REPLY)),
        }
    }

    /// Whether an open port has become Active or gone Down. The driver learns of other changes by
    /// watching the Sets that it passes on.
    pub(super) fn take_state_change(&mut self, chip: &mut Chip, number: u8) -> Option<bool> {
        let is_open = self.port(number).is_open;
        std::iter::from_fn(|| chip.port_mut(number).events.take())
            .find(|event| is_open && matches!(event, PortEvent::Down | PortEvent::Active))
            .map(|event| event == PortEvent::Active)
    }

    pub(super) fn next_trap(&mut self, io: &mut Io<'_>, number: u8) -> Option<Mad> {
        let port = Some(self.port(number)).filter(|port| port.is_open)?;
        port.sma.next_trap(io.now, io.chip).map(|(trap, _)| trap)
    }

    pub(super) fn deadlines(&self) -> impl Iterator<Item = Instant> {
        self.0.iter().filter(|port| port.is_open).filter_map(|port| port.sma.next_deadline())
    }
}

/// The firmware cannot send. It gives a trap to QP0 from LID 0, for the driver to forward.
pub(super) fn trap_arrival(chip: &Chip, port: u8, trap: &Mad) -> Arrival {
    let own_lid = chip.port(port).info.lid();
    let mut bth = Bth::default();
    bth.set_opcode(Opcode::UD_SEND_ONLY).set_pkey(PKey::DEFAULT);
    let deth = Deth::default();
    let parts = [deth.as_bytes(), trap.as_bytes()];
    let mut packet = Packet::assemble(Lid::UNASSIGNED, &Route::to(own_lid), bth, &parts);
    packet.edit_lrh(|lrh| lrh.set_virtual_lane(Lrh::MANAGEMENT_LANE));
    Arrival { end_port: port, physical_port: port, packet }
}
