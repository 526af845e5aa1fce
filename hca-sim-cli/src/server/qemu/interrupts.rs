//! Interrupts, as qtest commands. QEMU answers each with a line.

use std::collections::BTreeSet;
use std::io::Read;
use std::ops::Range;
use std::os::unix::net::UnixStream;

use anyhow::{Result, ensure};

use super::socket::count_read;

/// Where an x86 takes a write for an interrupt.
const MESSAGE_ADDRESSES: Range<u64> = 0xfee0_0000..0xfef0_0000;
/// Twice the card's vectors. Only a driver that aims its DMA here can have more waiting.
const MAX_MESSAGES: usize = 64;
const MAX_ANSWER_LEN: usize = 256;

#[derive(Default)]
pub(super) struct Interrupts {
    pub(super) intx: bool,
    intx_sent: bool,
    /// Equal messages merge while they wait, as they do in an APIC.
    messages: BTreeSet<(u64, u32)>,
    unanswered: usize,
    /// What has come of the next answer.
    answer: Vec<u8>,
}

impl Interrupts {
    /// Says whether the write is an interrupt.
    pub(super) fn take_message(&mut self, address: u64, data: &[u8]) -> bool {
        let has_room = MESSAGE_ADDRESSES.contains(&address) && self.messages.len() < MAX_MESSAGES;
        let data = data.try_into().ok().filter(|_| has_room && address.is_multiple_of(4));
        data.map(|data| self.messages.insert((address, u32::from_le_bytes(data)))).is_some()
    }

    /// Whether the guest has all that the card has raised.
    pub(super) fn are_delivered(&self) -> bool {
        self.unanswered == 0 && self.messages.is_empty() && self.intx == self.intx_sent
    }

    /// Nothing until the last ones are answered, so a QEMU that is stopped gathers no backlog.
    pub(super) fn next_commands(&mut self, intx_line: &str) -> String {
        if self.unanswered > 0 {
            return String::new();
        }
        let pin = (std::mem::replace(&mut self.intx_sent, self.intx) != self.intx)
            .then(|| format!("set_irq_in {intx_line} {}\n", u8::from(self.intx)));
        let messages = std::mem::take(&mut self.messages).into_iter();
        let messages = messages.map(|(address, data)| format!("writel {address:#x} {data:#x}\n"));
        pin.into_iter().chain(messages).inspect(|_| self.unanswered += 1).collect()
    }

    pub(super) fn read_answers(&mut self, mut qtest: &UnixStream) -> Result<()> {
        let mut buffer = [0; MAX_ANSWER_LEN];
        let count = count_read(qtest.read(&mut buffer))?;
        for &byte in &buffer[..count] {
            if byte != b'\n' && self.answer.len() < MAX_ANSWER_LEN {
                self.answer.push(byte);
                continue;
            }
            ensure!(
                self.answer == b"OK" && self.unanswered > 0,
                "it answered an interrupt with {:?}",
                String::from_utf8_lossy(&self.answer)
            );
            self.unanswered -= 1;
            self.answer.clear();
        }
        Ok(())
    }
}
