//! The command register (HCR), and which command does what.

use super::breach::{Breach, Rule};
use super::bytes::{bit, bits};
use super::eq::Event;
use super::fault::Health;
use super::memory::HIDDEN_DDR_BASE;
use super::pci::Bar;
use super::qp::Transition;
use super::{Bus, Card, Ddr, query};

pub(super) const MAILBOX_LEN: usize = 4096;

const OUTPUT: usize = 3;
const TOKEN: usize = 5;
const CONTROL: usize = 6;
const GO: u32 = 23;
const EVENT: u32 = 22;

#[derive(Default)]
pub(super) struct CommandRegister(pub(super) [u32; 7]);

/// How far the driver has brought the firmware.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    Disabled,
    Enabled,
    Initialised,
}

pub(super) struct Command {
    pub(super) input: u64,
    pub(super) modifier: u32,
    output: u64,
    pub(super) op_modifier: u32,
    opcode: u32,
}

/// The immediate output, or why there is none.
pub(super) type Answer = Result<u64, Failure>;

pub(super) enum Failure {
    Breach(Breach),
    /// A status that a correct driver can get.
    Status(u8),
}

impl From<Breach> for Failure {
    fn from(breach: Breach) -> Self {
        Self::Breach(breach)
    }
}

pub(super) mod status {
    pub(super) const OK: u8 = 0x00;
    pub(super) const INTERNAL_ERROR: u8 = 0x01;
    pub(super) const BAD_OPCODE: u8 = 0x02;
    pub(super) const BAD_PARAMETER: u8 = 0x03;
    pub(super) const BAD_SYSTEM_STATE: u8 = 0x04;
    pub(super) const BAD_RESOURCE: u8 = 0x05;
    pub(super) const BAD_RESOURCE_STATE: u8 = 0x09;
    pub(super) const BAD_INDEX: u8 = 0x0a;
    pub(in crate::device::tavor_model) const BAD_QP_STATE: u8 = 0x10;
    pub(in crate::device::tavor_model) const NO_REPLY: u8 = 0x30;
    pub(in crate::device::tavor_model) const TOO_SMALL: u8 = 0x40;
}

fn status_for(rule: Rule) -> u8 {
    match rule {
        Rule::DmaOutsideMemory | Rule::BusMasterDisabled => status::INTERNAL_ERROR,
        Rule::UnknownCommand => status::BAD_OPCODE,
        Rule::CommandOutOfOrder => status::BAD_SYSTEM_STATE,
        Rule::ReservedNumber => status::BAD_RESOURCE,
        Rule::NumberInUse | Rule::UnknownObject | Rule::SrqInUse => status::BAD_RESOURCE_STATE,
        Rule::NumberOutOfRange => status::BAD_INDEX,
        Rule::WrongQpState => status::BAD_QP_STATE,
        _ => status::BAD_PARAMETER,
    }
}

type Handler = fn(&mut Card, &mut dyn Bus, &Command) -> Answer;

