//! An `Arc` with exactly two owners. Making and freeing one takes at most one atomic exchange on
//! the usual path where `Arc` takes four, which is a fifth of all that a short task costs.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering};

pub struct Whole<X: ?Sized> {
    /// One of the two owners has let go.
    parted: AtomicBool,
    value: X,
}

/// One of a value's two owners. The value never moves while either lives, and the last drops it.
pub struct Half<X: ?Sized>(NonNull<Whole<X>>, PhantomData<Whole<X>>);

// SAFETY: as for `Arc`: both owners share the value, and either may drop it.
unsafe impl<X: ?Sized + Send + Sync> Send for Half<X> {}
// SAFETY: as above.
unsafe impl<X: ?Sized + Send + Sync> Sync for Half<X> {}

impl<X: ?Sized> Unpin for Half<X> {}

impl<X> Half<X> {
    /// `make` builds the value where it will stay.
    #[inline(always)]
    pub fn pair(make: impl FnOnce() -> X) -> (Self, Self) {
        let whole =
            Box::write(Box::new_uninit(), Whole { parted: AtomicBool::new(false), value: make() });
        let whole = NonNull::from(Box::leak(whole));
        (Self(whole, PhantomData), Self(whole, PhantomData))
    }

    /// The value, if the other owner has let go.
    pub fn into_inner(self) -> Option<X> {
        // SAFETY: this is the last owner of what `pair` boxed, and it is not dropped as well.
        self.is_alone().then(|| unsafe { Box::from_raw(ManuallyDrop::new(self).0.as_ptr()) }.value)
    }

    /// Erases the value's type.
    ///
    /// # Safety
    ///
    /// `coerce` must return its argument.
    #[inline(always)]
    pub unsafe fn erase<Y: ?Sized>(
        self,
        coerce: impl FnOnce(NonNull<Whole<X>>) -> NonNull<Whole<Y>>,
    ) -> Half<Y> {
        Half(coerce(ManuallyDrop::new(self).0), PhantomData)
    }
}

impl<X: ?Sized> Half<X> {
    #[inline]
    fn whole(&self) -> &Whole<X> {
        // SAFETY: it is freed only when both owners have let go, and this one has not.
        unsafe { self.0.as_ref() }
    }

    #[inline]
    pub fn is_alone(&self) -> bool {
        self.whole().parted.load(Ordering::Acquire)
    }
}

impl<X: ?Sized> Deref for Half<X> {
    type Target = X;

    #[inline]
    fn deref(&self) -> &X {
        &self.whole().value
    }
}

impl<X: ?Sized> Drop for Half<X> {
    #[inline]
    fn drop(&mut self) {
        if self.is_alone() || self.whole().parted.swap(true, Ordering::AcqRel) {
            // SAFETY: the other owner set `parted` as its last access, which this one has seen.
            drop(unsafe { Box::from_raw(self.0.as_ptr()) });
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    #[test]
    fn the_last_owner_drops_the_value_once_on_whichever_thread() {
        let value = Arc::new(());
        let (ours, theirs): (Vec<_>, Vec<_>) =
            (0..10_000).map(|_| Half::pair(|| value.clone())).unzip();
        assert_eq!(Arc::strong_count(&value), 10_001);
        std::thread::scope(|scope| {
            scope.spawn(|| drop(theirs));
            ours.into_iter().rev().for_each(drop);
        });
        assert_eq!(Arc::strong_count(&value), 1);

        let (first, second) = Half::pair(|| 7);
        assert_eq!((first.into_inner(), second.into_inner()), (None, Some(7)));
    }
}
