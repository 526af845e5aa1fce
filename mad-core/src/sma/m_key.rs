//! The M_Key check (InfiniBand volume 1, section 14.2.4).

use crate::driver::Management;
use crate::wire::{Mad, Method};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum KeyCheck {
    /// The port has no key, or the SMP carries it.
    Valid,
    /// A Get without the key, at protection level 0.
    ReadOnly,
    /// A Get without the key, at level 1: the answer must not show the key.
    HideKey,
    Violation,
}

/// Checks an SMP against one port's key, and counts a violation on that port.
pub(super) fn check(device: &mut dyn Management, port: u8, smp: &Mad) -> KeyCheck {
    let mut info = device.port_info(port);
    if info.m_key() == 0 || smp.smp().is_some_and(|smp| smp.m_key() == info.m_key()) {
        return KeyCheck::Valid;
    }
    match (smp.method(), info.m_key_protection()) {
        (Method::GET, 0) => KeyCheck::ReadOnly,
        (Method::GET, 1) => KeyCheck::HideKey,
        _ => {
            let violations = info.m_key_violations().saturating_add(1);
            device.set_port_info(port, info.set_m_key_violations(violations));
            KeyCheck::Violation
        }
    }
}
