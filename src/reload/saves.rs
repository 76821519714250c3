//! Puts each accepted save into effect as soon as it can be, and answers whoever asked.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::{Duration, SystemTime};

use tokio::sync::oneshot;

use super::apply::{Apply, Refusal};
use super::loaded::hash;
use super::pending::{PendingSave, Stage};
use super::report::{Pending, Record, Report, Trigger};
use super::state::{LoopState, ReloadResult, record};
use crate::config::{ConfigError, Fault, Settings};

/// A wait that is longer than this is worth a line in the log.
const LONG_WAIT: Duration = Duration::from_millis(500);

/// Somebody who waits for some saves to end.
struct Asker {
    reply: oneshot::Sender<ReloadResult>,
    awaits: BTreeSet<u64>,
    /// The sum of those that have ended, or the first refusal.
    result: ReloadResult,
}

pub(super) struct Saves<A> {
    state: Arc<LoopState>,
    pub apply: A,
    runtime: tokio::runtime::Handle,
    /// The last file that passed its checks. It is in effect once nothing is pending.
    pub latest: Arc<Settings>,
    pub latest_text: String,
    /// Why the file now on disk did not pass them.
    pub file_error: Option<ConfigError>,
    pending: Vec<PendingSave>,
    last_id: u64,
    askers: Vec<Asker>,
    /// The pools that `prepare` has been asked about since they were last abandoned.
    preparing: BTreeSet<String>,
}

impl<A: Apply> Saves<A> {
    pub fn new(state: Arc<LoopState>, apply: A, latest_text: String) -> Self {
        let (runtime, latest) = (tokio::runtime::Handle::current(), state.settings.load_full());
        let (file_error, pending, last_id, askers, preparing) = Default::default();
        Self {
            state,
            apply,
            runtime,
            latest,
            latest_text,
            file_error,
            pending,
            last_id,
            askers,
            preparing,
        }
    }

    /// Checks a text. What the settings in effect or a pending save name is not new to it.
    pub fn judge(&self, text: &str) -> Result<Settings, ConfigError> {
        let mut old = Settings::clone(&self.state.settings.load());
        old.found.extend(&self.latest.found);
        Ok(self.state.origin.judge(text, &old)?.0)
    }

    /// Takes a file that has passed its checks, and tries the saves that were refused again.
    pub fn accept(&mut self, new: Settings, text: String, trigger: Trigger) {
        for save in self.pending.iter_mut().filter(|save| save.is_refused()) {
            (save.stage, save.since) = (Stage::New, SystemTime::now());
        }
        if trigger != Trigger::File || new.warnings != self.latest.warnings {
            new.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        }
        if text != self.latest_text {
            self.set_apart_unedited(&new, trigger);
        }
        self.latest_text = text;
        let save = self.new_save(trigger).changing(&self.latest, &new, &self.pending);
        self.pending.push(save);
        self.latest = Arc::new(new);
    }

    /// Gives a save of its own to each pool that differs in `new` although nobody edited it, as
    /// when its secret has been rotated. Its new workers must not delay or refuse the edit.
    fn set_apart_unedited(&mut self, new: &Settings, trigger: Trigger) {
        let Ok(unedited) = self.judge(&self.latest_text) else { return };
        for (name, pool) in unedited.pools {
            if new.pools.get(&name) == Some(&pool) && self.latest.pools.get(&name) != Some(&pool) {
                let mut save = self.new_save(trigger);
                save.pools.insert(name.clone());
                self.pending.push(save);
                Arc::make_mut(&mut self.latest).pools.insert(name, pool);
            }
        }
    }

    fn new_save(&mut self, trigger: Trigger) -> PendingSave {
        self.last_id += 1;
        PendingSave::new(self.last_id, trigger, hash(&self.latest_text))
    }

