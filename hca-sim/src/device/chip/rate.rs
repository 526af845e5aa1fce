//! How PortInfo spells a link's width and speed, and how two ends agree on them.

use mad_core::wire::{
    Capabilities, Capabilities2, ExtendedSpeeds, ExtendedSpeeds2, LinkSpeeds, LinkWidths, PortInfo,
};

use super::{Chip, ChipPort};
use crate::topology::{LinkRate, LinkSpeed, LinkWidth};

/// The value of LinkSpeedExtEnabled that is no mask, and turns them all off.
const NO_EXTENDED_SPEEDS: u8 = 30;

const WIDTHS: [(LinkWidth, LinkWidths); 5] = [
    (LinkWidth::X1, LinkWidths::X1),
    (LinkWidth::X4, LinkWidths::X4),
    (LinkWidth::X8, LinkWidths::X8),
    (LinkWidth::X12, LinkWidths::X12),
    (LinkWidth::X2, LinkWidths::X2),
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

pub(super) fn set_active(rate: LinkRate, info: &mut PortInfo) {
    let [speed, extended, extended2] = code_of(&SPEEDS, rate.speed());
    info.set_width_active(code_of(&WIDTHS, rate.width()))
        .set_speed_active(LinkSpeeds::from_bits_retain(speed))
        .set_extended_speed_active(ExtendedSpeeds::from_bits_retain(extended))
        .set_extended_speed2_active(ExtendedSpeeds2::from_bits_retain(extended2));
}

impl Chip {
    /// Has a port support and enable this rate, and those below it.
    pub(crate) fn support(&mut self, number: u8, rate: LinkRate) {
        let port = self.port_mut(number);
        port.supported = rate;
        advertise(rate, &mut port.info);
        add_capabilities(rate, &mut self.port_mut(self.end_port(number)).info);
    }
}

/// Two lanes are for the extended speeds.
fn has_two_lanes(rate: LinkRate) -> bool {
    rate.width() == LinkWidth::X2 || rate.width() > LinkWidth::X2 && rate.speed() >= LinkSpeed::Fdr
}

fn advertise(rate: LinkRate, info: &mut PortInfo) {
    let narrow = if has_two_lanes(rate) { LinkWidth::X2 } else { LinkWidth::X1 };
    let widths = [LinkWidth::X1, narrow, LinkWidth::X4.min(rate.width()), rate.width()];
    let widths =
        widths.into_iter().fold(LinkWidths::NONE, |mask, width| mask | code_of(&WIDTHS, width));
    info.set_width_supported(widths).set_width_enabled(widths);

    let [speed, extended, extended2] = code_of(&SPEEDS, rate.speed());
    let up_to = |bit: u8| (bit << 1).saturating_sub(1);
    let speeds = LinkSpeeds::from_bits_retain(up_to(speed));
    let extended = ExtendedSpeeds::from_bits_retain(up_to(extended));
    let extended2 = ExtendedSpeeds2::from_bits_retain(extended2);
    info.set_speed_supported(speeds)
        .set_speed_enabled(speeds)
        .set_extended_speed_supported(extended)
        .set_extended_speed_enabled(extended)
        .set_extended_speed2_supported(extended2)
        .set_extended_speed2_enabled(extended2);
}

impl ChipPort {
    fn enables(&self, speed: LinkSpeed) -> bool {
        let extended = match self.info.extended_speed_enabled().bits() {
            NO_EXTENDED_SPEEDS => 0,
            mask => mask,
        };
        match code_of(&SPEEDS, speed) {
            _ if speed == LinkSpeed::Fdr10
                && !(self.enables_fdr10 && self.supported.speed() == speed) =>
            {
                false
            }
            [bit, 0, 0] => self.info.speed_enabled().bits() & bit != 0,
            [_, bit, 0] => extended & bit != 0,
            [_, below, bit] => {
                extended & below != 0 && self.info.extended_speed2_enabled().bits() & bit != 0
            }
        }
    }

    /// The best width and the best speed that both ends enable; `None` if they share none.
    pub(crate) fn negotiate(&self, far: &Self) -> Option<LinkRate> {
        let is_shared =
            |width| [self, far].iter().all(|end| end.info.width_enabled().contains(width));
        let widths = WIDTHS.iter().filter(|(_, bit)| is_shared(*bit)).map(|&(width, _)| width);
        let speeds = SPEEDS.iter().map(|&(speed, _)| speed);
        let speed = speeds.filter(|&speed| self.enables(speed) && far.enables(speed)).max()?;
        Some(LinkRate::new(widths.max()?, speed))
    }

    pub(crate) fn train_to(&mut self, rate: LinkRate) {
        self.rate = rate;
        set_active(rate, &mut self.info);
    }
}

/// Sets the end port's capability bits without which an SM ignores the fields that state `rate`.
fn add_capabilities(rate: LinkRate, info: &mut PortInfo) {
    let mut second = info.capabilities2();
    for (needed, flag) in [
        (has_two_lanes(rate), Capabilities2::WIDTH_2X),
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
    info.set_capabilities(first).set_capabilities2(second);
}

/// The rate that a port reports, with FDR10 as QDR. `end_port` says which fields are valid: on a
/// switch it is port 0.
pub(crate) fn active_rate(info: &PortInfo, end_port: &PortInfo) -> Option<LinkRate> {
    let has_extended = end_port.capabilities().contains(Capabilities::EXTENDED_SPEEDS);
    let has_extended2 = has_extended
        && end_port.capabilities().contains(Capabilities::CAPABILITIES2)
        && end_port.capabilities2().contains(Capabilities2::EXTENDED_SPEEDS2);
    let (field, code) =
        match (info.extended_speed2_active().bits(), info.extended_speed_active().bits()) {
            (code @ 1.., _) if has_extended2 => (2, code),
            (_, code @ 1..) if has_extended => (1, code),
            _ => (0, info.speed_active().bits()),
        };
    let (width, _) = WIDTHS.iter().find(|(_, code)| *code == info.width_active())?;
    let (speed, _) = SPEEDS.iter().find(|(_, codes)| codes[field] == code)?;
    Some(LinkRate::new(*width, *speed))
}

/// The widest width and the fastest speed that a port says it has, with FDR10 as QDR.
pub(crate) fn supported_rate(info: &PortInfo, end_port: &PortInfo) -> Option<LinkRate> {
    let highest = |mask: u8| mask.checked_ilog2().map_or(0, |bit| 1 << bit);
    let widths = WIDTHS.iter().filter(|(_, bit)| info.width_supported().contains(*bit));
    let mut best = *info;
    best.set_width_active(widths.max_by_key(|(width, _)| width)?.1)
        .set_speed_active(LinkSpeeds::from_bits_retain(highest(info.speed_supported().bits())))
        .set_extended_speed_active(ExtendedSpeeds::from_bits_retain(highest(
            info.extended_speed_supported().bits(),
        )))
        .set_extended_speed2_active(ExtendedSpeeds2::from_bits_retain(highest(
            info.extended_speed2_supported().bits(),
        )));
    active_rate(&best, end_port)
}
