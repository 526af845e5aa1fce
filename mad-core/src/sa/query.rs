//! What to ask the SA: a record, and which of its fields must match.

use core::time::Duration;

use crate::wire::{
    Attribute, Class, Gid, Guid, InformInfo, JoinState, Lid, Mad, McMemberRecord, Method, Mtu,
    NodeInfo, NodeRecord, PKey, PathRecord, QKey, Qpn, Selector, ServiceId, ServiceRecord,
    TrapNumber,
};

/// The component mask of a multicast member record.
pub(super) mod member {
    pub(in crate::sa) const GROUP: u64 = 1;
    pub(in crate::sa) const PORT_GID: u64 = 1 << 1;
    pub(in crate::sa) const QKEY: u64 = 1 << 2;
    pub(in crate::sa) const LID: u64 = 1 << 3;
    /// Each of these is a selector's bit, and the value's is the next.
    pub(in crate::sa) const MTU_SELECTOR: u64 = 1 << 4;
    pub(in crate::sa) const RATE_SELECTOR: u64 = 1 << 8;
    pub(in crate::sa) const LIFE_SELECTOR: u64 = 1 << 10;
    pub(in crate::sa) const TRAFFIC_CLASS: u64 = 1 << 6;
    pub(in crate::sa) const PKEY: u64 = 1 << 7;
    pub(in crate::sa) const SERVICE_LEVEL: u64 = 1 << 12;
    pub(in crate::sa) const FLOW_LABEL: u64 = 1 << 13;
    pub(in crate::sa) const HOP_LIMIT: u64 = 1 << 14;
    pub(in crate::sa) const SCOPE: u64 = 1 << 15;
    pub(in crate::sa) const JOIN_STATE: u64 = 1 << 16;
}

mod path {
    pub(super) const SERVICE: u64 = 0b11;
    pub(super) const DESTINATION_GID: u64 = 1 << 2;
    pub(super) const SOURCE_GID: u64 = 1 << 3;
    pub(super) const DESTINATION_LID: u64 = 1 << 4;
    pub(super) const REVERSIBLE: u64 = 1 << 11;
    pub(super) const COUNT: u64 = 1 << 12;
    pub(super) const PKEY: u64 = 1 << 13;
    pub(super) const SERVICE_LEVEL: u64 = 1 << 15;
}

const NODE_LID: u64 = 1;
const NODE_PORT_GUID: u64 = 1 << 8;
const SERVICE_ID: u64 = 1;
const SERVICE_NAME: u64 = 1 << 6;
/// The id, the GID and the P_Key, which together name a service record.
pub(super) const SERVICE_IDENTITY: u64 = 0b111;
/// All 37 components but the reserved one.
const WHOLE_SERVICE: u64 = ((1 << 37) - 1) & !(1 << 3);

/// The bytes of each record at which the sending port's GID belongs.
const PATH_SOURCE: u8 = 24;
const MEMBER_PORT: u8 = 16;
const SERVICE_PORT: u8 = 8;

/// What a query says besides its record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct QueryOptions {
    /// In nanoseconds; 0 for the default of the kind of request.
    pub timeout: u64,
    pub retries: u16,
    pub retries_at_once: bool,
    pub own_gid_at: Option<u8>,
    pub context: u64,
}

impl QueryOptions {
    pub(super) const DEFAULT: Self =
        Self { timeout: 0, retries: 10, retries_at_once: false, own_gid_at: None, context: 0 };
}

/// A query for records of type `R`.
///
/// ```
/// use core::time::Duration;
/// use mad_core::sa::Query;
/// use mad_core::wire::{Lid, NodeRecord, PKey};
///
/// let path = Query::path_to_lid(Lid::new(7)).pkey(PKey::new(0x8001));
/// let nodes = Query::<NodeRecord>::all().timeout(Duration::from_secs(10));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Query<R> {
    record: R,
    mask: u64,
    pub(super) options: QueryOptions,
}

impl<R: Attribute> Query<R> {
    /// The records that have the same values as this one in the fields that the
    /// [component mask](crate::wire::SaHeader::component_mask) names. Any record will do whose
    /// [`Attribute::OFFSET`] is [`Mad::SA_DATA_OFFSET`].
    pub const fn new(record: R, component_mask: u64) -> Self {
        const { assert!(R::OFFSET == Mad::SA_DATA_OFFSET, "this attribute is not an SA record") };
        Self { record, mask: component_mask, options: QueryOptions::DEFAULT }
    }

    /// Every record.
    pub fn all() -> Self
    where
        R: Default,
    {
        Self::new(R::default(), 0)
    }

    setters! {
        /// The wait for the start of the answer to each transmission: at first 300 ms, and 4 s for
        /// a table.
        timeout(timeout: Duration) => options.timeout = crate::time::nanos(timeout);
        /// How often to send again after a timeout, a send error or a busy answer; 10 at first.
        /// Each transmission goes to where the SA then is.
        retries(retries: u16) => options.retries = retries;
        /// Retries at once when the hardware fails the send, rather than after a sixteenth of the
        /// timeout.
        retry_on_send_error() => options.retries_at_once = true;
        /// A number of the caller's, given back with each of the request's events.
        context(context: u64) => options.context = context;
    }

    fn with(mut self, components: u64, edit: impl FnOnce(&mut R) -> &mut R) -> Self {
        edit(&mut self.record);
        self.mask |= components;
        self
    }

    const fn with_own_gid_at(mut self, byte: Option<u8>) -> Self {
        self.options.own_gid_at = byte;
        self
    }

