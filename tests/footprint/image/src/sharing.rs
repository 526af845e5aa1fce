//! The ways to hold ports and to share them.

use core::hint::black_box;

use mad_core::cm::Cm;
use mad_core::sa::SaClient;
use mad_core::{AgentId, CriticalSection, Error, Event, Handler, SendId, SendOptions};

use crate::connections::{CmSlots, SaSlots};
use crate::dispatcher::{Bytes, Port};

type StackPort = mad_core::StackPort<Bytes>;
type Stack = mad_core::Stack<Bytes, Ports, SaSlots, CmSlots>;
type Ports = &'static mut [StackPort];
type Mailbox = mad_core::Mailbox<Masked, 2>;
type Shared = mad_core::Shared<u32, Masked>;

struct Masked;

impl CriticalSection for Masked {
    fn enter<R>(body: impl FnOnce() -> R) -> R {
        body()
    }
}

pub(crate) fn reach() {
    reach![
        StackPort::new,
        StackPort::ethernet,
        assemble,
        Stack::sa,
        Stack::cm,
        Stack::open,
        Stack::close as fn(_, _, fn(u8, AgentId, Event)),
        Stack::poll,
        Stack::next_deadline,
        (|stack| Stack::ports(stack).for_each(|port| _ = black_box(port))) as fn(_),
        Stack::port,
        Port::dispatch as fn(_, _, &'static mut dyn Handler<Bytes>, _) -> _,
        Mailbox::new,
        Mailbox::submit as fn(_, _, _, SendOptions) -> _,
        Mailbox::deliver as fn(_, &'static mut Port, fn(u64, Result<SendId, Error>)) -> _,
        Mailbox::is_empty,
        Shared::new,
        Shared::with as fn(_, fn(&mut u32)),
        Shared::try_with as fn(_, fn(&mut u32)) -> _,
        Shared::into_inner,
    ];
}

fn assemble(ports: Ports, sa: SaClient<SaSlots>, cm: Cm<CmSlots>) -> Stack {
    use mad_core::Stack;
    Stack::with_cm(Stack::with_sa(Stack::new(ports), sa), cm)
}
