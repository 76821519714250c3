//! A key that has tasks.

use super::rates::Mark;
use crate::sched::line::Line;
use crate::sched::list::{Id, Linked, Links};
use crate::sched::time::Time;

/// The list that [`Stands`] names.
pub const BY_TURN: usize = 0;
/// The keys with as many queued tasks.
pub const BY_QUEUED: usize = 1;
/// The keys with as many tasks in any phase.
pub const BY_TASKS: usize = 2;

#[derive(Default)]
pub struct Key {
    pub hash: u64,
    pub name: Option<Box<str>>,
    pub tasks: u32,
    /// Its tasks that run or back off.
    pub holders: u32,
    /// Its tasks that are delayed or back off.
    pub scheduled: u32,
    pub line: Line,
    pub stands: Stands,
    /// Where its turn falls in the order of arrival.
    pub turn: u64,
    /// A task from another pool has taken one of its places while it waited for that turn.
    pub keeps_turn: bool,
    /// It has waited for its rate since its line was last empty.
    pub awaited_rate: bool,
    /// The class of its oldest queued task and the number of its queued tasks, as last ranked.
    pub ranked: (u16, u32),
    /// The class in which its first blocked submitter waits for the pool's room, and its claim.
    pub claim: Option<(u16, Claim)>,
    pub links: [Links; 3],
}

/// What a key's next task waits for.
#[derive(Clone, Copy, PartialEq, Default)]
pub enum Stands {
    /// It has no waiting task.
    #[default]
    Nowhere,
    InTurns(u16),
    AtCap,
    /// For the pool's `rate_per_key`.
    Throttled(Mark),
    /// For a hold, or for a rate of its own.
    Asleep(Time),
}

/// A blocked submitter's claim to a place in the queue. The lowest wins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Claim {
    /// The places that its key has already.
    pub queued: u32,
    pub order: u64,
    pub task: Id,
}

impl<const N: usize> Linked<N> for Key {
    fn links(&mut self) -> &mut Links {
        &mut self.links[N]
    }
}
