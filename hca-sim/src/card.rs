//! The register-level model of the Mellanox InfiniHost (Tavor), for testing a driver.
//!
//! | A host's card is | Driven by | Made by | Reached by |
//! |---|---|---|---|
//! | A [`Tavor`] | `hca-mthca`, under the node's MAD layer | [`DriverKind::Mthca`] | [`Fabric::tavor`] |
//! | A [`PciCard`] | You, by config accesses and MMIO | [`Fabric::plug_card`] | [`Fabric::card_mut`] |
//!
//! Either records each [`Breach`] of the hardware's contract, keeps [`CardCounts`] and can be given
//! a [`CardFault`].
//!
//! [`DriverKind::Mthca`]: crate::DriverKind::Mthca
//! [`Fabric::tavor`]: crate::Fabric::tavor
//! [`Fabric::plug_card`]: crate::Fabric::plug_card
//! [`Fabric::card_mut`]: crate::Fabric::card_mut

pub use crate::device::tavor_model::{Breach, Bus, CardCounts, CardFault, Ddr};
pub use crate::device::tavor_mthca::Tavor;
pub use crate::device::tavor_pci::{CardConfig, PciCard, PlugError};
