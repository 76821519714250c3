//! The calls that were running when a task was turned away for want of a worker.
//!
//! A task that waits shows its demand by taking the next free worker. One that is turned away does
//! not: after a burst the pool drains, and only the first call to end finds it full. So all the calls
//! of such a *crowd* count as having run in a full pool.

#[derive(Debug, Default)]
pub struct Crowd {
    /// The calls in the latest crowd, and how many calls must yet end for it to be gone.
    size: usize,
    left: usize,
    /// The crowds that have come and gone since the level was last measured against another.
    pub gone: u32,
    /// A task has been turned away since the last look at the running calls.
    pub is_news: bool,
}

impl Crowd {
    /// A task was turned away while so many calls ran.
    pub fn gather(&mut self, size: usize) {
        (self.size, self.left, self.is_news) = (size, size, true);
    }

    /// Takes in the end of a call, and gives the size of its crowd, or 0 if it was in none.
    pub fn leave(&mut self) -> usize {
        let Some(left) = self.left.checked_sub(1) else { return 0 };
        (self.left, self.gone) = (left, self.gone.saturating_add(u32::from(left == 0)));
        self.size
    }
}
