//! What the ages of running calls show, long before those calls end.
//!
//! A call that runs for many lags is *overdue*. If later calls are answered as quickly as ever, it
//! has been *overtaken*: it is a stream or a hang, and no sign of load, so it is set aside and does
//! not count against the limit. If most calls are overdue and not overtaken, the downstream has
//! slowed. Where no call starts or ends, one more is let in to tell which it is.
//!
//! Long tasks look the same until they end, and may be most of the load. So ages are trusted only
//! once overdue calls are known to be rare or to fail, and only past the longest recent answer.

use std::collections::HashMap;

use super::measure::{Call, GRAIN};

/// A call is overdue after so many lags, and at least so many seconds.
const OVERDUE_LAGS: f64 = 8.0;
const OVERDUE: f64 = 1.0;
/// A call is quick if it takes at most so many lags.
const QUICK_LAGS: f64 = 2.0;
/// Overdue calls are rare once there has been none for so many answers, and so many times as long as
/// it takes to be overdue.
const CALM_ANSWERS: u32 = 30;
const CALM_SPANS: f64 = 3.0;
/// An age means something once it is this many times the longest answer to a call that others
/// passed. That answer fades over so many times its own length.
const OUTLASTS: f64 = 3.0;
const LONGEST_MEMORY: f64 = 10.0;
/// The seconds after which the place for one more call is looked at, to close it once it is taken.
const OPENING: f64 = 0.05;

/// A call that has yet to give up its worker.
#[derive(Debug, Clone, Copy)]
pub struct Running {
    /// A number that no other running call has.
    pub id: usize,
    pub began: f64,
    /// It awaits no answer: it has had one and goes on, as an event stream does, or has yet to begin.
    /// That is as good as overtaken.
    pub is_idle: bool,
}

#[derive(Debug, Default)]
pub struct Overdue {
    /// The calls that do not count, and when each began.
    aside: HashMap<usize, f64>,
    /// When the latest call to be answered quickly began. It overtook those that were a lag old.
    quick_began: f64,
    looked_at: f64,
    /// Since when no call has been overdue, and the answers since.
    calm: Option<(f64, u32)>,
    pub trusts_ages: bool,
    /// The longest recent answer to a call that a later one passed.
    longest: Option<Call>,
    /// When a call last started or ended, as far as is known, and the stalls since one ended.
    busy_at: f64,
    stalls: i32,
    /// How long the last answer took. Calls that take as long are not stalled.
    last_took: f64,
    /// The limit that lets one more call in, or 0.
    pub opening: usize,
}

/// What a look at the running calls showed.
pub struct Sight {
    /// The calls that it set aside, and those that still count.
    pub set_aside: usize,
    pub counted: usize,
    /// The median age of those that await an answer, if that is overdue and no call has been quick
    /// since.
    pub age: Option<f64>,
}

fn patience(lag: f64) -> f64 {
    (OVERDUE_LAGS * lag).max(OVERDUE)
}

impl Overdue {
    /// The running calls that do not count.
    pub fn aside(&self) -> usize {
        self.aside.len()
    }

    pub fn is_aside(&self, id: usize) -> bool {
        self.aside.contains_key(&id)
    }

    pub fn forget(&mut self, id: usize) {
        self.aside.remove(&id);
        self.opening = 0;
    }

    /// Takes in a call that has ended, and says whether it was overtaken. One lucky call shows
    /// nothing, so it overtakes others only if its run time, and that of all, `is_usual`.
    pub fn observe(&mut self, call: &Call, lag: f64, is_usual: bool) -> bool {
        (self.busy_at, self.stalls, self.opening) = (call.now, 0, 0);
        let began = call.now - call.took;
        let is_overtaken = began + lag < self.quick_began && call.took > OVERDUE_LAGS * lag;
        self.trusts_ages |= is_overtaken && call.failed;
        if !call.failed {
            self.calm.iter_mut().for_each(|(_, answers)| *answers = answers.saturating_add(1));
            if began + self.last_took < self.quick_began && call.took > self.longest(call.now) {
                self.longest = Some(*call);
            }
        }
        if !call.failed && !is_overtaken {
            self.last_took = call.took;
            if is_usual && call.took <= QUICK_LAGS * lag {
                self.quick_began = self.quick_began.max(began);
            }
        }
        is_overtaken
    }

    fn longest(&self, now: f64) -> f64 {
        let fading = |it: Call| ((it.now - now) / (LONGEST_MEMORY * it.took + GRAIN)).exp();
        self.longest.map_or(0.0, |it| it.took * fading(it))
    }

    /// When the running calls should next be looked at.
    pub fn due(&self, lag: f64) -> f64 {
        let has_just_opened = self.opening > 0 && self.busy_at >= self.looked_at;
        self.looked_at + if has_just_opened { OPENING } else { patience(lag) / 2.0 }
    }

    /// A call is set aside by the lag as it is now, and shows a slowdown by the `usual` one.
    pub fn look(&mut self, running: &[Running], (lag, usual): (f64, f64), now: f64) -> Sight {
        let (before, overdue_until) = (std::mem::take(&mut self.aside), now - patience(lag));
        let telling = if self.trusts_ages { OUTLASTS * self.longest(now) } else { f64::INFINITY };
        let (mut ages, mut set_aside) = (Vec::new(), 0);
        for &Running { id, began, is_idle } in running {
            self.busy_at = self.busy_at.max(began);
            let is_overtaken = began + lag < self.quick_began && now - began > telling;
            let was_aside = before.get(&id) == Some(&began);
            if was_aside || began < overdue_until && (is_idle || is_overtaken) {
                self.aside.insert(id, began);
                set_aside += usize::from(!was_aside);
            } else if !is_idle {
                ages.push(now - began);
            }
        }
        self.calm.take_if(|_| ages.iter().any(|age| *age > patience(lag)));
        let (since, answers) = *self.calm.get_or_insert((now, 0));
        self.trusts_ages |= answers >= CALM_ANSWERS && now - since >= CALM_SPANS * patience(lag);
        let middle = ages.len().checked_sub(1).map(|last| last / 2);
        let age = middle.map(|middle| *ages.select_nth_unstable_by(middle, f64::total_cmp).1);
        self.looked_at = now;
        // Where tasks do not wait, it may be long until one comes to take the place.
        if running.len() >= self.opening {
            self.opening = 0;
        }
        let age = age.filter(|age| age.min(now - self.quick_began) >= patience(usual).max(telling));
        Sight { set_aside, counted: running.len() - self.aside(), age }
    }

    /// Whether nothing has started or ended for so long that one more call should. The wait doubles
    /// each time.
    pub fn take_stall(&mut self, lag: f64, now: f64) -> bool {
        let wait = patience(lag.max(self.last_took)) * 2f64.powi(self.stalls);
        let is_stalled = now >= self.busy_at + wait;
        if is_stalled {
            (self.busy_at, self.stalls) = (now, self.stalls + 1);
        }
        is_stalled
    }
}
