//! Keeps the index of finished tasks by label, key, caller and `unique` name.

use rusqlite::Result;

use super::columns::{self, ENDINGS};
use super::tables::{Seq, Store};
use crate::daemon::task::{Ending, Task, Term};

/// What an entry takes on disk beyond its texts.
const ENTRY_BYTES: usize = 24;

/// The bytes of a task's entries.
pub fn size(task: &Task) -> usize {
    let entry = |text: &str| ENTRY_BYTES + task.pool.len() + text.len();
    task.options.terms().map(|term| entry(term.text())).sum()
}

impl Store {
    pub(super) fn add_terms(&self, seq: Seq, turn: i64, task: &Task) -> Result<()> {
        self.for_each_term("INSERT OR REPLACE INTO terms VALUES (?, ?, ?, ?, ?)", seq, turn, task)
    }

    pub(super) fn forget_terms(&self, seq: Seq, turn: i64, task: &Task) -> Result<()> {
        let sql =
            "DELETE FROM terms WHERE pool = ? AND term = ? AND ending = ? AND turn = ? AND seq = ?";
        self.for_each_term(sql, seq, turn, task)
    }

    /// Reads the whole index, since a damaged row does not say where its entries are.
    pub(super) fn forget_terms_of_damaged(&self, turn: i64) -> Result<()> {
        self.run("DELETE FROM terms WHERE turn = ?", [turn]).map(drop)
    }

    /// Whether a task that came after this one, and has its `unique` name, has ended.
    pub fn is_superseded(&self, seq: Seq, task: &Task) -> Result<bool> {
        let Some(name) = task.options.unique_name().map(Term::stored) else { return Ok(false) };
        // Few tasks of a name are unfinished at once, so the newest is among the last to end.
        let sql = "SELECT 1 FROM (SELECT seq FROM terms WHERE pool = ? AND term = ? AND ending = ?
            ORDER BY turn DESC LIMIT 16) WHERE seq > ?";
        for how in ENDINGS {
            if self
                .first(sql, (&task.pool, &name, columns::ending(how), seq), |_| Ok(()))?
                .is_some()
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The turn and number of a task that could be retried but for this newer one of its name.
    pub(super) fn superseded(
        &self,
        seq: Seq,
        turn: i64,
        task: &Task,
    ) -> Result<Option<(i64, Seq)>> {
        let Some(name) = task.options.unique_name().map(Term::stored) else { return Ok(None) };
        let sql = "SELECT turn, seq FROM terms
            WHERE pool = ? AND term = ? AND ending = ? AND turn < ? AND seq < ? LIMIT 1";
        let older = |how| {
            let params = (&task.pool, &name, columns::ending(how), turn, seq);
            self.first(sql, params, |row| Ok((row.get(0)?, row.get(1)?))).transpose()
        };
        ENDINGS.into_iter().filter(|how| *how != Ending::Succeeded).find_map(older).transpose()
    }

    fn for_each_term(&self, sql: &str, seq: Seq, turn: i64, task: &Task) -> Result<()> {
        let Some((how, _)) = task.end() else { return Ok(()) };
        for term in task.options.terms() {
            self.run(sql, (&task.pool, term.stored(), columns::ending(how), turn, seq))?;
        }
        self.count_written(size(task));
        Ok(())
    }
}
