//! The QP state table: which transitions exist, and the attributes that each takes.

named! {
    /// The service that a queue pair gives.
    #[derive(PartialOrd, Ord)]
    pub enum QpType {
        /// Reliable connected.
        Rc = "RC",
        /// Unreliable connected.
        Uc = "UC",
        /// Unreliable datagram.
        Ud = "UD",
        /// QP0, the subnet management interface.
        Smi = "QP0",
        /// QP1, the general services interface.
        Gsi = "QP1",
    }
}

named! {
    /// The state of a queue pair.
    pub enum QpState {
        /// Empty and idle.
        Reset = "RESET",
        /// Receives can be posted.
        Init = "INIT",
        /// Ready to receive.
        Rtr = "RTR",
        /// Ready to send.
        Rts = "RTS",
        /// Send queue drained: new sends wait.
        Sqd = "SQD",
        /// Send queue error: sends are flushed and receives go on. Only the hardware enters it.
        Sqe = "SQE",
        /// Everything is flushed, until a reset.
        Error = "ERR",
    }
}

flags! {
    /// A set of QP attributes, with the names and bits of verbs' `attr_mask`.
    pub struct AttributeMask: u32 {
        /// The state to enter.
        const STATE = 1;
        /// The state that the hardware is in, whatever the driver's record says.
        const CUR_STATE = 1 << 1;
        /// Whether to raise an event when the send queue has drained.
        const EN_SQD_ASYNC_NOTIFY = 1 << 2;
        /// What the peer may do to local memory.
        const ACCESS_FLAGS = 1 << 3;
        /// The primary path's P_Key index.
        const PKEY_INDEX = 1 << 4;
        /// The primary path's port.
        const PORT = 1 << 5;
        /// The Q_Key.
        const QKEY = 1 << 6;
        /// The primary path's route.
        const AV = 1 << 7;
        /// The MTU of both paths.
        const PATH_MTU = 1 << 8;
        /// The primary path's ACK timeout.
        const TIMEOUT = 1 << 9;
        /// Retries after a timeout or a sequence error.
        const RETRY_CNT = 1 << 10;
        /// Retries after "receiver not ready".
        const RNR_RETRY = 1 << 11;
        /// The first PSN expected.
        const RQ_PSN = 1 << 12;
        /// Reads and atomics that this end may have open.
        const MAX_QP_RD_ATOMIC = 1 << 13;
        /// The alternate path.
        const ALT_PATH = 1 << 14;
        /// The wait that "receiver not ready" asks for.
        const MIN_RNR_TIMER = 1 << 15;
        /// The first PSN sent.
        const SQ_PSN = 1 << 16;
        /// Reads and atomics that the peer may have open.
        const MAX_DEST_RD_ATOMIC = 1 << 17;
        /// The state of path migration.
        const PATH_MIG_STATE = 1 << 18;
        /// The peer's queue pair.
        const DEST_QPN = 1 << 20;
    }
}

properties! {
    /// The attributes that one transition takes. `STATE` is allowed everywhere and left out.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Rule {
        /// The attributes that must be given.
        required: AttributeMask;
        /// The attributes that may be given besides.
        optional: AttributeMask;
    }
}

impl Rule {
    pub(super) const fn allowed(self) -> AttributeMask {
        self.required.union(self.optional)
    }
}

macro_rules! mask {
    ($($flag:ident)*) => { AttributeMask::NONE$(.union(AttributeMask::$flag))* };
}

macro_rules! rule {
    ($($required:ident)*; $($optional:ident)*) => {
        Rule { required: mask!($($required)*), optional: mask!($($optional)*) }
    };
}

impl QpType {
    /// The rule for a transition; `None` if there is no such transition.
    pub const fn rule(self, from: QpState, to: QpState) -> Option<Rule> {
        use QpState::{Error, Init, Reset, Rtr, Rts, Sqd, Sqe};
        use QpType::{Gsi, Rc, Smi, Uc, Ud};

        Some(match (from, to, self) {
            (Reset, Error, _) => return None,
            (_, Reset | Error, _) => rule!(;),

            (Reset, Init, Rc | Uc) => rule!(PKEY_INDEX PORT ACCESS_FLAGS;),
            (Reset, Init, Ud) => rule!(PKEY_INDEX PORT QKEY;),
            (Reset, Init, Smi | Gsi) => rule!(PKEY_INDEX QKEY;),

            (Init, Init, Rc | Uc) => rule!(; PKEY_INDEX PORT ACCESS_FLAGS),
            (Init, Init, Ud) => rule!(; PKEY_INDEX PORT QKEY),
            (Init, Init, Smi | Gsi) => rule!(; PKEY_INDEX QKEY),

            (Init, Rtr, Rc) => rule!(
                AV PATH_MTU DEST_QPN RQ_PSN MAX_DEST_RD_ATOMIC MIN_RNR_TIMER;
                ALT_PATH ACCESS_FLAGS PKEY_INDEX
            ),
            (Init, Rtr, Uc) => rule!(AV PATH_MTU DEST_QPN RQ_PSN; ALT_PATH ACCESS_FLAGS PKEY_INDEX),
            (Init, Rtr, Ud | Smi | Gsi) => rule!(; PKEY_INDEX QKEY),

            (Rtr, Rts, Rc) => rule!(
                SQ_PSN TIMEOUT RETRY_CNT RNR_RETRY MAX_QP_RD_ATOMIC;
                CUR_STATE ALT_PATH ACCESS_FLAGS MIN_RNR_TIMER PATH_MIG_STATE
            ),
            (Rtr, Rts, Uc) => rule!(SQ_PSN; CUR_STATE ALT_PATH ACCESS_FLAGS PATH_MIG_STATE),
            (Rtr, Rts, Ud | Smi | Gsi) => rule!(SQ_PSN; CUR_STATE QKEY),

            (Rts | Sqd, Rts, Rc) => {
                rule!(; CUR_STATE ALT_PATH ACCESS_FLAGS MIN_RNR_TIMER PATH_MIG_STATE)
            }
            (Rts | Sqd, Rts, Uc) => rule!(; CUR_STATE ALT_PATH ACCESS_FLAGS PATH_MIG_STATE),
            (Rts | Sqd | Sqe, Rts, Ud | Smi | Gsi) => rule!(; CUR_STATE QKEY),

            (Rts, Sqd, _) => rule!(; EN_SQD_ASYNC_NOTIFY),

            (Sqd, Sqd, Rc) => rule!(
                ; PORT AV TIMEOUT RETRY_CNT RNR_RETRY MAX_QP_RD_ATOMIC MAX_DEST_RD_ATOMIC ALT_PATH
                ACCESS_FLAGS PKEY_INDEX MIN_RNR_TIMER PATH_MIG_STATE
            ),
            (Sqd, Sqd, Uc) => rule!(; AV ALT_PATH ACCESS_FLAGS PKEY_INDEX PATH_MIG_STATE),
            (Sqd, Sqd, Ud | Smi | Gsi) => rule!(; PKEY_INDEX QKEY),

            (Sqe, Rts, Rc) => rule!(;),
            (Sqe, Rts, Uc) => rule!(; CUR_STATE ACCESS_FLAGS),

            _ => return None,
        })
    }
}
