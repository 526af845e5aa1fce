//! What a Set of PortInfo may change. A Set with any invalid field changes nothing.

use super::responder::Target;
use crate::driver::{InvalidField, PortEvent};
use crate::wire::{
    ExtendedSpeeds, ExtendedSpeeds2, Lid, LinkSpeeds, LinkWidths, Mtu, PhysicalState, PortInfo,
    PortState,
};

const ALL_WIDTHS: u8 = 0xff;
const ALL_SPEEDS: u8 = 0xf;
const ALL_EXTENDED_SPEEDS: u8 = 31;
const NO_EXTENDED_SPEEDS: u8 = 30;
const ALL_EXTENDED_SPEEDS2: u8 = 7;

pub(super) fn set(
    target: &mut Target<'_>,
    port: u8,
    wanted: &PortInfo,
) -> Result<(), InvalidField> {
    let old = target.device.port_info(port);
    let mut new = old;
    let is_end_port = port == 0 || !target.is_switch();
    if is_end_port {
        merge_addresses(&mut new, wanted)?;
    }
    merge_link(&mut new, wanted)?;
    merge_states(&mut new, wanted)?;
    target.device.set_port_info(port, &new);

    let changes = [
        (PortEvent::LidChanged, (old.lid(), old.lmc()) != (new.lid(), new.lmc())),
        (PortEvent::GidChanged, old.gid_prefix() != new.gid_prefix()),
        (
            PortEvent::SmChanged,
            (old.sm_lid(), old.sm_service_level()) != (new.sm_lid(), new.sm_service_level()),
        ),
        (PortEvent::ClientReregister, wanted.client_reregister()),
        (PortEvent::Active, old.state() != new.state() && new.state() == PortState::ACTIVE),
    ];
    for (event, happened) in changes {
        if happened && is_end_port {
            target.device.raise(port, event);
        }
    }
    Ok(())
}

fn require(field: InvalidField, is_valid: bool) -> Result<(), InvalidField> {
    if is_valid { Ok(()) } else { Err(field) }
}

fn merge_addresses(info: &mut PortInfo, wanted: &PortInfo) -> Result<(), InvalidField> {
    require(InvalidField::LID, wanted.lid() <= Lid::LAST_UNICAST)?;
    require(InvalidField::SM_LID, wanted.sm_lid() <= Lid::LAST_UNICAST)?;
    // A violation count can be cleared, but not forged.
    let kept = |count: u16, wanted: u16| if wanted == 0 { 0 } else { count };
    let old = *info;
    info.set_m_key(wanted.m_key())
        .set_m_key_lease_period(wanted.m_key_lease_period())
        .set_m_key_protection(wanted.m_key_protection())
        .set_gid_prefix(wanted.gid_prefix())
        .set_lid(wanted.lid())
        .set_lmc(wanted.lmc())
        .set_sm_lid(wanted.sm_lid())
        .set_sm_service_level(wanted.sm_service_level())
        .set_subnet_timeout(wanted.subnet_timeout())
        .set_init_type_reply(wanted.init_type_reply())
        .set_m_key_violations(kept(old.m_key_violations(), wanted.m_key_violations()))
        .set_pkey_violations(kept(old.pkey_violations(), wanted.pkey_violations()))
        .set_qkey_violations(kept(old.qkey_violations(), wanted.qkey_violations()));
    Ok(())
}

/// The new value of an "enabled" mask, in which 0 changes nothing and `all` is all that is
/// supported.
fn enabled(all: u8, [wanted, current, supported]: [u8; 3]) -> Option<u8> {
    match wanted {
        0 => Some(current),
        _ if wanted == all => Some(supported),
        _ => (wanted & !supported == 0).then_some(wanted),
    }
}

fn merge_link(info: &mut PortInfo, wanted: &PortInfo) -> Result<(), InvalidField> {
    let old = *info;
    macro_rules! merged {
        ($type:ident, $all:ident, $enabled:ident, $supported:ident, $field:ident) => {{
            let masks = [wanted.$enabled().bits(), old.$enabled().bits(), old.$supported().bits()];
            $type::from_bits_retain(enabled($all, masks).ok_or(InvalidField::$field)?)
        }};
    }
    let widths = merged!(LinkWidths, ALL_WIDTHS, width_enabled, width_supported, WIDTH_ENABLED);
    let speeds = merged!(LinkSpeeds, ALL_SPEEDS, speed_enabled, speed_supported, SPEED_ENABLED);
    let extended = match wanted.extended_speed_enabled() {
        none if none.bits() == NO_EXTENDED_SPEEDS => none,
        _ => merged!(
            ExtendedSpeeds,
            ALL_EXTENDED_SPEEDS,
            extended_speed_enabled,
            extended_speed_supported,
            EXTENDED_SPEED_ENABLED
        ),
    };
    let extended2 = merged!(
        ExtendedSpeeds2,
        ALL_EXTENDED_SPEEDS2,
        extended_speed2_enabled,
        extended_speed2_supported,
        EXTENDED_SPEED2_ENABLED
    );
    info.set_width_enabled(widths)
        .set_speed_enabled(speeds)
        .set_extended_speed_enabled(extended)
        .set_extended_speed2_enabled(extended2);

    require(InvalidField::NEIGHBOR_MTU, wanted.neighbor_mtu() <= old.mtu_capability())?;
    if wanted.neighbor_mtu() >= Mtu::BYTES_256 {
        info.set_neighbor_mtu(wanted.neighbor_mtu());
    }
    require(InvalidField::OPERATIONAL_VLS, wanted.operational_vls() <= old.vl_capability())?;
    if wanted.operational_vls() != 0 {
        info.set_operational_vls(wanted.operational_vls());
    }
    info.set_vl_high_limit(wanted.vl_high_limit())
        .set_vl_stall_count(wanted.vl_stall_count())
        .set_head_of_queue_life(wanted.head_of_queue_life())
        .set_enforce_inbound(wanted.enforce_inbound())
        .set_enforce_outbound(wanted.enforce_outbound())
        .set_filter_raw_inbound(wanted.filter_raw_inbound())
        .set_filter_raw_outbound(wanted.filter_raw_outbound())
        .set_physical_error_threshold(wanted.physical_error_threshold())
        .set_overrun_error_threshold(wanted.overrun_error_threshold());
    Ok(())
}

fn merge_states(info: &mut PortInfo, wanted: &PortInfo) -> Result<(), InvalidField> {
    match (info.state(), wanted.state()) {
        (_, PortState::NO_CHANGE) => {}
        // Asking again for the same state is allowed: the first answer may have been lost.
        (_, PortState::DOWN)
        | (PortState::INITIALIZE | PortState::ARMED, PortState::ARMED)
        | (PortState::ARMED | PortState::ACTIVE, PortState::ACTIVE) => {
            info.set_state(wanted.state());
        }
        _ => return Err(InvalidField::STATE),
    }
    require(InvalidField::PHYSICAL_STATE, wanted.physical_state() <= PhysicalState::DISABLED)?;
    if wanted.physical_state() != PhysicalState::NO_CHANGE {
        info.set_physical_state(wanted.physical_state());
    }
    require(
        InvalidField::LINK_DOWN_DEFAULT_STATE,
        wanted.link_down_default_state() <= PhysicalState::POLLING,
    )?;
    if wanted.link_down_default_state() != PhysicalState::NO_CHANGE {
        info.set_link_down_default_state(wanted.link_down_default_state());
    }
    Ok(())
}
