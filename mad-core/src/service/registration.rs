//! What an agent asks for, and the checks that need no port.

use crate::Errno;
use crate::driver::Interface;
use crate::wire::{AttributeId, Class, Mad, Method};

/// The first class, and the first class version, that cannot be registered, as in Linux.
const CLASS_END: u8 = 0x50;
const VERSION_END: u8 = 0x83;
/// The most OUIs in one vendor class and version, as in Linux.
pub(crate) const MAX_OUIS: usize = 8;

stored_enum! {
    /// Who runs RMPP for an agent.
    #[non_exhaustive]
    pub enum RmppMode {
        /// Nobody.
        #[default]
        None,
        /// The MAD layer, as [`Registration::rmpp`] asks.
        ByService,
        /// The agent, as [`Registration::own_rmpp`] says.
        ByAgent,
    }
}

/// An agent that stands in for firmware. Like firmware it sees its requests before any
/// registration does, so a subnet manager can claim Get and Set on the same port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Service {
    Sma,
    Pma,
}

impl Service {
    pub(crate) fn wanted_by(mad: &Mad) -> Option<Self> {
        let attribute = mad.attribute_id();
        let is_vendors = attribute.get() >= 0xff00 && attribute != AttributeId::MLNX_EXT_PORT_INFO;
        match (mad.class(), mad.method()) {
            (Class::PERFORMANCE, Method::GET | Method::SET) => Some(Self::Pma),
            (class, Method::GET | Method::SET | Method::TRAP_REPRESS)
                if class.is_subnet_management()
                    && attribute != AttributeId::SM_INFO
                    && !is_vendors =>
            {
                Some(Self::Sma)
            }
            _ => None,
        }
    }
}

/// What an agent is to receive.
///
/// Every agent gets the responses to its own requests, of any class. One that also names a class
/// and methods gets the requests for them, and is their only owner on the port.
///
/// ```
/// use mad_core::Registration;
/// use mad_core::wire::{Class, Method};
///
/// let client = Registration::gsi();
/// let server = Registration::gsi().class(Class::new(0x32),
/// 1).oui(0x001405).methods([Method::GET]);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Registration {
    pub(crate) interface: Interface,
    pub(crate) class: Option<(Class, u8)>,
    oui: u32,
    pub(crate) methods: MethodMask,
    response_method: Option<Method>,
    pub(crate) receive_quota: Option<u32>,
    open_limit: Option<u32>,
    pub(crate) rmpp: RmppMode,
    rmpp_version: u8,
    pub(crate) reassembly_limit: usize,
    pub(crate) service: Option<Service>,
}

impl Registration {
    /// An agent on QP0, for the two subnet management classes.
    pub const fn smi() -> Self {
        Self::on(Interface::Smi)
    }

    /// An agent on QP1, for every other class.
    pub const fn gsi() -> Self {
        Self::on(Interface::Gsi)
    }

    const fn on(interface: Interface) -> Self {
        Self {
            interface,
            class: None,
            oui: 0,
            methods: MethodMask([0; 16]),
            response_method: None,
            receive_quota: None,
            open_limit: None,
            rmpp: RmppMode::None,
            rmpp_version: 0,
            reassembly_limit: usize::MAX,
            service: None,
        }
    }

    pub(crate) const SMA: Self = Self { service: Some(Service::Sma), ..Self::smi() };
    pub(crate) const PMA: Self = Self { service: Some(Service::Pma), ..Self::gsi() };

    setters! {
        /// The class and its version. The two subnet management classes are claimed separately.
        class(class: Class, version: u8) => class = Some((class, version));
        /// The vendor's OUI, which the classes 0x30 to 0x4f need and the others ignore. It also
        /// goes on the agent's sends that have none.
        oui(oui: u32) => oui = oui;
        /// Says that the agent runs RMPP itself. Its packets pass untouched, and it also gets the
        /// RMPP responses with its id in their TID that match no request, within its receive quota.
        own_rmpp() => rmpp = RmppMode::ByAgent;
        /// The most data that the agent's incoming long messages may hold, from their first segment
        /// until they have been read. One that does not fit is refused, never cut short.
        ///
        /// The default is all of [`Limits::long_bytes`](crate::Limits::long_bytes).
        reassembly_limit(bytes: usize) => reassembly_limit = bytes;
    }