/// A command's name, the stages in which it may be given, and what it does.
fn look_up(opcode: u32) -> Option<(&'static str, &'static [Stage], Handler)> {
    use Stage::{Disabled, Enabled, Initialised};
    const ALWAYS: &[Stage] = &[Disabled, Enabled, Initialised];
    const ENABLED: &[Stage] = &[Enabled, Initialised];
    const OPEN: &[Stage] = &[Initialised];
    macro_rules! modify {
        ($transition:ident) => {
            |card, bus, command| card.modify_qp(bus, command, Transition::$transition)
        };
    }
    Some(match opcode {
        0x01 => ("SYS_EN", &[Disabled], Card::enable_system),
        0x02 => ("SYS_DIS", ALWAYS, |card, _, _| card.fall_back_to(Disabled)),
        0x03 => ("QUERY_DEV_LIM", ENABLED, query::limits),
        0x04 => ("QUERY_FW", ENABLED, query::firmware),
        0x05 => ("QUERY_DDR", ENABLED, query::ddr),
        0x06 => ("QUERY_ADAPTER", ENABLED, query::adapter),
        0x07 => ("INIT_HCA", &[Enabled], Card::initialise_hca),
        0x08 => ("CLOSE_HCA", OPEN, |card, _, _| card.fall_back_to(Enabled)),
        0x09 => ("INIT_IB", OPEN, Card::open_port),
        0x0a => ("CLOSE_IB", OPEN, Card::close_port),
        0x0c => ("SET_IB", OPEN, Card::configure_port),
        0x0d => ("SW2HW_MPT", OPEN, Card::create_region),
        0x0e => ("QUERY_MPT", OPEN, Card::query_region),
        0x0f => ("HW2SW_MPT", OPEN, Card::destroy_region),
        0x11 => ("WRITE_MTT", OPEN, Card::write_mtt),
        0x12 => ("MAP_EQ", OPEN, Card::map_events),
        0x13 => ("SW2HW_EQ", OPEN, Card::create_eq),
        0x14 => ("HW2SW_EQ", OPEN, Card::destroy_eq),
        0x15 => ("QUERY_EQ", OPEN, Card::query_eq),
        0x16 => ("SW2HW_CQ", OPEN, Card::create_cq),
        0x17 => ("HW2SW_CQ", OPEN, Card::destroy_cq),
        0x18 => ("QUERY_CQ", OPEN, Card::query_cq),
        0x19 => ("RST2INIT", OPEN, Card::create_qp),
        0x1a => ("INIT2RTR", OPEN, modify!(InitToRtr)),
        0x1b => ("RTR2RTS", OPEN, modify!(RtrToRts)),
        0x1c => ("RTS2RTS", OPEN, modify!(RtsToRts)),
        0x1d => ("SQERR2RTS", OPEN, modify!(SqeToRts)),
        0x1e => ("2ERR", OPEN, Card::flush_qp),
        0x1f => ("RTS2SQD", OPEN, modify!(RtsToSqd)),
        0x20 => ("SQD2RTS", OPEN, modify!(SqdToRts)),
        0x21 => ("ERR2RST", OPEN, Card::reset_qp),
        0x22 => ("QUERY_QP", OPEN, Card::query_qp),
        0x23 => ("CONF_SPECIAL_QP", OPEN, Card::place_special_qps),
        0x24 => ("MAD_IFC", OPEN, Card::process_mad),
        0x25 => ("READ_MGM", OPEN, Card::read_group),
        0x26 => ("WRITE_MGM", OPEN, Card::write_group),
        0x27 => ("MGID_HASH", OPEN, Card::hash_group),
        0x2c => ("RESIZE_CQ", OPEN, Card::resize_cq),
        0x2d => ("INIT2INIT", OPEN, modify!(InitToInit)),
        // No translation is cached, so there is nothing to bring up to date.
        0x2f => ("SYNC_TPT", OPEN, |_, _, _| Ok(0)),
        0x31 => ("NOP", ALWAYS, |_, _, _| Ok(0)),
        0x35 => ("SW2HW_SRQ", OPEN, Card::create_srq),
        0x36 => ("HW2SW_SRQ", OPEN, Card::destroy_srq),
        0x37 => ("QUERY_SRQ", OPEN, Card::query_srq),
        0x38 => ("SQD2SQD", OPEN, modify!(SqdToSqd)),
        0x40 => ("ARM_SRQ", OPEN, Card::arm_srq),
        _ => return None,
    })
}

impl Card {
    pub(super) fn write_command_word(&mut self, bus: &mut dyn Bus, index: usize, value: u32) {
        let words = &mut self.command_register.0;
        if bit(words[CONTROL], GO) {
            let particulars = format!("wrote word {index} while the go bit was set");
            return self.breaches.record(Rule::CommandWhileBusy.broken(particulars));
        }
        words[index] = value;
        if index == CONTROL && bit(value, GO) {
            self.counts.commands += 1;
            self.start_command(bus);
        }
    }

