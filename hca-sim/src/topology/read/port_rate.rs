//! What one end of a link says of its rate, and what two ends negotiate.

use crate::topology::error::Result;
use crate::topology::{LinkRate, LinkSpeed, LinkWidth, TopologyError};

// The bits of PortInfo's LinkWidthEnabled, LinkSpeedEnabled and LinkSpeedExtEnabled, best first.
const WIDTHS: [(u8, LinkWidth); 5] = [
    (8, LinkWidth::X12),
    (4, LinkWidth::X8),
    (2, LinkWidth::X4),
    (16, LinkWidth::X2),
    (1, LinkWidth::X1),
];
const SPEEDS: [(u8, LinkSpeed); 3] =
    [(4, LinkSpeed::Qdr), (2, LinkSpeed::Ddr), (1, LinkSpeed::Sdr)];
const EXTENDED_SPEEDS: [(u8, LinkSpeed); 5] = [
    (32, LinkSpeed::Xdr),
    (8, LinkSpeed::Ndr),
    (4, LinkSpeed::Hdr),
    (2, LinkSpeed::Edr),
    (1, LinkSpeed::Fdr),
];

/// What ibsim gives a link of which nothing is said.
const DEFAULT: LinkRate = LinkRate::new(LinkWidth::X4, LinkSpeed::Sdr);

#[derive(Clone, Copy)]
pub(super) enum Mask {
    Width,
    Speed,
    ExtendedSpeed,
}

/// ibsim's masks of enabled widths and speeds.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Enabled {
    widths: Option<u8>,
    speeds: Option<u8>,
    extended: Option<u8>,
}

impl Enabled {
    pub(super) fn set(&mut self, mask: Mask, value: u64) -> Result<()> {
        let bits = u8::try_from(value).unwrap_or(u8::MAX);
        match (mask, bits) {
            (Mask::Width, 1..=31) => self.widths = Some(bits),
            // A port at an extended speed may report 0, which ibsim reads as QDR.
            (Mask::Speed, 0) => self.speeds = Some(4),
            (Mask::Speed, 1..=7) => self.speeds = Some(bits),
            (Mask::ExtendedSpeed, 0..=15 | 32..=47) => self.extended = Some(bits),
            _ => {
                let expected = match mask {
                    Mask::Width => "widths: 1 (1x), 2 (4x), 4 (8x), 8 (12x), 16 (2x)",
                    Mask::Speed => "speeds: 1 (SDR), 2 (DDR), 4 (QDR)",
                    Mask::ExtendedSpeed => "speeds: 1 (FDR), 2 (EDR), 4 (HDR), 8 (NDR), 32 (XDR)",
                };
                return Err(TopologyError::new(format!("{value} is not a sum of {expected}")));
            }
        }
        Ok(())
    }

    pub(super) fn or(self, defaults: Self) -> Self {
        Self {
            widths: self.widths.or(defaults.widths),
            speeds: self.speeds.or(defaults.speeds),
            extended: self.extended.or(defaults.extended),
        }
    }

    fn width(self) -> Option<LinkWidth> {
        best(&WIDTHS, self.widths?)
    }

    fn speed(self) -> Option<LinkSpeed> {
        best(&EXTENDED_SPEEDS, self.extended.unwrap_or(0))
            .or_else(|| best(&SPEEDS, self.speeds?))
            .or(self.extended.map(|_| DEFAULT.speed()))
    }

    /// The best that both enable, as link training would find it.
    fn train(self, other: Self) -> Option<LinkRate> {
        let both = |a: Option<u8>, b: Option<u8>| a.zip(b).map(|(a, b)| a & b).or(a).or(b);
        let extended = |end: Self| end.extended.or(end.speeds.map(|_| 0));
        let common = Self {
            widths: both(self.widths, other.widths),
            speeds: both(self.speeds, other.speeds),
            extended: both(extended(self), extended(other)),
        };
        let both_extended = self.extended > Some(0) && other.extended > Some(0);
        if [common.widths, common.speeds].contains(&Some(0))
            || (both_extended && common.extended == Some(0))
        {
            return None;
        }
        let width = common.width().unwrap_or(DEFAULT.width());
        Some(LinkRate::new(width, common.speed().unwrap_or(DEFAULT.speed())))
    }
}

fn best<T: Copy>(table: &[(u8, T)], mask: u8) -> Option<T> {
    table.iter().find(|(bit, _)| mask & bit != 0).map(|&(_, value)| value)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum PortRate {
    /// As in `4xEDR`. ibnetdiscover prints question marks for a part that it does not know.
    Printed(Option<LinkWidth>, Option<LinkSpeed>),
    Enabled(Enabled),
}

impl Default for PortRate {
    fn default() -> Self {
        Self::Enabled(Enabled::default())
    }
}

impl PortRate {
    pub(super) fn parse(word: &[u8]) -> Result<Self> {
        let (width, speed) = match LinkWidth::split_from(word) {
            Some((width, speed)) => (Some(width), Some(speed)),
            None => (None, word.strip_prefix(b"??")),
        };
        match (speed, speed.and_then(LinkSpeed::from_name)) {
            (Some(b"???"), speed) | (_, speed @ Some(_)) => Ok(Self::Printed(width, speed)),
            _ => Err(LinkRate::parse_error(word)),
        }
    }

    pub(super) fn is_printed(self) -> bool {
        matches!(self, Self::Printed(..))
    }

    pub(super) fn is_unknown(self) -> bool {
        matches!(self, Self::Printed(None, _) | Self::Printed(_, None))
    }

    fn parts(self) -> (Option<LinkWidth>, Option<LinkSpeed>) {
        match self {
            Self::Printed(width, speed) => (width, speed),
            Self::Enabled(enabled) => (enabled.width(), enabled.speed()),
        }
    }

    /// The rate that this end states. What it leaves unsaid is taken from the other end.
    pub(super) fn or_from(self, other: Self) -> LinkRate {
        let ((width, speed), (other_width, other_speed)) = (self.parts(), other.parts());
        LinkRate::new(
            width.or(other_width).unwrap_or(DEFAULT.width()),
            speed.or(other_speed).unwrap_or(DEFAULT.speed()),
        )
    }

    pub(super) fn negotiate(self, other: Self) -> LinkRate {
        let trained = match (self, other) {
            (Self::Enabled(near), Self::Enabled(far)) => near.train(far),
            _ => None,
        };
        trained.unwrap_or_else(|| self.or_from(other).slower(other.or_from(self)))
    }
}
