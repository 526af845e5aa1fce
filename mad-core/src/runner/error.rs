//! Why an awaited call has failed.

use crate::SendFailure;
use crate::cm::{CmError, CmEventKind};
use crate::driver::DriverError;
use crate::sa::{SaError, SaFailure};

errors! {
    /// Why a call of the [`runner`](super) has failed.
    pub enum Error {
        Full => "every place is taken; raise N of runner::Resources";
        /// It was made inside a closure to which the stack is lent.
        Nested => "the stack is lent; call this outside the closure";
        NoSuchPort(port: u8) => "the stack has no port {port}";
        /// The port refused it.
        Port(error: crate::Error) => "{error}";
        /// The SA client refused it.
        Sa(error: SaError) => "{error}";
        /// The CM refused it.
        Cm(error: CmError) => "{error}";
        /// The driver refused it.
        Driver(error: DriverError) => "{error}";
        /// The send has failed.
        SendFailed(failure: SendFailure) => "{failure}";
        /// The request to the SA has failed.
        SaFailed(failure: SaFailure) => "{failure}";
        /// The connection ended with this before it was established.
        NotEstablished(cause: CmEventKind) => "{cause}";
    }
    from Port(crate::Error), Sa(SaError), Cm(CmError), Driver(DriverError), SendFailed(SendFailure),
        SaFailed(SaFailure), NotEstablished(CmEventKind)
}
