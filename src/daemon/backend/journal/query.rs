//! Finds and lists tasks, on the journal's thread, at a cost that does not grow with their number.

use std::collections::VecDeque;

use bytes::Bytes;

use super::pools::LocalPools;
use super::store::{ENDINGS, Result, Seq, Store};
use crate::daemon::backend::interface::{Filter, Found, Page, READ_BYTES, Want};
use crate::daemon::task::{StateName, TaskId};

/// What a task counts for in a read, beyond its texts and output.
const TASK_BYTES: usize = 1024;

fn size(found: Option<&Found>) -> usize {
    TASK_BYTES + found.map_or(0, |found| found.task.size() + found.output.len())
}

fn find(pools: &LocalPools, store: &Store, seq: Seq, want: Want) -> Result<Option<Found>> {
    if let Some(task) = store.finished(seq)? {
        let output = if want.output { store.output(seq)? } else { Bytes::new() };
        return Ok(Some(Found { task, output, end: None }));
    }
    Ok(store.live(seq)?.map(|mut task| {
        let local = pools.get(&task.pool);
        local.observe(seq, &mut task);
        Found { task, output: Bytes::new(), end: want.end.then(|| local.watch(seq, want.urgent)) }
    }))
}

/// Takes ids from the front, up to and including the first whose end has to be waited for.
pub fn find_some(
    pools: &LocalPools,
    store: &Store,
    ids: &mut VecDeque<TaskId>,
    want: Want,
) -> Result<Vec<(TaskId, Option<Found>)>> {
    let (mut all, mut bytes, mut waits) = (Vec::new(), 0, false);
    while let Some(id) = ids.pop_front_if(|_| !waits && bytes <= READ_BYTES) {
        let found = id.as_local(&store.prefix).map(|seq| find(pools, store, seq, want));
        let found = found.transpose()?.flatten();
        bytes += size(found.as_ref());
        waits = found.as_ref().is_some_and(|found| found.end.is_some());
        all.push((id, found));
    }
    Ok(all)
}

/// Where a page starts: below this number among the live, or below this turn among the finished.
#[derive(Clone, Copy)]
pub enum Cursor {
    Live(Seq),
    Finished(i64),
}

impl Cursor {
    pub fn parse(text: Option<&str>) -> Option<Self> {
        let Some(text) = text else { return Some(Self::Live(Seq::MAX)) };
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

pub fn page(
    pools: &LocalPools,
    store: &Store,
    filter: &Filter,
    mut cursor: Cursor,
    limit: usize,
) -> Result<Page> {
    let (pool, state) = (filter.pool.as_deref(), filter.state);
    let mut endings = ENDINGS.to_vec();
    endings.retain(|ending| state.is_none_or(|state| state == StateName::from(*ending)));
    let (mut tasks, mut bytes) = (Vec::new(), 0);
    loop {
        // One more than fits, to learn whether there is a next page.
        let wanted = limit + 1;
        let next: Vec<(Cursor, Seq)> = match cursor {
            Cursor::Live(_) if state.is_some_and(StateName::is_final) => Vec::new(),
            Cursor::Live(before) => {
                let all = pools.all(pool).into_iter();
                let newest =
                    all.flat_map(|pool| pool.live.lock().candidates(state, before, wanted));
                let mut newest = Vec::from_iter(newest);
                newest.sort_unstable();
                newest.into_iter().rev().take(wanted).map(|n| (Cursor::Live(n), n)).collect()
            }
            Cursor::Finished(before) => {
                let latest = store.latest(pool, &endings, before, wanted)?.into_iter();
                latest.map(|(turn, seq)| (Cursor::Finished(turn), seq)).collect()
            }
        };
        match cursor {
            _ if !next.is_empty() => {}
            Cursor::Live(_) => cursor = Cursor::Finished(i64::MAX),
            Cursor::Finished(_) => return Ok(Page { tasks, next: None }),
        }
        for (after, seq) in next {
            if tasks.len() == limit || bytes > READ_BYTES {
                return Ok(Page { tasks, next: Some(cursor.text()) });
            }
            cursor = after;
            let found = find(pools, store, seq, Want::default())?;
            bytes += size(found.as_ref());
            tasks.extend(found.map(|found| found.task).filter(|task| filter.matches(task)));
        }
    }
}