    /// Answers once the latest file is in effect or refused. With `restart`, it waits only for the
    /// last save, and for those that touch these pools.
    pub fn ask(&mut self, restart: Vec<String>, reply: oneshot::Sender<ReloadResult>) {
        if let Some(name) = restart.iter().find(|name| !self.latest.pools.contains_key(*name)) {
            let cause = format!("has no pool {name:?} to restart");
            let refused = Err(ConfigError::new(&self.state.origin.given, cause));
            self.state.update(|status| record(status, Trigger::Request, &refused));
            return drop(reply.send(refused));
        }
        let awaited = self.pending.iter().filter(|save| {
            let is_new = matches!(save.stage, Stage::New) && save.id == self.last_id;
            restart.is_empty() || is_new || restart.iter().any(|name| save.pools.contains(name))
        });
        let mut awaits = BTreeSet::from_iter(awaited.map(|save| save.id));
        if !restart.is_empty() {
            // What is already starting may have loaded the old code.
            restart.iter().for_each(|name| self.apply.abandon(name));
            let mut save = self.new_save(Trigger::Request);
            (save.pools, save.restart) =
                restart.into_iter().map(|name| (name.clone(), name)).unzip();
            save.is_restart = true;
            awaits.insert(save.id);
            self.pending.push(save);
        }
        self.askers.retain(|asker| !asker.reply.is_closed());
        self.askers.push(Asker { reply, awaits, result: Ok(Report::default()) });
    }

    /// Applies every save that is ready, refuses every one that has failed, and publishes the rest.
    pub fn advance(&mut self) {
        let (mut ended, mut index) = (Vec::new(), 0);
        while let Some(save) = self.pending.get(index) {
            let (id, trigger) = (save.id, save.trigger);
            let tried = self.try_apply(index);
            if !matches!(tried, Poll::Ready(Ok(_))) {
                self.send_tokens_ahead(index);
            }
            let Poll::Ready(result) = tried else {
                index += 1;
                continue;
            };
            match &result {
                // A failed restart is no verdict on the file.
                Err(error) if !self.pending[index].is_restart => {
                    self.pending[index].stage = Stage::Refused(error.clone());
                    index += 1;
                }
                _ => drop(self.pending.remove(index)),
            }
            ended.push((id, trigger, result));
        }
        let needed =
            |name: &String| self.pending.iter().any(|s| !s.is_refused() && s.pools.contains(name));
        for name in self.preparing.extract_if(.., |name| !needed(name)) {
            self.apply.abandon(&name);
        }
        self.forget_overtaken();
        self.publish(&ended);
        for (id, _, result) in ended {
            self.answer(id, result);
        }
    }

    /// A revocation must not wait for new workers, or fail with them.
    fn send_tokens_ahead(&mut self, index: usize) {
        // With the new file's hash, the history would say that all of that had applied.
        let (whole, hash) = (self.pending[index].id, &self.state.status.load_full().hash);
        let Some(save) = self.pending[index].part_with_tokens(self.last_id + 1, hash) else {
            return;
        };
        self.last_id = save.id;
        for asker in self.askers.iter_mut().filter(|asker| asker.awaits.contains(&whole)) {
            asker.awaits.insert(save.id);
        }
        self.pending.push(save);
    }

    /// Keeps the list short while a pool goes on being refused: a refused save that a later one
    /// covers adds nothing.
    fn forget_overtaken(&mut self) {
        for index in (0..self.pending.len()).rev() {
            let (save, later) = (&self.pending[index], &self.pending[index + 1..]);
            if save.is_refused()
                && later.iter().any(|later| later.is_refused() && later.covers(save))
            {
                self.pending.remove(index);
            }
        }
    }

    fn try_apply(&mut self, index: usize) -> Poll<ReloadResult> {
        let save = &self.pending[index];
        if save.is_refused() {
            return Poll::Pending;
        }
        let restarts =
            |name: &&String| self.pending.iter().any(|save| save.restart.contains(*name));
        let named =
            Vec::from_iter(save.pools.iter().filter(|name| self.latest.pools.contains_key(*name)));
        let restart = Vec::from_iter(named.iter().copied().filter(restarts).cloned());
        let (waker, mut waiting) = (Waker::from(self.state.clone()), Vec::new());
        for name in named {
            self.preparing.insert(name.clone());
            match self.apply.prepare(&self.latest, name, restart.contains(name), &waker) {
                Poll::Pending => waiting.push(name.clone()),
                Poll::Ready(Ok(())) => {}
                Poll::Ready(Err(cause)) => {
                    return Poll::Ready(Err(
                        self.locate(Refusal { pool: Some(name.clone()), cause })
                    ));
                }
            }
        }
        if !waiting.is_empty() {
            let save = &mut self.pending[index];
            let told = matches!(save.stage, Stage::Waiting { told: true, .. });
            let tell = !told && save.since.elapsed().is_ok_and(|waited| waited > LONG_WAIT);
            if tell {
                tracing::info!("{}", Pending { since: save.since, pools: waiting.clone() });
            }
            save.stage = Stage::Waiting { pools: waiting, told: told || tell };
            return Poll::Pending;
        }
        let result = self.commit(index, &restart);
        if result.is_ok() {
            self.pending
                .iter_mut()
                .for_each(|save| save.restart.retain(|name| !restart.contains(name)));
        }
        Poll::Ready(result)
    }

