//! Finds finished tasks in the order in which they ended.
//!
//! The index has a run for each pool and ending. They are merged as they are read, so the cost is
//! that of one look at each run and of the tasks found.

use std::collections::BinaryHeap;

use rusqlite::Result;

use super::columns;
use super::rows::corruption;
use super::tables::{Seq, Store};
use crate::daemon::task::Ending;

/// How to read one run. `sign` makes the turn that comes first the greatest.
struct Order {
    sql: &'static str,
    sign: i64,
}

const LATEST: Order = Order {
    sql: "SELECT turn, seq FROM finished WHERE pool = ? AND ending = ? AND turn < ?
        ORDER BY turn DESC",
    sign: 1,
};
const EARLIEST: Order = Order {
    sql: "SELECT turn, seq FROM finished WHERE pool = ? AND ending = ? AND turn > ? ORDER BY turn",
    sign: -1,
};

impl Store {
    /// The turns and numbers of the last tasks to end before turn `before`, latest first.
    pub fn latest(
        &self,
        pool: Option<&str>,
        endings: &[Ending],
        before: i64,
        limit: usize,
    ) -> Result<Vec<(i64, Seq)>> {
        self.merge(LATEST, pool, endings, before, limit)
    }

    /// The turns and numbers of the first tasks to end after turn `after`, earliest first.
    pub fn earliest(
        &self,
        pool: Option<&str>,
        endings: &[Ending],
        after: i64,
        limit: usize,
    ) -> Result<Vec<(i64, Seq)>> {
        self.merge(EARLIEST, pool, endings, after, limit)
    }

    /// How many of a pool's tasks had failed by a turn.
    pub fn count_failed(&self, pool: &str, by: i64) -> Result<u64> {
        let sql = "SELECT count(*) FROM finished WHERE pool = ? AND ending = ? AND turn <= ?";
        let values = (pool, columns::ending(Ending::Failed), by);
        Ok(self.first(sql, values, |row| row.get::<_, i64>(0))?.unwrap_or(0) as u64)
    }

    fn merge(
        &self,
        Order { sql, sign }: Order,
        pool: Option<&str>,
        endings: &[Ending],
        from: i64,
        limit: usize,
    ) -> Result<Vec<(i64, Seq)>> {
        let pools = pool.map_or_else(|| self.finished_pools(), |pool| Ok(vec![pool.into()]))?;
        let mut statement = self.db.prepare_cached(sql)?;
        // The last entry read of a run that may go on carries the run, and how many to read next.
        let mut read = |heap: &mut BinaryHeap<_>, run: usize, from: i64, count: usize| {
            let (pool, ending) = (&pools[run / endings.len()], endings[run % endings.len()]);
            let values = (pool, columns::ending(ending), from);
            let entry = |row: &rusqlite::Row| <(i64, Seq)>::try_from(row).map_err(corruption);
            for (n, entry) in statement.query_map(values, entry)?.take(count).enumerate() {
                let (turn, seq) = entry?;
                heap.push((turn * sign, seq, (n + 1 == count).then_some((run, 2 * count))));
            }
            Result::<()>::Ok(())
        };
        let (runs, mut heap, mut found) = (pools.len() * endings.len(), BinaryHeap::new(), vec![]);
        (0..runs).try_for_each(|run| read(&mut heap, run, from, limit.div_ceil(runs)))?;
        while found.len() < limit
            && let Some((turn, seq, more)) = heap.pop()
        {
            found.push((turn * sign, seq));
            if let Some((run, count)) = more {
                read(&mut heap, run, turn * sign, count.min(limit - found.len()))?;
            }
        }
        Ok(found)
    }

    fn finished_pools(&self) -> Result<Vec<String>> {
        let (sql, mut pools) = (
            "SELECT pool FROM finished WHERE pool > ? ORDER BY pool LIMIT 1",
            Vec::<String>::new(),
        );
        loop {
            let last = pools.last().map_or("", |last| last);
            match self.first(sql, [last], |row| row.get::<_, String>(0).map_err(corruption))? {
                None => return Ok(pools),
                Some(pool) if *pool > *last => pools.push(pool),
                Some(_) => return Err(corruption("an index is out of order")),
            }
        }
    }
}
