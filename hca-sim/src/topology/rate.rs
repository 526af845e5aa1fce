//! Link widths, lane speeds and the rates that they make.

use std::fmt;
use std::str::FromStr;

use super::TopologyError;
use super::text::excerpt;

/// The number of lanes in a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum LinkWidth {
    /// One lane.
    X1,
    /// Two lanes.
    X2,
    /// Four lanes.
    X4,
    /// Eight lanes.
    X8,
    /// Twelve lanes.
    X12,
}

impl LinkWidth {
    /// The number of lanes.
    pub const fn lanes(self) -> u8 {
        match self {
            Self::X1 => 1,
            Self::X2 => 2,
            Self::X4 => 4,
            Self::X8 => 8,
            Self::X12 => 12,
        }
    }

    /// Reads `4x` from the start of the text, and returns what follows it.
    pub(super) fn split_from(text: &[u8]) -> Option<(Self, &[u8])> {
        let x = text.iter().position(|byte| byte.eq_ignore_ascii_case(&b'x'))?;
        let width = match &text[..x] {
            b"1" => Self::X1,
            b"2" => Self::X2,
            b"4" => Self::X4,
            b"8" => Self::X8,
            b"12" => Self::X12,
            _ => return None,
        };
        Some((width, &text[x + 1..]))
    }
}

impl fmt::Display for LinkWidth {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x", self.lanes())
    }
}

/// The speed of one lane. Slower speeds sort first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum LinkSpeed {
    /// 2 Gb/s of data.
    Sdr,
    /// 4 Gb/s of data.
    Ddr,
    /// 8 Gb/s of data.
    Qdr,
    /// 10 Gb/s of data. It is Mellanox's own, and shows as QDR in PortInfo.
    Fdr10,
    /// 13.64 Gb/s of data.
    Fdr,
    /// 25 Gb/s of data.
    Edr,
    /// 50 Gb/s of data.
    Hdr,
    /// 100 Gb/s of data.
    Ndr,
    /// 200 Gb/s of data.
    Xdr,
}

impl LinkSpeed {
    const ALL: [Self; 9] = [
        Self::Sdr,
        Self::Ddr,
        Self::Qdr,
        Self::Fdr10,
        Self::Fdr,
        Self::Edr,
        Self::Hdr,
        Self::Ndr,
        Self::Xdr,
    ];

    pub(super) fn from_name(name: &[u8]) -> Option<Self> {
        Self::ALL.into_iter().find(|speed| name.eq_ignore_ascii_case(speed.name().as_bytes()))
    }

    const fn name(self) -> &'static str {
        match self {
            Self::Sdr => "SDR",
            Self::Ddr => "DDR",
            Self::Qdr => "QDR",
            Self::Fdr10 => "FDR10",
            Self::Fdr => "FDR",
            Self::Edr => "EDR",
            Self::Hdr => "HDR",
            Self::Ndr => "NDR",
            Self::Xdr => "XDR",
        }
    }

    const fn kilobits_per_second(self) -> u32 {
        match self {
            Self::Sdr => 2_000_000,
            Self::Ddr => 4_000_000,
            Self::Qdr => 8_000_000,
            Self::Fdr10 => 10_000_000,
            // 14.0625 Gbaud, coded 64b/66b.
            Self::Fdr => 13_636_364,
            Self::Edr => 25_000_000,
            Self::Hdr => 50_000_000,
            Self::Ndr => 100_000_000,
            Self::Xdr => 200_000_000,
        }
    }
}

impl fmt::Display for LinkSpeed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// A link's width and speed. It prints and parses as ibnetdiscover spells it.
///
/// ```
/// use hca_sim::topology::LinkRate;
///
/// let rate: LinkRate = "4xEDR".parse()?;
/// assert_eq!(rate.megabits_per_second(), 100_000);
/// # Ok::<(), hca_sim::topology::TopologyError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LinkRate {
    width: LinkWidth,
    speed: LinkSpeed,
}

impl LinkRate {
    /// The rate of that many lanes at that speed.
    pub const fn new(width: LinkWidth, speed: LinkSpeed) -> Self {
        Self { width, speed }
    }

    /// The number of lanes.
    pub const fn width(self) -> LinkWidth {
        self.width
    }

    /// The speed of each lane.
    pub const fn speed(self) -> LinkSpeed {
        self.speed
    }

    /// The data rate in one direction, after line coding.
    pub const fn megabits_per_second(self) -> u32 {
        self.speed.kilobits_per_second() * self.width.lanes() as u32 / 1000
    }

    /// The figure by which ibstat and the SA name it: the signalling rate up to FDR, and the data
    /// rate after it. It is rounded down.
    pub const fn nominal_gigabits(self) -> u32 {
        match self.speed {
            LinkSpeed::Sdr | LinkSpeed::Ddr | LinkSpeed::Qdr => self.megabits_per_second() / 800,
            LinkSpeed::Fdr => 14 * self.width.lanes() as u32,
            _ => self.megabits_per_second() / 1000,
        }
    }

    /// Whether it is neither wider nor faster than the other.
    pub fn is_within(self, other: Self) -> bool {
        self.width <= other.width && self.speed <= other.speed
    }

    /// The one that carries less. Lane speed breaks a tie, so that their order does not matter.
    pub(super) fn slower(self, other: Self) -> Self {
        std::cmp::min_by_key(self, other, |rate| (rate.megabits_per_second(), rate.speed))
    }

    pub(super) fn from_bytes(text: &[u8]) -> Option<Self> {
        let (width, speed) = LinkWidth::split_from(text)?;
        Some(Self::new(width, LinkSpeed::from_name(speed)?))
    }

    pub(super) fn parse_error(text: &[u8]) -> TopologyError {
        TopologyError::new(format!(
            "`{}` is not a link rate: expected 1x, 2x, 4x, 8x or 12x, \
             then SDR, DDR, QDR, FDR10, FDR, EDR, HDR, NDR or XDR",
            excerpt(text)
        ))
    }
}

impl fmt::Display for LinkRate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.width, self.speed)
    }
}

impl FromStr for LinkRate {
    type Err = TopologyError;

    fn from_str(text: &str) -> Result<Self, TopologyError> {
        Self::from_bytes(text.as_bytes()).ok_or_else(|| Self::parse_error(text.as_bytes()))
    }
}
