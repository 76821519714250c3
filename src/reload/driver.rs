//! The loop. It has a thread of its own, so that neither a slow disk nor a runtime full of
//! CPU-heavy tasks delays the other.

use std::sync::Arc;
use std::time::Duration;

use super::apply::Apply;
use super::loaded::Loaded;
use super::report::Trigger;
use super::saves::Saves;
use super::source::{self, FileReader, Reading};
use super::state::{LoopState, Requests, record};
use super::watch::FileWatch;
use crate::config::{ConfigError, PoolSettings};

/// How often the file is compared, for changes that send no event.
const POLL_WATCHED: Duration = Duration::from_secs(1);
const POLL_UNWATCHED: Duration = Duration::from_millis(250);

pub(super) struct Driver<A> {
    state: Arc<LoopState>,
    source: FileReader,
    /// The reading that was last acted on.
    seen: Reading,
    /// Whether the last attempt to watch failed, which is worth one warning.
    polling: bool,
    saves: Saves<A>,
}

impl<A> Drop for Driver<A> {
    /// Even after a panic in `apply`, nobody is left waiting for an answer.
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.state.update(|status| status.error = Some(self.state.stopped_error()));
        }
        self.state.end();
    }
}

impl<A: Apply> Driver<A> {
    /// Sets up the watches, so that every write from now on is seen.
    pub fn new(
        Loaded { origin, source, reading, text, settings }: Loaded,
        apply: A,
        watch: fn(Box<dyn Fn() + Send>) -> notify::Result<FileWatch>,
    ) -> (Self, Arc<LoopState>) {
        let state = Arc::new(LoopState::new(origin, settings, &text));
        let hints = Arc::downgrade(&state);
        let hint = move || {
            if let Some(state) = hints.upgrade() {
                state.post(|inbox| inbox.hint = true);
            }
        };
        let saves = Saves::new(state.clone(), apply, text);
        let mut driver =
            Self { state: state.clone(), source, seen: reading, polling: false, saves };
        match watch(Box::new(hint)) {
            Ok(watch) => driver.source.watch = Some(watch),
            Err(error) => driver.note_watch(Err(error)),
        }
        driver.follow();
        (driver, state)
    }

    fn follow(&mut self) {
        if let Some(watch) = &mut self.source.watch {
            let result = watch.follow(&self.source.path);
            self.note_watch(result);
        }
    }

    fn note_watch(&mut self, result: notify::Result<()>) {
        let was_polling = std::mem::replace(&mut self.polling, result.is_err());
        if let (Err(error), false) = (result, was_polling) {
            let path = self.state.origin.given.display();
            tracing::warn!("{path}: cannot be watched ({error}); polling every {POLL_UNWATCHED:?}");
        }
    }

    pub fn run(mut self) {
        loop {
            let poll = if self.polling { POLL_UNWATCHED } else { POLL_WATCHED };
            let Some(Requests { signal, requests, woken, .. }) = self.state.next(poll) else {
                return;
            };
            self.follow();
            let trigger = match (signal, requests.is_empty()) {
                (_, false) => Trigger::Request,
                (true, _) => Trigger::Signal,
                _ => Trigger::File,
            };
            let is_asked = trigger != Trigger::File;
            let reading = (is_asked || self.source.peek() != self.seen).then(|| self.source.read());
            let reading = reading.filter(|reading| is_asked || *reading != self.seen);
            if reading.is_none() && !self.look_for_missing() && !woken {
                self.saves.advance();
                continue;
            }
            self.saves.apply.reloading();
            let refused = reading.and_then(|reading| self.read(reading, trigger).err());
            for (restart, reply) in requests {
                match &refused {
                    Some(error) => drop(reply.send(Err(error.clone()))),
                    None => self.saves.ask(restart, reply),
                }
            }
            self.saves.advance();
            self.saves.apply.reloaded(&self.state.status.load());
        }
    }

    fn read(&mut self, reading: Reading, trigger: Trigger) -> Result<(), ConfigError> {
        let path = &self.state.origin.given;
        let judged = source::text(reading.clone(), path).and_then(|text| {
            source::refuse_cut_short(&self.saves.latest_text, &text, path)?;
            Ok((self.saves.judge(&text)?, text))
        });
        self.seen = reading;
        self.saves.file_error = judged.as_ref().err().cloned();
        let (new, text) = judged.inspect_err(|error| {
            self.state.update(|status| {
                status.error = Some(error.clone());
                record(status, trigger, &Err(error.clone()));
            });
        })?;
        self.saves.accept(new, text, trigger);
        Ok(())
    }

    /// Says whether something that a pool has lacked since the start has turned up, or a token's
    /// secret that was missing.
    fn look_for_missing(&mut self) -> bool {
        let (latest, text) = (self.saves.latest.clone(), &self.saves.latest_text);
        let lacks = |pool: &PoolSettings| pool.missing.is_some();
        let lacks_a_token = latest.found.lacks_a_token();
        if !latest.pools.values().any(lacks) && !lacks_a_token {
            return false;
        }
        let Ok(new) = self.saves.judge(text) else { return false };
        let found = latest
            .pools
            .values()
            .zip(new.pools.values())
            .any(|(old, new)| old.missing != new.missing);
        let found = found || lacks_a_token && latest.service.tokens != new.service.tokens;
        if found {
            self.saves.accept(new, text.clone(), Trigger::File);
        }
        found
    }
}
