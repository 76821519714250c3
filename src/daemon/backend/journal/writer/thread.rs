//! The journal's thread: commits writes in groups, runs reads, and keeps the file in order between.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rusqlite::ErrorCode::DiskFull;

use super::inbox::{Inbox, Kind, Queued};
use super::synced::Synced;
use crate::daemon::backend::journal::file::JournalFile;
use crate::daemon::backend::journal::store::{Portion, Result, Retention, Store};

/// How long a write that nobody waits for may wait for company.
const LINGER: Duration = Duration::from_millis(2);
/// The time between tries while the journal cannot be written.
pub const RETRY: Duration = Duration::from_millis(250);
/// The time between looks at the file, at its volume, and for tasks past their retention.
const UPKEEP: Duration = Duration::from_secs(1);
/// What a journal that has failed must be able to write before it counts as working again.
const PROBE_BYTES: usize = 256 << 10;

const VOLUME_FULL: &str = "its volume is full, with no old finished tasks left to delete; \
    the backlog goes on running; free some space, or wait for that";

pub fn serve(inbox: Arc<Inbox>, mut file: JournalFile) {
    let now = Instant::now();
    let mut thread = JournalThread {
        inbox: &inbox,
        group: Vec::new(),
        synced: Synced::default(),
        next_prune: now,
        next_review: now,
        committed: 0,
        unreviewed_bytes: 0,
        was_busy: false,
        lacks_room_for: None,
    };
    let mut next_commit = now;
    loop {
        let (mut state, commit) =
            inbox.wait(next_commit, thread.next_prune.min(thread.next_review));
        let (reads, retention, closed) =
            (std::mem::take(&mut state.reads), state.retention, state.closed);
        drop(state);
        if commit {
            // At the close, a fault that is found only now still gets its repair.
            let worked =
                thread.commit(&mut file, closed) || closed && thread.commit(&mut file, closed);
            // From the end of the sync, so that on a slow disk too a lone client pays for one.
            next_commit = Instant::now() + if worked { LINGER } else { RETRY };
        }
        if !reads.is_empty() {
            thread.synced.finish();
        }
        reads.into_iter().for_each(|read| read(&mut file));
        if !closed {
            let was_failing = inbox.is_failing();
            thread.upkeep(&mut file, retention);
            // Whoever is deleting the directory gets a moment to finish before it is made again.
            if !was_failing && inbox.is_failing() {
                next_commit = Instant::now() + RETRY;
            }
            continue;
        }
        thread.synced.finish();
        if inbox.is_failing() || inbox.state.lock().unwritten() == 0 {
            break;
        }
    }
    file.close();
    let lost = inbox.state.lock().unwritten();
    if lost > 0 {
        tracing::error!("{lost} records could not be written; their tasks run again");
    }
    inbox.state.lock().closing = None;
}

struct JournalThread<'a> {
    inbox: &'a Inbox,
    /// The writes of the commit under way.
    group: Vec<Queued>,
    synced: Synced,
    next_prune: Instant,
    next_review: Instant,
    /// The writes since the last prune.
    committed: usize,
    /// What has been written since the last look at the volume.
    unreviewed_bytes: usize,
    /// Whether anything has been written since pages were last given back.
    was_busy: bool,
    /// The bytes of new tasks that a full volume has refused.
    lacks_room_for: Option<usize>,
}

fn is_full(error: &rusqlite::Error) -> bool {
    error.sqlite_error_code() == Some(DiskFull)
}

