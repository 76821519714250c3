//! Finds and counts finished tasks, in the order in which they ended.
//!
//! Both indexes have a run for each pool and ending. The runs are merged as they are read, so the
//! cost is that of one look at each run and of the tasks found.

use std::collections::BinaryHeap;
use std::ops::Range;

use rusqlite::types::ValueRef;
use rusqlite::{Result, params_from_iter};

use super::columns::{self, ENDINGS, int};
use super::rows::corruption;
use super::tables::{Seq, Store};
use crate::daemon::backend::filter::Filter;
use crate::daemon::task::{Ending, Term};

/// The entries that one step of a count goes through, which takes a millisecond or two.
const COUNT_AT_ONCE: i64 = 16_384;
/// Terms are compared by their number of tasks up to this many.
const COMMON: i64 = 2048;

/// The tasks of one pool that ended one way, within a range of turns.
pub struct Run {
    pool: String,
    pub ending: Ending,
    /// The rarest first. A search reads only its entries, so it also finds tasks that lack the others.
    terms: Vec<String>,
    pub turns: Range<i64>,
}

impl Run {
    /// The rest of a query for the run's entries. `?3` and `?4` bound the turns.
    fn source(&self) -> &'static str {
        match self.terms.is_empty() {
            true => "FROM finished WHERE pool = ?1 AND ending = ?2 AND turn >= ?3 AND turn < ?4",
            false => {
                "FROM terms AS own
                WHERE pool = ?1 AND ending = ?2 AND turn >= ?3 AND turn < ?4 AND term = ?5"
            }
        }
    }

    /// The values for [`source`](Self::source), with up to that many terms.
    fn values(&self, turns: Range<i64>, terms: usize) -> impl Iterator<Item = ValueRef<'_>> {
        let (pool, ending) = (self.pool.as_str().into(), columns::ending(self.ending));
        let terms = self.terms.iter().take(terms).map(|term| term.as_str().into());
        [pool, ending, int(turns.start), int(turns.end)].into_iter().chain(terms)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Order {
    Earliest,
    Latest,
}

impl Store {
    /// Where to look for the tasks that match, among those that have ended at one of `turns`.
    pub fn runs(&self, filter: &Filter, turns: Range<i64>) -> Result<Vec<Run>> {
        let turns = turns.start..turns.end.min(self.last_turn() + 1);
        let pools =
            filter.pool.clone().map_or_else(|| self.finished_pools(), |one| Ok(vec![one]))?;
        let mut runs = Vec::new();
        for pool in pools.iter().filter(|pool| filter.has_pool(pool)) {
            for ending in ENDINGS.into_iter().filter(|how| filter.states.has((*how).into())) {
                let terms = filter.terms().map(Term::stored).collect();
                let mut run = Run { pool: pool.clone(), ending, terms, turns: turns.clone() };
                if self.nth_turn(&run, 0)?.is_some() {
                    run.turns = self.ended_within((pool, ending), run.turns, filter)?;
                    self.put_rarest_first(&mut run)?;
                    runs.push(run);
                }
            }
        }
        Ok(runs)
    }

    fn put_rarest_first(&self, run: &mut Run) -> Result<()> {
        if run.terms.len() < 2 {
            return Ok(());
        }
        let sql = format!("SELECT count(*) FROM (SELECT 1 {} LIMIT {COMMON})", run.source());
        let mut rarest = (i64::MAX, 0);
        for place in 0..run.terms.len() {
            let values = params_from_iter(run.values(run.turns.clone(), 1));
            rarest = rarest.min((self.first(&sql, values, |row| row.get(0))?.unwrap_or(0), place));
            run.terms.rotate_left(1);
        }
        run.terms.swap(0, rarest.1);
        Ok(())
    }

    fn nth_turn(&self, run: &Run, n: i64) -> Result<Option<i64>> {
        let sql = format!("SELECT turn {} ORDER BY turn LIMIT 1 OFFSET {n}", run.source());
        let values = params_from_iter(run.values(run.turns.clone(), 1));
        self.first(&sql, values, |row| row.get(0).map_err(corruption))
    }

    /// Counts the tasks at the start of a run that have all its terms, and takes them off it.
    pub fn count_some(&self, run: &mut Run) -> Result<u64> {
        let end = self.nth_turn(run, COUNT_AT_ONCE)?.filter(|end| *end > run.turns.start);
        let turns = run.turns.start..end.unwrap_or(run.turns.end);
        run.turns.start = turns.end;
        if end.is_some() && run.terms.len() < 2 {
            return Ok(COUNT_AT_ONCE as u64);
        }
        let mut sql = format!("SELECT count(*) {}", run.source());
        for term in 1..run.terms.len() {
            sql += &format!(
                " AND EXISTS (SELECT 1 FROM terms
                WHERE pool = ?1 AND ending = ?2 AND turn = own.turn AND term = ?{})",
                5 + term
            );
        }
        let values = params_from_iter(run.values(turns, usize::MAX));
        Ok(self.first(&sql, values, |row| row.get::<_, i64>(0))?.unwrap_or(0) as u64)
    }

    /// The turns and numbers of the first or last tasks of the runs, within `turns`.
    pub fn merge(
        &self,
        runs: &[Run],
        order: Order,
        turns: Range<i64>,
        limit: usize,
    ) -> Result<Vec<(i64, Seq)>> {
        // The sign makes the turn that comes first the greatest.
        let (sign, direction) = if order == Order::Latest { (1, "DESC") } else { (-1, "ASC") };
        // The last entry read of a run that may go on carries the run, and how many to read next.
        let read = |heap: &mut BinaryHeap<_>, number: usize, turns: Range<i64>, count: usize| {
            let run = &runs[number];
            let turns = turns.start.max(run.turns.start)..turns.end.min(run.turns.end);
            let sql = format!("SELECT turn, seq {} ORDER BY turn {direction}", run.source());
            let mut statement = self.db.prepare_cached(&sql)?;
            let entry = |row: &rusqlite::Row| <(i64, Seq)>::try_from(row).map_err(corruption);
            let entries = statement.query_map(params_from_iter(run.values(turns, 1)), entry)?;
            for (n, entry) in entries.take(count).enumerate() {
                let (turn, seq) = entry?;
                heap.push((turn * sign, seq, (n + 1 == count).then_some((number, 2 * count))));
            }
            Result::<()>::Ok(())
        };
        let (mut heap, mut found) = (BinaryHeap::new(), Vec::new());
        for number in 0..runs.len() {
            read(&mut heap, number, turns.clone(), limit.div_ceil(runs.len()))?;
        }
        while found.len() < limit
            && let Some((signed, seq, more)) = heap.pop()
        {
            let turn = signed * sign;
            found.push((turn, seq));
            if let Some((number, count)) = more {
                let rest =
                    if order == Order::Latest { turns.start..turn } else { turn + 1..turns.end };
                read(&mut heap, number, rest, count.min(limit - found.len()))?;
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
