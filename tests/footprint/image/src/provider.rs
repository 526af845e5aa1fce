//! The tables of verbs, for a driver that keeps nothing in them.

use mad_core::driver::DriverError;
use mad_core::verbs::provider::{self, Provider, post_each};
use mad_core::verbs::{Handle, Qp, Region, RemoteAddress};
use mad_core::wire::Qpn;

struct Bare;

impl Provider for Bare {
    type Region = ();
    type AddressHandle = ();
    type Cq = ();
    type Srq = ();
    type Qp = ();
}

type Objects = provider::Objects<'static, Bare>;
type Table = provider::Table<'static, Qp, ()>;
type Slot = provider::Slot<Qp, ()>;
type Make<T> = fn(Handle) -> Result<T, DriverError>;

pub(crate) fn reach() {
    reach![
        Objects::new,
        Objects::clear,
        Objects::alloc_pd,
        Objects::dealloc_pd,
        Objects::destroy_region,
        Objects::idle_part,
        Objects::destroy_ah,
        Objects::destroy_cq,
        Objects::destroy_srq,
        Objects::srq_to_arm,
        Objects::receive_pd,
        Objects::check_destroy_qp,
        Objects::destroy_qp,
        Objects::check_modify,
        Objects::check_multicast,
        Objects::count_group,
        Objects::hold_send,
        Objects::hold_receive,
        Objects::hold_srq_receive,
        Objects::locate,
        Objects::release,
        Objects::raise,
        Objects::note_failure,
        Objects::check_probe,
        Objects::poll_event,
        Objects::poll_connection_event,
        Objects::create_region as fn(_, _, _, _, _, Make<(RemoteAddress, ())>) -> _,
        Objects::create_ah as fn(_, _, _, fn() -> Result<(), DriverError>) -> _,
        Objects::create_cq as fn(_, _, Make<()>) -> _,
        Objects::create_srq as fn(_, _, Make<()>) -> _,
        Objects::create_qp as fn(_, _, Make<(Qpn, ())>) -> _,
        Table::get,
        Table::at,
        Table::next_from,
        Slot::is_unused,
        Slot::object,
        post_each as fn(_, fn(&u8) -> Result<(), DriverError>) -> _,
    ];
    {
        type Object = provider::Object<Region, ()>;
        reach![Object::id, Object::permits, Object::check_bounds];
    }
    type Object = provider::Object<Qp, ()>;
    reach![Object::config, Object::state, Object::set_state, Object::claim_connection];
}
