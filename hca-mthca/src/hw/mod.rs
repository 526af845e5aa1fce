//! The card's formats. Nothing here touches the card, and everything in it is big-endian.

#[macro_use]
mod layout;

pub(crate) mod address;
pub(crate) mod command;
pub(crate) mod context;
pub(crate) mod entries;
pub(crate) mod init;
pub(crate) mod qp_context;
pub(crate) mod query;
pub(crate) mod wqe;

pub(crate) const PORTS: u32 = 2;
/// The longest tables of a port that the driver reads.
pub(crate) const MAX_PKEYS: usize = 64;
pub(crate) const MAX_GUIDS: usize = 32;

/// Offsets in BAR 0.
pub(crate) mod register {
    pub(crate) const WINDOW_LEN: u32 = 1 << 20;
    /// The command register's six words of parameters.
    pub(crate) const HCR: u32 = 0x8_0680;
    pub(crate) const HCR_OUTPUT_LOW: u32 = HCR + 0x10;
    pub(crate) const HCR_STATUS: u32 = HCR + 0x18;
    /// The half of the event cause register that has EQs 0 to 31, and the half that clears it.
    pub(crate) const ECR_LOW: u32 = 0x8_0704;
    pub(crate) const ECR_CLEAR_LOW: u32 = 0x8_070c;
    pub(crate) const RESET: u32 = 0xf_0010;
    pub(crate) const INTERRUPT_CLEAR_HIGH: u32 = 0xf_00d8;
    pub(crate) const INTERRUPT_CLEAR_LOW: u32 = 0xf_00dc;
}

/// Offsets in a UAR page.
#[derive(Clone, Copy)]
pub(crate) enum Doorbell {
    Send = 0x10,
    Receive = 0x18,
    Cq = 0x20,
    Eq = 0x28,
}

/// QP, CQ and packet sequence numbers have 24 bits.
pub(crate) const NUMBER_MASK: u32 = 0xff_ffff;

/// `bits` if the condition holds, and otherwise none.
pub(crate) const fn bits_if(condition: bool, bits: u32) -> u32 {
    if condition { bits } else { 0 }
}

/// The smallest power of two that is at least `count`, as its exponent.
pub(crate) const fn log2_ceil(count: u32) -> u8 {
    u32::BITS.wrapping_sub(count.saturating_sub(1).leading_zeros()) as u8
}

/// Two to a power that the card gave, which may be anything.
pub(crate) const fn power_of_two(exponent: u8) -> u32 {
    1u32.wrapping_shl(if exponent < 31 { exponent as u32 } else { 31 })
}
