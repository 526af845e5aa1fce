//! How fast a link or a path is.

use core::cmp::Ordering;

flags! {
    /// Numbers of lanes. An active width is one of them.
    pub struct LinkWidths: u8 {
        /// One lane.
        const X1 = 1;
        /// Four lanes.
        const X4 = 1 << 1;
        /// Eight lanes.
        const X8 = 1 << 2;
        /// Twelve lanes.
        const X12 = 1 << 3;
        /// Two lanes.
        const X2 = 1 << 4;
    }
}

flags! {
    /// Speeds of a lane. An active speed is one of them.
    pub struct LinkSpeeds: u8 {
        /// 2.5 Gb/s.
        const SDR = 1;
        /// 5 Gb/s.
        const DDR = 1 << 1;
        /// 10 Gb/s.
        const QDR = 1 << 2;
    }
}

flags! {
    /// The continuation of [`LinkSpeeds`].
    pub struct ExtendedSpeeds: u8 {
        /// 14 Gb/s.
        const FDR = 1;
        /// 25 Gb/s.
        const EDR = 1 << 1;
        /// 50 Gb/s.
        const HDR = 1 << 2;
        /// 100 Gb/s.
        const NDR = 1 << 3;
    }
}

flags! {
    /// The continuation of [`ExtendedSpeeds`].
    pub struct ExtendedSpeeds2: u8 {
        /// 200 Gb/s.
        const XDR = 1;
    }
}

unordered_code! {
    /// The rate of a path. Rates compare by speed, which their codes do not follow, and one with an
    /// unknown code counts as faster than all the known.
    ///
    /// ```
    /// use mad_core::wire::Rate;
    ///
    /// assert!(Rate::GBPS_5 < Rate::GBPS_10);
    /// assert_eq!(Rate::at_most(70), Rate::GBPS_60);
    /// ```
    pub struct Rate(u8) {
        /// It limits nothing.
        PORT = 0, "the port's own rate";
        GBPS_2_5 = 2, "2.5 Gb/s";
        GBPS_5 = 5, "5 Gb/s";
        GBPS_10 = 3, "10 Gb/s";
        GBPS_14 = 11, "14 Gb/s";
        GBPS_20 = 6, "20 Gb/s";
        GBPS_25 = 15, "25 Gb/s";
        GBPS_28 = 19, "28 Gb/s";
        GBPS_30 = 4, "30 Gb/s";
        GBPS_40 = 7, "40 Gb/s";
        GBPS_50 = 20, "50 Gb/s";
        GBPS_56 = 12, "56 Gb/s";
        GBPS_60 = 8, "60 Gb/s";
        GBPS_80 = 9, "80 Gb/s";
        GBPS_100 = 16, "100 Gb/s";
        GBPS_112 = 13, "112 Gb/s";
        GBPS_120 = 10, "120 Gb/s";
        GBPS_168 = 14, "168 Gb/s";
        GBPS_200 = 17, "200 Gb/s";
        GBPS_300 = 18, "300 Gb/s";
        GBPS_400 = 21, "400 Gb/s";
        GBPS_600 = 22, "600 Gb/s";
        GBPS_800 = 23, "800 Gb/s";
        GBPS_1200 = 24, "1200 Gb/s";
        GBPS_1600 = 25, "1600 Gb/s";
    }
}

impl Rate {
    /// The nominal Gb/s, rounded down; `None` for [`PORT`](Self::PORT) or an unknown code.
    pub fn gigabits(self) -> Option<u32> {
        const FROM_CODE_2: [u16; 24] = [
            2, 10, 30, 5, 20, 40, 60, 80, 120, 14, 56, 112, 168, 25, 100, 200, 300, 28, 50, 400,
            600, 800, 1200, 1600,
        ];
        FROM_CODE_2.get(usize::from(self.0.wrapping_sub(2))).map(|&gigabits| gigabits.into())
    }

    /// The fastest rate of no more than so many Gb/s, or else the slowest.
    pub fn at_most(gigabits: u32) -> Self {
        let known = (2..=u8::MAX).map(Self).take_while(|rate| rate.gigabits().is_some());
        known.filter(|rate| rate.gigabits() <= Some(gigabits)).max().unwrap_or(Self::GBPS_2_5)
    }
}

impl Ord for Rate {
    fn cmp(&self, other: &Self) -> Ordering {
        let rank = |rate: &Self| (rate.gigabits().unwrap_or(u32::MAX), rate.0);
        rank(self).cmp(&rank(other))
    }
}

impl PartialOrd for Rate {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

#[cfg(test)]
mod tests {
    extern crate std;

    use std::string::ToString;

    use super::Rate;

    #[test]
    fn each_rate_is_as_fast_as_its_name_says() {
        for rate in (2..=25).map(Rate::new) {
            let named = rate.to_string().split(['.', ' ']).next().unwrap().parse().ok();
            assert_eq!(rate.gigabits(), named);
            assert_eq!(Rate::at_most(named.unwrap()), rate);
            assert!(rate < Rate::new(26));
        }
        assert_eq!(Rate::at_most(0), Rate::GBPS_2_5);
    }
}
