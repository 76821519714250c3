//! A slab, and doubly linked lists threaded through it, so that any task leaves any queue in
//! constant time and no queue allocates.

use std::ops::{Index, IndexMut};

/// A place in a [`Slab`].
pub type Id = u32;

const NONE: Id = Id::MAX;

/// An emptied slab with more places than this gives its memory back.
const KEEP: usize = 1 << 16;

pub struct Slab<T> {
    places: Vec<Option<T>>,
    free: Vec<Id>,
}

impl<T> Default for Slab<T> {
    fn default() -> Self {
        Self { places: Vec::new(), free: Vec::new() }
    }
}

impl<T> Slab<T> {
    /// `make` builds the value where it will stay.
    #[inline(always)]
    pub fn insert(&mut self, make: impl FnOnce() -> T) -> Id {
        let id = self.free.pop().unwrap_or_else(|| {
            self.places.push(None);
            (self.places.len() - 1) as Id
        });
        self.places[id as usize].get_or_insert_with(make);
        id
    }

    /// Gives what `keep` takes from the value, and drops the rest.
    #[inline(always)]
    pub fn remove<R>(&mut self, id: Id, keep: impl FnOnce(T) -> R) -> R {
        let kept = keep(self.places[id as usize].take().expect("a live id"));
        self.free.push(id);
        if self.free.len() > KEEP && self.free.len() == self.places.len() {
            self.shrink();
        }
        kept
    }

    #[cold]
    fn shrink(&mut self) {
        *self = Self::default();
    }

    #[inline(always)]
    pub fn get(&self, id: Id) -> Option<&T> {
        self.places.get(id as usize)?.as_ref()
    }

    pub fn iter(&self) -> impl Iterator<Item = (Id, &T)> {
        (0..).zip(&self.places).filter_map(|(id, place)| Some((id, place.as_ref()?)))
    }
}

impl<T> Index<Id> for Slab<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, id: Id) -> &T {
        self.places[id as usize].as_ref().expect("a live id")
    }
}

impl<T> IndexMut<Id> for Slab<T> {
    #[inline(always)]
    fn index_mut(&mut self, id: Id) -> &mut T {
        self.places[id as usize].as_mut().expect("a live id")
    }
}

/// A value's neighbours in one list.
#[derive(Clone, Copy)]
pub struct Links {
    prev: Id,
    next: Id,
}

impl Links {
    pub const NEW: Self = Self { prev: NONE, next: NONE };
}

/// A value that can be in one list for each `N` that it implements.
pub trait Linked<const N: usize> {
    fn links(&mut self) -> &mut Links;
}

pub struct List<const N: usize> {
    head: Id,
    tail: Id,
}

impl<const N: usize> Default for List<N> {
    fn default() -> Self {
        Self { head: NONE, tail: NONE }
    }
}

impl<const N: usize> List<N> {
    #[inline(always)]
    pub fn head(&self) -> Option<Id> {
        (self.head != NONE).then_some(self.head)
    }

    pub fn tail(&self) -> Option<Id> {
        (self.tail != NONE).then_some(self.tail)
    }

    pub fn before(&self, slab: &mut Slab<impl Linked<N>>, id: Id) -> Option<Id> {
        Some(slab[id].links().prev).filter(|prev| *prev != NONE)
    }

    #[inline(always)]
    pub fn push_back(&mut self, slab: &mut Slab<impl Linked<N>>, id: Id) {
        self.insert(slab, id, Links { prev: self.tail, next: NONE });
    }

    pub fn push_front(&mut self, slab: &mut Slab<impl Linked<N>>, id: Id) {
        self.insert(slab, id, Links { prev: NONE, next: self.head });
    }

    #[inline(always)]
    pub fn remove(&mut self, slab: &mut Slab<impl Linked<N>>, id: Id) {
        let Links { prev, next } = *slab[id].links();
        *self.after(slab, prev) = next;
        *self.ahead_of(slab, next) = prev;
    }

    #[inline(always)]
    fn insert(&mut self, slab: &mut Slab<impl Linked<N>>, id: Id, links: Links) {
        *slab[id].links() = links;
        *self.after(slab, links.prev) = id;
        *self.ahead_of(slab, links.next) = id;
    }

    #[inline(always)]
    fn after<'a>(&'a mut self, slab: &'a mut Slab<impl Linked<N>>, id: Id) -> &'a mut Id {
        if id == NONE { &mut self.head } else { &mut slab[id].links().next }
    }

    #[inline(always)]
    fn ahead_of<'a>(&'a mut self, slab: &'a mut Slab<impl Linked<N>>, id: Id) -> &'a mut Id {
        if id == NONE { &mut self.tail } else { &mut slab[id].links().prev }
    }
}
