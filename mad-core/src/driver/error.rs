//! How a driver refuses.

use core::fmt;

use crate::Errno;
use crate::qp::TransitionError;

errors! {
    /// Why a driver did not do what it was asked. Each text names the cause.
    // With a tag of a whole word, each `?` copies it in fewer instructions.
    #[repr(u32)]
    pub enum DriverError {
        /// Not yet: make the same call later.
        Again => "the device is busy; make the same call later";
        NoSuchPort(port: u8) => "the device has no port {port}";
        /// The state table refuses the transition.
        Transition(error: TransitionError) => "{error}";
        /// The call is wrong. The text is a whole statement: "the P_Key index is past the table".
        Invalid(statement: &'static str) => "{statement}";
        /// There is no room. The text names what ran out: "the send queue".
        Exhausted(resource: &'static str) => "there is no room in {resource}";
        /// The device or the driver lacks a feature. The text names it: "interrupts".
        Unsupported(feature: &'static str) => "the driver does not support {feature}";
        /// The device failed. The text is a whole statement: "the completion queue overran".
        Device(statement: &'static str) => "{statement}";
        Command(name: &'static str, status: u8) =>
            "the firmware ended {name} with status {status:#04x}";
        /// The handle has been released, or is another device's. The text names its kind: "region".
        Stale(kind: &'static str) => "the {kind} has been released, or is another device's";
        /// Something cannot be released or lent while it has these users. The text names its kind.
        InUse(kind: &'static str, users: Users) => "the {kind} is still used by {users}";
    }
    from Transition(TransitionError)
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

properties! {
    /// What keeps an object alive. It prints as "2 QPs, 1 region".
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Users {
        /// Queue pairs.
        pub(crate) qps, with_qps: u32 = 0;
        /// Memory regions.
        pub(crate) regions, with_regions: u32 = 0;
        /// Address handles.
        pub(crate) address_handles, with_address_handles: u32 = 0;
        /// Posted work requests.
        pub(crate) work_requests, with_work_requests: u32 = 0;
        /// Shared receive queues.
        pub(crate) srqs, with_srqs: u16 = 0;
        /// Attachments to multicast groups.
        pub(crate) multicast_groups, with_multicast_groups: u16 = 0;
    }
}

impl Users {
    /// Nothing.
    pub const NONE: Self = Self::initial();

    /// `Ok` if there are none. `kind` names the object.
    pub(crate) fn require_none(self, kind: &'static str) -> Result<(), DriverError> {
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