    fn commit(&mut self, index: usize, restart: &[String]) -> ReloadResult {
        let (state, save) = (&self.state, &self.pending[index]);
        let applied = state.settings.load_full();
        let next = match self.pending.len() {
            1 => self.latest.clone(),
            _ => Arc::new(save.onto(&applied, &self.latest)),
        };
        let mut stopped = state.stopped.subscribe();
        let changed = self.runtime.block_on(async {
            let _applying = state.applying.lock().await;
            tokio::select! {
                biased;
                _ = stopped.wait_for(|stopped| *stopped) => Err(state.stopped_error()),
                changed = self.apply.apply(&next, restart) => Ok(changed),
            }
        })?;
        let report = Report {
            hash: save.hash.clone(),
            service: applied.diff_service(&next).unwrap_or_default(),
            pools: changed.map_err(|refusal| self.locate(refusal))?,
            warnings: Vec::new(),
        };
        state.settings.store(next);
        Ok(report)
    }

    fn locate(&self, Refusal { pool, cause }: Refusal) -> ConfigError {
        let (cause, path) = (format!("cannot be applied: {cause}"), &self.state.origin.given);
        match pool {
            Some(pool) => Fault::new(&pool, cause).under("pools").locate(&self.latest_text, path),
            None => ConfigError::new(path, cause),
        }
    }

    fn publish(&self, ended: &[(u64, Trigger, ReloadResult)]) {
        let mut refusals = self.pending.iter().filter_map(|save| match &save.stage {
            Stage::Refused(error) => Some(error),
            _ => None,
        });
        let error = self.file_error.as_ref().or_else(|| refusals.next_back());
        let waiting = self.pending.iter().filter_map(|save| match &save.stage {
            Stage::Waiting { pools, .. } => {
                Some(Pending { since: save.since, pools: pools.clone() })
            }
            _ => None,
        });
        let is_whole = self.pending.iter().all(|save| save.is_restart);
        self.state.update(|status| {
            let quiet =
                ended.iter().all(|(.., result)| result.as_ref().is_ok_and(Report::is_empty));
            let asked = ended.iter().any(|(_, trigger, _)| *trigger != Trigger::File);
            if quiet
                && self.pending.is_empty()
                && error.is_none()
                && (asked || status.error.is_some())
            {
                let path = self.state.origin.given.display();
                tracing::info!("{path}: accepted, with no change to the settings");
            }
            for (_, trigger, result) in ended {
                // Beside a pending save, only the history tells that one with no change has ended.
                let is_news = |report: &Report| {
                    let is_known = |past: &Record| {
                        past.result.as_ref().is_ok_and(|past| past.hash == report.hash)
                    };
                    let is_pending = self.pending.iter().any(|save| save.hash == report.hash);
                    !report.is_empty()
                        || !(is_whole || is_pending || status.history.last().is_some_and(is_known))
                };
                if result.as_ref().map_or(true, is_news) {
                    record(status, *trigger, result);
                }
            }
            if is_whole && !ended.is_empty() && status.hash != hash(&self.latest_text) {
                (status.hash, status.applied_at) = (hash(&self.latest_text), SystemTime::now());
            }
            (status.error, status.pending) = (error.cloned(), waiting.collect());
            status.warnings = self.latest.warnings.clone();
        });
    }

    fn answer(&mut self, id: u64, result: ReloadResult) {
        for asker in self.askers.iter_mut().filter(|asker| asker.awaits.contains(&id)) {
            asker.awaits.remove(&id);
            match (&mut asker.result, result.clone()) {
                (Ok(sum), Ok(report)) => {
                    sum.service.extend(report.service);
                    sum.pools.extend(report.pools);
                }
                (Ok(_), refused) => asker.result = refused,
                (Err(_), _) => {}
            }
        }
        for asker in self.askers.extract_if(.., |asker| asker.awaits.is_empty()) {
            let (hash, warnings) = (hash(&self.latest_text), self.latest.warnings.clone());
            let _ = asker.reply.send(asker.result.map(|sum| Report { hash, warnings, ..sum }));
        }
    }
}
