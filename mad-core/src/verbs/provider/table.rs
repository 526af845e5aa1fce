//! Objects of one kind, by handle.

use core::num::NonZeroU32;

use crate::driver::{DriverError, Users};
use crate::verbs::Handle;

/// An index that takes no more room when it is optional.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Index(NonZeroU32);

impl Index {
    pub(super) fn new(index: u32) -> Option<Self> {
        NonZeroU32::new(index.wrapping_add(1)).map(Self)
    }

    pub(super) fn get(self) -> u32 {
        self.0.get().wrapping_sub(1)
    }
}

/// The handle of one kind of object.
pub trait Kind: Copy {
    #[doc(hidden)]
    const NAME: &str;
    #[doc(hidden)]
    const TABLE: &str;
    #[doc(hidden)]
    type Info: Copy + core::fmt::Debug;
    #[doc(hidden)]
    fn to_handle(self) -> Handle;
}

/// A live object.
#[derive(Debug)]
pub struct Object<K: Kind, T> {
    pub(super) id: K,
    pub(super) info: K::Info,
    pub(super) users: Users,
    /// What the driver keeps for it.
    pub device: T,
}

impl<K: Kind, T> Object<K, T> {
    /// What its owner calls it.
    pub const fn id(&self) -> K {
        self.id
    }
}

/// Who takes an event.
#[derive(Clone, Copy)]
pub(super) enum Owner {
    Application,
    Cm,
}

/// One value for each [`Owner`].
#[derive(Clone, Copy, Debug)]
struct PerOwner<T>(T, T);

impl<T> PerOwner<T> {
    fn of(&mut self, owner: Owner) -> &mut T {
        match owner {
            Owner::Application => &mut self.0,
            Owner::Cm => &mut self.1,
        }
    }
}

/// A slot's events that one owner has not taken. A released object's slot stays in the queue, with
/// no events, until its turn.
#[derive(Clone, Copy, Debug)]
struct Pending {
    /// A bit for each entry of the kind's list of events.
    events: u8,
    is_queued: bool,
    next: Option<Index>,
}

/// The place of one object in a driver's storage.
#[derive(Debug)]
pub struct Slot<K: Kind, T> {
    /// How many objects it has held.
    uses: u32,
    next_free: Option<Index>,
    pending: PerOwner<Pending>,
    object: Option<Object<K, T>>,
}

impl<K: Kind, T> Slot<K, T> {
    const NO_EVENTS: Pending = Pending { events: 0, is_queued: false, next: None };

    /// What storage starts as.
    pub const EMPTY: Self = Self {
        uses: 0,
        next_free: None,
        pending: PerOwner(Self::NO_EVENTS, Self::NO_EVENTS),
        object: None,
    };

    /// Whether it has never held an object. Storage that can grow has room while its last slot is.
    pub const fn is_unused(&self) -> bool {
        self.uses == 0
    }

    /// The object in it.
    pub const fn object(&mut self) -> Option<&mut Object<K, T>> {
        self.object.as_mut()
    }
}

/// The first and the last slot that have events.
type EventQueue = Option<(Index, Index)>;

/// What a table keeps apart from its slots.
#[derive(Clone, Copy, Debug)]
pub(super) struct Lists {
    seed: u32,
    free: Option<Index>,
    /// The slots from here on have never been used.
    unused: u32,
    events: PerOwner<EventQueue>,
}

impl Lists {
    pub(super) const fn new(seed: u32) -> Self {
        Self { seed, free: None, unused: 0, events: PerOwner(None, None) }
    }

    pub(super) fn has_cm_event(&self) -> bool {
        self.events.1.is_some()
    }
}

/// A device's objects of one kind. Nothing in it takes longer for there being more of them.
#[derive(Debug)]
pub struct Table<'a, K: Kind, T> {
    pub(super) lists: &'a mut Lists,
    pub(super) slots: &'a mut [Slot<K, T>],
}

impl<'a, K: Kind, T> Table<'a, K, T> {
    /// The object that a caller names.
    ///
    /// # Errors
    ///
    /// [`DriverError::Stale`].
    pub fn get(&mut self, id: K) -> Result<&mut Object<K, T>, DriverError> {
        self.find(id.to_handle())
    }

    /// The object at an index, for hardware that knows no generations.
    pub fn at(&mut self, index: u32) -> Option<&mut Object<K, T>> {
        self.slots.get_mut(index as usize)?.object()
    }