    pub(crate) fn write(&self, method: Method, mad: &mut Mad) {
        start(mad, method, self.mask, |mad| mad.set_attribute(&self.record));
    }
}

fn start(mad: &mut Mad, method: Method, mask: u64, fill: impl FnOnce(&mut Mad) -> &mut Mad) {
    mad.as_bytes_mut().fill(0);
    fill(mad)
        .set_base_version(Mad::BASE_VERSION)
        .set_class(Class::SUBNET_ADMINISTRATION)
        .set_class_version(Mad::SA_CLASS_VERSION)
        .set_method(method);
    if let Some(mut header) = mad.sa_mut() {
        header.set_component_mask(mask);
    }
}

impl Query<PathRecord> {
    fn path() -> Self {
        let components = path::SOURCE_GID | path::REVERSIBLE | path::COUNT;
        Self::all()
            .with(components, |path| path.set_reversible(true).set_path_count(1))
            .with_own_gid_at(Some(PATH_SOURCE))
    }

    /// A reversible path from the port that asks to the port with this GID.
    pub fn path_to_gid(gid: Gid) -> Self {
        Self::path().with(path::DESTINATION_GID, |path| path.set_destination_gid(gid))
    }

    /// A reversible path from the port that asks to the port with this LID.
    pub fn path_to_lid(lid: Lid) -> Self {
        Self::path().with(path::DESTINATION_LID, |path| path.set_destination_lid(lid))
    }

    /// Starts the path at this GID, rather than at the first of the port that asks.
    #[inline(never)] // Inlined, its copy would link `memmove`.
    pub fn source(self, gid: Gid) -> Self {
        self.with(path::SOURCE_GID, |path| path.set_source_gid(gid)).with_own_gid_at(None)
    }

    /// Only in this partition.
    pub fn pkey(self, pkey: PKey) -> Self {
        self.with(path::PKEY, |path| path.set_pkey(pkey))
    }

    /// For this service, by which the SA may choose the quality.
    pub fn service(self, service: ServiceId) -> Self {
        self.with(path::SERVICE, |path| path.set_service(service))
    }

    /// Only on this service level.
    pub fn service_level(self, level: u8) -> Self {
        self.with(path::SERVICE_LEVEL, |path| path.set_service_level(level))
    }

    /// For a table, up to this many paths, of at most 127; 1 at first.
    pub fn paths(self, count: u8) -> Self {
        self.with(path::COUNT, |path| path.set_path_count(count.min(127)))
    }
}

impl Query<NodeRecord> {
    /// The node that has this LID.
    pub fn node_with_lid(lid: Lid) -> Self {
        Self::all().with(NODE_LID, |node| node.set_lid(lid))
    }

    /// The node that has the port with this GUID.
    pub fn node_with_port(guid: Guid) -> Self {
        Self::all()
            .with(NODE_PORT_GUID, |node| node.set_info(*NodeInfo::default().set_port_guid(guid)))
    }
}

impl Query<McMemberRecord> {
    /// The group with this MGID. Joining one of zeros makes a group with a new MGID.
    pub fn group(mgid: Gid) -> Self {
        Self::all().with(member::GROUP, |group| group.set_group(mgid))
    }

    /// Only with these keys, on service level 0. A join that gives them creates the group if need
    /// be.
    pub fn keys(self, pkey: PKey, qkey: QKey) -> Self {
        let zeros = member::SERVICE_LEVEL | member::FLOW_LABEL | member::TRAFFIC_CLASS;
        self.with(member::PKEY | member::QKEY | zeros, |group| group.set_pkey(pkey).set_qkey(qkey))
    }

    /// Only with exactly this MTU.
    pub fn mtu(self, mtu: Mtu) -> Self {
        self.with(member::MTU_SELECTOR | member::MTU_SELECTOR << 1, |group| {
            group.set_mtu_selector(Selector::EXACTLY).set_mtu(mtu)
        })
    }

    pub(super) fn joining_as(&self, state: JoinState) -> Self {
        let own_gid_at = (self.record.port_gid() == Gid::default()).then_some(MEMBER_PORT);
        let components = member::GROUP | member::PORT_GID | member::JOIN_STATE;
        self.with(components, |group| group.set_join_state(state)).with_own_gid_at(own_gid_at)
    }
}

impl Query<ServiceRecord> {
    /// The ports that offer this service.
    pub fn service_with_id(service: ServiceId) -> Self {
        Self::all().with(SERVICE_ID, |record| record.set_service(service))
    }

    /// The services with this name; `None` if it is over 64 bytes.
    pub fn service_named(name: &str) -> Option<Self> {
        Some(Self::new(ServiceRecord::new(ServiceId::new(0), name)?, SERVICE_NAME))
    }

    pub(super) fn registering(service: &ServiceRecord) -> Self {
        Self::new(*service, WHOLE_SERVICE)
            .with_own_gid_at((service.gid() == Gid::default()).then_some(SERVICE_PORT))
    }
}

impl Query<InformInfo> {
    pub(super) fn subscription(notice: TrapNumber, subscribes: bool) -> Self {
        /// About a second (policy).
        const RESPONSE_TIME: u8 = 18;
        Self::all().with(0, |info| {
            info.set_first_lid(Lid::PERMISSIVE)
                .set_generic(true)
                .set_subscribes(subscribes)
                .set_severity(u16::MAX)
                .set_trap_number(notice)
                .set_qpn(Qpn::GSI)
                .set_response_time(RESPONSE_TIME)
                .set_producer(u32::MAX)
        })
    }
}
