//! The MADs that the dispatcher hands to a driver.

use core::fmt;

use crate::Address;
use crate::qp::QpType;
use crate::wire::{Class, Mad, QKey, Qpn};

/// One of a port's two management queue pairs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[expect(clippy::exhaustive_enums, reason = "the architecture has these two, for good")]
pub enum Interface {
    /// QP0, for subnet management.
    Smi,
    /// QP1, for every other class.
    Gsi,
}

impl Interface {
    /// The one that carries a class.
    pub const fn of(class: Class) -> Self {
        if class.is_subnet_management() { Self::Smi } else { Self::Gsi }
    }

    /// Its number on the wire.
    pub const fn qpn(self) -> Qpn {
        match self {
            Self::Smi => Qpn::SMI,
            Self::Gsi => Qpn::GSI,
        }
    }

    /// Its Q_Key.
    pub const fn qkey(self) -> QKey {
        match self {
            Self::Smi => QKey::new(0),
            Self::Gsi => QKey::GSI,
        }
    }

    /// Its column of the state table.
    pub const fn qp_type(self) -> QpType {
        match self {
            Self::Smi => QpType::Smi,
            Self::Gsi => QpType::Gsi,
        }
    }
}

impl fmt::Display for Interface {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.qp_type().fmt(f)
    }
}

properties! {
    /// QP0 or QP1 of one port.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct MadQp {
        /// The port.
        port: u8;
        /// Which of the two it is.
        interface: Interface;
    }
}

impl MadQp {
    /// That interface of that port.
    pub const fn new(port: u8, interface: Interface) -> Self {
        Self { port, interface }
    }
}

/// The poster's name for a work request, which its completion gives back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct WorkId(u64);

impl WorkId {
    /// Wraps a number.
    pub const fn new(id: u64) -> Self {
        Self(id)
    }

    /// The number.
    pub const fn get(self) -> u64 {
        self.0
    }
}

properties! {
    /// One MAD to send.
    ///
    /// On QP0 the driver uses VL 15, and a permissive destination LID makes the source LID
    /// permissive too.
    #[derive(Clone, Copy)]
    pub struct SendRequest<'a> {
        /// What its completion gives back.
        id: WorkId;
        /// The port by which a directed-route SMP leaves. Only a switch needs it; without one, a
        /// switch goes by its forwarding table.
        exit_port, with_exit_port: Option<u8>;
        ..
        mad: &'a Mad;
        address: &'a Address;
    }
}

impl<'a> SendRequest<'a> {
    /// The request to send a MAD to an address.
    pub const fn new(id: WorkId, mad: &'a Mad, address: &'a Address) -> Self {
        Self { id, mad, address, exit_port: None }
    }

    /// The MAD's bytes.
    pub fn payload(&self) -> &'a [u8] {
        self.mad.as_bytes()
    }

    /// Where it goes.
    pub const fn address(&self) -> Address {
        *self.address
    }
}

debug_with!(SendRequest<'_>, |it| id: it.id, address: it.address, exit_port: it.exit_port);

record! {
    /// A valid MAD that has reached its destination.
    #[derive(Debug, PartialEq, Eq)]
    pub struct Incoming {
        pub(crate) mad: Mad,
        pub(crate) source: Address,
        pub(crate) arrival_port: u8,
    }
}

impl Incoming {
    /// A MAD that came from `source` to the physical port `arrival_port`.
    pub const fn new(mad: Mad, source: Address, arrival_port: u8) -> Self {
        Self { mad, source, arrival_port }
    }

    /// The MAD.
    pub const fn mad(&self) -> &Mad {
        &self.mad
    }

    /// Who sent it, which is also where a reply goes.
    pub const fn source(&self) -> Address {
        self.source
    }

    /// The physical port at which it arrived: on a switch an external port, or 0 if it is the
    /// switch's own.
    pub const fn arrival_port(&self) -> u8 {
        self.arrival_port
    }
}

/// What [`process_mad`](super::Driver::process_mad) did. It means the same for a MAD from the
/// wire and for a local SMP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MadOutcome {
    /// Nothing: offer it to the agents.
    Pass,
    /// It wrote the reply, which the caller sends.
    Reply,
    /// It took the MAD, and there is no reply.
    Consumed,
    /// It should have handled the MAD and could not. The MAD is dropped without a reply.
    Failed,
}
