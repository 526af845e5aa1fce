//! The management datagram and its common header.

use core::ops::Range;

use super::field::{Span, copy_prefix};
use super::{AttributeId, Class, Method, Status};

wire_struct! {
    /// A management datagram: the common header and the class's own payload.
    #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::KnownLayout)]
    #[derive(zerocopy::Immutable, zerocopy::Unaligned)]
    #[repr(transparent)]
    pub struct Mad[256] {
        /// The version of this format, [`Mad::BASE_VERSION`].
        0 + 8 => base_version, set_base_version: u8;
        /// The management class.
        8 + 8 => class, set_class: Class;
        /// The version of the class.
        16 + 8 => class_version, set_class_version: u8;
        /// The method.
        24 + 8 => method, set_method: Method;
        /// The status as sent. In a directed-route SMP its top bit is the direction, so test
        /// [`Mad::status`] instead.
        32 + 16 => raw_status, set_raw_status: u16;
        /// The class's own header field.
        48 + 16 => class_specific, set_class_specific: u16;
        /// The transaction id.
        64 + 64 => tid, set_tid: u64;
        /// The attribute.
        128 + 16 => attribute_id, set_attribute_id: AttributeId;
        /// The attribute modifier.
        160 + 32 => modifier, set_modifier: u32;
        other 144 + 16, 192 + 1856;
    }
}

const CONGESTION_CONTROL: Class = Class::new(0x21);
const DIRECTION_BIT: u16 = 0x8000;
const OUI: Span = Span { offset: 37 * 8, width: 24 };

impl Mad {
    /// The only base version of InfiniBand.
    pub const BASE_VERSION: u8 = 1;
    /// The length of the common header, in bytes.
    pub const HEADER_LEN: usize = 24;
    pub(crate) const ZERO: Self = Self([0; Self::LEN]);

    /// A MAD with this header and zeros elsewhere.
    pub fn new(class: Class, class_version: u8, method: Method, attribute: AttributeId) -> Self {
        let mut mad = Self::default();
        mad.set_base_version(Self::BASE_VERSION)
            .set_class(class)
            .set_class_version(class_version)
            .set_method(method)
            .set_attribute_id(attribute);
        mad
    }

    /// The status, without the direction bit of a directed-route SMP.
    #[inline]
    pub fn status(&self) -> Status {
        Status::new(self.raw_status() & !self.direction_bit())
    }

    /// Sets the status, and keeps the direction of a directed-route SMP.
    pub fn set_status(&mut self, status: Status) -> &mut Self {
        let direction = self.direction_bit();
        self.set_raw_status(self.raw_status() & direction | status.get() & !direction)
    }

    #[inline]
    fn direction_bit(&self) -> u16 {
        if self.class() == Class::SUBNET_DIRECTED_ROUTE { DIRECTION_BIT } else { 0 }
    }

    /// Whether it answers a request, and so is routed by its TID rather than by registration.
    #[inline]
    pub fn is_response(&self) -> bool {
        self.method().get() & Method::RESPONSE_BIT != 0
            || self.method() == Method::TRAP_REPRESS
            || (self.class() == Class::BASEBOARD && self.modifier() & 1 != 0)
    }

    /// A copy of this request turned into its response, ready for the way back.
    #[must_use]
    pub fn response(&self, status: Status) -> Self {
        let mut response = Self::ZERO;
        *response.set_response_to(self).set_status(status)
    }

    /// [`response`](Self::response) with status 0, in place.
    pub(crate) fn set_response_to(&mut self, request: &Self) -> &mut Self {
        *self = *request;
        self.set_method(request.method().response()).set_raw_status(request.direction_bit())
    }

    /// The vendor's OUI, in the classes that have one.
    pub fn oui(&self) -> Option<u32> {
        self.class().has_oui().then(|| OUI.read(&self.0) as u32)
    }

    /// Sets the 24 bits at which the classes 0x30 to 0x4f carry their OUI.
    pub fn set_oui(&mut self, oui: u32) -> &mut Self {
        OUI.write(&mut self.0, oui.into());
        self
    }

    /// All that follows the common header.
    pub fn payload(&self) -> &[u8] {
        self.0.get(Self::HEADER_LEN..).unwrap_or_default()
    }

    /// All that follows the common header, to change in place.
    pub fn payload_mut(&mut self) -> &mut [u8] {
        self.0.get_mut(Self::HEADER_LEN..).unwrap_or_default()
    }

