//! `defmt::Format` for errors and events.
//!
//! An error gives the text of its `Display`, which has the cause and the remedy.

use defmt::{Debug2Format, Display2Format, Format, Formatter, write};

use crate::cm::{CmError, CmEvent, CmEventKind};
use crate::driver::{CompletionStatus, DriverError, PortEvent};
use crate::sa::{SaError, SaEvent, SaEventKind, SaFailure};
use crate::verbs::{AsyncEvent, RegisterError, WorkCompletion};
use crate::{Event, QpEvent, RegistrationError, SendFailure, StorageError, directed, qp};

macro_rules! format_with {
    ($adapter:ident: $($(#[$meta:meta])* $type:ty),* $(,)?) => {$(
        $(#[$meta])*
        impl Format for $type {
            fn format(&self, f: Formatter<'_>) {
                $adapter(self).format(f);
            }
        }
    )*};
}

format_with! { Display2Format:
    crate::Error, RegistrationError, SendFailure, directed::RouteError, qp::TransitionError,
    DriverError, RegisterError, CompletionStatus, CmError, crate::cm::PathError, CmEventKind, SaError, SaFailure,
    #[cfg(any(target_has_atomic = "8", feature = "portable-atomic"))]
    crate::MailboxFull,
    #[cfg(feature = "async")]
    crate::runner::Error,
}

format_with!(Debug2Format: PortEvent, QpEvent, AsyncEvent, SaEventKind);

impl<S> Format for StorageError<S> {
    fn format(&self, f: Formatter<'_>) {
        self.error().format(f);
    }
}

impl Format for Event {
    fn format(&self, f: Formatter<'_>) {
        match self {
            Self::Received(received) => {
                let (mad, lid) = (received.mad(), received.source().lid().get());
                let (class, method) = (mad.class().get(), mad.method().get());
                let attribute = mad.attribute_id().get();
                write!(
                    f,
                    "class {=u8:#x} method {=u8:#x} attribute {=u16:#x} from LID {=u16}",
                    class, method, attribute, lid
                );
            }
            Self::SendDone(done) => write!(f, "TID {=u64:#x}: {}", done.tid(), done.result()),
            Self::Refused(_) => write!(f, "a long request was refused"),
            Self::Port(event) => write!(f, "port: {}", event),
            Self::Qp(event) => write!(f, "QP: {}", event),
            Self::Closed => write!(f, "closed"),
        }
    }
}

impl Format for CmEvent {
    fn format(&self, f: Formatter<'_>) {
        write!(
            f,
            "service {=u64:#x}, context {=u64}: {}",
            self.service().get(),
            self.context(),
            self.kind()
        );
    }
}

impl Format for SaEvent {
    fn format(&self, f: Formatter<'_>) {
        write!(f, "port {=u8}, context {=u64}: {}", self.port(), self.context(), self.kind());
    }
}

impl Format for WorkCompletion {
    fn format(&self, f: Formatter<'_>) {
        let (id, qpn) = (self.id().get(), self.qpn().get());
        write!(
            f,
            "work {=u64} of QP {=u32:#x}: {}, {=u32} bytes",
            id,
            qpn,
            self.status(),
            self.length()
        );
    }
}
