//! Why the connection manager refuses a call.

use core::fmt;

use super::ConnectionState;
use crate::Errno;
use crate::driver::DriverError;
use crate::qp::QpType;

/// A refused call. Nothing has changed, and no event follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CmError {
    /// The id has ended, or is another CM's.
    Stale,
    /// Every slot is in use.
    Full,
    /// The service has a listener.
    ServiceTaken,
    /// The message has room for only this many bytes of private data.
    PrivateDataTooLong(usize),
    /// The call does not fit the state.
    #[non_exhaustive]
    WrongState {
        /// The state.
        state: ConnectionState,
        /// What the call needs, as a whole statement.
        need: &'static str,
    },
    /// The call is for a managed connection.
    NotManaged,
    /// The call is for a connection whose QP the user moves.
    Managed,
    /// Only the active side may send a LAP.
    PassiveSide,
    /// The last LAP has not been answered.
    LapOpen,
    /// No alternate path is loaded.
    NoAlternatePath,
    /// The QP has an alternate path, but has not heard that its peer has too.
    NotArmed,
    /// The QP is in ERR.
    QpError,
    /// The two IP addresses are not of one version.
    MixedIpVersions,
    /// The connection was already established.
    AlreadyEstablished,
    /// The path is unsuitable.
    Path(PathError),
    /// The alternate path is unsuitable.
    AlternatePath(PathError),
    /// The QP is part of another connection, or has been taken beyond INIT.
    QpInUse,
    /// The QP is of this type, which is not connected or is not the one that the peer asked for.
    WrongQpType(QpType),
    /// The device serves or issues at most this many reads and atomics.
    TooDeep(u8),
    /// The driver refused.
    Driver(DriverError),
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

impl fmt::Display for CmError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Stale => "the id has ended, or is another CM's",
            Self::Full => "every CmSlot is in use; take each last event, or give more with Stack::with_cm",
            Self::ServiceTaken => "that service already has a listener",
            Self::PrivateDataTooLong(room) => {
                return write!(f, "this message has room for {room} bytes of private data");
            }
            Self::WrongState { state, need } => return write!(f, "{need}, and this is {state}"),
            Self::NotManaged => "this call is for a connection made with connect or accept",
            Self::Managed => "the CM moves this connection's QP, and needs no telling",
            Self::PassiveSide => {
                "only the active side, which sent the REQ, may send a LAP; this is the passive side"
            }
            Self::LapOpen => "a LAP is still open; wait for its answer or its timeout",
            Self::NoAlternatePath => {
                "no alternate path is loaded; the active side gives one in its REQ or with send_lap"
            }
            Self::NotArmed => "the QP is not armed yet; it has not heard that its peer has the path too",
            Self::QpError => "the QP is in ERR",
            Self::MixedIpVersions => "both addresses must be IPv4, or both IPv6",
            Self::AlreadyEstablished => "the connection is already established",
            Self::Path(error) => return error.fmt(f),
            Self::AlternatePath(error) => return write!(f, "the alternate path {}", error.flaw()),
            Self::QpInUse => "the QP is in use; wait for its connection's last event or destroy that, or take it to RESET",
            Self::WrongQpType(qp_type) => {
                return write!(f, "the QP is {qp_type}; both ends must be RC, or both UC");
            }
            Self::TooDeep(limit) => {
                return write!(f, "the device allows at most {limit} open reads and atomics");
            }
            Self::Driver(error) => return error.fmt(f),
        })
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

impl core::error::Error for CmError {}

impl From<DriverError> for CmError {
    fn from(error: DriverError) -> Self {
        Self::Driver(error)
    }
}

pub(super) fn check_len(data: &[u8], room: usize) -> Result<(), CmError> {
    if data.len() > room { Err(CmError::PrivateDataTooLong(room)) } else { Ok(()) }
}
