//! What each side brings to a connection.

use core::net::{IpAddr, SocketAddr};
use core::time::Duration;

use super::PortSpace;
use crate::qp::{Psn, RetryCount, RnrRetryCount, RnrTimer};
use crate::wire::{PathRecord, ServiceId};

/// One side's terms. The defaults suit most users.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Parameters<'a> {
    pub(super) private_data: &'a [u8],
    pub(super) context: Option<u64>,
    pub(super) receive_psn: Option<Psn>,
    pub(super) responder_resources: Option<u8>,
    pub(super) initiator_depth: Option<u8>,
    pub(super) rnr_retry_count: RnrRetryCount,
    pub(super) min_rnr_timer: RnrTimer,
    pub(super) refuses_alternate: bool,
    pub(super) reports_armed: bool,
}

impl<'a> Parameters<'a> {
    /// The defaults.
    pub const fn new() -> Self {
        Self {
            private_data: &[],
            context: None,
            receive_psn: None,
            responder_resources: None,
            initiator_depth: None,
            rnr_retry_count: RnrRetryCount::new(7),
            min_rnr_timer: RnrTimer::new(12),
            refuses_alternate: false,
            reports_armed: false,
        }
    }

    setters! {
        /// Bytes for the peer's user: at most 92 in a REQ, and 196 in a REP.
        private_data(data: &'a [u8]) => private_data = data;
        /// A number of the caller's, given back with each event. By default it is 0 on the active
        /// side, and the listener's on the passive.
        context(context: u64) => context = Some(context);
        /// The first PSN that this side expects, and so that the peer sends. By default it is drawn
        /// from the CM's seed.
        receive_psn(psn: Psn) => receive_psn = Some(psn);
        /// The most reads and atomics that the peer may have open; by default the device's limit.
        /// With 0 the QP allows neither. The passive side lowers it to what the peer wants.
        responder_resources(count: u8) => responder_resources = Some(count);
        /// The most reads and atomics that this side may have open; by default the device's limit.
        /// The passive side lowers it to what the peer can serve.
        initiator_depth(count: u8) => initiator_depth = Some(count);
        /// How often the *peer* is to send again when this side has no receive posted; by default
        /// without limit.
        rnr_retry_count(count: RnrRetryCount) => rnr_retry_count = count;
        /// How long the peer is then to wait; by default 0.64 ms.
        min_rnr_timer(timer: RnrTimer) => min_rnr_timer = timer;
        /// Has a managed connection raise [`Armed`](super::CmEventKind::Armed) each time that it is
        /// armed with a new alternate path. [`Cm::is_armed`](super::Cm::is_armed) needs no such
        /// wish.
        report_armed() => reports_armed = true;
        /// On the passive side, accepts the connection without the REQ's alternate path.
        refuse_alternate() => refuses_alternate = true;
    }
}

impl Default for Parameters<'_> {
    fn default() -> Self {
        Self::new()
    }
}

/// What the active side asks for.
///
/// ```
/// # use mad_core::{cm::{Parameters, Request}, wire::{PathRecord, ServiceId}};
/// # let (primary, spare) = (PathRecord::default(), PathRecord::default());
/// let request = Request::new(ServiceId::new(0x1234), &primary)
///     .alternate(&spare)
///     .protected()
///     .parameters(Parameters::new().private_data(b"hello"));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Request<'a> {
    pub(super) target: Target,
    /// The source of a request by IP address.
    pub(super) source: Option<SocketAddr>,
    pub(super) vlan: Option<u16>,
    pub(super) path: &'a PathRecord,
    pub(super) alternate: Option<&'a PathRecord>,
    pub(super) parameters: Parameters<'a>,
    pub(super) retry_count: RetryCount,
    pub(super) response_timeout: u8,
    pub(super) max_retries: u8,
    /// In nanoseconds; 0 if the connection does not protect itself.
    pub(super) check_interval: u64,
}

impl<'a> Request<'a> {
    /// A connection to a service, along a path from the SA. Its source GID chooses the local port.
    pub const fn new(service: ServiceId, path: &'a PathRecord) -> Self {
        Self {
            target: Target::Service(service),
            source: None,
            vlan: None,
            path,
            alternate: None,
            parameters: Parameters::new(),
            retry_count: RetryCount::new(7),
            response_timeout: 20,
            max_retries: 15,
            check_interval: 0,
        }
    }

