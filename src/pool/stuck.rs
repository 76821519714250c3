//! Finding out whether a task waits for nothing but other tasks of its own pool.
//!
//! Whatever a future waits for keeps a clone of the waker that it was last polled with. So the task
//! is polled with a new waker whose clones can be counted. If the pool's own futures hold them all,
//! no timeout, socket or channel can wake it.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use super::context::{self, Mode};
use super::runtime::{Mutex, thread_local};

/// A combinator such as `FuturesUnordered` gives its futures wakers of its own, which hides any
/// timeouts among them. A task that waits through one counts as stuck only after this long.
const DOUBT: Duration = Duration::from_secs(5);

/// Passes wakes on to a task's real waker, and remembers them.
pub struct Relay {
    woken: AtomicBool,
    target: Mutex<Waker>,
}

impl Relay {
    pub fn was_woken(&self) -> bool {
        self.woken.load(SeqCst)
    }

    /// A waker that leads to `target` from now on.
    pub fn waker(self: &Arc<Self>, target: &Waker) -> Waker {
        let target = target.clone();
        let old = std::mem::replace(&mut *self.target.lock(), target);
        drop(old);
        self.clone().into()
    }
}

impl Wake for Relay {
    fn wake(self: Arc<Self>) {
        self.woken.store(true, SeqCst);
        let target = self.target.lock().clone();
        target.wake();
    }
}

struct Count {
    relay: Arc<Relay>,
    /// The clones that the pool's own futures hold.
    ours: usize,
    /// One of those futures waits with some other waker.
    hidden: bool,
}

thread_local! {
    static COUNT: RefCell<Option<Count>> = const { RefCell::new(None) };
}

/// Polls one of this pool's own futures, whose clones of the waker are no way out of a deadlock.
#[inline]
pub fn poll_own<T>(pool: u32, poll: impl FnOnce() -> Poll<T>) -> Poll<T> {
    let questioned = context::parent_in(pool).is_some_and(|task| task.mode == Mode::Questioned);
    let count = if questioned { suspend() } else { None };
    let polled = poll();
    if let Some((count, before)) = count {
        resume(count, before, polled.is_pending());
    }
    polled
}

/// Takes the count away meanwhile, so that no future within the pool's own is counted twice.
#[cold]
fn suspend() -> Option<(Box<Count>, usize)> {
    let count = COUNT.with(RefCell::take)?;
    let clones = Arc::strong_count(&count.relay);
    Some((Box::new(count), clones))
}

#[cold]
fn resume(mut count: Box<Count>, before: usize, pending: bool) {
    let taken = Arc::strong_count(&count.relay).saturating_sub(before);
    count.ours += taken;
    count.hidden |= pending && taken == 0;
    COUNT.with(|slot| slot.replace(Some(*count)));
}

/// What a task's answer to the question was.
pub struct Answer<T> {
    pub polled: Poll<T>,
    /// After how long it counts as stuck, unless something else can wake it.
    pub stuck_after: Option<Duration>,
    /// The answer holds until this is woken.
    pub relay: Arc<Relay>,
}

/// Polls a task to learn what it waits for.
pub fn question<T>(waker: &Waker, mut poll: impl FnMut(&mut Context<'_>) -> Poll<T>) -> Answer<T> {
    // A combinator that has polled all its futures wakes itself once more, so it gets a few tries.
    let (mut tries, mut hidden) = (3, false);
    loop {
        let relay = Arc::new(Relay { woken: false.into(), target: Mutex::new(waker.clone()) });
        let count = Count { relay: relay.clone(), ours: 0, hidden };
        let outer = COUNT.with(|slot| slot.replace(Some(count)));
        let polled = poll(&mut Context::from_waker(&relay.clone().into()));
        let count = COUNT.with(|slot| slot.replace(outer));
        let ours = count.map_or(0, |count| {
            hidden = count.hidden;
            count.ours
        });
        tries -= 1;
        if polled.is_pending() && relay.was_woken() && tries > 0 {
            continue;
        }
        let others = (Arc::strong_count(&relay) - 1).saturating_sub(ours);
        let stuck_after = match others {
            _ if relay.was_woken() => None,
            0 => Some(Duration::ZERO),
            1 if hidden => Some(DOUBT),
            _ => None,
        };
        return Answer { polled, stuck_after, relay };
    }
}
