//! The two forms of subnet management packet.

use core::borrow::{Borrow, BorrowMut};
use core::fmt;
use core::ops::Range;

use super::field::copy_prefix;
use super::{AttributeId, Class, Lid, Mad, Method};

const DATA: Range<usize> = 64..128;
const INITIAL_PATH: Range<usize> = 128..192;
const RETURN_PATH: Range<usize> = 192..256;

impl Mad {
    /// The only version of the two subnet management classes.
    pub const SMP_CLASS_VERSION: u8 = 1;

    /// A LID-routed SMP.
    pub fn lid_routed_smp(method: Method, attribute: AttributeId, modifier: u32) -> Self {
        let mut mad =
            Self::new(Class::SUBNET_LID_ROUTED, Self::SMP_CLASS_VERSION, method, attribute);
        mad.set_modifier(modifier);
        mad
    }

    /// An SMP that follows `path` all the way, and so needs no LIDs.
    pub fn directed_smp(
        method: Method,
        attribute: AttributeId,
        modifier: u32,
        path: &DirectedPath,
    ) -> Self {
        let mut mad = Self::lid_routed_smp(method, attribute, modifier);
        mad.set_class(Class::SUBNET_DIRECTED_ROUTE);
        let mut smp = DirectedSmp(&mut mad);
        smp.set_source(Lid::PERMISSIVE).set_destination(Lid::PERMISSIVE);
        smp.set_hop_count(path.0.len() as u8);
        copy_prefix(smp.initial_path_mut().get_mut(1..).unwrap_or_default(), &path.0);
        mad
    }

    /// The 64 bytes of an SMP's attribute.
    pub(crate) fn smp_data(&self) -> &[u8] {
        self.as_bytes().get(DATA).unwrap_or_default()
    }

    pub(crate) fn smp_data_mut(&mut self) -> &mut [u8] {
        self.as_bytes_mut().get_mut(DATA).unwrap_or_default()
    }

    /// The fields that both SMP forms have; `None` in another class.
    pub fn smp(&self) -> Option<Smp<&Self>> {
        self.class().is_subnet_management().then_some(Smp(self))
    }

    /// [`Mad::smp`], to change in place.
    pub fn smp_mut(&mut self) -> Option<Smp<&mut Self>> {
        self.class().is_subnet_management().then_some(Smp(self))
    }

    /// The route of a directed-route SMP; `None` in another class.
    #[inline]
    pub fn directed(&self) -> Option<DirectedSmp<&Self>> {
        (self.class() == Class::SUBNET_DIRECTED_ROUTE).then_some(DirectedSmp(self))
    }

    /// [`Mad::directed`], to change in place.
    #[inline]
    pub fn directed_mut(&mut self) -> Option<DirectedSmp<&mut Self>> {
        (self.class() == Class::SUBNET_DIRECTED_ROUTE).then_some(DirectedSmp(self))
    }
}

view! {
    /// A view of an SMP of either form, from [`Mad::smp`]. A LID-routed one has no more than this.
    Smp
}

wire_fields! {
    read [impl<M: Borrow<Mad>> Smp<M>] write [impl<M: BorrowMut<Mad>> Smp<M>] bits 192..2048;
    /// The management key that the target checks.
    192 + 64 => m_key, set_m_key: u64;
    other 256 + 256, 512 + 512, 1024 + 1024;
}

view! {
    /// A view of a directed-route SMP, from [`Mad::directed`].
    DirectedSmp
}

wire_fields! {
    read [impl<M: Borrow<Mad>> DirectedSmp<M>] write [impl<M: BorrowMut<Mad>> DirectedSmp<M>]
    bits 32..2048;
    /// The direction bit: whether it is on its way back.
    32 + 1 => is_returning, set_returning: bool;
    /// The entry of the path that is in use.
    48 + 8 => hop_pointer, set_hop_pointer: u8;
    /// The length of the directed part of the route.
    56 + 8 => hop_count, set_hop_count: u8;
    /// DrSLID: the requester's LID if the route starts with a LID-routed part, else permissive.
    256 + 16 => source, set_source: Lid;
    /// DrDLID: the target's LID if the route ends with a LID-routed part, else permissive.
    272 + 16 => destination, set_destination: Lid;
    other 33 + 15, 64 + 192, 288 + 224, 512 + 512, 1024 + 512, 1536 + 512;
}

impl<M: Borrow<Mad>> DirectedSmp<M> {
    /// The port by which each hop leaves on the way out. Entry 0 is unused.
    pub fn initial_path(&self) -> &[u8] {
        self.as_bytes().get(INITIAL_PATH).unwrap_or_default()
    }

    /// The hops of [`Self::initial_path`] that are in use; at most [`DirectedPath::MAX_HOPS`].
    pub fn path(&self) -> DirectedPath {
        let hops = usize::from(self.hop_count()).min(DirectedPath::MAX_HOPS);
        self.initial_path().get(1..=hops).and_then(DirectedPath::from_ports).unwrap_or_default()
    }

    /// The port at which each hop arrived on the way out. Entry 0 is unused.
    pub fn return_path(&self) -> &[u8] {
        self.as_bytes().get(RETURN_PATH).unwrap_or_default()
    }
}

impl<M: BorrowMut<Mad>> DirectedSmp<M> {
    fn initial_path_mut(&mut self) -> &mut [u8] {
        self.as_bytes_mut().get_mut(INITIAL_PATH).unwrap_or_default()
    }

    pub(crate) fn return_path_mut(&mut self) -> &mut [u8] {
        self.as_bytes_mut().get_mut(RETURN_PATH).unwrap_or_default()
    }
}

/// The ports by which a directed-route SMP leaves each node in turn. It prints as
/// infiniband-diags writes it, with the unused entry first: `0,1,7`.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct DirectedPath(heapless::Vec<u8, { DirectedPath::MAX_HOPS }, u8>);

impl DirectedPath {
    /// The most hops that an SMP has room for.
    pub const MAX_HOPS: usize = 63;

    /// The path of no hops, to the sender's own node.
    pub const fn local() -> Self {
        Self(heapless::Vec::new())
    }

    /// The path through these ports, the sender's own first; `None` if they are too many.
    pub fn from_ports(ports: &[u8]) -> Option<Self> {
        heapless::Vec::from_slice(ports).ok().map(Self)
    }

    /// This path and one more hop; `None` if it is full.
    pub fn then(&self, port: u8) -> Option<Self> {
        let mut longer = Self::from_ports(self.ports())?;
        longer.0.push(port).ok().map(|()| longer)
    }

    /// The ports, one for each hop.
    pub fn ports(&self) -> &[u8] {
        &self.0
    }
}

impl fmt::Display for DirectedPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("0")?;
        self.0.iter().try_for_each(|port| write!(f, ",{port}"))
    }
}

debug_as_display!(DirectedPath);