    /// A connection to an IP address and port, as librdmacm makes it. The addresses take 36 bytes
    /// of the private data. On InfiniBand they are those of the two IPoIB interfaces.
    pub const fn ip(source: SocketAddr, destination: SocketAddr, path: &'a PathRecord) -> Self {
        let plain = Self::new(ServiceId::new(0), path);
        Self { target: Target::Ip(destination, None), source: Some(source), ..plain }
    }

    /// For a request [by IP address](Self::ip): by default TCP, and UDP for SIDR.
    pub const fn port_space(mut self, space: PortSpace) -> Self {
        self.target = self.target.in_space(space);
        self
    }

    setters! {
        /// On Ethernet, the VLAN of the connection's frames.
        vlan(id: u16) => vlan = Some(id);
        /// The path to fail over to, which has the same P_Key and MTU. If the first path does not
        /// answer a managed connection's REQ, the two change places.
        alternate(path: &'a PathRecord) => alternate = Some(path);
        /// This side's terms.
        parameters(parameters: Parameters<'a>) => parameters = parameters;
        /// How often both QPs send again before they migrate or fail; 7 at first.
        retry_count(count: RetryCount) => retry_count = count;
        /// Each side is to answer a message in 4.096 µs times two to this power, of at most 31; at
        /// first 20, about 4 s.
        response_timeout(exponent: u8) => response_timeout = if exponent > 31 { 31 } else { exponent };
        /// How often each side sends a message again, at most and at first 15 times.
        max_retries(count: u8) => max_retries = if count > 15 { 15 } else { count };
    }

    /// Has a managed connection keep a working path and a working alternate, between the pairs of
    /// GIDs that its two paths have. It asks the SA after a migration, when a local port changes,
    /// on a notice about either end, and every 10 s. A peer that declines the alternate path turns
    /// this off.
    pub const fn protected(self) -> Self {
        self.protected_every(Duration::from_secs(10))
    }

    /// [`protected`](Self::protected), with another interval, of at least a millisecond. Each check
    /// is one query for each distinct path, however many connections have it.
    pub const fn protected_every(mut self, interval: Duration) -> Self {
        let nanos = crate::time::nanos(interval);
        self.check_interval = if nanos < 1_000_000 { 1_000_000 } else { nanos };
        self
    }
}

/// A service, by its id or by an IP address and port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Target {
    Service(ServiceId),
    Ip(SocketAddr, Option<PortSpace>),
}

impl Target {
    const fn in_space(self, space: PortSpace) -> Self {
        match self {
            Self::Ip(address, _) => Self::Ip(address, Some(space)),
            service => service,
        }
    }

    pub(super) fn ip(self) -> Option<IpAddr> {
        if let Self::Ip(address, _) = self { Some(address.ip()) } else { None }
    }

    pub(super) fn service(self, is_sidr: bool) -> ServiceId {
        let default = if is_sidr { PortSpace::Udp } else { PortSpace::Tcp };
        match self {
            Self::Service(service) => service,
            Self::Ip(address, space) => space.unwrap_or(default).service(address.port()),
        }
    }
}

/// What to listen for. A [`ServiceId`] converts to one with the defaults.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Listen {
    pub(super) target: Target,
    pub(super) context: u64,
    pub(super) backlog: u32,
}

impl Listen {
    /// The requests for a service id.
    pub const fn new(service: ServiceId) -> Self {
        Self { target: Target::Service(service), context: 0, backlog: 1024 }
    }

    /// The requests for an IP address and port, as librdmacm makes them. An unspecified address
    /// stands for any, of either version. A port has one listener.
    pub const fn ip(address: SocketAddr) -> Self {
        Self { target: Target::Ip(address, None), ..Self::new(ServiceId::new(0)) }
    }

    /// As [`Request::port_space`].
    pub const fn port_space(mut self, space: PortSpace) -> Self {
        self.target = self.target.in_space(space);
        self
    }

    setters! {
        /// A number of the caller's, given back with each request's events.
        context(context: u64) => context = context;
        /// The most requests that may await the user's answer, at least 1; by default 1,024.
        /// Further ones draw no answer, and their senders try again.
        backlog(count: u32) => backlog = if count == 0 { 1 } else { count };
    }
}

impl From<ServiceId> for Listen {
    fn from(service: ServiceId) -> Self {
        Self::new(service)
    }
}