    fn start_command(&mut self, bus: &mut dyn Bus) {
        let injected = self.planned.take_failure(self.counts.commands);
        if self.planned.take_hang(self.counts.commands) || self.health != Health::Sound {
            return;
        }
        let words = self.command_register.0;
        let pair = |at: usize| u64::from(words[at]) << 32 | u64::from(words[at + 1]);
        let control = words[CONTROL];
        let command = Command {
            input: pair(0),
            modifier: words[2],
            output: pair(OUTPUT),
            op_modifier: bits(control, 15, 12),
            opcode: bits(control, 11, 0),
        };
        let answer = match injected {
            Some(status) => Err(Failure::Status(status)),
            None => self.execute(bus, &command),
        };
        self.deliver_reports(bus);
        let (status, output) = match answer {
            Ok(output) => (status::OK, output),
            Err(Failure::Status(status)) => (status, 0),
            Err(Failure::Breach(breach)) => {
                let status = status_for(breach.rule);
                self.breaches.record(breach);
                (status, 0)
            }
        };

        let words = &mut self.command_register.0;
        (words[OUTPUT], words[OUTPUT + 1]) = ((output >> 32) as u32, output as u32);
        words[CONTROL] = u32::from(status) << 24 | bits(control, GO - 1, 0);
        let token = (words[TOKEN] >> 16) as u16;
        if bit(control, EVENT) && !self.raise(bus, Event::Command { token, status, output }) {
            let particulars = format!("no EQ takes the end of command {:#x}", command.opcode);
            self.breaches.record(Rule::CommandEventUnmapped.broken(particulars));
        }
    }

    fn execute(&mut self, bus: &mut dyn Bus, command: &Command) -> Answer {
        let (name, stages, handler) = look_up(command.opcode)
            .ok_or_else(|| Rule::UnknownCommand.broken(format!("opcode {:#x}", command.opcode)))?;
        let answer = match stages.contains(&self.stage) {
            true => handler(self, bus, command),
            false => Err(Failure::Breach(Rule::CommandOutOfOrder.broken(match self.stage {
                Stage::Disabled => "before SYS_EN",
                Stage::Enabled => "between SYS_EN and INIT_HCA",
                Stage::Initialised => "after INIT_HCA",
            }))),
        };
        answer.map_err(|failure| match failure {
            Failure::Breach(breach) => {
                breach.during(format_args!("{name} {:#x}", command.modifier)).into()
            }
            status => status,
        })
    }

    fn enable_system(&mut self, _: &mut dyn Bus, _: &Command) -> Answer {
        let base = match self.config.ddr {
            Ddr::Visible => self.config.address_of(Bar::Ddr),
            Ddr::Hidden => HIDDEN_DDR_BASE,
        };
        Rule::CommandOutOfOrder.unless(base != 0, "BAR4 has no address")?;
        (self.memory.ddr_base, self.stage) = (base, Stage::Enabled);
        Ok(0)
    }

    fn fall_back_to(&mut self, stage: Stage) -> Answer {
        self.close_hca();
        self.stage = stage;
        Ok(0)
    }

    pub(super) fn inbox<const LEN: usize>(
        &self,
        bus: &mut dyn Bus,
        command: &Command,
    ) -> Result<[u8; LEN], Breach> {
        let mut inbox = [0; LEN];
        self.memory.read(bus, command.input, &mut inbox)?;
        Ok(inbox)
    }

    pub(super) fn outbox(&mut self, bus: &mut dyn Bus, command: &Command, bytes: &[u8]) -> Answer {
        self.memory.write(bus, command.output, bytes)?;
        Ok(command.output)
    }

    /// A command that takes a context away hands it back, unless its op modifier declines that.
    pub(super) fn optional_outbox(
        &mut self,
        bus: &mut dyn Bus,
        command: &Command,
        bytes: &[u8],
    ) -> Answer {
        if bit(command.op_modifier, 0) { Ok(0) } else { self.outbox(bus, command, bytes) }
    }
}
