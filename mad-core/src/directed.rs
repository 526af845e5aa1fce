//! The rules by which a directed-route SMP moves (InfiniBand volume 1, section 14.2.2).
//!
//! A [`Port`](crate::Port) applies them to all that it sends and receives. They are public for a
//! switch that forwards SMPs without a trip through its queues.
//!
//! ```
//! use mad_core::directed::{Hop, Station, arrive};
//! use mad_core::wire::{AttributeId, DirectedPath, Mad, Method};
//!
//! let path = DirectedPath::from_ports(&[1, 7]).unwrap();
//! let mut get = Mad::directed_smp(Method::GET, AttributeId::NODE_INFO, 0, &path);
//! let mut smp = get.directed_mut().unwrap();
//! // It has made its first hop, and comes to port 3 of a switch.
//! smp.set_hop_pointer(1);
//! assert_eq!(arrive(&mut smp, Station::switch(36), 3), Ok(Hop::Out(7)));
//! ```

use crate::Errno;
use crate::wire::{DirectedPath, DirectedSmp, Lid, Mad};

/// The node at which an SMP is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Station {
    is_switch: bool,
    /// A switch's port count, or the number of an adapter's port.
    port: u8,
}

impl Station {
    /// This port of a channel adapter or router, which forwards nothing.
    pub const fn adapter(port: u8) -> Self {
        Self { is_switch: false, port }
    }

    /// A switch with this many external ports.
    pub const fn switch(port_count: u8) -> Self {
        Self { is_switch: true, port: port_count }
    }

    fn leave_by(self, port: Option<&u8>) -> Result<Hop, RouteError> {
        let port = port.copied().unwrap_or_default();
        match self.is_switch {
            true if (1..=self.port).contains(&port) => Ok(Hop::Out(port)),
            true => Err(RouteError::NoSuchPort { port, port_count: self.port }),
            false if port == self.port => Ok(Hop::Out(port)),
            false => Err(RouteError::NotThisPort { port, own: self.port }),
        }
    }

    fn require_switch(self) -> Result<(), RouteError> {
        if self.is_switch { Ok(()) } else { Err(RouteError::NotASwitch) }
    }
}

/// Where an SMP goes next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Hop {
    /// To this node's own SMA or SM.
    Local,
    /// Out of this port, to the permissive LID.
    Out(u8),
    /// To this LID, like any other packet.
    ToLid(Lid),
}

errors! {
    /// Why an SMP cannot go on.
    pub enum RouteError {
        TooManyHops(count: u8) => "a directed route has at most 63 hops, and this one has {count}";
        /// The hop pointer does not fit the hop count and the direction.
        #[non_exhaustive]
        BadPointer {
            /// The hop pointer.
            pointer: u8,
            /// The hop count.
            count: u8,
        } =>
            "hop pointer {pointer} does not fit hop count {count}; a request starts at 0, and a \
             response keeps the pointer with which its request was delivered";
        #[non_exhaustive]
        NotThisPort {
            /// The path's port.
            port: u8,
            /// The sending port.
            own: u8,
        } =>
            "the directed route leaves by port {port} but is sent on port {own}; its first hop must \
             be the sending port";
        #[non_exhaustive]
        NoSuchPort {
            /// The path's port.
            port: u8,
            /// The switch's external ports.
            port_count: u8,
        } => "the directed route leaves by port {port} of a switch with {port_count}";
        NotASwitch => "the directed route passes through an adapter";
    }
}

impl RouteError {
    /// The nearest error number.
    pub const fn errno(&self) -> Errno {
        Errno::EINVAL
    }
}

#[inline(always)]
fn pointer_and_count(smp: &DirectedSmp<&mut Mad>) -> Result<(u8, u8), RouteError> {
    match smp.hop_count() {
        count if usize::from(count) > DirectedPath::MAX_HOPS => Err(RouteError::TooManyHops(count)),
        count => Ok((smp.hop_pointer(), count)),
    }
}

/// Moves the pointer one hop along the path, in the SMP's direction, and leaves by that entry.
fn advance(smp: &mut DirectedSmp<&mut Mad>, at: Station) -> Result<Hop, RouteError> {
    let (pointer, path) = match smp.is_returning() {
        false => (smp.hop_pointer().wrapping_add(1), smp.initial_path()),
        true => (smp.hop_pointer().wrapping_sub(1), smp.return_path()),
    };
    let hop = at.leave_by(path.get(usize::from(pointer)))?;
    smp.set_hop_pointer(pointer);
    Ok(hop)
}

/// Ends the directed part. What is left of the route, if anything, goes by LID.
fn finish(smp: &mut DirectedSmp<&mut Mad>, pointer: u8, rest: Lid) -> Hop {
    smp.set_hop_pointer(pointer);
    if rest == Lid::PERMISSIVE { Hop::Local } else { Hop::ToLid(rest) }
}

/// Prepares an SMP that this node originates, a request or a response. Call it once: a retry is
/// sent as this left it. `None` means that the route starts with a LID-routed part, so that the
/// sender's address applies.
pub(crate) fn depart(
    smp: &mut DirectedSmp<&mut Mad>,
    at: Station,
) -> Result<Option<Hop>, RouteError> {
    let (pointer, count) = pointer_and_count(smp)?;
    let past_end = count.wrapping_add(1);
    let (source, destination) = (smp.source(), smp.destination());
    let hop = match smp.is_returning() {
        false if pointer != 0 => return Err(RouteError::BadPointer { pointer, count }),
        false if source != Lid::PERMISSIVE => return Ok(None),
        false if count == 0 => finish(smp, past_end, destination),
        true if destination != Lid::PERMISSIVE => return Ok(None),
        true if pointer != past_end => return Err(RouteError::BadPointer { pointer, count }),
        true if count == 0 => finish(smp, 0, source),
        _ => advance(smp, at)?,
    };
    Ok(Some(hop))
}

/// Takes in an SMP that arrived at `arrival_port`, and makes it ready for its next hop.
///
/// # Errors
///
/// The SMP must be dropped silently.
pub fn arrive(
    smp: &mut DirectedSmp<&mut Mad>,
    at: Station,
    arrival_port: u8,
) -> Result<Hop, RouteError> {
    let (pointer, count) = pointer_and_count(smp)?;
    let past_end = count.wrapping_add(1);
    let bad_pointer = RouteError::BadPointer { pointer, count };
    if pointer > past_end {
        return Err(bad_pointer);
    }
    let (rest, last, done) = match smp.is_returning() {
        false => (smp.destination(), count, past_end),
        true => (smp.source(), 1, 0),
    };
    if pointer == done {
        // A LID-routed part brought it the rest of the way.
        return Ok(Hop::Local);
    }
    if !smp.is_returning() {
        if pointer == 0 && count != 0 && smp.source() == Lid::PERMISSIVE {
            // Only the end of a LID-routed part may leave the first hop to its receiver.
            return Err(bad_pointer);
        }
        if let Some(entry) = smp.return_path_mut().get_mut(usize::from(pointer))
            && pointer != 0
        {
            *entry = arrival_port;
        }
    }
    if pointer == last {
        if rest != Lid::PERMISSIVE {
            at.require_switch()?;
        }
        return Ok(finish(smp, done, rest));
    }
    at.require_switch()?;
    advance(smp, at)
}
