//! The events of one open `rdma_cm`, whose descriptor is readable while any wait.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use rustix::net::RecvFlags;

use super::abi::Event;
use crate::server::host::socket::DeviceSocket;

pub(super) struct Queued {
    /// The id or the membership that must see it acknowledged. For a request that is the listener.
    pub(super) owner: u32,
    pub(super) event: Event,
}

pub(super) struct Channel {
    socket: Rc<DeviceSocket>,
    events: VecDeque<Queued>,
    is_readable: bool,
}

impl Channel {
    pub(super) fn new(socket: Rc<DeviceSocket>) -> Self {
        Self { socket, events: VecDeque::new(), is_readable: false }
    }

    pub(super) fn push(&mut self, queued: Queued) {
        self.events.push_back(queued);
        if !std::mem::replace(&mut self.is_readable, true) {
            self.socket.make_readable();
        }
    }

    pub(super) fn pop(&mut self) -> Option<Queued> {
        self.events.pop_front()
    }

    pub(super) fn withdraw(&mut self, is_wanted: impl Fn(&Queued) -> bool) -> VecDeque<Queued> {
        let withdrawn;
        (withdrawn, self.events) = self.events.drain(..).partition(is_wanted);
        withdrawn
    }

    /// Only the program's own descriptor can be made unreadable, so each command brings it along.
    pub(super) fn settle(&mut self, descriptor: &OwnedFd) {
        if self.events.is_empty() && std::mem::take(&mut self.is_readable) {
            let _ = rustix::net::recv(descriptor, &mut [0], RecvFlags::DONTWAIT);
        }
    }
}
