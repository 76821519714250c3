//! Finding out whether a task waits for nothing but other tasks of its own pool.
//!
//! Whatever a future waits for keeps a clone of the waker that it was last polled with. So the task
//! is polled with a new waker whose clones can be counted. If the pool's own futures hold them all,
//! no timeout, socket or channel can wake it.
//!
//! A poll in which the task gets further also makes and drops clones for waits that are over, so
//! its count proves nothing. The task is polled until two polls in a row agree and draw no wake.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use tokio::task::coop;

use super::context::{self, Mode};
use super::runtime::{Mutex, thread_local};

/// A combinator such as `FuturesUnordered` gives its futures wakers of its own, which hides any
/// timeouts among them. A task that waits through one counts as stuck only after this long.
const DOUBT: Duration = Duration::from_secs(5);
/// The most polls for one question. Each `FuturesUnordered` between the task and its children uses
/// up one, since it wakes itself after polling all its futures.
const MOST_POLLS: usize = 8;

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
pub fn poll_own<T>(
    pool: u32,
    cx: &mut Context<'_>,
    poll: impl FnOnce(&mut Context<'_>) -> Poll<T>,
) -> Poll<T> {
    let questioned = context::parent_in(pool).is_some_and(|task| task.mode == Mode::Questioned);
    let count = if questioned { suspend() } else { None };
    let polled = poll(cx);
    if let Some((count, before)) = count {
        resume(count, before, polled.is_pending().then(|| cx.waker()));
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
fn resume(mut count: Box<Count>, before: usize, waits_with: Option<&Waker>) {
    count.ours += Arc::strong_count(&count.relay).saturating_sub(before);
    count.hidden |=
        waits_with.is_some_and(|waker| waker.data() != Arc::as_ptr(&count.relay).cast());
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
    let (mut polls, mut hidden) = (0, false);
    let mut previous: Option<(Arc<Relay>, usize)> = None;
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
        let others = (Arc::strong_count(&relay) - 1).saturating_sub(ours);
        polls += 1;
        if polled.is_ready() {
            return Answer { polled, stuck_after: None, relay };
        }
        // Once the cooperative budget is spent, tokio's futures wait without keeping the waker.
        if !coop::has_budget_remaining() || polls == MOST_POLLS {
            // The wake withdraws this answer, and the task is then asked again.
            relay.wake_by_ref();
            return Answer { polled, stuck_after: None, relay };
        }
        let agree = previous.is_some_and(|(earlier, then)| !earlier.was_woken() && then == others);
        if agree && !relay.was_woken() {
            let stuck_after = match others {
                0 => Some(Duration::ZERO),
                1 if hidden => Some(DOUBT),
                _ => None,
            };
            return Answer { polled, stuck_after, relay };
        }
        previous = Some((relay, others));
    }
}
