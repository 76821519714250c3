//! The pool's few demands on threads and the executor, so that a model checker can stand in.

pub use imp::{Executor, Mutex, thread_local, thread_number};

#[repr(align(128))]
pub struct OwnCacheLines<T>(pub T);

#[cfg(not(all(test, feature = "model")))]
mod imp {
    use std::sync::OnceLock;
    use std::sync::atomic::{AtomicU32, Ordering};
    pub use std::thread_local;
    use std::time::Duration;

    pub use parking_lot::Mutex;
    use tokio::runtime::{Handle, RuntimeFlavor};
    use tokio::time::Instant;

    use crate::pool::clock::Clock;
    use crate::sched::Time;

    /// Threads are numbered as they first ask, so those of one runtime mostly have numbers in a row.
    #[inline]
    pub fn thread_number() -> u32 {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        thread_local!(static NUMBER: u32 = NEXT.fetch_add(1, Ordering::Relaxed));
        NUMBER.with(|number| *number)
    }

    pub struct Executor {
        handle: Handle,
        clock: Clock,
        has_timers: OnceLock<bool>,
    }

    impl Executor {
        pub fn new(handle: Option<Handle>) -> Option<Self> {
            let handle = handle.or_else(|| Handle::try_current().ok())?;
            Some(Self { clock: Clock::new(&handle), handle, has_timers: OnceLock::new() })
        }

        pub fn handle(&self) -> &Handle {
            &self.handle
        }

        /// On a runtime that has shut down this drops the future in place: never call it under a lock.
        pub fn spawn(&self, future: impl Future<Output = ()> + Send + 'static) {
            self.handle.spawn(future);
        }

        /// How many threads other than the caller's may each keep one woken task to themselves.
        pub fn other_threads(&self) -> usize {
            match self.handle.runtime_flavor() {
                RuntimeFlavor::CurrentThread => 0,
                _ => self.handle.metrics().num_workers() - 1,
            }
        }

        #[inline]
        pub fn now(&self) -> Time {
            self.clock.now()
        }

        pub fn instant(&self, time: Time) -> Instant {
            self.clock.instant(time)
        }

        /// Whether the runtime has its time driver. tokio tells that only by a panic.
        pub fn has_timers(&self) -> bool {
            *self.has_timers.get_or_init(|| {
                let _inside = self.handle.enter();
                std::panic::catch_unwind(|| drop(tokio::time::sleep(Duration::ZERO))).is_ok()
            })
        }
    }
}

#[cfg(all(test, feature = "model"))]
mod imp {
    pub use shuttle::thread_local;
    use tokio::runtime::Handle;
    use tokio::time::Instant;

    use crate::sched::Time;

    pub struct Mutex<T>(shuttle::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub fn new(value: T) -> Self {
            Self(shuttle::sync::Mutex::new(value))
        }

        pub fn into_inner(self) -> T {
            self.0.into_inner().expect("no model panics under a lock")
        }

        pub fn lock(&self) -> shuttle::sync::MutexGuard<'_, T> {
            self.0.lock().expect("no model panics under a lock")
        }
    }

    /// A worker may find itself on either of two threads whenever it looks.
    pub fn thread_number() -> u32 {
        shuttle::rand::Rng::gen_range(&mut shuttle::rand::thread_rng(), 0..2)
    }

    /// Its clock stands still.
    pub struct Executor;

    impl Executor {
        pub fn new(_: Option<Handle>) -> Option<Self> {
            Some(Self)
        }

        pub fn handle(&self) -> &Handle {
            unreachable!("the model has no blocking threads")
        }

        /// On a thread, which the checker waits for. It would tear down a detached task mid-turn.
        pub fn spawn(&self, future: impl Future<Output = ()> + Send + 'static) {
            shuttle::thread::spawn(move || shuttle::future::block_on(future));
        }

        pub fn other_threads(&self) -> usize {
            1
        }

        pub fn now(&self) -> Time {
            Time::default()
        }

        pub fn instant(&self, _: Time) -> Instant {
            unreachable!("the model has no timers")
        }

        pub fn has_timers(&self) -> bool {
            false
        }
    }
}
