//! What an acknowledgement says.

/// All is well. A lower value says so too, and gives a count of credits.
pub const ACK: u8 = 0x1f;
/// No receive is posted. It is ORed with the code of the time to wait.
pub const NOT_READY: u8 = 0x20;
/// The packet with this PSN is missing.
pub const SEQUENCE_ERROR: u8 = 0x60;
/// The request is malformed, or is one too many.
pub const INVALID_REQUEST: u8 = 0x61;
/// The request's key does not open that memory.
pub const ACCESS_ERROR: u8 = 0x62;
/// The responder has failed.
pub const OPERATION_ERROR: u8 = 0x63;
