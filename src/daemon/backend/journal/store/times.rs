//! Turns a filter's times into a range of task numbers or of turns.
//!
//! Both rise with time, so a binary search does the work of an index on time. Where the clock has
//! been set back they do not, and tasks from before that step may be left out.

use std::ops::Range;

use rusqlite::{Result, Row};

use super::columns;
use super::tables::{Seq, Store};
use crate::daemon::backend::filter::Filter;
use crate::daemon::task::{Ending, Timestamp};

/// A task's number or turn, and its time unless that is damaged.
type Probe = Option<(i64, Option<Timestamp>)>;

fn probe(row: &Row) -> Result<(i64, Option<Timestamp>)> {
    Ok((row.get(0)?, row.get(1).ok()))
}

/// `next` gives the first task from a number on.
fn narrow(
    all: Range<i64>,
    filter: &Filter,
    next: impl Fn(i64) -> Result<Probe>,
) -> Result<Range<i64>> {
    let first_from = |time: Timestamp| {
        let Range { mut start, mut end } = all.clone();
        while start < end {
            let middle = start.midpoint(end);
            match next(middle)? {
                Some((n, at)) if (middle..end).contains(&n) && at < Some(time) => start = n + 1,
                _ => end = middle,
            }
        }
        Result::<i64>::Ok(start)
    };
    let start = filter.since.map_or(Ok(all.start), first_from)?;
    Ok(start..filter.until.map_or(Ok(all.end), first_from)?.max(start))
}

impl Store {
    /// The numbers of the live tasks that were accepted within the filter's times.
    pub fn accepted_within(&self, filter: &Filter) -> Result<Range<Seq>> {
        let sql = "SELECT seq, accepted FROM live WHERE seq >= ? ORDER BY seq LIMIT 1";
        narrow(0..Seq::MAX, filter, |seq| self.first(sql, [seq], probe))
    }

    /// Those of `turns` at which the pool's tasks ended this way within the filter's times.
    pub(super) fn ended_within(
        &self,
        (pool, how): (&str, Ending),
        turns: Range<i64>,
        filter: &Filter,
    ) -> Result<Range<i64>> {
        let sql = "SELECT turn, ended FROM finished WHERE pool = ? AND ending = ? AND turn >= ?
            ORDER BY turn LIMIT 1";
        narrow(turns, filter, |turn| self.first(sql, (pool, columns::ending(how), turn), probe))
    }
}
