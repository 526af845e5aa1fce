//! The codes in the connection manager's messages.

code! {
    /// The service that a REQ asks for.
    pub struct Transport(u8) {
        RC = 0, "RC";
        UC = 1, "UC";
        RD = 2, "RD";
    }
}

code! {
    /// The message that an MRA or a REJ is about.
    pub struct Subject(u8) {
        REQ = 0, "REQ";
        REP = 1, "REP";
        /// In an MRA, a LAP.
        OTHER = 2, "other";
    }
}

code! {
    /// What a REP says of the REQ's alternate path.
    pub struct Failover(u8) {
        ACCEPTED = 0, "accepted";
        UNSUPPORTED = 1, "unsupported";
        REJECTED = 2, "rejected";
    }
}

code! {
    /// Why a connection was rejected.
    pub struct RejectReason(u16) {
        NO_QP = 1, "no QP is available";
        NO_RESOURCES = 3, "no resources are available";
        TIMEOUT = 4, "the peer gave up";
        UNSUPPORTED = 5, "unsupported request";
        INVALID_ID = 6, "unknown communication id";
        INVALID_SERVICE = 8, "nobody listens on that service";
        INVALID_TRANSPORT = 9, "unsupported transport";
        STALE_CONNECTION = 10, "stale connection";
        INVALID_GID = 12, "invalid primary GID or P_Key";
        INVALID_LID = 13, "invalid primary LID";
        INVALID_ALTERNATE_GID = 18, "invalid alternate GID or P_Key";
        INVALID_ALTERNATE_LID = 19, "invalid alternate LID";
        INVALID_MTU = 26, "invalid path MTU";
        INSUFFICIENT_RESPONDER_RESOURCES = 27, "too few responder resources";
        CONSUMER = 28, "rejected by the peer's user";
    }
}

code! {
    /// The answer to a LAP.
    pub struct AprStatus(u8) {
        LOADED = 0, "loaded";
        INVALID_ID = 1, "unknown communication id";
        UNSUPPORTED = 2, "path migration is unsupported";
        REJECTED = 3, "rejected";
        IS_CURRENT = 5, "it is the current path";
        INVALID_QPN = 6, "wrong QPN";
        INVALID_LID = 7, "invalid LID";
        INVALID_GID = 8, "invalid GID or P_Key";
    }
}

code! {
    /// The answer to a SIDR_REQ.
    pub struct SidrStatus(u8) {
        OK = 0, "ok";
        UNSUPPORTED = 1, "nobody listens on that service";
        REJECTED = 2, "rejected";
        NO_QP = 3, "no QP is available";
    }
}
