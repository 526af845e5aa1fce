//! The firmware's commands.

use core::marker::PhantomData;

/// One command, apart from the contents of its mailboxes.
#[derive(Clone, Copy)]
pub(crate) struct Command<Reach = ByKeys> {
    name: &'static str,
    opcode: u8,
    variant: u8,
    /// The input modifier, which mostly names an object.
    object: u32,
    reads_inbox: bool,
    writes_outbox: bool,
    reach: PhantomData<Reach>,
}

/// It can name memory only by keys that the card has already.
#[derive(Clone, Copy)]
pub(crate) struct ByKeys;

/// Its inbox can have bus addresses, so running it is unsafe.
#[derive(Clone, Copy)]
pub(crate) struct ByAddresses;

pub(crate) type DmaCommand = Command<ByAddresses>;

impl<Reach: Copy> Command<Reach> {
    const fn new(name: &'static str, opcode: u8) -> Self {
        let (reads_inbox, writes_outbox) = (false, false);
        Self { name, opcode, variant: 0, object: 0, reads_inbox, writes_outbox, reach: PhantomData }
    }

    const fn inbox(self) -> Self {
        Self { reads_inbox: true, ..self }
    }

    const fn outbox(self) -> Self {
        Self { writes_outbox: true, ..self }
    }

    pub(crate) const fn on(self, object: u32) -> Self {
        Self { object, ..self }
    }

    /// Sets the opcode modifier.
    pub(crate) const fn variant(self, variant: u8) -> Self {
        Self { variant, ..self }
    }
}

impl DmaCommand {
    pub(crate) fn name(&self) -> &'static str {
        self.name
    }

    /// The first six words of the command register, and the last without [`GO`].
    pub(crate) fn words(&self, value: u64, inbox: u64, outbox: u64) -> ([u32; 6], u32) {
        const POLLED_TOKEN: u32 = 0xffff << 16;
        let input = if self.reads_inbox { inbox } else { value };
        let output = if self.writes_outbox { outbox } else { 0 };
        let [input, output] = [input, output].map(|both| [(both >> 32) as u32, both as u32]);
        let parameters = [input[0], input[1], self.object, output[0], output[1], POLLED_TOKEN];
        (parameters, u32::from(self.variant & 0xf) << 12 | u32::from(self.opcode))
    }
}

impl From<Command> for DmaCommand {
    fn from(
        Command { name, opcode, variant, object, reads_inbox, writes_outbox, .. }: Command,
    ) -> Self {
        Self { name, opcode, variant, object, reads_inbox, writes_outbox, reach: PhantomData }
    }
}

macro_rules! commands {
    ($type:ty: $($(#[$meta:meta])* $name:ident = $opcode:literal $(.$option:ident($($value:literal)?))*;)*) => {$(
        $(#[$meta])*
        pub(crate) const $name: $type = <$type>::new(stringify!($name), $opcode)$(.$option($($value)?))*;
    )*};
}

commands! { DmaCommand:
    INIT_HCA = 0x07 .inbox();
    SW2HW_MPT = 0x0d .inbox();
    WRITE_MTT = 0x11 .inbox();
    SW2HW_EQ = 0x13 .inbox();
    SW2HW_CQ = 0x16 .inbox();
}

commands! { Command:
    SYS_EN = 0x01;
    SYS_DIS = 0x02;
    QUERY_DEV_LIM = 0x03 .outbox();
    QUERY_FW = 0x04 .outbox();
    QUERY_DDR = 0x05 .outbox();
    QUERY_ADAPTER = 0x06 .outbox();
    CLOSE_HCA = 0x08;
    INIT_IB = 0x09 .inbox();
    CLOSE_IB = 0x0a;
    SET_IB = 0x0c .inbox();
    /// The variant that returns no entry.
    HW2SW_MPT = 0x0f .variant(1);
    MAP_EQ = 0x12;
    HW2SW_EQ = 0x14 .outbox();
    HW2SW_CQ = 0x17 .outbox();
    RST2INIT_QP = 0x19 .inbox();
    INIT2RTR_QP = 0x1a .inbox();
    RTR2RTS_QP = 0x1b .inbox();
    RTS2RTS_QP = 0x1c .inbox();
    SQERR2RTS_QP = 0x1d .inbox();
    ANY2ERR_QP = 0x1e .inbox();
    RTS2SQD_QP = 0x1f .inbox();
    SQD2RTS_QP = 0x20 .inbox();
    /// The variant that works from any state.
    ERR2RST_QP = 0x21 .variant(2) .outbox();
    QUERY_QP = 0x22 .outbox();
    CONF_SPECIAL_QP = 0x23;
    MAD_IFC = 0x24 .inbox() .outbox();
    WRITE_MGM = 0x26 .inbox();
    MGID_HASH = 0x27 .inbox();
    INIT2INIT_QP = 0x2d .inbox();
    SW2HW_SRQ = 0x35 .inbox();
    HW2SW_SRQ = 0x36 .outbox();
    SQD2SQD_QP = 0x38 .inbox();
    ARM_SRQ = 0x40;
}

/// In the last word of the command register: set by the driver, cleared by the firmware.
pub(crate) const GO: u32 = 1 << 23;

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
