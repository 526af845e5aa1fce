//! Which ids have bound which port numbers.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use rustix::io::{Errno, Result};

use crate::address::port_at;

/// As Linux's `ip_local_port_range`.
const FIRST_EPHEMERAL: u16 = 32768;
const EPHEMERAL_COUNT: u16 = 28232;

/// A machine, by its first node, and a port space.
pub(super) type Space = (usize, u16);

/// Linux binds such an address to no device.
pub(super) fn is_any(ip: IpAddr) -> bool {
    ip.is_unspecified() || ip.is_loopback() && port_at(ip).is_none()
}

struct Binding {
    id: u32,
    ip: IpAddr,
    is_shared: bool,
}

#[derive(Default)]
pub(super) struct Ports {
    bound: BTreeMap<(Space, u16), Vec<Binding>>,
    turn: u16,
}

impl Ports {
    /// Gives the port, which is a free one for 0.
    pub(super) fn bind(
        &mut self,
        space: Space,
        address: SocketAddr,
        id: u32,
        is_shared: bool,
    ) -> Result<u16> {
        let (ip, mut port) = (address.ip(), address.port());
        if port == 0 {
            let mut turns = (1..=EPHEMERAL_COUNT).map(|step| (self.turn + step) % EPHEMERAL_COUNT);
            let turn =
                turns.find(|turn| !self.bound.contains_key(&(space, FIRST_EPHEMERAL + turn)));
            self.turn = turn.ok_or(Errno::ADDRNOTAVAIL)?;
            port = FIRST_EPHEMERAL + self.turn;
        }
        let others = self.bound.entry((space, port)).or_default();
        let clashes = |it: &Binding| {
            (it.ip == ip || is_any(ip) || is_any(it.ip)) && !(is_shared && it.is_shared)
        };
        if others.iter().any(clashes) {
            return Err(Errno::ADDRINUSE);
        }
        others.push(Binding { id, ip, is_shared });
        Ok(port)
    }

    pub(super) fn release(&mut self, space: Space, port: u16, id: u32) {
        let Some(bindings) = self.bound.get_mut(&(space, port)) else { return };
        bindings.retain(|it| it.id != id);
        if bindings.is_empty() {
            self.bound.remove(&(space, port));
        }
    }
}