    /// Adds request methods to claim.
    #[must_use]
    pub fn methods(mut self, methods: impl IntoIterator<Item = Method>) -> Self {
        for method in methods {
            match self.methods.0.get_mut(usize::from(method.get() / 8)) {
                Some(byte) => *byte |= MethodMask::bit(method),
                None => self.response_method = Some(method),
            }
        }
        self
    }

    /// How many received requests may wait for the agent; further ones are dropped and counted.
    ///
    /// They are set aside from [`Limits::receives`](crate::Limits::receives), so no agent can
    /// starve another. The default is an equal share for each of
    /// [`Limits::agents`](crate::Limits::agents).
    #[must_use]
    pub fn receive_quota(mut self, count: usize) -> Self {
        self.receive_quota = Some(at_least_one(count));
        self
    }

    /// How many subnet management, SA and CM requests may await an answer at once. The rest wait
    /// in order, with no timer running, so that the answers cannot overrun the receive queue.
    ///
    /// The default is a quarter of the receive depth (of at most 512 on QP0), and a thirty-second
    /// for an agent registered for the SA class, whose answers are long.
    #[must_use]
    pub fn open_request_limit(mut self, count: usize) -> Self {
        self.open_limit = Some(at_least_one(count));
        self
    }

    /// Has the port run this version of RMPP for the agent, which is [`Mad::RMPP_VERSION`], or 0
    /// for none. The agent can then [send](crate::Port::send_long) and
    /// [read](crate::Port::read_message) long messages, and sees no segments.
    ///
    /// Without RMPP, a message of more than one segment is refused.
    ///
    /// A [`Port`](crate::Port) runs it by these rules:
    ///
    /// - A transfer that is moving is never abandoned or restarted.
    /// - Segments have their own timer: four round trips, at least 1 ms, doubling up to a second. A
    ///   gap is reported at once, so a lost segment costs about one round trip.
    /// - A sender gives up after 8 seconds of silence. A receiver gives up a request that stands
    ///   still for 40 seconds, and a response after its request's timeout, within 10 to 40 seconds.
    /// - `cancel` and `unregister` abort a transfer, and the peer's send ends with
    ///   `SendFailure::Aborted`. A response that is aborted or stands still spends one of its
    ///   request's retries, so its server may hear the request again.
    /// - A request that is repeated while its long answer is under way does not reach the agent
    ///   again. A finished transfer is remembered for 10 seconds.
    #[must_use]
    pub const fn rmpp(mut self, version: u8) -> Self {
        self.rmpp = if version == 0 { RmppMode::None } else { RmppMode::ByService };
        self.rmpp_version = version;
        self
    }

    #[cfg(feature = "async")]
    pub(crate) const fn without_methods(self) -> Self {
        Self { methods: MethodMask([0; 16]), ..self }
    }

    pub(crate) fn open_limit(&self, receive_depth: usize) -> u32 {
        self.open_limit.unwrap_or(at_least_one(match self.class {
            Some((Class::SUBNET_ADMINISTRATION, _)) => receive_depth / 32,
            _ if self.interface == Interface::Smi => receive_depth.min(512) / 4,
            _ => receive_depth / 4,
        }))
    }
}

/// For an implementation of [`MadService`](crate::MadService).
impl Registration {
    /// The agent's QP.
    pub const fn get_interface(&self) -> Interface {
        self.interface
    }

    /// The [class](Self::class) and its version.
    pub const fn get_class(&self) -> Option<(Class, u8)> {
        self.class
    }

    /// The [OUI](Self::oui); 0 if the class has none.
    pub const fn get_oui(&self) -> u32 {
        match self.class {
            Some((class, _)) if class.has_oui() => self.oui,
            _ => 0,
        }
    }

    /// The [methods](Self::methods), as a bit for each.
    pub const fn get_methods(&self) -> u128 {
        u128::from_le_bytes(self.methods.0)
    }

    /// Who runs RMPP.
    pub const fn get_rmpp(&self) -> RmppMode {
        self.rmpp
    }

