//! The dispatcher with the SMA and the PMA, and RMPP.

use mad_core::{AgentId, Event, Pma, Registration, SendOptions, Sma};

pub(crate) type Bytes = &'static mut [u8];
pub(crate) type Port = mad_core::Port<Bytes>;

pub(crate) fn reach() {
    reach![
        Port::open,
        Port::close as fn(_, _, fn(AgentId, Event)) -> _,
        Port::grow,
        Port::poll,
        Port::next_deadline,
        Port::register,
        Port::unregister,
        Port::send as fn(_, _, _, SendOptions) -> _,
        Port::cancel,
        Port::set_timeout,
        Port::next_event,
        Port::rebuild,
        Port::number,
        Port::limits,
        Port::attributes,
        Port::open_sends,
        Port::counter,
        Port::dropped_requests,
        Port::last_driver_error,
        Sma::attach::<Bytes>,
        Sma::poll::<Bytes>,
        Sma::next_deadline,
        Pma::attach::<Bytes>,
        Pma::poll::<Bytes>,
    ];
}

pub(crate) fn reach_rmpp() {
    reach![
        mad_core::Limits::with_long_bytes,
        Registration::rmpp,
        Port::long_bytes_in_use,
        Port::send_long as fn(_, _, _, SendOptions) -> _,
        Port::reply_long,
        Port::read_message
    ];
}
