//! Reads a block from an NVMe-over-RDMA target, by RoCE on a plain network card.
//!
//! | File | Job |
//! |---|---|
//! | `initiator.rs` | NVMe, for any board |
//! | `nic.rs` | The virtio card, as `hca-soft` wants it |
//! | This | The options, the stack, and the smallest executor |

#![no_std]
#![no_main]

#[expect(dead_code, reason = "the other image has the card on PCI")]
#[path = "../../board/mod.rs"]
mod board;
mod initiator;
mod nic;

mod config {
    /// For the regions of two queues.
    pub const MEMORY_LEN: usize = 2 * crate::initiator::QUEUE_BYTES;
    pub const DMA_PAGES: usize = crate::nic::BUFFERS;
}

use core::net::{IpAddr, SocketAddr};
use core::pin::pin;
use core::str::FromStr;
use core::task::{Context, Poll, Waker};
use core::time::Duration;

use hca_soft::ethernet::{Ethernet, IpAddress};
use hca_soft::packet::{Crc32, SoftCrc};
use hca_soft::{Hca, Tables};
use mad_core::cm::{Cm, CmSlot};
use mad_core::driver::{Driver, DriverError};
use mad_core::runner::{Device, Resources};
use mad_core::{Instant, Limits, PortConfig, Stack, StackPort};

use crate::board::{Board, Clock, say};
use crate::initiator::{DATA_LEN, Target};
use crate::nic::Nic;

const NAP: Duration = Duration::from_millis(1);
const LIMITS: Limits = Limits::SMALL.with_agents(1).with_replies(1);
/// Nothing else on the board has a port.
const OWN_PORT: u16 = 49_152;

/// Two QPs with a send and a receive each, and two regions each.
type HcaTables = Tables<2, 6, 4, 1, 0, 4>;

struct Card<'a> {
    hca: Hca<Ethernet<Nic>, &'a mut HcaTables, &'static mut [u8]>,
    clock: Clock,
}

impl Device for Card<'_> {
    fn driver(&mut self) -> &mut dyn Driver {
        &mut self.hca
    }

    fn now(&self) -> Instant {
        Instant::from_nanos(self.clock.nanos())
    }

    /// The card's interrupt is not used, so this naps and is always ready.
    fn poll_wait(&mut self, _: &mut Context<'_>, deadline: Option<Instant>) -> Poll<()> {
        let now = self.now();
        if self.hca.poll(now) == 0 && deadline.is_none_or(|deadline| deadline > now) {
            self.clock.sleep(NAP);
        }
        Poll::Ready(())
    }
}

#[unsafe(no_mangle)]
fn board_main(board: Board) {
    if run(board).is_none() {
        say("giving up");
    }
}

/// `None` if it has reported an error.
fn run(Board { command_line, clock, mut dma, memory, .. }: Board) -> Option<()> {
    let own: IpAddr = option(command_line, "ip=", "10.0.0.1", str::parse)?;
    let prefix_len = option(command_line, "prefix=", "24", u8::from_str)?;
    let address: SocketAddr = option(command_line, "target=", "10.0.0.2:4420", str::parse)?;
    let nqn = option(command_line, "nqn=", "disk", Ok::<_, ()>)?;
    let block = option(command_line, "block=", "0", u64::from_str)?;
    let expected = option(command_line, "crc=", "0x1c291ca3", |text| {
        u32::from_str_radix(text.trim_start_matches("0x"), 16)
    })?;

    // SAFETY: this runs once.
    let nic = unsafe { Nic::find(&mut dma) }.map_err(say).ok()?;
    let mac = nic.mac_address();
    let mut link = Ethernet::new(nic, mac);
    link.set_addresses(&[IpAddress::new(own, prefix_len)]).map_err(say).ok()?;

    // The board has no random numbers, but no two boots take the same nanoseconds.
    let (seed, mut tables) = (clock.nanos(), HcaTables::EMPTY);
    let card = Card { hca: Hca::new(link, &mut tables, memory, seed as u32), clock };
    let mut arena = [0; LIMITS.arena_len()];
    let mut slots = [CmSlot::EMPTY; 2];
    let port = StackPort::ethernet(PortConfig::new(1, LIMITS).with_seed(seed), &mut arena[..]);
    let stack = Stack::new([port]).with_cm(Cm::without_failover(&mut slots[..], seed));
    let resources = Resources::<_, _, 3>::new(stack, card);
    let (stack, mut runner) = resources.start().map_err(say).ok()?;

    let mut work = pin!(async {
        let resolve = |card: &mut Card<'_>| match card.hca.link_mut().resolve(address.ip()) {
            Err(DriverError::Again) => None,
            result => Some(result),
        };
        let (_, path) = resources.until(resolve).await.map_err(say).ok()?.map_err(say).ok()?;
        let target = Target { source: SocketAddr::new(own, OWN_PORT), address, path, nqn };
        let buffer = &mut [0; DATA_LEN];
        let data = initiator::read_block(stack, &target, block, buffer).await.map_err(say).ok()?;
        let crc = SoftCrc.checksum(&[], data);
        let verdict = if crc == expected { "as expected" } else { "which is wrong" };
        say(format_args!("block {block} has {} bytes and CRC {crc:#010x}, {verdict}", data.len()));
        (crc == expected).then_some(())
    });
    let mut running = pin!(runner.run());
    let cx = &mut Context::from_waker(Waker::noop());
    loop {
        let (result, _) = (work.as_mut().poll(cx), running.as_mut().poll(cx));
        if let Poll::Ready(result) = result {
            return result;
        }
    }
}

/// The value after `name` on the command line.
fn option<'a, T, E>(
    command_line: &'a str,
    name: &str,
    example: &str,
    parse: impl Fn(&'a str) -> Result<T, E>,
) -> Option<T> {
    let text = command_line.split_whitespace().find_map(|word| word.strip_prefix(name));
    let value = text.and_then(|text| parse(text).ok());
    if value.is_none() {
        say(format_args!("the command line needs {name} with a value such as {example}"));
    }
    value
}
