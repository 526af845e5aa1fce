//! The connection manager's messages.
//!
//! Each is a view of a [`Mad`], over a shared or an exclusive reference. "Local" is always the
//! message's sender, and "remote" its receiver.
//!
//! ```
//! use mad_core::wire::{Mad, ServiceId, connection::{Rep, Req}};
//!
//! let mut mad = Mad::default();
//! Req::write(&mut mad, 7).set_service(ServiceId::new(0x1234));
//! assert_eq!(Req::of(&mad).unwrap().service(), ServiceId::new(0x1234));
//! assert!(Rep::of(&mad).is_none());
//! ```

use super::{AttributeId, Class, Mad, Method};

/// The version of the connection management class.
pub const CLASS_VERSION: u8 = 2;

/// Makes the MAD a message of zeros.
#[inline(never)]
fn start(mad: &mut Mad, attribute: AttributeId, tid: u64) {
    mad.as_bytes_mut().fill(0);
    mad.set_base_version(Mad::BASE_VERSION)
        .set_class(Class::CONNECTION_MANAGEMENT)
        .set_class_version(CLASS_VERSION)
        .set_method(Method::SEND)
        .set_attribute_id(attribute)
        .set_tid(tid);
}

/// Every message ends with its private data.
fn tail_of(len: usize) -> core::ops::RangeFrom<usize> {
    Mad::LEN.saturating_sub(len)..
}

/// A message whose fields take `$bits` of the payload, and whose private data takes the rest.
macro_rules! message {
    ($(#[$meta:meta])* $name:ident = $id:ident, $bits:literal { $($fields:tt)* }) => {
        $(#[$meta])*
        #[derive(Debug)]
        pub struct $name<M>(pub(crate) M);

        impl $name<()> {
            /// The bytes of private data that it carries.
            pub const PRIVATE_DATA_LEN: usize = Mad::LEN - Mad::HEADER_LEN - $bits / 8;
        }

        impl<M: Borrow<Mad>> $name<M> {
            /// The MAD as this message, if that is what it is.
            pub fn of(mad: M) -> Option<Self> {
                let kind = (mad.borrow().class(), mad.borrow().attribute_id());
                (kind == (Class::CONNECTION_MANAGEMENT, AttributeId::$id)).then_some(Self(mad))
            }

            #[inline]
            fn as_bytes(&self) -> &[u8] {
                self.0.borrow().payload()
            }

            /// The user's own bytes. Their length is not sent, so unused ones are zeros.
            pub fn private_data(&self) -> &[u8] {
                let data = self.0.borrow().as_bytes().get(tail_of($name::PRIVATE_DATA_LEN));
                data.unwrap_or_default()
            }
        }

        impl<M: BorrowMut<Mad>> $name<M> {
            /// Makes the MAD this message, with this TID and every field zero.
            pub fn write(mut mad: M, tid: u64) -> Self {
                start(mad.borrow_mut(), AttributeId::$id, tid);
                Self(mad)
            }

            #[inline]
            fn as_bytes_mut(&mut self) -> &mut [u8] {
                self.0.borrow_mut().payload_mut()
            }

            /// Writes as much of `data` as fits at the start of the private data.
            pub fn set_private_data(&mut self, data: &[u8]) -> &mut Self {
                let place = self.0.borrow_mut().as_bytes_mut().get_mut(tail_of($name::PRIVATE_DATA_LEN));
                copy_prefix(place.unwrap_or_default(), data);
                self
            }
        }

        wire_fields! {
            read [impl<M: Borrow<Mad>> $name<M>] write [impl<M: BorrowMut<Mad>> $name<M>]
            bits 0..$bits;
            $($fields)*
        }
    };
}

mod codes;
mod messages;

pub use codes::{AprStatus, Failover, RejectReason, SidrStatus, Subject, Transport};
pub use messages::{Apr, Drep, Dreq, Lap, Mra, Rej, Rep, Req, ReqPath, Rtu, SidrRep, SidrReq};

/// The private data of whichever message this is.
pub(crate) fn private_data(mad: &Mad) -> &[u8] {
    let len = match mad.attribute_id() {
        AttributeId::CM_REQ => Req::PRIVATE_DATA_LEN,
        AttributeId::CM_MRA => Mra::PRIVATE_DATA_LEN,
        AttributeId::CM_REJ => Rej::PRIVATE_DATA_LEN,
        AttributeId::CM_REP => Rep::PRIVATE_DATA_LEN,
        AttributeId::CM_RTU => Rtu::PRIVATE_DATA_LEN,
        AttributeId::CM_DREQ => Dreq::PRIVATE_DATA_LEN,
        AttributeId::CM_DREP => Drep::PRIVATE_DATA_LEN,
        AttributeId::CM_SIDR_REQ => SidrReq::PRIVATE_DATA_LEN,
        AttributeId::CM_SIDR_REP => SidrRep::PRIVATE_DATA_LEN,
        AttributeId::CM_LAP => Lap::PRIVATE_DATA_LEN,
        AttributeId::CM_APR => Apr::PRIVATE_DATA_LEN,
        _ => 0,
    };
    mad.as_bytes().get(tail_of(len)).unwrap_or_default()
}