    /// The common header and those of the MAD's class, with which a
    /// [long message](crate::Port::send_long) starts.
    pub fn headers(&self) -> &[u8] {
        self.0.get(..self.data_span().start).unwrap_or_default()
    }

    /// The data that follows the [headers](Self::headers). In an SMP it is 64 bytes.
    ///
    /// ```
    /// # use mad_core::wire::*;
    /// let mut vendors = Mad::new(Class::new(0x32), 1, Method::GET, AttributeId::new(1));
    /// vendors.set_oui(0x00_1405).data_mut().fill(0xff);
    /// assert_eq!((vendors.headers().len(), vendors.oui()), (40, Some(0x00_1405)));
    ///
    /// let mut smp = Mad::lid_routed_smp(Method::SET, AttributeId::NODE_DESCRIPTION, 0);
    /// let name = NodeDescription::new("leaf").unwrap();
    /// assert_eq!(smp.set_attribute(&name).data(), name.as_bytes());
    /// ```
    pub fn data(&self) -> &[u8] {
        self.0.get(self.data_span()).unwrap_or_default()
    }

    /// The [data](Self::data), to change in place.
    pub fn data_mut(&mut self) -> &mut [u8] {
        let span = self.data_span();
        self.0.get_mut(span).unwrap_or_default()
    }

    fn data_span(&self) -> Range<usize> {
        match self.class() {
            class if class.is_subnet_management() => DATA_OFFSET..2 * DATA_OFFSET,
            Class::PERFORMANCE | Class::BASEBOARD | CONGESTION_CONTROL => DATA_OFFSET..Self::LEN,
            class => class.rmpp_header_len().unwrap_or(Self::HEADER_LEN)..Self::LEN,
        }
    }

    /// Reads the data as an `A`, whatever [`Mad::attribute_id`] says.
    pub fn attribute<A: Attribute>(&self) -> A {
        A::decode(self.0.get(A::OFFSET..).unwrap_or_default())
    }

    /// Writes an attribute and its id.
    pub fn set_attribute<A: Attribute>(&mut self, attribute: &A) -> &mut Self {
        attribute.encode(self.0.get_mut(A::OFFSET..).unwrap_or_default());
        self.set_attribute_id(A::ID)
    }
}

/// A structure that a MAD carries as its data. Implement it for a vendor's own attributes.
pub trait Attribute {
    /// Its id within its class.
    const ID: AttributeId;
    /// The byte of the MAD at which it starts.
    const OFFSET: usize;

    /// Reads it from the MAD's bytes from [`Self::OFFSET`] on.
    fn decode(data: &[u8]) -> Self;

    /// Writes it to the MAD's bytes from [`Self::OFFSET`] on.
    fn encode(&self, data: &mut [u8]);
}

/// Where both SMP forms and the performance class keep their data.
pub(super) const DATA_OFFSET: usize = 64;

pub(super) fn decode_with<A: Default>(data: &[u8], bytes_of: fn(&mut A) -> &mut [u8]) -> A {
    let mut attribute = A::default();
    copy_prefix(bytes_of(&mut attribute), data);
    attribute
}

/// A view of the fields that one kind of MAD has, over a shared or an exclusive reference.
macro_rules! view {
    ($(#[$meta:meta])* $name:ident) => {
        $(#[$meta])*
        #[derive(Debug)]
        pub struct $name<M>(M);

        impl<M: Borrow<Mad>> $name<M> {
            #[inline]
            fn as_bytes(&self) -> &[u8] {
                self.0.borrow().as_bytes()
            }
        }

        impl<M: BorrowMut<Mad>> $name<M> {
            #[inline]
            fn as_bytes_mut(&mut self) -> &mut [u8] {
                self.0.borrow_mut().as_bytes_mut()
            }
        }
    };
}

macro_rules! attribute {
    ($name:ident, $id:ident) => {
        attribute!($name, $id, $crate::wire::mad::DATA_OFFSET);
    };
    ($name:ident, $id:ident, $offset:expr) => {
        impl $crate::wire::Attribute for $name {
            const ID: $crate::wire::AttributeId = $crate::wire::AttributeId::$id;
            const OFFSET: usize = $offset;

            fn decode(data: &[u8]) -> Self {
                $crate::wire::mad::decode_with(data, Self::as_bytes_mut)
            }

            fn encode(&self, data: &mut [u8]) {
                $crate::wire::field::copy_prefix(data, self.as_bytes());
            }
        }
    };
}
