//! One builder for each transition of each QP type.
//!
//! Each is checked against the state table at compile time: its arguments are exactly the
//! required attributes, and its methods exactly the optional ones.

use super::attributes::{flag_of, type_of};
use super::{AttributeMask, QpAttributes, QpState, QpType};

/// `CUR_STATE` is left out of the comparison: the one builder that needs it sets it itself.
const fn matches_table(
    qp_type: QpType,
    (from, to): (QpState, QpState),
    required: AttributeMask,
    optional: AttributeMask,
) -> bool {
    let Some(rule) = qp_type.rule(from, to) else { return false };
    rule.required().bits() == required.bits()
        && rule.optional().difference(AttributeMask::CUR_STATE).bits() == optional.bits()
}

const fn heading(from: QpState, to: QpState) -> QpAttributes {
    let attributes = QpAttributes::new().state(to);
    // The hardware enters SQE by itself, so the driver's record still says RTS.
    if matches!(from, QpState::Sqe) { attributes.current_state(from) } else { attributes }
}

macro_rules! builder {
    ($(#[$meta:meta])* $name:ident($($required:ident),*) = $start:expr; $($optional:ident)*) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub struct $name(QpAttributes);

        impl $name {
            /// The transition with its required attributes.
            #[allow(clippy::new_without_default)]
            pub const fn new($($required: type_of::$required),*) -> Self {
                Self($start$(.$required($required))*)
            }

            $(
                #[doc = concat!("Also sets [`QpAttributes::", stringify!($optional), "`].")]
                #[must_use]
                pub const fn $optional(self, $optional: type_of::$optional) -> Self {
                    Self(self.0.$optional($optional))
                }
            )*
        }

        impl From<$name> for QpAttributes {
            fn from(builder: $name) -> Self {
                builder.0
            }
        }
    };
}

macro_rules! transitions {
    ($qp_type:ident: $($name:ident, $from:ident -> $to:ident ($($required:ident),*) $($optional:ident)*;)*) => {
        use super::*;
        $(
            builder! {
                #[doc = concat!(
                    "From [`QpState::", stringify!($from), "`] to [`QpState::", stringify!($to), "`]."
                )]
                $name($($required),*) = heading(QpState::$from, QpState::$to); $($optional)*
            }

            static_assertions::const_assert!(matches_table(
                QpType::$qp_type,
                (QpState::$from, QpState::$to),
                AttributeMask::NONE$(.union(flag_of::$required))*,
                AttributeMask::NONE$(.union(flag_of::$optional))*,
            ));
        )*
    };
}

builder! {
    /// From any state to [`QpState::Reset`], for a QP of any type. It discards all posted work.
    ToReset() = QpAttributes::new().state(QpState::Reset);
}

builder! {
    /// From any state but reset to [`QpState::Error`], for a QP of any type. It flushes all
    /// posted work.
    ToError() = QpAttributes::new().state(QpState::Error);
}

/// The transitions of a reliable connected QP. A send error takes it to ERR, never to SQE.
pub mod rc {
    transitions! { Rc:
        ResetToInit, Reset -> Init (port, pkey_index, access);
        InitToInit, Init -> Init () port pkey_index access;
        InitToRtr, Init -> Rtr
            (route, path_mtu, destination_qp, receive_psn, responder_resources, min_rnr_timer)
            alternate_path access pkey_index;
        RtrToRts, Rtr -> Rts (send_psn, timeout, retry_count, rnr_retry_count, initiator_depth)
            alternate_path access min_rnr_timer migration_state;
        RtsToRts, Rts -> Rts () alternate_path access min_rnr_timer migration_state;
        RtsToSqd, Rts -> Sqd () notify_when_drained;
        SqdToSqd, Sqd -> Sqd ()
            port route timeout retry_count rnr_retry_count initiator_depth responder_resources
            alternate_path access pkey_index min_rnr_timer migration_state;
        SqdToRts, Sqd -> Rts () alternate_path access min_rnr_timer migration_state;
    }
}

/// The transitions of an unreliable connected QP.
pub mod uc {
    transitions! { Uc:
        ResetToInit, Reset -> Init (port, pkey_index, access);
        InitToInit, Init -> Init () port pkey_index access;
        InitToRtr, Init -> Rtr (route, path_mtu, destination_qp, receive_psn)
            alternate_path access pkey_index;
        RtrToRts, Rtr -> Rts (send_psn) alternate_path access migration_state;
        RtsToRts, Rts -> Rts () alternate_path access migration_state;
        RtsToSqd, Rts -> Sqd () notify_when_drained;
        SqdToSqd, Sqd -> Sqd () route alternate_path access pkey_index migration_state;
        SqdToRts, Sqd -> Rts () alternate_path access migration_state;
        SqeToRts, Sqe -> Rts () access;
    }
}

/// The transitions of an unreliable datagram QP.
pub mod ud {
    transitions! { Ud:
        ResetToInit, Reset -> Init (port, pkey_index, qkey);
        InitToInit, Init -> Init () port pkey_index qkey;
        InitToRtr, Init -> Rtr () pkey_index qkey;
        RtrToRts, Rtr -> Rts (send_psn) qkey;
        RtsToRts, Rts -> Rts () qkey;
        RtsToSqd, Rts -> Sqd () notify_when_drained;
        SqdToSqd, Sqd -> Sqd () pkey_index qkey;
        SqdToRts, Sqd -> Rts () qkey;
        SqeToRts, Sqe -> Rts () qkey;
    }
}

/// The transitions of QP0 and QP1, which belong to one port for good.
pub mod management {
    transitions! { Gsi:
        ResetToInit, Reset -> Init (pkey_index, qkey);
        InitToInit, Init -> Init () pkey_index qkey;
        InitToRtr, Init -> Rtr () pkey_index qkey;
        RtrToRts, Rtr -> Rts (send_psn) qkey;
        RtsToRts, Rts -> Rts () qkey;
        RtsToSqd, Rts -> Sqd () notify_when_drained;
        SqdToSqd, Sqd -> Sqd () pkey_index qkey;
        SqdToRts, Sqd -> Rts () qkey;
        SqeToRts, Sqe -> Rts () qkey;
    }
}
