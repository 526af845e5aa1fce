//! What is kept of each kind of object, whatever the device.

use super::checks::require;
use super::table::{Kind, Object};
use crate::driver::DriverError;
use crate::qp::{Access, QpState};
use crate::verbs::{AddressHandle, Cq, Handle, Pd, Qp, QpConfig, Region, Srq, SrqConfig};

#[derive(Clone, Copy, Debug)]
pub struct RegionInfo {
    pub pd: Pd,
    pub access: Access,
    /// Whether its bytes go back to the caller.
    pub is_registered: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct QpInfo {
    pub config: QpConfig,
    pub state: QpState,
    /// Whether the CM takes its connection events.
    pub is_claimed: bool,
}

macro_rules! kinds {
    ($($kind:ty: $info:ty, $name:literal, $table:literal;)*) => {$(
        impl Kind for $kind {
            const NAME: &str = $name;
            const TABLE: &str = $table;
            type Info = $info;

            fn to_handle(self) -> Handle {
                self.handle()
            }
        }
    )*};
}

kinds! {
    Pd: (), "protection domain", "the table of protection domains";
    Region: RegionInfo, "region", "the table of regions";
    AddressHandle: Pd, "address handle", "the table of address handles";
    Cq: (), "completion queue", "the table of completion queues";
    Srq: SrqConfig, "SRQ", "the table of SRQs";
    Qp: QpInfo, "QP", "the table of QPs";
}

impl<T> Object<Region, T> {
    /// Whether a QP or an SRQ of this domain may use it in this way.
    pub fn permits(&self, pd: Pd, access: Access) -> bool {
        self.info.pd == pd && self.info.access.contains(access)
    }

    /// `Ok` if it has these bytes.
    ///
    /// # Errors
    ///
    /// They reach past its end.
    pub fn check_bounds(&self, offset: usize, len: usize) -> Result<(), DriverError> {
        let is_inside = offset.checked_add(len).is_some_and(|end| end <= self.id.size());
        require(is_inside, "the bytes reach past the end of the region")
    }
}

impl<T> Object<Qp, T> {
    /// What it was made with.
    pub const fn config(&self) -> &QpConfig {
        &self.info.config
    }

    /// The state that the driver last gave it or found it in.
    pub const fn state(&self) -> QpState {
        self.info.state
    }

    /// Records a transition that has been made, or the state that a query has found.
    pub const fn set_state(&mut self, state: QpState) {
        let is_reset = matches!(state, QpState::Reset);
        self.info.is_claimed &= !is_reset || matches!(self.info.state, QpState::Reset);
        self.info.state = state;
    }

    /// For [`Verbs::claim_connection`](crate::verbs::Verbs::claim_connection).
    pub const fn claim_connection(&mut self) {
        self.info.is_claimed = true;
    }
}
