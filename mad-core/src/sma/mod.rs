//! The subnet management agent, for a device whose firmware has none.

mod blocks;
mod m_key;
mod port_info;
mod responder;
mod traps;

pub use responder::SmaResponder;

use crate::driver::Management;
use crate::wire::Mad;
use crate::{AgentId, Error, Instant, Port, Registration, Storage};

/// A software SMA on one port. A [`Stack`](crate::Stack) runs one for each port of a driver that
/// has [`Management`].
///
/// Like firmware, it sees Get, Set and TrapRepress before any registered agent, so a subnet
/// manager can share its port. SMInfo and vendors' attributes go past it.
///
/// ```
/// # use mad_core::{driver::{Driver, Management}, *};
/// fn serve<D>(port: &mut Port<impl Storage>, device: &mut D, clock: fn() -> Instant) -> Result<(), Error>
/// where
///     D: Driver + Management,
/// {
///     let (mut sma, mut pma) = (Sma::attach(port)?, Pma::attach(port)?);
///     loop {
///         port.poll(clock(), device, 16);
///         sma.poll(clock(), port, device);
///         pma.poll(port, device);
///     }
/// }
/// ```
#[derive(Debug)]
pub struct Sma {
    agent: AgentId,
    responder: SmaResponder,
}

impl Sma {
    /// Becomes the port's SMA. It takes one agent, and up to half of the receives.
    ///
    /// # Errors
    ///
    /// [`Error::Registration`]: the port has an SMA, has no QP0, or is full.
    pub fn attach<S: Storage>(port: &mut Port<S>) -> Result<Self, Error> {
        let agent = port.add_agent(&Registration::SMA)?;
        Ok(Self { agent, responder: SmaResponder::new(port.number()) })
    }

    /// Its agent. Unregister that to detach it.
    pub const fn agent(&self) -> AgentId {
        self.agent
    }

    /// Answers the SMPs that wait and sends the traps that are due, and says how many. Call it
    /// after each [`Port::poll`].
    pub fn poll<S: Storage>(
        &mut self,
        now: Instant,
        port: &mut Port<S>,
        device: &mut dyn Management,
    ) -> usize {
        let mut work = port.serve(self.agent, &mut |request, reply| {
            self.responder.respond(now, device, request, reply)
        });
        // A trap that finds no room is dropped, and repeated like any other that is lost.
        let mut trap = Mad::default();
        while let Some(address) = self.responder.write_trap(now, device, &mut trap) {
            port.send_own(&mut trap, &address);
            work = work.saturating_add(1);
        }
        work
    }

    /// When a trap is next to be repeated, or the M_Key's lease ends.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.responder.next_deadline()
    }
}

fn after(now: Instant, count: u32, unit_nanos: u32) -> Instant {
    now.plus_nanos(u64::from(count).wrapping_mul(unit_nanos.into()))
}
