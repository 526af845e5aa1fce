//! How PortInfo spells a link's width and speed.

use mad_core::wire::{Capabilities, Capabilities2, PortInfo};

use crate::topology::{LinkRate, LinkSpeed, LinkWidth};

const WIDTHS: [(LinkWidth, u8); 5] = [
    (LinkWidth::X1, 1),
    (LinkWidth::X4, 2),
    (LinkWidth::X8, 4),
    (LinkWidth::X12, 8),
    (LinkWidth::X2, 16),
];

/// The active speed, extended speed and second extended speed. FDR10 looks like QDR here.
const SPEEDS: [(LinkSpeed, [u8; 3]); 9] = [
    (LinkSpeed::Sdr, [1, 0, 0]),
    (LinkSpeed::Ddr, [2, 0, 0]),
    (LinkSpeed::Qdr, [4, 0, 0]),
    (LinkSpeed::Fdr10, [4, 0, 0]),
    (LinkSpeed::Fdr, [4, 1, 0]),
    (LinkSpeed::Edr, [4, 2, 0]),
    (LinkSpeed::Hdr, [4, 4, 0]),
    (LinkSpeed::Ndr, [4, 8, 0]),
    (LinkSpeed::Xdr, [4, 8, 1]),
];

fn code_of<K: PartialEq + Copy, V: Copy + Default>(table: &[(K, V)], key: K) -> V {
    table.iter().find(|(candidate, _)| *candidate == key).map(|&(_, code)| code).unwrap_or_default()
}

/// Makes `rate` the port's active one, with every slower speed and 1x supported too.
pub(super) fn advertise(rate: LinkRate, info: &mut PortInfo) {
    let width = code_of(&WIDTHS, rate.width());
    info.set_width_active(width).set_width_supported(width | 1).set_width_enabled(width | 1);

    let [speed, extended, extended2] = code_of(&SPEEDS, rate.speed());
    let up_to = |bit: u8| (bit << 1).saturating_sub(1);
    info.set_speed_active(speed)
        .set_speed_supported(up_to(speed))
        .set_speed_enabled(up_to(speed))
        .set_extended_speed_active(extended)
        .set_extended_speed_supported(up_to(extended))
        .set_extended_speed_enabled(up_to(extended))
        .set_extended_speed2_active(extended2)
        .set_extended_speed2_supported(extended2)
        .set_extended_speed2_enabled(extended2);
}

/// Adds to an end port what a reader needs to believe that one of the node's links has `rate`.
pub(super) fn add_capabilities(rate: LinkRate, info: &mut PortInfo) {
    let mut second = info.capabilities2();
    for (needed, flag) in [
        (rate.width() == LinkWidth::X2, Capabilities2::WIDTH_2X),
        (rate.speed() >= LinkSpeed::Hdr, Capabilities2::SPEED_HDR),
        (rate.speed() >= LinkSpeed::Ndr, Capabilities2::SPEED_NDR),
        (
            rate.speed() >= LinkSpeed::Xdr,
            Capabilities2::SPEED_XDR | Capabilities2::EXTENDED_SPEEDS2,
        ),
    ] {
        if needed {
            second |= flag;
        }
    }
    let mut first = info.capabilities();
    if rate.speed() >= LinkSpeed::Fdr {
        first |= Capabilities::EXTENDED_SPEEDS;
    }
    if !second.is_empty() {
        first |= Capabilities::CAPABILITIES2;
    }
    info.set_capabilities(first).set_capabilities2(second);
}

/// The rate that a port reports, with FDR10 as QDR. `end_port` says which fields are valid: on a
/// switch it is port 0.
pub(crate) fn active_rate(info: &PortInfo, end_port: &PortInfo) -> Option<LinkRate> {
    let has_extended = end_port.capabilities().contains(Capabilities::EXTENDED_SPEEDS);
    let has_extended2 = has_extended
        && end_port.capabilities().contains(Capabilities::CAPABILITIES2)
        && end_port.capabilities2().contains(Capabilities2::EXTENDED_SPEEDS2);
    let (field, code) = match (info.extended_speed2_active(), info.extended_speed_active()) {
        (code @ 1.., _) if has_extended2 => (2, code),
        (_, code @ 1..) if has_extended => (1, code),
        _ => (0, info.speed_active()),
    };
    let (width, _) = WIDTHS.iter().find(|(_, code)| *code == info.width_active())?;
    let (speed, _) = SPEEDS.iter().find(|(_, codes)| codes[field] == code)?;
    Some(LinkRate::new(*width, *speed))
}
