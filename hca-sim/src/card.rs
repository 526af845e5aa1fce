//! The register-level model of the Mellanox InfiniHost (Tavor), for testing a driver.
//!
//! | A host's card is | Driven by | Made by | Reached by |
//! |---|---|---|---|
//! | A [`Tavor`] | `hca-mthca`, under the node's MAD layer | [`DriverKind::Mthca`] | [`Fabric::tavor`] |
//! | A [`PciCard`] | You, by config accesses and MMIO | [`Fabric::plug_card`] | [`Fabric::card_mut`] |
//!
//! Either records each [`Breach`] of the hardware's contract, keeps [`CardCounts`] and can be given
//! a [`CardFault`]. [`Fault::CqOverrun`](crate::Fault::CqOverrun) acts as a real overrun does, without
//! the breach.
//!
//! | Part | Modelled |
//! |---|---|
//! | PCI | 15b3:5a44, three 64-bit BARs (two with hidden DDR), MSI-X, MSI, VPD and PCI-X capabilities, INTx. A reset clears config space and the MSI-X table. |
//! | Commands | Polled or by event: bring-up and its queries, ports, MPT and MTT, EQs, CQs with `RESIZE_CQ`, every QP transition, `QUERY_QP`, SRQs, multicast groups, `MAD_IFC` |
//! | Memory | 128 MiB of DDR, stored sparsely. Every DMA by key is checked for key, protection domain, rights and bounds. |
//! | Queues | RC, UC, UD, and the MLX transport for QP0 and QP1. Shared receive queues, with their limit and last-WQE events. Automatic path migration. Doorbells are one 64-bit write or two halves. |
//! | Errors | One error CQE stands for the rest of its chain and, by its doorbell count, for the later chains that were flushed with it. |
//! | Firmware | The SMA and the PMA. Traps arrive on QP0 from LID 0. A link stays down until `INIT_IB`. |
//! | Counts | MMIO reads, MMIO writes, interrupts and commands |
//!
//! [`DriverKind::Mthca`]: crate::DriverKind::Mthca
//! [`Fabric::tavor`]: crate::Fabric::tavor
//! [`Fabric::plug_card`]: crate::Fabric::plug_card
//! [`Fabric::card_mut`]: crate::Fabric::card_mut

pub use crate::device::PlugError;
pub use crate::device::tavor_model::{Breach, Bus, CardCounts, CardFault, Ddr};
pub use crate::device::tavor_mthca::Tavor;
pub use crate::device::tavor_pci::{CardConfig, PciCard};