impl JournalThread<'_> {
    /// Commits a group, after any repair that the file needs, and says whether that worked.
    fn commit(&mut self, file: &mut JournalFile, closing: bool) -> bool {
        let was_failing = self.inbox.is_failing();
        if was_failing && let Err(why) = file.repair(closing) {
            self.fail(&why);
            return false;
        }
        let worked = self.write(file, |thread, file| {
            thread.commit_group(file)?;
            if was_failing {
                with_room(file, |file| {
                    file.store.probe(if file.space.is_confined() { 1 } else { PROBE_BYTES })
                })?;
                thread.review_new_tasks(file)?;
            }
            Ok(())
        });
        if worked && was_failing {
            self.inbox.set_unwritable(None);
            match self.inbox.error() {
                None => tracing::info!("the journal can be written again"),
                Some(_) => tracing::warn!("accepted tasks go on, but new ones are still refused"),
            }
        }
        worked
    }

    /// Runs `write` if the file is fit for it. If not, or if it fails, so does the journal.
    fn write(
        &mut self,
        file: &mut JournalFile,
        write: impl FnOnce(&mut Self, &mut JournalFile) -> Result<()>,
    ) -> bool {
        let result = file.writing(|file| {
            let result = write(self, file);
            file.store.note(result).map_err(|error| error.to_string())
        });
        result.flatten().inspect_err(|why| self.fail(why)).is_ok()
    }

    /// Refuses every request, now and until a commit works.
    fn fail(&self, why: &str) {
        if self.inbox.set_unwritable(Some(why)) {
            tracing::error!("the journal cannot be written: {why}; refusing and starting no tasks");
        }
    }

    fn commit_group(&mut self, file: &mut JournalFile) -> Result<()> {
        let mut tries = 0;
        loop {
            let awaited = self.inbox.take(file.space.commit_bytes(), &mut self.group);
            let bytes = self.group.iter().map(|queued| queued.bytes).sum();
            let has_requests = self.group.iter().any(|queued| queued.kind == Kind::Request);
            let result = self.try_group(file, bytes, awaited);
            self.inbox.put_back(self.group.drain(..));
            match result {
                Ok(true) => return Ok(()),
                Ok(false) => {
                    self.lacks_room_for = Some(bytes.min(4 * file.space.commit_bytes()));
                    self.refuse_new_tasks(Some(file.needs_restart().unwrap_or(VOLUME_FULL)));
                    continue;
                }
                Err(error) if is_full(&error) && tries == 0 => file.space.confine(&file.store)?,
                Err(error) if is_full(&error) && tries == 1 && !has_requests => {
                    file.space.force_room(&mut file.store, bytes)?;
                }
                Err(error) => {
                    // A commit whose sync has failed is still in the log, where the next start would
                    // find it. Another overwrites it before anybody is told of a refusal.
                    if has_requests && !is_full(&error) {
                        let _ = file.store.probe(8);
                    }
                    return Err(error);
                }
            }
            tries += 1;
        }
    }

    /// Leaves in the group what it has not written. False if there is no room for its new tasks.
    fn try_group(&mut self, file: &mut JournalFile, bytes: usize, awaited: usize) -> Result<bool> {
        if !file.space.make_room(&mut file.store, bytes)?
            && self.group.iter().any(Queued::is_new_task)
        {
            return Ok(false);
        }
        if !self.group.iter().all(|queued| queued.write.is_self_contained()) {
            self.synced.finish();
        }
        let most = file.space.commit_bytes();
        let write = |store: &mut Store| Ok((apply(&mut self.group, store, most)?, Instant::now()));
        let ((applied, written_at), now) = (file.store.commit(write)?, Instant::now());
        self.inbox.state.lock().company.expect(awaited, now - written_at, now);
        self.unreviewed_bytes += file.store.written();
        (self.committed, self.was_busy) = (self.committed + applied.len(), true);
        let mut done = applied.into_iter();
        let done = Vec::from_iter(self.group.extract_if(.., |_| done.next() == Some(true)));
        self.inbox.bytes.fetch_sub(done.iter().map(|queued| queued.bytes).sum(), Relaxed);
        self.synced.hand_over(done.into_iter().map(|queued| queued.write));
        Ok(true)
    }

    fn refuse_new_tasks(&self, why: Option<&str>) {
        if self.inbox.set_no_new_tasks(why) {
            match why {
                Some(why) => tracing::error!("the journal takes no new tasks: {why}"),
                None => tracing::info!("the journal takes new tasks again"),
            }
        }
    }

    fn review_new_tasks(&mut self, file: &mut JournalFile) -> Result<()> {
        if let Some(bytes) = self.lacks_room_for
            && file.space.make_room(&mut file.store, bytes)?
        {
            self.lacks_room_for = None;
        }
        self.refuse_new_tasks(file.needs_restart().or(self.lacks_room_for.map(|_| VOLUME_FULL)));
        Ok(())
    }

    /// Takes one bounded step of whatever is due.
    fn upkeep(&mut self, file: &mut JournalFile, retention: Retention) {
        let now = Instant::now();
        let (tick, review) = (now >= self.next_prune, now >= self.next_review);
        let prune = tick || file.store.retained_bytes() > retention.bytes;
        let has_grown = self.unreviewed_bytes > file.space.commit_bytes() / 2;
        if tick {
            self.next_prune = now + UPKEEP;
        }
        if review {
            self.next_review = now + UPKEEP;
        }
        if self.inbox.is_failing() || !(prune || review || has_grown || file.store.is_corrupt()) {
            return;
        }
        self.write(file, |thread, file| {
            if prune && thread.prune(file, retention, tick)? {
                thread.next_prune = Instant::now() + LINGER;
            }
            // If the volume is too full for these, the next commit will find that out.
            let unless_full = |error| if is_full(&error) { Ok(false) } else { Err(error) };
            if review || has_grown {
                thread.unreviewed_bytes = 0;
                file.review_backup()?;
                file.space.review(&file.store).map(|()| false).or_else(unless_full)?;
            }
            if review {
                file.keep_lock();
                let began = Instant::now();
                // Giving pages back gets a tenth of a busy thread's time, and half of an idle one's.
                let rest = if std::mem::take(&mut thread.was_busy) { 10 } else { 2 };
                if file.space.shrink(&mut file.store).or_else(unless_full)? {
                    thread.next_review = began + UPKEEP.min(rest * began.elapsed());
                }
                thread.review_new_tasks(file)?;
            }
            Ok(())
        });
    }

    /// Says whether there is more to delete.
    fn prune(&mut self, file: &mut JournalFile, retention: Retention, keys: bool) -> Result<bool> {
        // Twice what has been written, so that pruning keeps ahead of any load.
        let rows = 512.max(2 * std::mem::take(&mut self.committed));
        with_room(file, |file| {
            let portion = Portion { rows, bytes: file.space.commit_bytes() };
            file.store.commit(|store| {
                Ok(store.prune(retention, portion)? | (keys && store.prune_keys(retention.age)?))
            })
        })
    }
}

/// Tries once more if the volume is full, with the room that can be had.
fn with_room<T>(
    file: &mut JournalFile,
    write: impl Fn(&mut JournalFile) -> Result<T>,
) -> Result<T> {
    match write(file) {
        Err(error) if is_full(&error) => file.space.confine(&file.store).and_then(|()| write(file)),
        result => result,
    }
}

/// Applies writes until about `most` bytes are written, and says of each whether it was. Those in
/// the background have half as much again, but overtake no write that came before them.
fn apply(group: &mut [Queued], store: &mut Store, most: usize) -> Result<Vec<bool>> {
    let (mut first_left, mut background_most) = (u64::MAX, None);
    let apply = |queued: &mut Queued| {
        let most = match queued.kind {
            Kind::Background => *background_most.get_or_insert(store.written() + most / 2),
            Kind::Request | Kind::Record => most,
        };
        if store.written() >= most || queued.number > first_left {
            first_left = first_left.min(queued.number);
            return Ok(false);
        }
        queued.write.apply(store).map(|()| true)
    };
    group.iter_mut().map(apply).collect()
}
