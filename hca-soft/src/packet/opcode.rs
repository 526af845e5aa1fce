//! An opcode is a transport ORed with an operation, such as `RC | SEND_ONLY`.

#![expect(missing_docs, reason = "they have the architecture's names")]

pub const RC: u8 = 0x00;
pub const UC: u8 = 0x20;
pub const UD: u8 = 0x60;
/// The bits that name the transport.
pub const TRANSPORT: u8 = 0xe0;

pub const SEND_FIRST: u8 = 0x00;
pub const SEND_MIDDLE: u8 = 0x01;
pub const SEND_LAST: u8 = 0x02;
pub const SEND_LAST_WITH_IMMEDIATE: u8 = 0x03;
pub const SEND_ONLY: u8 = 0x04;
pub const SEND_ONLY_WITH_IMMEDIATE: u8 = 0x05;
pub const WRITE_FIRST: u8 = 0x06;
pub const WRITE_MIDDLE: u8 = 0x07;
pub const WRITE_LAST: u8 = 0x08;
pub const WRITE_LAST_WITH_IMMEDIATE: u8 = 0x09;
pub const WRITE_ONLY: u8 = 0x0a;
pub const WRITE_ONLY_WITH_IMMEDIATE: u8 = 0x0b;
pub const READ_REQUEST: u8 = 0x0c;
pub const READ_RESPONSE_FIRST: u8 = 0x0d;
pub const READ_RESPONSE_MIDDLE: u8 = 0x0e;
pub const READ_RESPONSE_LAST: u8 = 0x0f;
pub const READ_RESPONSE_ONLY: u8 = 0x10;
pub const ACKNOWLEDGE: u8 = 0x11;
pub const ATOMIC_ACKNOWLEDGE: u8 = 0x12;
pub const COMPARE_SWAP: u8 = 0x13;
pub const FETCH_ADD: u8 = 0x14;

/// RoCE v2's CNP. It is a whole opcode.
pub const CONGESTION_NOTIFICATION: u8 = 0x81;
