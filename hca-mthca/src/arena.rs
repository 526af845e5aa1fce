//! Keeps typed tables in the caller's bytes.

#![expect(unsafe_code, reason = "gives types to bytes")]

use core::mem::MaybeUninit;

use mad_core::Storage;
use mad_core::verbs::provider::{self, HoldSlot, Slot as ObjectSlot};
use mad_core::verbs::{AddressHandle, Cq, Pd, Qp, Region, Srq};

use crate::data::{Attachment, DataQp, MemoryRegion, Request, SharedQueue, Zones};
use crate::hca::{Dma, PciConfig};
use crate::hw::address::AddressVector;
use crate::port::Port;
use crate::queue::{CompletionQueue, Slot};

/// Of every table.
const ALIGN: usize = 8;

type Bytes<'a> = &'a mut [MaybeUninit<u8>];

const fn bytes_for<T>(count: u32) -> usize {
    size_of::<T>().saturating_mul(count as usize).saturating_add(ALIGN - 1) & !(ALIGN - 1)
}

/// Takes a table from the front of some bytes, and fills it if it is new.
///
/// # Safety
///
/// The bytes are aligned to [`ALIGN`]. Unless it is new, they are as this left them, with the same
/// type and count.
#[inline]
unsafe fn take<'a, T>(
    rest: &mut Bytes<'a>,
    count: u32,
    is_new: bool,
    empty: impl Fn() -> T,
) -> Option<&'a mut [T]> {
    const { assert!(align_of::<T>() <= ALIGN && !core::mem::needs_drop::<T>()) };
    let first = rest.split_off_mut(..bytes_for::<T>(count))?.as_mut_ptr().cast::<T>();
    // SAFETY: the bytes are aligned, are borrowed for `'a` and have room. They hold values of `T`,
    // from now or from before.
    unsafe {
        (0..count as usize).take_while(|_| is_new).for_each(|at| first.add(at).write(empty()));
        Some(core::slice::from_raw_parts_mut(first, count as usize))
    }
}

