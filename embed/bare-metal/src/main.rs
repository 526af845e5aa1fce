//! An InfiniBand node with no operating system and no heap.
//!
//! | File | Job |
//! |---|---|
//! | `config.rs`, `node.rs`, `caller.rs` | InfiniBand, for any board: the stack, its memory and its services |
//! | `platform.rs` | The board, as the driver wants it |
//! | `bin/nvme/` | Another image, for RoCE |
//! | `board/` | QEMU's `microvm`, with nothing of InfiniBand |

#![no_std]
#![no_main]

mod board;
mod caller;
mod config;
mod node;
mod platform;

use core::time::Duration;

use mad_core::Instant;
use mad_core::wire::Guid;

use crate::board::{Board, Serial, say};
use crate::caller::Caller;
use crate::node::Node;
use crate::platform::BoardPlatform;

/// The pause between polls that find nothing. Without it, the answers come sooner.
const NAP: Duration = Duration::from_millis(1);

#[unsafe(no_mangle)]
fn board_main(board: Board) {
    if run(board).is_none() {
        say("giving up");
    }
}

/// `None` if it has reported an error.
fn run(Board { command_line, clock, pci, dma, memory }: Board) -> Option<()> {
    let now = || Instant::from_nanos(clock.nanos());
    let peer = option(command_line, "peer=")?.map(Guid::new);
    let messages = option(command_line, "messages=")?.unwrap_or(100);

    let card = pci.claim(0x15b3, 0x5a44).map_err(|why| say(format_args!("no card: {why}"))).ok()?;
    let caller = peer.map(|peer| Caller::new(peer, messages));
    let platform = BoardPlatform::new(card, dma, clock);
    let mut node = Node::start(platform, memory, caller, now).map_err(say).ok()?;
    say("ready; press c for the counters, or q to quit");

    loop {
        if !node.poll(now()) {
            clock.sleep(NAP);
        }
        match Serial.read() {
            Some(b'c') => {
                say(format_args!("dma.pages {}", node.platform().dma_pages_taken()));
                node.write_counters(&mut Serial).ok()?;
            }
            Some(b'q') => break,
            _ => {}
        }
    }
    let platform = node.stop(now()).map_err(say).ok()?;
    say(format_args!("stopped, with {} DMA pages in use", platform.dma_pages_taken()));
    Some(())
}

/// The number after `prefix` on the command line, if that is there.
fn option(command_line: &str, prefix: &str) -> Option<Option<u64>> {
    let value = command_line.split_whitespace().find_map(|word| word.strip_prefix(prefix));
    let number = value.map(|text| match text.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => text.parse(),
    });
    let complain = |_| say(format_args!("{prefix} takes a number, such as 100 or 0x2c9"));
    number.transpose().map_err(complain).ok()
}
