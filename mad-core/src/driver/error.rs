//! How a driver refuses.

use core::fmt;

use crate::Errno;
use crate::qp::TransitionError;

/// Why a driver did not do what it was asked. Each text names the cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
// With a tag of a whole word, each `?` copies it in fewer instructions.
#[repr(u32)]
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
    /// The firmware ended the command with this name with this status.
    Command(&'static str, u8),
    /// The handle has been released, or is another device's. The text names its kind: "region".
    Stale(&'static str),
    /// Something cannot be released or lent while it has these users. The text names its kind.
    InUse(&'static str, Users),
}

impl DriverError {
    /// The nearest error number.
    pub const fn errno(&self) -> Errno {
        match self {
            Self::Again => Errno::EAGAIN,
            Self::NoSuchPort(_) => Errno::ENODEV,
            Self::Transition(_) | Self::Invalid(_) | Self::Stale(_) => Errno::EINVAL,
            Self::InUse(..) => Errno::EBUSY,
            Self::Exhausted(_) => Errno::ENOMEM,
            Self::Unsupported(_) => Errno::EOPNOTSUPP,
            Self::Device(_) | Self::Command(..) => Errno::EIO,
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
            Self::Command(name, status) => {
                write!(f, "the firmware ended {name} with status {status:#04x}")
            }
            Self::Stale(kind) => write!(f, "the {kind} has been released, or is another device's"),
            Self::InUse(kind, users) => write!(f, "the {kind} is still used by {users}"),
        }
    }
}

impl core::error::Error for DriverError {}

impl From<TransitionError> for DriverError {
    fn from(error: TransitionError) -> Self {
        Self::Transition(error)
    }
}

/// What keeps an object alive. It prints as "2 QPs, 1 region".
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Users {
    pub(crate) qps: u32,
    pub(crate) regions: u32,
    pub(crate) address_handles: u32,
    pub(crate) work_requests: u32,
    pub(crate) srqs: u16,
    pub(crate) multicast_groups: u16,
}

impl Users {
    /// Nothing.
    pub const NONE: Self = Self {
        qps: 0,
        regions: 0,
        address_handles: 0,
        work_requests: 0,
        srqs: 0,
        multicast_groups: 0,
    };

    properties! {
        /// Queue pairs.
        qps, with_qps: u32;
        /// Memory regions.
        regions, with_regions: u32;
        /// Address handles.
        address_handles, with_address_handles: u32;
        /// Posted work requests.
        work_requests, with_work_requests: u32;
        /// Attachments to multicast groups.
        multicast_groups, with_multicast_groups: u16;
        /// Shared receive queues.
        srqs, with_srqs: u16;
    }

    /// `Ok` if there are none.
    ///
    /// # Errors
    ///
    /// [`DriverError::InUse`], for an object of this kind.
    pub fn require_none(self, kind: &'static str) -> Result<(), DriverError> {
        if self == Self::NONE { Ok(()) } else { Err(DriverError::InUse(kind, self)) }
    }
}

impl fmt::Display for Users {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kinds = [
            (self.qps, "QP"),
            (self.srqs.into(), "SRQ"),
            (self.regions, "region"),
            (self.address_handles, "address handle"),
            (self.work_requests, "posted work request"),
            (self.multicast_groups.into(), "multicast group"),
        ];
        for (position, (count, kind)) in kinds.iter().filter(|(count, _)| *count != 0).enumerate() {
            let separator = if position == 0 { "" } else { ", " };
            write!(f, "{separator}{count} {kind}{}", if *count == 1 { "" } else { "s" })?;
        }
        Ok(())
    }
}
