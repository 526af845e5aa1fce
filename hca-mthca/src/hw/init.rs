//! The inbox of INIT_HCA, which tells the card where its context tables lie.

layout! {
    /// A table's base is aligned, and `_AND_LOG` ones keep its size's exponent in the low byte.
    InitHca[0x138] {
        0x014 => FLAGS: u32,
        0x030 => QP_BASE_AND_LOG: u64,
        0x048 => SRQ_BASE_AND_LOG: u64,
        0x050 => CQ_BASE_AND_LOG: u64,
        0x060 => EXTENDED_QP_BASE: u64,
        0x080 => EQ_BASE_AND_LOG: u64,
        0x090 => RDB_BASE: u64,
        0x0c0 => MULTICAST_BASE: u64,
        0x0d2 => LOG_MULTICAST_ENTRY_LEN: u16,
        0x0d6 => MULTICAST_BUCKETS: u16,
        0x0db => LOG_MULTICAST_ENTRIES: u8,
        0x0f0 => MPT_BASE: u64,
        0x0fb => LOG_MPTS: u8,
        0x100 => MTT_BASE: u64,
        0x130 => UAR_SCRATCH_BASE: u64,
    }
}
