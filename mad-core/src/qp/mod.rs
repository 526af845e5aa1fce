//! Queue pair states, and the rules for moving between them.
//!
//! There are two ways to describe a `modify_qp`. A builder for each transition, in [`rc`], [`uc`],
//! [`ud`] and [`management`], takes the required attributes as arguments and offers only the legal
//! options, so a wrong set of attributes does not compile:
//!
//! ```compile_fail,E0599
//! use mad_core::{qp::rc, wire::Mtu};
//!
//! let change = rc::RtsToRts::new().path_mtu(Mtu::BYTES_1024);
//! ```
//!
//! Each builder lowers to [`QpAttributes`], which can also be filled in at run time. Then the
//! state table explains what is wrong:
//!
//! ```
//! use mad_core::qp::{QpAttributes, QpState, QpType};
//! use mad_core::wire::Mtu;
//!
//! let change = QpAttributes::new().path_mtu(Mtu::BYTES_1024);
//! assert_eq!(
//!     change.check(QpType::Rc, QpState::Rts).unwrap_err().to_string(),
//!     "RC RTS->RTS forbids PATH_MTU; it is allowed in INIT->RTR",
//! );
//! ```

mod attributes;
mod builders;
mod error;
mod table;
mod values;

pub use attributes::{QpAttributes, Transition};
pub use builders::{ToError, ToReset, management, rc, uc, ud};
pub use error::TransitionError;
pub use table::{AttributeMask, QpState, QpType, Rule};
pub use values::{
    Access, AckTimeout, AlternatePath, MigrationState, Psn, RetryCount, RnrRetryCount, RnrTimer,
};
