//! Keeps the index of finished tasks by label, key and caller.

use rusqlite::Result;

use super::columns;
use super::tables::{Seq, Store};
use crate::daemon::task::Task;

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

    fn for_each_term(&self, sql: &str, seq: Seq, turn: i64, task: &Task) -> Result<()> {
        let Some((how, _)) = task.end() else { return Ok(()) };
        for term in task.options.terms() {
            self.run(sql, (&task.pool, term.stored(), columns::ending(how), turn, seq))?;
        }
        self.count_written(size(task));
        Ok(())
    }
}
