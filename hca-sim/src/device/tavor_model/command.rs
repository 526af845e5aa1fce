//! The command register (HCR), and a command's mailboxes and status.

use super::board::Io;
use super::breach::{Breach, Rule};
use super::bytes::{bit, bits};

const OUTPUT: usize = 3;
const TOKEN: usize = 5;
const CONTROL: usize = 6;
const GO: u32 = 23;
const EVENT: u32 = 22;

#[derive(Default)]
pub(super) struct CommandRegister([u32; 7]);

impl CommandRegister {
    pub(super) fn read(&self, index: usize) -> u32 {
        self.0[index]
    }

    /// Gives the command that this write starts, if it does.
    pub(super) fn write(&mut self, index: usize, value: u32) -> Result<Option<Command>, Breach> {
        let words = &mut self.0;
        if bit(words[CONTROL], GO) {
            return Err(Rule::CommandWhileBusy
                .broken(format!("wrote word {index} while the go bit was set")));
        }
        words[index] = value;
        let pair = |at: usize| u64::from(words[at]) << 32 | u64::from(words[at + 1]);
        Ok(bit(words[CONTROL], GO).then(|| Command {
            input: pair(0),
            modifier: words[2],
            output: pair(OUTPUT),
            op_modifier: bits(value, 15, 12),
            opcode: bits(value, 11, 0),
            event_token: bit(value, EVENT).then_some((words[TOKEN] >> 16) as u16),
        }))
    }

    /// Clears the go bit.
    pub(super) fn finish(&mut self, status: Status, output: u64) {
        (self.0[OUTPUT], self.0[OUTPUT + 1]) = ((output >> 32) as u32, output as u32);
        self.0[CONTROL] = u32::from(status.0) << 24 | bits(self.0[CONTROL], GO - 1, 0);
    }
}

pub(super) struct Command {
    pub(super) input: u64,
    pub(super) modifier: u32,
    output: u64,
    pub(super) op_modifier: u32,
    pub(super) opcode: u32,
    /// If the driver wants an event at its end.
    pub(super) event_token: Option<u16>,
}

impl Command {
    pub(super) fn inbox<const LEN: usize>(&self, io: &mut Io<'_>) -> Result<[u8; LEN], Breach> {
        let mut inbox = [0; LEN];
        io.memory.read(io.bus, self.input, &mut inbox)?;
        Ok(inbox)
    }

    pub(super) fn outbox(&self, io: &mut Io<'_>, bytes: &[u8]) -> Answer {
        io.memory.write(io.bus, self.output, bytes)?;
        Ok(self.output)
    }

    /// A command that takes a context away hands it back, unless its op modifier declines that.
    pub(super) fn optional_outbox(&self, io: &mut Io<'_>, bytes: &[u8]) -> Answer {
        if bit(self.op_modifier, 0) { Ok(0) } else { self.outbox(io, bytes) }
    }
}

/// The immediate output, or why there is none.
pub(super) type Answer = Result<u64, Failure>;

pub(super) enum Failure {
    Breach(Breach),
    /// A status that a correct driver can get.
    Status(Status),
}

impl From<Breach> for Failure {
    fn from(breach: Breach) -> Self {
        Self::Breach(breach)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Status(pub(super) u8);

impl Status {
    pub(super) const OK: Self = Self(0x00);
    pub(super) const BAD_QP_STATE: Self = Self(0x10);
    pub(super) const NO_REPLY: Self = Self(0x30);
    pub(super) const TOO_SMALL: Self = Self(0x40);

    pub(super) fn of(rule: Rule) -> Self {
        Self(match rule {
            Rule::DmaOutsideMemory | Rule::BusMasterDisabled => 0x01, // internal error
            Rule::UnknownCommand => 0x02,                             // bad opcode
            Rule::CommandOutOfOrder => 0x04,                          // bad system state
            Rule::ReservedNumber => 0x05,                             // bad resource
            Rule::NumberInUse | Rule::UnknownObject | Rule::SrqInUse => 0x09, // bad resource state
            Rule::NumberOutOfRange => 0x0a,                           // bad index
            Rule::WrongQpState => return Self::BAD_QP_STATE,
            _ => 0x03, // bad parameter
        })
    }
}
