//! Managed connections with no alternate path and no SA client, as an endpoint on Ethernet has them.

use core::hint::black_box;
use core::net::SocketAddr;

use mad_core::cm::{CmEvent, CmSlot, Listen, Request};
use mad_core::driver::Driver;
use mad_core::verbs::Qp;
use mad_core::wire::PathRecord;

use crate::dispatcher::Port;

type Cm = mad_core::cm::Cm<&'static mut [CmSlot]>;

pub(crate) fn reach() {
    reach![
        Cm::without_failover,
        Cm::attach as fn(_, &'static mut Port, _) -> _,
        Cm::detach,
        Cm::poll as fn(_, _, &'static mut Port, _, _) -> _,
        Cm::next_deadline,
        Cm::next_event,
        Cm::listen as fn(_, Listen) -> _,
        connect,
        Cm::accept,
        Cm::reject,
        Cm::disconnect,
        CmEvent::private_data,
    ];
}

fn connect(cm: &mut Cm, driver: &mut dyn Driver, qp: Qp, ends: [SocketAddr; 2], path: &PathRecord) {
    _ = black_box(cm.connect(driver, qp, &Request::ip(ends[0], ends[1], path)));
}
