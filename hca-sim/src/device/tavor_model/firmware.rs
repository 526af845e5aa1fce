//! The firmware: how far the driver has brought it, and which part carries out each command.

use mad_core::Instant;

use super::board::Io;
use super::breach::Rule;
use super::command::{Answer, Command, Failure};
use super::eq::Event;
use super::hca::Hca;
use super::memory::HIDDEN_DDR_BASE;
use super::pci::{Bar, Ddr};
use super::port::{self, Ports};
use super::qp::Transition;
use super::region::{self, Regions};
use super::{profile, query};
use crate::device::chip::Chip;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Disabled,
    Enabled,
    Initialised,
}

type Handler = fn(&mut Firmware, &mut Io<'_>, &Command) -> Answer;

/// A command's name, the stages in which it may be given, and what it does.
#[rustfmt::skip]
fn look_up(opcode: u32) -> Option<(&'static str, &'static [Stage], Handler)> {
    use {Stage::*, Transition::*};
    const ALWAYS: &[Stage] = &[Disabled, Enabled, Initialised];
    const ENABLED: &[Stage] = &[Enabled, Initialised];
    const OPEN: &[Stage] = &[Initialised];
    Some(match opcode {
        0x01 => ("SYS_EN", &[Disabled], Firmware::enable),
        0x02 => ("SYS_DIS", ALWAYS, |f, io, _| f.close_hca(io, Disabled)),
        0x03 => ("QUERY_DEV_LIM", ENABLED, |f, io, c| c.outbox(io, &query::limits(f.ports.count()))),
        0x04 => ("QUERY_FW", ENABLED, |_, io, c| c.outbox(io, &query::firmware(io.memory.ddr_base))),
        0x05 => ("QUERY_DDR", ENABLED, |_, io, c| c.outbox(io, &query::ddr(io.memory.ddr_base, io.config.ddr))),
        0x06 => ("QUERY_ADAPTER", ENABLED, |_, io, c| c.outbox(io, &query::adapter())),
        0x07 => ("INIT_HCA", &[Enabled], Firmware::initialise_hca),
        0x08 => ("CLOSE_HCA", OPEN, |f, io, _| f.close_hca(io, Enabled)),
        0x09 => ("INIT_IB", OPEN, |f, io, c| f.ports.open(io, c)),
        0x0a => ("CLOSE_IB", OPEN, |f, io, c| f.ports.close(io, c)),
        0x0c => ("SET_IB", OPEN, |f, io, c| f.ports.configure(io, c)),
        0x0d => ("SW2HW_MPT", OPEN, |_, io, c| {
            let entry = c.inbox(io)?;
            Ok(io.regions.create(io.memory, c.modifier, entry).map(|()| 0)?)
        }),
        0x0e => ("QUERY_MPT", OPEN, |_, io, c| c.outbox(io, &io.regions.query(c.modifier)?)),
        0x0f => ("HW2SW_MPT", OPEN, |_, io, c| {
            let entry = io.regions.destroy(c.modifier)?;
            c.optional_outbox(io, &entry)
        }),
        0x11 => ("WRITE_MTT", OPEN, |_, io, c| {
            Ok(region::write_mtt(io.bus, io.memory, c.input, c.modifier as usize).map(|()| 0)?)
        }),
        0x12 => ("MAP_EQ", OPEN, |f, _, c| f.hca.eqs.map_events(c)),
        0x13 => ("SW2HW_EQ", OPEN, |f, io, c| f.hca.eqs.create(io, c)),
        0x14 => ("HW2SW_EQ", OPEN, |f, io, c| f.hca.eqs.destroy(io, c)),
        0x15 => ("QUERY_EQ", OPEN, |f, io, c| c.outbox(io, &f.hca.eqs.query(c.modifier)?)),
        0x16 => ("SW2HW_CQ", OPEN, |f, io, c| f.hca.cqs.create(io, c)),
        0x17 => ("HW2SW_CQ", OPEN, |f, io, c| f.hca.cqs.destroy(io, c, &f.hca.qps.users_of(c.modifier))),
        0x18 => ("QUERY_CQ", OPEN, |f, io, c| c.outbox(io, &f.hca.cqs.query(c.modifier)?)),
        0x19 => ("RST2INIT", OPEN, |f, io, c| f.hca.create_qp(io, c)),
        0x1a => ("INIT2RTR", OPEN, |f, io, c| f.hca.modify_qp(io, c, InitToRtr)),
        0x1b => ("RTR2RTS", OPEN, |f, io, c| f.hca.modify_qp(io, c, RtrToRts)),
        0x1c => ("RTS2RTS", OPEN, |f, io, c| f.hca.modify_qp(io, c, RtsToRts)),
        0x1d => ("SQERR2RTS", OPEN, |f, io, c| f.hca.modify_qp(io, c, SqeToRts)),
        0x1e => ("2ERR", OPEN, |f, io, c| f.hca.flush_qp(io, c)),
        0x1f => ("RTS2SQD", OPEN, |f, io, c| f.hca.modify_qp(io, c, RtsToSqd)),
        0x20 => ("SQD2RTS", OPEN, |f, io, c| f.hca.modify_qp(io, c, SqdToRts)),
        0x21 => ("ERR2RST", OPEN, |f, io, c| f.hca.qps.reset(io, c, &mut f.hca.work)),
        0x22 => ("QUERY_QP", OPEN, |f, io, c| f.hca.qps.query(io, c, &f.hca.work)),
        0x23 => ("CONF_SPECIAL_QP", OPEN, |f, _, c| f.hca.qps.place_special(c)),
        0x24 => ("MAD_IFC", OPEN, |f, io, c| f.ports.process_mad(io, c)),
        0x25 => ("READ_MGM", OPEN, |f, io, c| f.hca.groups.read(io, c)),
        0x26 => ("WRITE_MGM", OPEN, |f, io, c| f.hca.groups.write(io, c)),
        0x27 => ("MGID_HASH", OPEN, |f, io, c| f.hca.groups.query_hash(io, c)),
        0x2c => ("RESIZE_CQ", OPEN, |f, io, c| f.hca.cqs.resize(io, c)),
        0x2d => ("INIT2INIT", OPEN, |f, io, c| f.hca.modify_qp(io, c, InitToInit)),
        // No translation is cached, so there is nothing to bring up to date.
        0x2f => ("SYNC_TPT", OPEN, |_, _, _| Ok(0)),
        0x31 => ("NOP", ALWAYS, |_, _, _| Ok(0)),
        0x35 => ("SW2HW_SRQ", OPEN, |f, io, c| f.hca.srqs.create(io, c)),
        0x36 => ("HW2SW_SRQ", OPEN, |f, io, c| {
            f.hca.srqs.destroy(io, c, &mut f.hca.work, f.hca.qps.user_of_srq(c.modifier))
        }),
        0x37 => ("QUERY_SRQ", OPEN, |f, io, c| c.outbox(io, &f.hca.srqs.query(c.modifier, &f.hca.work)?)),
        0x38 => ("SQD2SQD", OPEN, |f, io, c| f.hca.modify_qp(io, c, SqdToSqd)),
        0x40 => ("ARM_SRQ", OPEN, |f, _, c| f.hca.srqs.arm(c)),
        _ => return None,
    })
}

pub(super) struct Firmware {
    stage: Stage,
    ports: Ports,
    pub(super) hca: Hca,
}

impl Firmware {
    pub(super) fn new(chip: &mut Chip) -> Self {
        Self { stage: Stage::Disabled, ports: Ports::power_on(chip), hca: Hca::default() }
    }

    pub(super) fn restart(&mut self, chip: &mut Chip) {
        self.ports.reset(chip);
        (self.stage, self.hca) = (Stage::Disabled, Hca::default());
    }

    pub(super) fn execute(&mut self, io: &mut Io<'_>, command: &Command) -> Answer {
        let (name, stages, handler) = look_up(command.opcode)
            .ok_or_else(|| Rule::UnknownCommand.broken(format!("opcode {:#x}", command.opcode)))?;
        let answer = match stages.contains(&self.stage) {
            true => handler(self, io, command),
            false => Err(Failure::Breach(Rule::CommandOutOfOrder.broken(match self.stage {
                Stage::Disabled => "before SYS_EN",
                Stage::Enabled => "between SYS_EN and INIT_HCA",
                Stage::Initialised => "after INIT_HCA",
            }))),
        };
        self.hca.deliver_reports(io);
        answer.map_err(|failure| match failure {
            Failure::Breach(breach) => {
                breach.during(format_args!("{name} {:#x}", command.modifier)).into()
            }
            status => status,
        })
    }

    fn enable(&mut self, io: &mut Io<'_>, _: &Command) -> Answer {
        let base = match io.config.ddr {
            Ddr::Visible => io.config.address_of(Bar::Ddr),
            Ddr::Hidden => HIDDEN_DDR_BASE,
        };
        Rule::CommandOutOfOrder.unless(base != 0, "BAR4 has no address")?;
        (io.memory.ddr_base, self.stage) = (base, Stage::Enabled);
        Ok(0)
    }

    fn initialise_hca(&mut self, io: &mut Io<'_>, command: &Command) -> Answer {
        (self.hca, *io.regions) = profile::build(&command.inbox(io)?, io.memory)?;
        self.stage = Stage::Initialised;
        Ok(0)
    }

    fn close_hca(&mut self, io: &mut Io<'_>, stage: Stage) -> Answer {
        self.restart(io.chip);
        (self.stage, *io.regions) = (stage, Regions::default());
        Ok(0)
    }

    /// Does the queues' work and passes on the ports' events and traps. Says whether there was any.
    pub(super) fn run(&mut self, io: &mut Io<'_>) -> bool {
        let mut was_busy = self.hca.run(io);
        for number in 1..=self.ports.count() {
            while let Some(is_active) = self.ports.take_state_change(io.chip, number) {
                was_busy |= self.hca.eqs.raise(io, Event::Port { number, is_active });
            }
            while let Some(trap) = self.ports.next_trap(io, number) {
                self.hca.receive(io, &port::trap_arrival(io.chip, number, &trap));
                was_busy = true;
            }
        }
        self.hca.deliver_reports(io);
        was_busy
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        self.ports.deadlines().chain(self.hca.work.engine.next_deadline()).min()
    }
}
