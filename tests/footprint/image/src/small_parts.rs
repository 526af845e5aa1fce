//! The generic accessors and builders, which a real program has only inlined.

use mad_core::verbs::{Payload, SendWork};
use mad_core::wire::{Lid, Mad, Method, NodeDescription, PathRecord, PortInfo};
use mad_core::{Address, Registration, Route};

use crate::dispatcher::{Bytes, Port};

type Query = mad_core::sa::Query<PathRecord>;
type StorageError = mad_core::StorageError<Bytes>;

pub(crate) fn reach() {
    reach![
        Port::tid,
        StorageError::error,
        StorageError::into_storage,
        Registration::methods as fn(_, &'static mut dyn Iterator<Item = Method>) -> _,
        Address::smi as fn(Lid) -> _,
        Address::gsi as fn(Route) -> _,
        Mad::attribute::<PortInfo>,
        Mad::set_attribute::<PortInfo>,
        NodeDescription::new as fn(Bytes) -> _,
        SendWork::send as fn(_, Payload<'static>) -> _,
        SendWork::write as fn(_, Payload<'static>, _) -> _,
        Query::new,
        Query::all,
        Query::timeout,
        Query::retries,
        Query::context,
        Query::retry_on_send_error,
    ];
}
