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
    pub fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}

/// An emptied table with more places than this gives its memory back.
const KEEP: usize = 1 << 16;

/// A slab whose keys take four bytes, even in an `Option`.
pub struct Table<T>(slab::Slab<T>);

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(slab::Slab::new())
    }
}

impl<T> Table<T> {
    #[inline(always)]
    pub fn insert(&mut self, value: T) -> Id {
        Id::new(self.0.insert(value))
    }

    #[inline(always)]
    pub fn remove(&mut self, id: Id) -> T {
        let value = self.0.remove(id.index());
        if self.0.is_empty() && self.0.capacity() > KEEP {
            *self = Self::default();
        }
        value
    }

    #[inline]
    pub fn get(&self, id: Id) -> Option<&T> {
        self.0.get(id.index())
    }

    #[inline]
    pub fn get_mut(&mut self, id: Id) -> Option<&mut T> {
        self.0.get_mut(id.index())
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (Id, &T)> {
        self.0.iter().map(|(index, value)| (Id::new(index), value))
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
