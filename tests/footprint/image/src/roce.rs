//! A RoCE endpoint with the CM and one RC connection, from either side, on a NIC that may do anything.

use core::hint::black_box;

use hca_soft::ethernet::IpAddress;
use hca_soft::ethernet::smoltcp::phy::{Device, DeviceCapabilities, RxToken, TxToken};
use hca_soft::ethernet::smoltcp::time::Instant;
use mad_core::Limits;
use mad_core::cm::{CmSlot, Listen};
use mad_core::driver::Driver;
use mad_core::sa::SaSlot;

use crate::dispatcher::{Bytes, Port};

const QPS: usize = if cfg!(feature = "cm-only") { 0 } else { 1 };
/// A listener and a connection.
const CM_SLOTS: usize = 2;

/// A QP of the default depths, four regions of the user's own memory, and room for four MADs.
type Tables = hca_soft::Tables<QPS, 33, 4, 1, 0, 4, 0>;
pub(crate) type Ethernet = hca_soft::ethernet::Ethernet<Nic>;
type Hca = hca_soft::Hca<Ethernet, &'static mut Tables, [u8; 0]>;
type CmSlots = &'static mut [CmSlot];
type Cm = mad_core::cm::Cm<CmSlots>;
type StackPort = mad_core::StackPort<Bytes>;
type Stack = mad_core::Stack<Bytes, [StackPort; 1], [SaSlot; 0], CmSlots>;

#[cfg_attr(not(target_os = "none"), expect(dead_code, reason = "only an image has the symbol"))]
pub(crate) const MEMORY_LEN: usize = Limits::SMALL.with_receives(8).arena_len()
    + size_of::<(Hca, Tables, Port, Cm, [CmSlot; CM_SLOTS])>();

/// The calls of the `rping` example, or with no QP those of `cm_only`.
pub(crate) fn reach() {
    reach![
        IpAddress::new,
        Ethernet::new,
        Ethernet::set_addresses,
        Ethernet::resolve,
        Hca::new,
        Hca::poll,
        Hca::next_deadline,
        as_driver,
        Cm::without_failover,
        Cm::listen as fn(_, Listen) -> _,
        Cm::destroy,
        Cm::next_event,
    ];
    if cfg!(feature = "roce-stack") {
        reach![StackPort::ethernet, Stack::open, Stack::poll, Stack::next_deadline];
    } else {
        reach![Port::open, Port::poll, Port::next_deadline];
        reach![
            Cm::attach as fn(_, &'static mut Port, _) -> _,
            Cm::poll as fn(_, _, &'static mut Port, _, _) -> _,
            Cm::next_deadline
        ];
    }
    if QPS == 0 {
        reach![Cm::send_rep, Cm::reject, Cm::send_drep];
    } else {
        reach![Cm::connect, Cm::accept, Cm::disconnect];
    }
}

/// The table of methods holds all of `Driver`, which leads to that of `Verbs`.
fn as_driver(hca: &mut Hca) -> &mut dyn Driver {
    hca
}

pub(crate) struct Nic;

impl Device for Nic {
    type RxToken<'a> = Self;
    type TxToken<'a> = Self;

    fn receive(&mut self, timestamp: Instant) -> Option<(Self, Self)> {
        self.transmit(timestamp).zip(Some(Self))
    }

    fn transmit(&mut self, timestamp: Instant) -> Option<Self> {
        black_box((timestamp, None)).1
    }

    fn capabilities(&self) -> DeviceCapabilities {
        black_box(DeviceCapabilities::default())
    }
}

impl RxToken for Nic {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, take: F) -> R {
        take(black_box(&[]))
    }
}

impl TxToken for Nic {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, build: F) -> R {
        build(black_box((len, &mut [][..])).1)
    }
}
