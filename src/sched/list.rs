//! Doubly linked lists threaded through a slab, so that any task leaves any queue in constant time
//! and no queue allocates.

use std::num::NonZeroU32;
use std::ops::{Index, IndexMut};

/// A place in a [`Table`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(NonZeroU32);

impl Id {
    #[inline]
    fn new(index: usize) -> Self {
        Self(NonZeroU32::new(index as u32 + 1).expect("the bounds on a pool keep it under 2^32"))
    }

    #[inline]
    fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}

/// An emptied table with more places than this gives its memory back.
const KEEP: usize = 1 << 16;

/// A slab whose keys take four bytes, even in an `Option`.
///
/// The `slab` crate moves a whole value through the stack to insert or remove it, which is dear for
/// one as large as a task's entry.
#[repr(C)]
pub struct Table<T> {
    len: u32,
    free: Option<Id>,
    slots: Vec<Slot<T>>,
}

enum Slot<T> {
    Taken(T),
    Free { next: Option<Id> },
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { len: 0, free: None, slots: Vec::new() }
    }
}

impl<T> Table<T> {
    #[inline(always)]
    pub fn insert(&mut self, value: T) -> Id {
        let id = self.free.unwrap_or_else(|| self.grow());
        let slot = &mut self.slots[id.index()];
        let Slot::Free { next } = *slot else { unreachable!("only free slots are listed") };
        (*slot, self.free, self.len) = (Slot::Taken(value), next, self.len + 1);
        id
    }

    #[cold]
    fn grow(&mut self) -> Id {
        self.slots.push(Slot::Free { next: None });
        Id::new(self.slots.len() - 1)
    }

    #[inline(always)]
    pub fn remove(&mut self, id: Id) -> T {
        let free = Slot::Free { next: self.free };
        let Slot::Taken(value) = std::mem::replace(&mut self.slots[id.index()], free) else {
            panic!("a live id")
        };
        (self.free, self.len) = (Some(id), self.len - 1);
        if self.len == 0 && self.slots.capacity() > KEEP {
            self.give_back_memory();
        }
        value
    }

    #[cold]
    fn give_back_memory(&mut self) {
        *self = Self::default();
    }

    #[inline]
    pub fn get(&self, id: Id) -> Option<&T> {
        if let Slot::Taken(value) = self.slots.get(id.index())? { Some(value) } else { None }
    }

    #[inline]
    pub fn get_mut(&mut self, id: Id) -> Option<&mut T> {
        if let Slot::Taken(value) = self.slots.get_mut(id.index())? { Some(value) } else { None }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len as usize
    }

    pub fn iter(&self) -> impl Iterator<Item = (Id, &T)> {
        (0..self.slots.len()).map(Id::new).filter_map(|id| Some((id, self.get(id)?)))
    }
}

impl<T> Index<Id> for Table<T> {
    type Output = T;

    #[inline]
    fn index(&self, id: Id) -> &T {
        self.get(id).expect("a live id")
    }
}

impl<T> IndexMut<Id> for Table<T> {
    #[inline]
    fn index_mut(&mut self, id: Id) -> &mut T {
        self.get_mut(id).expect("a live id")
    }
}

/// A value's neighbours in one list.
#[derive(Clone, Copy, Default)]
pub struct Links {
    /// It means nothing in the head of a list.
    prev: Option<Id>,
    next: Option<Id>,
}

/// A value that can be in one list for each `N` that it implements.
pub trait Linked<const N: usize> {
    fn links(&mut self) -> &mut Links;
}

#[derive(Default)]
pub struct List<const N: usize> {
    head: Option<Id>,
    tail: Option<Id>,
}

impl<const N: usize> List<N> {
    #[inline]
    pub fn head(&self) -> Option<Id> {
        self.head
    }

    pub fn tail(&self) -> Option<Id> {
        self.tail
    }

    /// The list's members, from its head.
    pub fn iter(&self, table: &mut Table<impl Linked<N>>) -> impl Iterator<Item = Id> {
        std::iter::successors(self.head, |id| table[*id].links().next)
    }

    #[inline]
    pub fn push_back(&mut self, table: &mut Table<impl Linked<N>>, id: Id) {
        self.insert(table, id, Links { prev: self.tail, next: None });
    }

    pub fn push_front(&mut self, table: &mut Table<impl Linked<N>>, id: Id) {
        self.insert(table, id, Links { prev: None, next: self.head });
    }

    #[inline]
    pub fn remove(&mut self, table: &mut Table<impl Linked<N>>, id: Id) {
        let Links { prev, next } = *table[id].links();
        if self.head == Some(id) {
            // The new head's `prev` is left stale, so that another task's memory stays untouched.
            (self.head, self.tail) = (next, next.and(self.tail));
            return;
        }
        self.set_next(table, prev, next);
        self.set_prev(table, next, prev);
    }

    #[inline]
    fn insert(&mut self, table: &mut Table<impl Linked<N>>, id: Id, links: Links) {
        *table[id].links() = links;
        self.set_next(table, links.prev, Some(id));
        self.set_prev(table, links.next, Some(id));
    }

    #[inline]
    fn set_next(&mut self, table: &mut Table<impl Linked<N>>, of: Option<Id>, to: Option<Id>) {
        *of.map_or(&mut self.head, |id| &mut table[id].links().next) = to;
    }

    #[inline]
    fn set_prev(&mut self, table: &mut Table<impl Linked<N>>, of: Option<Id>, to: Option<Id>) {
        *of.map_or(&mut self.tail, |id| &mut table[id].links().prev) = to;
    }
}
