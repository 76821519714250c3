//! Lists tasks a page at a time, at a cost that does not grow with their number.

use std::sync::Arc;

use super::query::{Extras, READ_BYTES};
use super::{Core, Engine};
use crate::daemon::journal::{self, Seq, Store};
use crate::daemon::wire::{Code, DEFAULT_PAGE, ListQuery, MAX_PAGE, Problem, TaskPage};

impl Engine {
    /// A page of tasks: the unfinished, newest first, then the finished, last to end first.
    pub async fn list(&self, query: ListQuery) -> Result<TaskPage, Problem> {
        let bad = |detail: String| Problem::new(Code::BadRequest, detail);
        let limit = query.limit.unwrap_or(DEFAULT_PAGE);
        if !(1..=MAX_PAGE).contains(&limit) {
            return Err(bad(format!("limit is {limit}, expected 1 to {MAX_PAGE}")));
        }
        let (pool, state) = (query.pool.clone(), query.state);
        // Shared tasks follow the journal's, and only their cursors have a dot.
        let after =
            query.after.clone().filter(|after| self.0.shared.is_some() && after.contains('.'));
        let mut page = match after {
            None => self.list_journal(query, limit).await?,
            Some(_) => TaskPage::default(),
        };
        if let Some(shared) = self.0.shared.as_ref().filter(|_| page.next.is_none()) {
            shared
                .list((pool.as_deref(), state), after.as_deref(), limit as usize, &mut page)
                .await?;
        }
        Ok(page)
    }

    async fn list_journal(&self, query: ListQuery, limit: u32) -> Result<TaskPage, Problem> {
        let bad = |detail: String| Problem::new(Code::BadRequest, detail);
        let cursor = query.after.as_deref().map_or(Some(Cursor::Live(i64::MAX)), Cursor::parse);
        let cursor =
            cursor.ok_or_else(|| bad("after is not the next of an earlier page".into()))?;
        let (core, pool) = (self.0.clone(), query.pool.clone());
        let read = move |store: &Store| {
            let known = query.pool.as_deref().is_none_or(|pool| !core.desks(Some(pool)).is_empty())
                || !store.latest(query.pool.as_deref(), None, i64::MAX, 1)?.is_empty();
            known.then(|| core.page(store, &query, cursor, limit as usize)).transpose()
        };
        let unknown = || super::unknown_pool(&pool.unwrap_or_default());
        self.0.journal.fresh().read(read).await?.ok_or_else(unknown)
    }
}

/// Where a page starts: below this number among the live, or below this turn among the finished.
#[derive(Clone, Copy)]
enum Cursor {
    Live(Seq),
    Finished(i64),
}

impl Cursor {
    fn parse(text: &str) -> Option<Self> {
        match text.split_at_checked(1)? {
            ("l", seq) => seq.parse().ok().map(Self::Live),
            ("f", turn) => turn.parse().ok().map(Self::Finished),
            _ => None,
        }
    }

    fn text(self) -> String {
        match self {
            Self::Live(seq) => format!("l{seq}"),
            Self::Finished(turn) => format!("f{turn}"),
        }
    }
}

impl Core {
    fn page(
        self: &Arc<Self>,
        store: &Store,
        query: &ListQuery,
        mut cursor: Cursor,
        limit: usize,
    ) -> journal::Result<TaskPage> {
        let (pool, state) = (query.pool.as_deref(), query.state);
        let (mut tasks, mut bytes) = (Vec::new(), 0);
        loop {
            // One more than fits, to learn whether there is a next page.
            let wanted = limit + 1;
            let next: Vec<(Cursor, Seq)> = match cursor {
                Cursor::Live(_) if state.is_some_and(|state| state.is_final()) => Vec::new(),
                Cursor::Live(before) => {
                    let desks = self.desks(pool).into_iter();
                    let newest =
                        desks.flat_map(|desk| desk.book().candidates(state, before, wanted));
                    let mut newest = Vec::from_iter(newest);
                    newest.sort_unstable();
                    newest.into_iter().rev().take(wanted).map(|n| (Cursor::Live(n), n)).collect()
                }
                Cursor::Finished(before) => {
                    let latest = store.latest(pool, state, before, wanted)?.into_iter();
                    latest.map(|(turn, seq)| (Cursor::Finished(turn), seq)).collect()
                }
            };
            match cursor {
                _ if !next.is_empty() => {}
                Cursor::Live(_) => cursor = Cursor::Finished(i64::MAX),
                Cursor::Finished(_) => return Ok(TaskPage { tasks, next: None }),
            }
            for (after, seq) in next {
                if tasks.len() == limit || bytes > READ_BYTES {
                    return Ok(TaskPage { tasks, next: Some(cursor.text()) });
                }
                cursor = after;
                let Some(found) = self.find(store, seq, Extras::default())? else { continue };
                bytes += found.size();
                tasks.extend(Some(found.task).filter(|task| state.is_none_or(|s| s == task.state)));
            }
        }
    }
}
