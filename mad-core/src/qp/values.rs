//! The values of QP attributes. Each has its own type, so two cannot be swapped in a call.

use crate::Route;

macro_rules! number {
    ($(#[$meta:meta])* $name:ident($raw:ty), $keep:expr, $new_doc:literal) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        pub struct $name($raw);

        impl $name {
            #[doc = $new_doc]
            pub const fn new(value: $raw) -> Self {
                Self($keep(value))
            }

            /// The number.
            pub const fn get(self) -> $raw {
                self.0
            }
        }
    };
}

const fn low_24_bits(value: u32) -> u32 {
    value & 0xff_ffff
}

const fn at_most<const MAX: u8>(value: u8) -> u8 {
    if value > MAX { MAX } else { value }
}

number! {
    /// A packet sequence number.
    Psn(u32), low_24_bits, "Keeps the low 24 bits."
}

number! {
    /// The wait for an acknowledgement: 4.096 µs times two to this power. 0 waits for ever.
    AckTimeout(u8), at_most::<31>, "Takes 31 for anything higher."
}

number! {
    /// How often to send again after a timeout or a sequence error.
    RetryCount(u8), at_most::<7>, "Takes 7 for anything higher."
}

number! {
    /// How often to send again after "receiver not ready". 7 is without limit.
    RnrRetryCount(u8), at_most::<7>, "Takes 7 for anything higher."
}

number! {
    /// The code of the wait after "receiver not ready": from 1 (10 µs) to 31 (492 ms), and 0 for
    /// 655 ms.
    RnrTimer(u8), at_most::<31>, "Takes 31 for anything higher."
}

flags! {
    /// What may be done to memory.
    pub struct Access: u32 {
        /// The local device may write it, as it must to receive into it.
        const LOCAL_WRITE = 1;
        /// The peer may write it.
        const REMOTE_WRITE = 1 << 1;
        /// The peer may read it.
        const REMOTE_READ = 1 << 2;
        /// The peer may change it atomically.
        const REMOTE_ATOMIC = 1 << 3;
    }
}

/// The state of automatic path migration.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MigrationState {
    /// There is no path to fail over to. Asking for this while armed migrates at once.
    #[default]
    Migrated,
    /// An alternate path is loaded, and the QP waits for its peer to be ready too.
    Rearm,
    /// The QP will migrate if its path fails. Only the device enters this state.
    Armed,
}

properties! {
    /// The path to which a connected QP can migrate.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct AlternatePath {
        /// The way to the peer.
        route, with_route: Route;
        /// The local port.
        port, with_port: u8;
        /// The entry of that port's P_Key table.
        pkey_index, with_pkey_index: u16;
        /// The wait for an acknowledgement on this path.
        timeout, with_timeout: AckTimeout;
    }
}

impl AlternatePath {
    /// The path that leaves by this local port, through P_Key index 0.
    pub const fn new(port: u8, route: Route, timeout: AckTimeout) -> Self {
        Self { route, port, pkey_index: 0, timeout }
    }
}