    /// The first object at or after an index, which it moves past that. It is for a walk that
    /// changes the table.
    pub fn next_from(&mut self, index: &mut u32) -> Option<K> {
        let id = self.slots.iter_mut().skip(*index as usize).find_map(Slot::object)?.id;
        *index = id.to_handle().index().wrapping_add(1);
        Some(id)
    }

    pub(super) fn find(&mut self, handle: Handle) -> Result<&mut Object<K, T>, DriverError> {
        Table { lists: self.lists, slots: self.slots }.into_object(handle)
    }

    pub(super) fn into_object(self, handle: Handle) -> Result<&'a mut Object<K, T>, DriverError> {
        let object = self.slots.get_mut(handle.index() as usize).and_then(Slot::object);
        object.filter(|object| object.id.to_handle() == handle).ok_or(DriverError::Stale(K::NAME))
    }

    /// Adds the object that `make` gives for the new handle. If that fails, nothing changes.
    pub(super) fn insert(
        &mut self,
        info: K::Info,
        make: impl FnOnce(Handle) -> Result<(K, T), DriverError>,
    ) -> Result<K, DriverError> {
        let index = self.lists.free.map_or(self.lists.unused, Index::get);
        let slot = self.slots.get_mut(index as usize).ok_or(DriverError::Exhausted(K::TABLE))?;
        let uses = slot.uses.wrapping_add(1).max(1);
        let (id, device) = make(Handle::new(index, self.lists.seed.wrapping_add(uses)))?;
        (slot.uses, slot.object) = (uses, Some(Object { id, info, users: Users::NONE, device }));
        match self.lists.free {
            Some(_) => self.lists.free = slot.next_free,
            None => self.lists.unused = index.wrapping_add(1),
        }
        Ok(id)
    }

    /// Takes an object out, unless it has users.
    pub(super) fn remove(&mut self, id: K) -> Result<T, DriverError> {
        self.get(id)?.users.require_none(K::NAME)?;
        self.vacate(id.to_handle().index()).ok_or(DriverError::Stale(K::NAME))
    }

    fn vacate(&mut self, index: u32) -> Option<T> {
        let slot = self.slots.get_mut(index as usize)?;
        let device = slot.object.take()?.device;
        slot.next_free = core::mem::replace(&mut self.lists.free, Index::new(index));
        (slot.pending.0.events, slot.pending.1.events) = (0, 0);
        Some(device)
    }

    /// Forgets every object's users, and the objects that are not to be kept.
    pub(super) fn clear(&mut self, keep: fn(&K::Info) -> bool) {
        for index in (0..self.lists.unused).rev() {
            match self.at(index) {
                Some(object) if keep(&object.info) => object.users = Users::NONE,
                _ => drop(self.vacate(index)),
            }
        }
    }

    /// Keeps an event of a live object, by its place in the kind's list of events.
    pub(super) fn raise(&mut self, id: K, owner: Owner, event: usize) -> Option<()> {
        self.get(id).ok()?;
        let index = Index::new(id.to_handle().index())?;
        let pending = self.pending(index, owner)?;
        pending.events |= 1u8.wrapping_shl(event as u32);
        if !core::mem::replace(&mut pending.is_queued, true) {
            let queue = self.lists.events.of(owner);
            let before = queue.replace((queue.map_or(index, |(first, _)| first), index));
            self.pending(before?.1, owner)?.next = Some(index);
        }
        Some(())
    }

    /// The object that has waited longest, and the first of its events.
    pub(super) fn take_event(&mut self, owner: Owner) -> Option<(K, usize)> {
        loop {
            let (first, last) = (*self.lists.events.of(owner))?;
            let pending = self.pending(first, owner)?;
            if pending.events != 0 {
                let event = pending.events.trailing_zeros() as usize;
                pending.events &= pending.events.wrapping_sub(1);
                return Some((self.at(first.get())?.id, event));
            }
            let next = core::mem::replace(pending, Slot::<K, T>::NO_EVENTS).next;
            *self.lists.events.of(owner) = next.map(|next| (next, last));
        }
    }

    fn pending(&mut self, index: Index, owner: Owner) -> Option<&mut Pending> {
        Some(self.slots.get_mut(index.get() as usize)?.pending.of(owner))
    }
}