    /// Makes the checks that need no port.
    ///
    /// # Errors
    ///
    /// It is malformed.
    pub fn validate(&self) -> Result<(), RegistrationError> {
        if let Some(method) = self.response_method {
            return Err(RegistrationError::ResponseMethod(method));
        }
        if self.rmpp_version > Mad::RMPP_VERSION {
            return Err(RegistrationError::BadRmppVersion(self.rmpp_version));
        }
        let Some((class, version)) = self.class else {
            return if self.methods.is_empty() { Ok(()) } else { Err(RegistrationError::NoClass) };
        };
        if !(1..CLASS_END).contains(&class.get()) && class != Class::SUBNET_DIRECTED_ROUTE {
            Err(RegistrationError::BadClass(class))
        } else if version >= VERSION_END {
            Err(RegistrationError::BadVersion(version))
        } else if class.has_oui() && !(1..=0xff_ffff).contains(&self.oui) {
            Err(RegistrationError::BadOui(self.oui))
        } else if Interface::of(class) != self.interface {
            Err(RegistrationError::WrongInterface(class))
        } else if self.rmpp != RmppMode::None && class.rmpp_header_len().is_none() {
            Err(RegistrationError::ClassHasNoRmpp(class))
        } else {
            Ok(())
        }
    }
}

fn at_least_one(count: usize) -> u32 {
    u32::try_from(count).unwrap_or(u32::MAX).max(1)
}

record! {
    /// One bit for each of the 128 request methods.
    #[derive(Debug, PartialEq, Eq)]
    pub(crate) struct MethodMask([u8; 16]);
}

impl MethodMask {
    fn bit(method: Method) -> u8 {
        1u8.wrapping_shl(method.get().into())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.iter().all(|&byte| byte == 0)
    }

    pub(crate) fn contains(&self, method: Method) -> bool {
        self.0.get(usize::from(method.get() / 8)).is_some_and(|byte| byte & Self::bit(method) != 0)
    }

    pub(crate) fn first_shared(&self, other: &Self) -> Option<Method> {
        (0..Method::RESPONSE_BIT).map(Method::new).find(|&m| self.contains(m) && other.contains(m))
    }
}

errors! {
    /// Why an agent cannot be registered.
    pub enum RegistrationError {
        BadClass(class: Class) =>
            "class {class} cannot be registered; classes are 0x01 to 0x4f, and 0x81";
        BadVersion(version: u8) =>
            "class version {version:#x} cannot be registered; the highest is 0x82";
        BadOui(oui: u32) =>
            "classes 0x30 to 0x4f need a 24-bit OUI other than 0, and this is {oui:#x}; give one \
             with Registration::oui";
        /// The class travels on the other QP.
        WrongInterface(class: Class) =>
            "class {class} travels on {}; start from Registration::{}",
             Interface::of(class), if class.is_subnet_management() { "smi" } else { "gsi" };
        NoClass => "methods belong to a class; name it with Registration::class";
        ResponseMethod(method: Method) =>
            "method {method} is a response and cannot be claimed; a response goes to the agent that \
             sent its request";
        BadRmppVersion(version: u8) => "there is no RMPP version {version}; the only one is 1";
        ClassHasNoRmpp(class: Class) =>
            "class {class} has no RMPP; only 0x03, 0x06, 0x10, 0x12 and 0x30 to 0x4f do";
        NoRoomForRmpp =>
            "the port has no room for RMPP; raise Limits::long_bytes and Limits::transfers";
        NoSmi =>
            "this port has no QP0, so carries no subnet management; use a physical InfiniBand port";
        MethodTaken(method: Method) =>
            "another agent on this port owns method {method} of this class and version; end that \
             one first";
        ServiceTaken => "this port already has that software agent";
        TooManyOuis => "this class and version already have {MAX_OUIS} OUIs registered";
        TooManyAgents =>
            "Limits::agents is used up; the SMA, PMA, SA client and CM take one each, and an \
             unregistered agent keeps its own until Closed is taken";
        #[non_exhaustive]
        QuotaUnavailable {
            /// The receives that are not set aside.
            available: usize,
        } =>
            "only {available} receives are not set aside for other agents; lower the receive quota, \
             or raise Limits::receives";
    }
}

impl RegistrationError {
    /// The nearest error number.
    pub const fn errno(&self) -> Errno {
        match self {
            Self::NoRoomForRmpp
            | Self::TooManyOuis
            | Self::TooManyAgents
            | Self::QuotaUnavailable { .. } => Errno::ENOMEM,
            Self::NoSmi => Errno::EOPNOTSUPP,
            Self::ServiceTaken => Errno::EBUSY,
            _ => Errno::EINVAL,
        }
    }
}
