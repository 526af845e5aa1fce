//! A register-level model of the InfiniHost MT23108 (Tavor).
//!
//! A driver reaches it only by config accesses, MMIO and DMA. It shares no layout or constant with
//! `hca-mthca`, so that a misreading of the hardware in one shows against the other.
//!
//! | Layer | Has |
//! |---|---|
//! | [`card`] | The accesses of the host, and the faults |
//! | [`firmware`] | The table of commands, and the [`port`]s with their SMA and PMA |
//! | [`hca`] | The [`eq`], [`cq`], [`qp`], [`srq`] and [`multicast`] tables, and the transport engine |
//! | [`board`] | [`pci`], [`interrupt`]s, [`memory`] and [`region`]s, which the others are lent |

mod backend;
mod board;
mod breach;
mod bytes;
mod card;
mod command;
mod context;
mod cq;
mod cqe;
mod doorbell;
mod eq;
mod fault;
mod firmware;
mod hca;
mod interrupt;
mod memory;
mod multicast;
mod path;
mod pci;
mod port;
mod posting;
mod profile;
mod qp;
mod query;
mod region;
mod registers;
mod ring;
mod srq;
mod table;
#[cfg(test)]
mod tests;
mod work_queue;
mod wqe;

pub use self::board::CardCounts;
pub use self::breach::Breach;
pub(crate) use self::card::Card;
pub use self::fault::CardFault;
pub use self::memory::Bus;
pub use self::pci::Ddr;
