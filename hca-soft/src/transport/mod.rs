//! The RC, UC and UD transports, as a state machine that owns nothing.
//!
//! A [`QueuePair`] is handed each [`Arrival`] and the time. Its work requests and its memory are
//! behind a [`Host`], and it builds each packet in a buffer that a [`Transmit`] lends. It knows no
//! link layer, table of QPs or allocator. [`Hca`](crate::Hca) is one user; a model of a card is
//! another.
//!
//! Call [`QueuePair::advance`] after each post, transition and packet, and at its
//! [deadline](QueuePair::next_deadline).

mod arrival;
mod congestion;
mod host;
mod output;
mod path;
mod queue_pair;
mod requester;
mod responder;
mod sequence;
mod transition;

pub use self::arrival::{Arrival, Discard, PKeys};
pub use self::host::{Action, Event, Host, Received, Request};
pub use self::output::{Envelope, Fill, SendError, Transmit};
pub use self::queue_pair::{Progress, QueuePair};
pub use self::responder::Resource;
pub use self::transition::{apply, check_migration_state};
pub(crate) use self::{arrival::path_mask, transition::check_state};
