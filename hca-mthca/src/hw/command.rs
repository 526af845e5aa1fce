//! The firmware's commands.

/// One command, apart from its mailboxes.
#[derive(Clone, Copy)]
pub(crate) struct Command {
    pub name: &'static str,
    pub opcode: u8,
    /// Chooses a variant of the command.
    pub variant: u8,
    /// The input modifier, which mostly names an object.
    pub object: u32,
    pub writes_outbox: bool,
}

impl Command {
    pub(crate) const fn on(self, object: u32) -> Self {
        Self { object, ..self }
    }

    pub(crate) const fn variant(self, variant: u8) -> Self {
        Self { variant, ..self }
    }

    const fn with_outbox(self) -> Self {
        Self { writes_outbox: true, ..self }
    }
}

macro_rules! commands {
    ($($(#[$meta:meta])* $name:ident = $opcode:literal $(.$option:ident($($value:literal)?))*;)*) => {$(
        $(#[$meta])*
        pub(crate) const $name: Command = Command {
            name: stringify!($name),
            opcode: $opcode,
            variant: 0,
            object: 0,
            writes_outbox: false,
        }$(.$option($($value)?))*;
    )*};
}

commands! {
    SYS_EN = 0x01;
    SYS_DIS = 0x02;
    QUERY_DEV_LIM = 0x03 .with_outbox();
    QUERY_FW = 0x04 .with_outbox();
    QUERY_DDR = 0x05 .with_outbox();
    QUERY_ADAPTER = 0x06 .with_outbox();
    INIT_HCA = 0x07;
    CLOSE_HCA = 0x08;
    INIT_IB = 0x09;
    CLOSE_IB = 0x0a;
    SET_IB = 0x0c;
    SW2HW_MPT = 0x0d;
    /// The variant that returns no entry.
    HW2SW_MPT = 0x0f .variant(1);
    WRITE_MTT = 0x11;
    MAP_EQ = 0x12;
    SW2HW_EQ = 0x13;
    HW2SW_EQ = 0x14 .with_outbox();
    SW2HW_CQ = 0x16;
    HW2SW_CQ = 0x17 .with_outbox();
    RST2INIT_QP = 0x19;
    INIT2RTR_QP = 0x1a;
    RTR2RTS_QP = 0x1b;
    RTS2RTS_QP = 0x1c;
    SQERR2RTS_QP = 0x1d;
    ANY2ERR_QP = 0x1e;
    RTS2SQD_QP = 0x1f;
    SQD2RTS_QP = 0x20;
    /// The variant that works from any state.
    ERR2RST_QP = 0x21 .variant(2) .with_outbox();
    QUERY_QP = 0x22 .with_outbox();
    CONF_SPECIAL_QP = 0x23;
    MAD_IFC = 0x24 .with_outbox();
    WRITE_MGM = 0x26;
    MGID_HASH = 0x27;
    INIT2INIT_QP = 0x2d;
    SQD2SQD_QP = 0x38;
}

/// In the last word of the command register: set by the driver, cleared by the firmware.
pub(crate) const GO: u32 = 1 << 23;
/// The token of a command whose end is polled for.
pub(crate) const POLLED_TOKEN: u32 = 0xffff << 16;

/// In the input modifier of MAP_EQ.
pub(crate) const UNMAP: u32 = 1 << 31;
/// In the input modifier of RTS2SQD_QP.
pub(crate) const NOTIFY_WHEN_DRAINED: u32 = 1 << 31;

/// Variants of MAD_IFC.
pub(crate) const SKIP_KEY_CHECKS: u8 = 3;
pub(crate) const WITH_RECEIVE_DETAILS: u8 = 4;
/// The status of a MAD_IFC that has no reply.
pub(crate) const MAD_DISCARDED: u8 = 0x30;

layout! {
    /// What follows the MAD in the inbox of MAD_IFC.
    ReceiveDetails[0x68] {
        0x00 => LOCAL_QP: u32,
        0x08 => SOURCE_QP: u32,
        /// In the upper half.
        0x0c => SERVICE_LEVEL: u8,
        0x0d => GRH_AND_PATH_BITS: u8,
        0x0e => SOURCE_LID: u16,
        0x12 => PKEY_INDEX: u16,
        0x40 => GRH: [u8; 40],
    }
}

layout! {
    InitIb[0x38] {
        /// The MTU in bits 15:12, the width in 11:8 and the lanes in 7:4.
        0x00 => LINK: u32,
        0x06 => GUIDS: u16,
        0x0a => PKEYS: u16,
    }
}

layout! {
    SetIb[0x40] {
        0x04 => CAPABILITIES: u32,
    }
}
