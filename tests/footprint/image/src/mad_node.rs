//! A node that has no data QPs: a `Stack` with its SMA and PMA and the calls of an agent, on the Tavor driver.

#![expect(unsafe_code, reason = "starts the driver")]

use core::hint::black_box;

use hca_mthca::Profile;
use mad_core::driver::QueueDepths;
use mad_core::{AgentId, Event, SendOptions};

use crate::dispatcher::{Bytes, Port};
use crate::driver::{self, Mthca, Opaque, StartError};

type StackPort = mad_core::StackPort<Bytes>;
type Stack = mad_core::Stack<Bytes, &'static mut [StackPort]>;

pub(crate) fn reach() {
    driver::reach_running_card();
    reach![
        start,
        StackPort::new,
        Stack::new,
        Stack::open,
        Stack::close as fn(_, _, fn(u8, AgentId, Event)),
        Stack::poll,
        Stack::next_deadline,
        (|stack| Stack::ports(stack).for_each(|port| _ = black_box(port))) as fn(_),
        Stack::port,
        Port::register,
        Port::unregister,
        Port::send as fn(_, _, _, SendOptions) -> _,
        Port::cancel,
        Port::next_event,
        Port::rebuild,
        Port::attributes,
        Port::counter,
    ];
}

fn start(platform: Opaque, storage: Bytes) -> Result<Mthca, StartError> {
    const PROFILE: Profile = Profile::new(QueueDepths::new(8, 16));
    // SAFETY: a slice keeps its bytes.
    unsafe { Mthca::start(platform, PROFILE, storage) }
}
