//! The ways into RMPP, as pointers, so that a program without it does not link its code.

use core::fmt;

use crate::driver::Incoming;
use crate::port::{AgentId, Dispatcher, Error, SendFailure, SendId, SendOptions};

type Send = fn(&mut Dispatcher<'_>, AgentId, &[u8], &SendOptions) -> Result<SendId, Error>;

/// A port gets it from the first agent that registers for RMPP. Until then it has no transfer.
pub(in crate::port) struct Engine {
    pub send: Send,
    pub segment_ended: fn(&mut Dispatcher<'_>, u32, Result<(), SendFailure>),
    pub rewind: fn(&mut Dispatcher<'_>, u32),
    pub take: fn(&mut Dispatcher<'_>, &Incoming) -> bool,
    pub expire_transfer: fn(&mut Dispatcher<'_>, u32),
    pub discard_transfers: fn(&mut Dispatcher<'_>, u32),
}

/// Only [`Registration::rmpp`](crate::Registration::rmpp) may name it.
pub(in crate::port) static ENGINE: Engine = Engine {
    send: |port, agent, message, options| port.send_long(agent, message, options),
    segment_ended: |port, index, result| port.segment_ended(index, result),
    rewind: |port, index| port.rewind(index),
    take: |port, incoming| port.take_rmpp(incoming),
    expire_transfer: |port, index| port.expire_transfer(index),
    discard_transfers: |port, agent| port.discard_transfers(agent),
};

/// There is only one.
impl PartialEq for Engine {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Engine {}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Engine")
    }
}
