//! How a driver refuses.

use core::fmt;

use crate::Errno;
use crate::qp::TransitionError;

/// Why a driver did not do what it was asked. Each text names the cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DriverError {
    /// Not yet: make the same call later.
    Again,
    /// The device has no port with this number.
    NoSuchPort(u8),
    /// The state table refuses the transition.
    Transition(TransitionError),
    /// The call is wrong. The text is a whole statement: "the P_Key index is past the table".
    Invalid(&'static str),
    /// There is no room. The text names what ran out: "the send queue".
    Exhausted(&'static str),
    /// The device or the driver lacks a feature. The text names it: "interrupts".
    Unsupported(&'static str),
    /// The device failed. The text is a whole statement: "the completion queue overran".
    Device(&'static str),
}

impl DriverError {
    /// The nearest error number.
    pub const fn errno(&self) -> Errno {
        match self {
            Self::Again => Errno::EAGAIN,
            Self::NoSuchPort(_) => Errno::ENODEV,
            Self::Transition(_) | Self::Invalid(_) => Errno::EINVAL,
            Self::Exhausted(_) => Errno::ENOMEM,
            Self::Unsupported(_) => Errno::EOPNOTSUPP,
            Self::Device(_) => Errno::EIO,
        }
    }
}

impl fmt::Display for DriverError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Again => f.write_str("the device is busy; make the same call later"),
            Self::NoSuchPort(port) => write!(f, "the device has no port {port}"),
            Self::Transition(error) => error.fmt(f),
            Self::Invalid(statement) | Self::Device(statement) => f.write_str(statement),
            Self::Exhausted(resource) => write!(f, "there is no room in {resource}"),
            Self::Unsupported(feature) => write!(f, "the driver does not support {feature}"),
        }
    }
}

impl core::error::Error for DriverError {}

impl From<TransitionError> for DriverError {
    fn from(error: TransitionError) -> Self {
        Self::Transition(error)
    }
}
