//! What a Set of PortInfo may change. A Set with any invalid field changes nothing.

use super::responder::Target;
use crate::driver::{InvalidField, PortEvent};
use crate::wire::field::FieldRef;
use crate::wire::{Lid, PhysicalState, PortInfo, PortState, port_info_fields as field};

/// What any port takes as it is given.
const LINK_SETTINGS: &[FieldRef] = &[
    field::vl_high_limit,
    field::vl_stall_count,
    field::head_of_queue_life,
    field::enforce_inbound,
    field::enforce_outbound,
    field::filter_raw_inbound,
    field::filter_raw_outbound,
    field::physical_error_threshold,
    field::overrun_error_threshold,
];

/// What only an end port takes.
const END_PORT_SETTINGS: &[FieldRef] = &[
    field::m_key,
    field::m_key_lease_period,
    field::m_key_protection,
    field::gid_prefix,
    field::lid,
    field::lmc,
    field::sm_lid,
    field::sm_service_level,
    field::subnet_timeout,
    field::init_type_reply,
];

/// These can be cleared, but not forged.
const VIOLATION_COUNTS: &[FieldRef] =
    &[field::m_key_violations, field::pkey_violations, field::qkey_violations];

/// The value of LinkSpeedExtEnabled that is no mask, and turns them all off.
const NO_EXTENDED_SPEEDS: u8 = 30;

enum Rule {
    /// A mask within that other one. The given value, which is all ones, stands for the whole of it.
    Within(FieldRef, u8),
    AtMostThatOf(FieldRef),
    AtMost(PhysicalState),
    NextState,
}

/// The fields that are checked. In each, 0 changes nothing.
#[rustfmt::skip]
const CHECKED: &[(FieldRef, Rule, InvalidField)] = {
    use {InvalidField as F, Rule::*, field::*};
    &[
        (width_enabled, Within(width_supported, 0xff), F::WIDTH_ENABLED),
        (speed_enabled, Within(speed_supported, 0xf), F::SPEED_ENABLED),
        (extended_speed_enabled, Within(extended_speed_supported, 0x1f), F::EXTENDED_SPEED_ENABLED),
        (extended_speed2_enabled, Within(extended_speed2_supported, 7), F::EXTENDED_SPEED2_ENABLED),
        (neighbor_mtu, AtMostThatOf(mtu_capability), F::NEIGHBOR_MTU),
        (operational_vls, AtMostThatOf(vl_capability), F::OPERATIONAL_VLS),
        (state, NextState, F::STATE),
        (physical_state, AtMost(PhysicalState::DISABLED), F::PHYSICAL_STATE),
        (link_down_default_state, AtMost(PhysicalState::POLLING), F::LINK_DOWN_DEFAULT_STATE),
    ]
};

/// The event that an end port raises when a field changes.
const EVENTS: &[(FieldRef, PortEvent)] = &[
    (field::lid, PortEvent::LidChanged),
    (field::lmc, PortEvent::LidChanged),
    (field::gid_prefix, PortEvent::GidChanged),
    (field::sm_lid, PortEvent::SmChanged),
    (field::sm_service_level, PortEvent::SmChanged),
];

#[inline(never)]
pub(super) fn set(
    target: &mut Target<'_>,
    port: u8,
    wanted: &PortInfo,
) -> Result<(), InvalidField> {
    let old = target.device.port_info(port);
    let mut new = old;
    let is_end_port = port == target.port;
    if is_end_port {
        merge_addresses(&mut new, wanted)?;
    }
    merge_link(&mut new, wanted)?;
    target.device.set_port_info(port, &new);

    if is_end_port {
        let mut last = None;
        for &(field, event) in EVENTS {
            let has_changed = field.read(old.as_bytes()) != field.read(new.as_bytes());
            if has_changed && last.replace(event) != Some(event) {
                target.device.raise(port, event);
            }
        }
        if wanted.client_reregister() {
            target.device.raise(port, PortEvent::ClientReregister);
        }
        if (old.state(), new.state()) == (PortState::ARMED, PortState::ACTIVE) {
            target.device.raise(port, PortEvent::Active);
        }
    }
    Ok(())
}

fn merge_addresses(info: &mut PortInfo, wanted: &PortInfo) -> Result<(), InvalidField> {
    if wanted.lid() > Lid::LAST_UNICAST {
        return Err(InvalidField::LID);
    }
    if wanted.sm_lid() > Lid::LAST_UNICAST {
        return Err(InvalidField::SM_LID);
    }
    FieldRef::copy_all(END_PORT_SETTINGS, info.as_bytes_mut(), wanted.as_bytes());
    for count in VIOLATION_COUNTS.iter().filter(|count| count.read(wanted.as_bytes()) == 0) {
        count.write(info.as_bytes_mut(), 0);
    }
    Ok(())
}

fn merge_link(info: &mut PortInfo, wanted: &PortInfo) -> Result<(), InvalidField> {
    FieldRef::copy_all(LINK_SETTINGS, info.as_bytes_mut(), wanted.as_bytes());
    for (field, rule, invalid) in CHECKED {
        let mut value = field.read(wanted.as_bytes()) as u8;
        let is_valid = match rule {
            _ if value == 0 => continue,
            _ if (*invalid, value)
                == (InvalidField::EXTENDED_SPEED_ENABLED, NO_EXTENDED_SPEEDS) =>
            {
                true
            }
            Rule::Within(supported, all) => {
                let supported = supported.read(info.as_bytes()) as u8;
                if value == *all {
                    value = supported;
                }
                value & !supported == 0
            }
            Rule::AtMostThatOf(limit) => value <= limit.read(info.as_bytes()) as u8,
            Rule::AtMost(limit) => value <= limit.get(),
            // Armed and Active follow the state before them.
            // Asking again for the same state is allowed: the first answer may have been lost.
            Rule::NextState => match PortState::new(value) {
                PortState::ARMED | PortState::ACTIVE => value.wrapping_sub(info.state().get()) <= 1,
                other => other == PortState::DOWN,
            },
        };
        if !is_valid {
            return Err(*invalid);
        }
        field.write(info.as_bytes_mut(), value.into());
    }
    Ok(())
}
