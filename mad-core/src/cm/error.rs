//! Why the connection manager refuses a call.

use core::fmt;

use super::ConnectionState;
use crate::Errno;
use crate::driver::DriverError;
use crate::qp::QpType;

errors! {
    /// A refused call. Nothing has changed, and no event follows.
    pub enum CmError {
        Stale => "the id has ended, or is another CM's";
        Full => "every CmSlot is in use; take each last event, or give more with Stack::with_cm";
        ServiceTaken => "that service already has a listener";
        PrivateDataTooLong(room: usize) => "this message has room for {room} bytes of private data";
        /// The call does not fit the state.
        #[non_exhaustive]
        WrongState {
            /// The state.
            state: ConnectionState,
            /// What the call needs, as a whole statement.
            need: &'static str,
        } => "{need}, and this is {state}";
        NotManaged => "this call is for a connection made with connect or accept";
        Managed => "the CM moves this connection's QP, and needs no telling";
        PassiveSide =>
            "only the active side, which sent the REQ, may send a LAP; this is the passive side";
        LapOpen => "a LAP is still open; wait for its answer or its timeout";
        NoAlternatePath =>
            "no alternate path is loaded; the active side gives one in its REQ or with send_lap";
        NotArmed => "the QP is not armed yet; it has not heard that its peer has the path too";
        QpError => "the QP is in ERR";
        MixedIpVersions => "both addresses must be IPv4, or both IPv6";
        AlreadyEstablished => "the connection is already established";
        /// The path is unsuitable.
        Path(error: PathError) => "{error}";
        /// The alternate path is unsuitable.
        AlternatePath(error: PathError) => "the alternate path {}", error.flaw();
        /// The QP is part of another connection, or has been taken beyond INIT.
        QpInUse =>
            "the QP is in use; wait for its connection's last event or destroy that, or take it to \
             RESET";
        WrongQpType(qp_type: QpType) => "the QP is {qp_type}; both ends must be RC, or both UC";
        TooDeep(limit: u8) => "the device allows at most {limit} open reads and atomics";
        /// The driver refused.
        Driver(error: DriverError) => "{error}";
    }
    from Driver(DriverError)
}

/// What is wrong with a path record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PathError {
    /// No port to which the CM is attached has its source GID.
    UnknownGid,
    /// Its source LID is not that port's, or its destination LID is not a port's.
    WrongLid,
    /// That port is not in its partition.
    UnknownPKey,
    /// It has a VLAN, and its port is on InfiniBand.
    VlanOnInfiniBand,
    /// Its MTU is not one that the device has.
    InvalidMtu,
    /// Its partition is not that of the connection's other path.
    DifferentPKey,
    /// Its MTU is not that of the connection's other path.
    DifferentMtu,
}

impl CmError {
    /// The nearest error number.
    pub const fn errno(&self) -> Errno {
        match self {
            Self::Full => Errno::ENOMEM,
            Self::ServiceTaken | Self::QpInUse => Errno::EBUSY,
            Self::AlreadyEstablished => Errno::EISCONN,
            Self::NotArmed => Errno::EAGAIN,
            Self::Driver(error) => error.errno(),
            _ => Errno::EINVAL,
        }
    }
}

impl PathError {
    /// The nearest error number.
    pub const fn errno(&self) -> Errno {
        Errno::EINVAL
    }

    const fn flaw(self) -> &'static str {
        match self {
            Self::UnknownGid => "has a source GID that none of the CM's ports has",
            Self::WrongLid => "has a LID that is not its port's; ask the SA again",
            Self::UnknownPKey => "is in a partition that its port is not in",
            Self::VlanOnInfiniBand => "has a VLAN, and its port is not on Ethernet",
            Self::InvalidMtu => "has an MTU that the device does not have",
            Self::DifferentPKey => "must have the same P_Key as the primary",
            Self::DifferentMtu => "must have the same MTU as the primary",
        }
    }
}

impl fmt::Display for PathError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the path {}", self.flaw())
    }
}

impl core::error::Error for PathError {}

pub(super) fn check_len(data: &[u8], room: usize) -> Result<(), CmError> {
    if data.len() > room { Err(CmError::PrivateDataTooLong(room)) } else { Ok(()) }
}
