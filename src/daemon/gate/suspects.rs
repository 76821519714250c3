//! Tells an upstream with a broken path from one that is down.

use std::collections::VecDeque;

use tokio::time::Instant;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::daemon::handler::MAX_FREE_GAP;

/// The most paths that are remembered as broken.
const REMEMBERED: usize = 64;
/// Failures on this many paths show an outage. One route gives at most so many of them.
const OUTAGE: usize = 12;
const OF_ONE_ROUTE: usize = 3;

/// What a request asks for, without its query.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Target {
    /// The hash of its method and path.
    pub path: u64,
    /// The same with no segment that has a digit, so `/users/7` and `/users/8` share it.
    route: u64,
}

impl Target {
    pub fn new(method: &str, path: &str) -> Self {
        let hash = |seed, text: &str| xxh3_64_with_seed(text.as_bytes(), seed);
        let names = path.split('/').filter(|it| !it.bytes().any(|byte| byte.is_ascii_digit()));
        let method = hash(0, method);
        Self { path: hash(method, path), route: names.fold(method, hash) }
    }
}

/// What a failure is known to be about.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Suspect {
    /// No other path is known to work.
    Upstream,
    /// Another path was served last.
    Path,
    /// So it was, and this one failed the time before too.
    PathAgain,
}

/// How many more requests have been served than have failed.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub struct Lead(i64);

#[derive(Default)]
pub struct Suspects {
    lead: Lead,
    last_probe: Option<Instant>,
    last_served: Option<Target>,
    /// The paths whose latest request failed.
    broken: VecDeque<Target>,
    /// Those that have failed, or been probed, since any was served.
    tried: Vec<Target>,
}

impl Suspects {
    pub fn served(&mut self, target: Target) {
        self.lead.0 += 1;
        self.last_served = Some(target);
        self.broken.retain(|broken| *broken != target);
        self.tried.clear();
    }

    pub fn failed(&mut self, target: Target) -> Suspect {
        self.lead.0 -= 1;
        self.note_tried(target);
        let is_again = self.broken.contains(&target);
        if !is_again {
            self.broken.truncate(REMEMBERED - 1);
            self.broken.push_front(target);
        }
        match self.last_served.is_some_and(|served| served != target) {
            false => Suspect::Upstream,
            true if is_again => Suspect::PathAgain,
            true => Suspect::Path,
        }
    }

    pub fn lead(&self) -> Lead {
        self.lead
    }

    /// Whether a request that was sent at `lead`, and has timed out, hung while most others were
    /// served, the last of them on another route.
    pub fn hangs_alone(&self, target: Target, lead: Lead) -> bool {
        self.lead > lead && self.last_served.is_some_and(|served| served.route != target.route)
    }

    /// Whether this request should probe a held upstream now, although earlier probes may hang.
    pub fn may_probe(&self, target: Target, now: Instant) -> bool {
        self.is_spared(target) || self.last_probe.is_some_and(|last| now - last >= MAX_FREE_GAP)
    }

    pub fn probed(&mut self, target: Target, now: Instant) {
        self.last_probe = Some(now);
        self.note_tried(target);
    }

    fn note_tried(&mut self, target: Target) {
        if self.is_untried(target) {
            self.tried.push(target);
        }
    }

    /// Whether the latest failures leave it open that this works.
    fn is_spared(&self, target: Target) -> bool {
        !self.tried.is_empty() && self.is_untried(target)
    }

    fn is_untried(&self, target: Target) -> bool {
        self.tried.len() < OUTAGE
            && !self.tried.contains(&target)
            && self.tried.iter().filter(|it| it.route == target.route).count() < OF_ONE_ROUTE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 100 requests get ahead of a hold's probes, if each of them fails.
    fn spared(path: impl Fn(usize) -> String) -> usize {
        let mut suspects = Suspects::default();
        let mut is_spared = |target| (suspects.is_spared(target), suspects.failed(target)).0;
        (0..100).filter(|number| is_spared(Target::new("GET", &path(*number)))).count()
    }

    #[test]
    fn an_upstream_that_is_down_is_tried_on_only_a_few_paths() {
        assert_eq!(spared(|_| "/".into()), 0);
        assert_eq!(spared(|number| format!("/users/{number}")), 2);
        assert_eq!(spared(|number| format!("/{}", "a".repeat(number))), 11);
    }

    #[test]
    fn a_probe_that_hangs_is_joined_by_one_for_another_path_or_by_any_after_5_s() {
        let (mut suspects, now) = (Suspects::default(), Instant::now());
        let [failed, hung, other] = ["/a", "/b", "/c"].map(|path| Target::new("GET", path));
        suspects.failed(failed);
        suspects.probed(hung, now);
        assert_eq!(
            [failed, hung, other].map(|it| suspects.may_probe(it, now)),
            [false, false, true]
        );
        assert!(suspects.may_probe(hung, now + MAX_FREE_GAP));
    }

    #[test]
    fn a_route_hangs_alone_only_while_most_requests_are_served_elsewhere() {
        let mut suspects = Suspects::default();
        let [good, hung, alike] = ["/", "/a/1", "/a/2"].map(|path| Target::new("GET", path));
        let sent = suspects.lead();
        (0..2).for_each(|_| suspects.served(good));
        assert!(suspects.hangs_alone(hung, sent) && !suspects.hangs_alone(hung, suspects.lead()));
        (0..2).for_each(|_| _ = suspects.failed(hung));
        assert!(!suspects.hangs_alone(hung, sent));
        suspects.served(alike);
        assert!(!suspects.hangs_alone(hung, sent));
    }
}