macro_rules! tables {
    ($(#[$meta:meta])* $name:ident, $lengths:ident { $($field:ident: $type:ty = $empty:expr,)* }) => {
        $(#[$meta])*
        pub(crate) struct $name<'a> {
            $(pub $field: &'a mut [$type],)*
        }

        /// The entries of each table.
        #[derive(Clone, Copy)]
        pub(crate) struct $lengths {
            $(pub $field: u32,)*
        }

        impl $lengths {
            #[inline(always)]
            const fn bytes(&self) -> usize {
                0usize$(.saturating_add(bytes_for::<$type>(self.$field)))*
            }

            /// # Safety
            ///
            /// As for [`take`], with these lengths.
            #[inline]
            unsafe fn cut<'a>(&self, rest: &mut Bytes<'a>, is_new: bool) -> Option<$name<'a>> {
                // SAFETY: each table leaves the rest aligned, and has the same place every time.
                unsafe { Some($name { $($field: take(rest, self.$field, is_new, || $empty)?,)* }) }
            }
        }

        // So the driver can go to another thread whenever its platform and its storage can.
        static_assertions::assert_impl_all!($name<'static>: Send, Sync);
    };
}

tables! {
    /// What every card needs.
    Tables, Lengths {
        config: Option<PciConfig> = None,
        ports: Option<Port> = None,
        mad_slots: Slot = Slot::default(),
        blocks: Option<Dma> = None,
        taken_blocks: bool = false,
        taken_segments: bool = false,
        taken_mpts: bool = false,
    }
}

tables! {
    /// What data objects need.
    DataTables, DataLengths {
        state: Option<(provider::State, Zones)> = None,
        pds: ObjectSlot<Pd, ()> = ObjectSlot::EMPTY,
        regions: ObjectSlot<Region, MemoryRegion> = ObjectSlot::EMPTY,
        address_handles: ObjectSlot<AddressHandle, AddressVector> = ObjectSlot::EMPTY,
        cqs: ObjectSlot<Cq, CompletionQueue> = ObjectSlot::EMPTY,
        srqs: ObjectSlot<Srq, SharedQueue> = ObjectSlot::EMPTY,
        qps: ObjectSlot<Qp, DataQp> = ObjectSlot::EMPTY,
        holds: HoldSlot = HoldSlot::EMPTY,
        attachments: Option<Attachment> = None,
        slots: Slot = Slot::default(),
        requests: Request = Request::default(),
        taken_slots: bool = false,
    }
}

/// The bytes that storage needs, however it is aligned.
#[inline(always)]
pub(crate) const fn len(lengths: &Lengths, data: &DataLengths) -> usize {
    lengths.bytes().saturating_add(data.bytes()).saturating_add(ALIGN - 1)
}

/// The lengths of some tables, and whether they are still to be filled.
struct Part<L> {
    lengths: L,
    is_new: bool,
}

/// The caller's storage. An array moves with it, and keeps its alignment and its padding bytes.
#[repr(align(8))]
pub(crate) struct Arena<S> {
    storage: MaybeUninit<S>,
    len: usize,
    base: Part<Lengths>,
    data: Part<DataLengths>,
}

impl<S: Storage> Arena<S> {
    /// # Safety
    ///
    /// As for [`Mthca::start`](crate::Mthca::start).
    #[inline(always)]
    pub(crate) unsafe fn new(storage: S, base: Lengths, data: DataLengths) -> Self {
        Self {
            storage: MaybeUninit::new(storage),
            len: len(&base, &data),
            base: Part { lengths: base, is_new: true },
            data: Part { lengths: data, is_new: true },
        }
    }

    /// `None` if the storage is too short.
    pub(crate) fn tables(&mut self) -> Option<(Tables<'_>, DataArena<'_>)> {
        // SAFETY: `new` put it there.
        let bytes = unsafe { self.storage.assume_init_mut() }.as_mut();
        let padding = bytes.as_ptr().addr().wrapping_neg() % ALIGN;
        if self.base.is_new && bytes.len() < self.len {
            return None;
        }
        // SAFETY: nothing reads them as `u8` until `take_storage` has cleared them.
        let bytes = unsafe { &mut *(core::ptr::from_mut(bytes) as *mut [MaybeUninit<u8>]) };
        let (mut rest, is_new) =
            (bytes.get_mut(padding..)?, core::mem::take(&mut self.base.is_new));
        // SAFETY: the storage gives the same bytes each time, as they were left.
        let tables = unsafe { self.base.lengths.cut(&mut rest, is_new) }?;
        Some((tables, DataArena { bytes: rest, part: &mut self.data }))
    }

    /// Gives the storage back, with zeros where the tables were. Without this it is leaked.
    ///
    /// # Safety
    ///
    /// The arena is not used again.
    pub(crate) unsafe fn take_storage(&mut self) -> S {
        let used = if self.base.is_new { 0 } else { self.len };
        // SAFETY: `new` put it there, it has room for the tables, and this leaves every byte
        // initialised.
        unsafe {
            self.storage.assume_init_mut().as_mut().as_mut_ptr().write_bytes(0, used);
            self.storage.assume_init_read()
        }
    }
}

/// The part of the storage for data objects. A program that never asks for its tables links no code
/// for them.
pub(crate) struct DataArena<'a> {
    bytes: Bytes<'a>,
    part: &'a mut Part<DataLengths>,
}

impl DataArena<'_> {
    pub(crate) fn tables(&mut self) -> Option<DataTables<'_>> {
        let is_new = core::mem::take(&mut self.part.is_new);
        // SAFETY: these are the aligned bytes after the other tables, as they were left.
        unsafe { self.part.lengths.cut(&mut &mut *self.bytes, is_new) }
    }
}
