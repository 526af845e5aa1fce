//! How much of everything the driver makes room for.

use core::time::Duration;

use mad_core::driver::QueueDepths;

/// The bounds keep every size that is derived from a profile within 32 bits.
macro_rules! profile {
    (
        $(#[$meta:meta])* pub struct Profile {
            $($(#[$doc:meta])* $field:ident, $with:ident = $at_first:literal, $least:literal..=$most:literal;)*
        }
    ) => {
        $(#[$meta])*
        pub struct Profile {
            mad_depths: QueueDepths,
            command_timeout: Duration,
            $($field: u32,)*
        }

        impl Profile {
            /// Room for MADs on both ports, at up to these depths, and for no data objects. A
            /// program that starts the card with such a constant links no code for them.
            pub const fn new(mad_depths: QueueDepths) -> Self {
                Self { mad_depths, command_timeout: Duration::from_secs(60), $($field: $at_first),* }
            }
            $(
                $(#[$doc])*
                pub const fn $field(&self) -> u32 {
                    self.$field
                }

                #[doc = concat!(
                    "Changes [`", stringify!($field), "`](Self::", stringify!($field), "), to the ",
                    "nearest value from ", stringify!($least), " to ", stringify!($most), "."
                )]
                #[must_use]
                pub const fn $with(mut self, $field: u32) -> Self {
                    self.$field = clamp($field, $least, $most);
                    self
                }
            )*
        }
    };
}

profile! {
    /// The sizes of the driver's tables and the card's.
    ///
    /// It costs [`arena_len`](Self::arena_len) bytes of storage. DMA memory is taken only when a
    /// queue or a region is made.
    ///
    /// ```
    /// use hca_mthca::Profile;
    /// use mad_core::driver::QueueDepths;
    ///
    /// const MADS_ONLY: Profile = Profile::new(QueueDepths::new(4, 4));
    /// const SERVER: Profile = Profile::DEFAULT.with_qps(1000).with_work_requests(64_000);
    ///
    /// let arena = [0u8; MADS_ONLY.arena_len()];
    /// assert!(arena.len() < 4096 && arena.len() < SERVER.arena_len());
    /// ```
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Profile {
        /// Protection domains.
        pds, with_pds = 0, 0..=32_768;
        /// Memory regions.
        regions, with_regions = 0, 0..=131_072;
        /// Address handles.
        address_handles, with_address_handles = 0, 0..=131_072;
        /// Completion queues for data.
        cqs, with_cqs = 0, 0..=65_536;
        /// Shared receive queues.
        srqs, with_srqs = 0, 0..=512;
        /// Data queue pairs.
        qps, with_qps = 0, 0..=65_536;
        /// Pairs of a QP and a multicast group. One group takes up to 56 QPs.
        multicast_attachments, with_multicast_attachments = 0, 0..=4096;
        /// The send and receive depths of all data QPs and SRQs, added up.
        work_requests, with_work_requests = 0, 0..=4_194_304;
        /// The pages of all data QPs, SRQs and CQs, each of which takes whole pages. A CQ entry
        /// is 32 bytes; a work request of up to two segments is 64, or 160 for a UD send. An RC or
        /// UC send queue has one more than its depth.
        queue_pages, with_queue_pages = 0, 0..=1_048_576;
        /// The pages of all regions.
        region_pages, with_region_pages = 0, 0..=8_388_608;
        /// The most segments in one work request; 4 at first. Each costs 24 bytes of storage for
        /// every work request.
        max_segments, with_max_segments = 4, 1..=59;
        /// The most reads and atomics that a QP's peer may have open; 4 at first. It is rounded up
        /// to a power of two, and costs only the card's memory.
        responder_resources, with_responder_resources = 4, 1..=128;
    }
}

const fn clamp(value: u32, least: u32, most: u32) -> u32 {
    if value < least {
        least
    } else if value > most {
        most
    } else {
        value
    }
}

impl Profile {
    /// [`QueueDepths::DEFAULT`] for MADs; 16 PDs and SRQs; 64 each of QPs, CQs, address handles and
    /// multicast attachments; 256 regions of 64 MiB in all; 4,096 work requests; 1,024 queue pages.
    pub const DEFAULT: Self = Self::new(QueueDepths::DEFAULT)
        .with_pds(16)
        .with_srqs(16)
        .with_qps(64)
        .with_cqs(64)
        .with_address_handles(64)
        .with_multicast_attachments(64)
        .with_regions(256)
        .with_region_pages(16_384)
        .with_work_requests(4096)
        .with_queue_pages(1024);

    /// The most that [`open_port`](mad_core::driver::Driver::open_port) grants.
    pub const fn mad_depths(&self) -> QueueDepths {
        self.mad_depths
    }

    /// Changes [`mad_depths`](Self::mad_depths).
    #[must_use]
    pub const fn with_mad_depths(mut self, mad_depths: QueueDepths) -> Self {
        self.mad_depths = mad_depths;
        self
    }

    /// How long a firmware command may take before the card counts as hung. At first it is 60 s,
    /// as in Linux, because traffic can starve the firmware.
    pub const fn command_timeout(&self) -> Duration {
        self.command_timeout
    }

    /// Changes [`command_timeout`](Self::command_timeout).
    #[must_use]
    pub const fn with_command_timeout(mut self, command_timeout: Duration) -> Self {
        self.command_timeout = command_timeout;
        self
    }

    /// Every other data object needs a domain.
    pub(crate) const fn has_data(&self) -> bool {
        self.pds != 0 || self.cqs != 0
    }
}

impl Default for Profile {
    fn default() -> Self {
        Self::DEFAULT
    }
}
