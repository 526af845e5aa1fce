//! The ways in which the card itself can be made to go wrong.

use rand_xoshiro::SplitMix64;
use rand_xoshiro::rand_core::{RngCore, SeedableRng};

use super::board::Io;
use super::bytes::put_word;
use super::command::Status;
use super::hca::Hca;
use super::ring::{ENTRY_LEN, Entry};

/// Something that goes wrong in a card, for testing its driver. Faults of links and of MADs are
/// [`Fault`](crate::Fault)s.
///
/// A fault that waits for a command outlasts a reset, so it can be aimed at any step of bring-up.
///
/// ```
/// use hca_sim::card::CardFault;
/// use hca_sim::{DriverKind, Fabric, Topology};
///
/// let mut fabric = Fabric::new(Topology::fat_tree(1)?, 1).with_driver(DriverKind::Mthca);
/// let card = fabric.tavor(fabric.first_host()).unwrap();
/// card.inject(CardFault::fail_command(3, 1));
/// assert!(card.restart().is_err());
/// assert!(card.restart().is_ok());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CardFault {
    /// A firmware command does nothing and ends with a status.
    #[non_exhaustive]
    FailCommand {
        /// Which command from now; 1 is the next.
        nth: u32,
        /// The firmware's status, such as 1 for an internal error.
        status: u8,
    },
    /// A firmware command never ends: the go bit stays set until a reset. Queues go on working.
    #[non_exhaustive]
    Hang {
        /// Which command from now; 1 is the next.
        nth: u32,
    },
    /// The card leaves the bus: reads give ones, writes are lost and its links go down.
    Vanish,
    /// A card that vanished is back. It has kept its config space and forgotten all else.
    Return,
    /// The card fills its error buffer, interrupts and does nothing more until a reset. It writes
    /// no event.
    CatastrophicError,
    /// No interrupt message reaches the host, as on a machine that routes MSI-X wrongly. It
    /// outlasts a reset.
    LoseInterrupts,
    /// The card writes a CQE of random bytes into one of its CQs, if it has any.
    #[non_exhaustive]
    NonsenseCqe {
        /// Chooses the queue and the bytes.
        seed: u64,
    },
    /// The card writes an EQE of random bytes into one of its EQs, if it has any.
    #[non_exhaustive]
    NonsenseEqe {
        /// Chooses the queue and the bytes.
        seed: u64,
    },
}

impl CardFault {
    /// [`FailCommand`](Self::FailCommand): the `nth` command from now ends with `status`.
    pub const fn fail_command(nth: u32, status: u8) -> Self {
        Self::FailCommand { nth, status }
    }

    /// [`Hang`](Self::Hang): the `nth` command from now never ends.
    pub const fn hang(nth: u32) -> Self {
        Self::Hang { nth }
    }

    /// [`NonsenseCqe`](Self::NonsenseCqe), with its queue and bytes chosen by `seed`.
    pub const fn nonsense_cqe(seed: u64) -> Self {
        Self::NonsenseCqe { seed }
    }

    /// [`NonsenseEqe`](Self::NonsenseEqe), with its queue and bytes chosen by `seed`.
    pub const fn nonsense_eqe(seed: u64) -> Self {
        Self::NonsenseEqe { seed }
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Health {
    #[default]
    Running,
    CatastrophicError,
    Vanished,
}

/// The faults that have struck, and those that have yet to.
#[derive(Default)]
pub(super) struct CardFaults {
    pub(super) health: Health,
    pub(super) loses_interrupts: bool,
    /// By the count of commands at which each strikes.
    failures: Vec<(u64, Status)>,
    hangs: Vec<u64>,
    /// Those that reach the host, and so wait to be lent the bus.
    due: Vec<CardFault>,
}

impl CardFaults {
    /// `commands` is how many the card has started so far.
    pub(super) fn inject(&mut self, fault: CardFault, commands: u64) {
        let count_at = |nth: u32| commands + u64::from(nth.max(1));
        match (fault, self.health) {
            (CardFault::FailCommand { nth, status }, _) => {
                self.failures.push((count_at(nth), Status(status)));
            }
            (CardFault::Hang { nth }, _) => self.hangs.push(count_at(nth)),
            (CardFault::Vanish, _) => self.health = Health::Vanished,
            (CardFault::Return, Health::Vanished) => self.health = Health::Running,
            (CardFault::CatastrophicError, Health::Running) => {
                self.health = Health::CatastrophicError;
                self.due.push(fault);
            }
            (CardFault::LoseInterrupts, _) => self.loses_interrupts = true,
            (CardFault::NonsenseCqe { .. } | CardFault::NonsenseEqe { .. }, Health::Running) => {
                self.due.push(fault);
            }
            _ => {}
        }
    }

    pub(super) fn take_failure(&mut self, command: u64) -> Option<Status> {
        self.failures.extract_if(.., |(at, _)| *at == command).last().map(|(_, status)| status)
    }

    pub(super) fn take_hang(&mut self, command: u64) -> bool {
        self.hangs.extract_if(.., |at| *at == command).count() > 0
    }

    pub(super) fn is_due(&self) -> bool {
        !self.due.is_empty()
    }

    pub(super) fn strike(&mut self, hca: &mut Hca, io: &mut Io<'_>) {
        for fault in self.due.drain(..) {
            match fault {
                CardFault::NonsenseCqe { seed } => write_nonsense_cqe(hca, io, seed),
                CardFault::NonsenseEqe { seed } => write_nonsense_eqe(hca, io, seed),
                _ if self.health == Health::CatastrophicError => hca.eqs.signal_catastrophe(io),
                _ => {}
            }
        }
    }
}

fn choose<T: Copy>(random: &mut SplitMix64, choices: &[T]) -> Option<T> {
    random.next_u64().checked_rem(choices.len() as u64).map(|index| choices[index as usize])
}

/// Random bytes that belong to software, and whether to give them a header that a driver accepts,
/// so that its later checks are tried too.
fn nonsense(random: &mut SplitMix64) -> (Entry, bool) {
    let mut entry = Entry::default();
    random.fill_bytes(&mut entry[..ENTRY_LEN - 1]);
    (entry, random.next_u64().is_multiple_of(2))
}

fn write_nonsense_cqe(hca: &mut Hca, io: &mut Io<'_>, seed: u64) {
    let random = &mut SplitMix64::seed_from_u64(seed);
    let cqns = hca.cqs.numbers();
    let Some(cqn) = choose(random, &cqns) else { return };
    let (mut entry, is_plausible) = nonsense(random);
    if is_plausible && let Some(qpn) = choose(random, &hca.qps.users_of(cqn)) {
        put_word(&mut entry, 0, qpn.get());
        entry[28] = choose(random, &[entry[28], 0xfe, 0xff]).unwrap_or_default();
    }
    hca.write_cqe(io, cqn, &entry, true);
}

fn write_nonsense_eqe(hca: &mut Hca, io: &mut Io<'_>, seed: u64) {
    let random = &mut SplitMix64::seed_from_u64(seed);
    let eqns = hca.eqs.numbers();
    let Some(eqn) = choose(random, &eqns) else { return };
    let (mut entry, is_plausible) = nonsense(random);
    if is_plausible {
        // The types up to 0x11 are those that a driver knows.
        entry[1] %= 0x12;
    }
    hca.eqs.write(io, eqn, &entry);
}
