//! The pool's few demands on threads and the executor, so that a model checker can stand in.

pub use imp::{Executor, Mutex, thread_local};

#[cfg(not(all(test, feature = "model")))]
mod imp {
    use std::cell::Cell;
    use std::sync::{MutexGuard, PoisonError, TryLockError};
    pub use std::thread_local;
    use std::time::{Duration, Instant};

    use tokio::runtime::{Handle, RuntimeFlavor};

    /// A collision this soon after the last counts as one of a series.
    const AGAIN: Duration = Duration::from_micros(1);
    /// Some microseconds.
    const MOST_SPINS: u32 = 512;

    pub struct Mutex<T>(std::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub fn new(value: T) -> Self {
            Self(std::sync::Mutex::new(value))
        }

        #[inline]
        pub fn lock(&self) -> MutexGuard<'_, T> {
            self.try_lock().unwrap_or_else(|| self.contend())
        }

        #[inline]
        fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
            match self.0.try_lock() {
                Ok(guard) => Some(guard),
                Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
                Err(TryLockError::WouldBlock) => None,
            }
        }

        /// Moving the scheduler between two cores' caches costs several times the work done under
        /// the lock. So a thread that keeps colliding stays away longer and longer, and the other
        /// gets a run of fast turns.
        #[cold]
        fn contend(&self) -> MutexGuard<'_, T> {
            thread_local!(static LAST: Cell<Option<(Instant, u32)>> = const { Cell::new(None) });
            let again = LAST.get().filter(|(at, _)| at.elapsed() < AGAIN);
            let mut spins = again.map_or(8, |(_, spins)| spins);
            for _ in 0..8 {
                (0..spins).for_each(|_| std::hint::spin_loop());
                spins = (spins * 2).min(MOST_SPINS);
                LAST.set(Some((Instant::now(), spins)));
                if let Some(guard) = self.try_lock() {
                    return guard;
                }
            }
            self.0.lock().unwrap_or_else(PoisonError::into_inner)
        }
    }

    pub struct Executor(Handle);

    impl Executor {
        pub fn new(handle: Option<Handle>) -> Option<Self> {
            handle.or_else(|| Handle::try_current().ok()).map(Self)
        }

        pub fn handle(&self) -> &Handle {
            &self.0
        }

        /// On a runtime that has shut down this drops the future in place: never call it under a lock.
        pub fn spawn(&self, future: impl Future<Output = ()> + Send + 'static) {
            self.0.spawn(future);
        }

        pub fn has_threads(&self) -> bool {
            self.0.runtime_flavor() != RuntimeFlavor::CurrentThread
        }
    }
}

#[cfg(all(test, feature = "model"))]
mod imp {
    pub use shuttle::thread_local;
    use tokio::runtime::Handle;

    pub struct Mutex<T>(shuttle::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub fn new(value: T) -> Self {
            Self(shuttle::sync::Mutex::new(value))
        }

        pub fn lock(&self) -> shuttle::sync::MutexGuard<'_, T> {
            self.0.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
        }
    }

    pub struct Executor;

    impl Executor {
        pub fn new(_: Option<Handle>) -> Option<Self> {
            Some(Self)
        }

        pub fn handle(&self) -> &Handle {
            unreachable!("the model has no timers and no blocking threads")
        }

        /// On a thread, which the checker waits for. It would tear down a detached task mid-turn.
        pub fn spawn(&self, future: impl Future<Output = ()> + Send + 'static) {
            shuttle::thread::spawn(move || shuttle::future::block_on(future));
        }

        pub fn has_threads(&self) -> bool {
            true
        }
    }
}
