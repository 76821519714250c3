//! A handle on the journal's thread.
//!
//! The thread owns the only connection, and runs reads between commits. So a read sees only what is
//! synced, and sees memory as [`Write::synced`] left it.

mod company;
mod inbox;
mod synced;
mod thread;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::oneshot;

use self::inbox::{Inbox, Kind};
pub use self::inbox::{Write, unwritable};
use super::file::JournalFile;
use super::store::{Result, Retention, Store};
use crate::daemon::task::TaskError;

/// With this much still to be written, the journal is behind.
const BEHIND_BYTES: usize = 16 << 20;

#[derive(Clone)]
pub struct Writer(Arc<Inbox>);

impl Writer {
    /// Starts the thread. It runs within the caller's runtime, so writes may spawn tasks.
    pub fn start(file: JournalFile, retention: Retention) -> std::io::Result<Self> {
        let inbox = Arc::new(Inbox::new(retention));
        let (writer, runtime) = (Self(inbox.clone()), tokio::runtime::Handle::current());
        std::thread::Builder::new().name("journal".into()).spawn(move || {
            let _runtime = runtime.enter();
            synced::or_abort(|| thread::serve(inbox, file));
        })?;
        Ok(writer)
    }

    /// Writes for somebody who is refused if that fails.
    pub fn request(&self, write: impl Write + 'static) {
        self.0.push(Box::new(write), Kind::Request, true);
    }

    /// A request in two steps, as in [`Write`]: `synced` gets what `apply` last returned. It is
    /// queued at once, even if the future is never polled.
    pub fn change<A, S, T, U>(
        &self,
        apply: A,
        synced: S,
    ) -> impl Future<Output = Result<U, TaskError>> + use<A, S, T, U>
    where
        A: FnMut(&mut Store) -> Result<Option<T>> + Send + 'static,
        S: FnOnce(Option<T>) -> U + Send + 'static,
        T: Send + 'static,
        U: Send + 'static,
    {
        let (reply, answer) = oneshot::channel();
        self.request(Change { apply, applied: None, synced, reply });
        async { answer.await.unwrap_or(Err(TaskError::Stopping)) }
    }

    /// Writes down something that has happened, trying until it works. Unless it is `urgent`, it
    /// waits a moment to share another write's sync.
    pub fn record(&self, write: impl Write + 'static, urgent: bool) {
        self.0.push(Box::new(write), Kind::Record, urgent);
    }

    /// Records something small that can happen to a whole backlog at once. Later writes go first.
    pub fn record_in_background(&self, write: impl Write + 'static) {
        self.0.push(Box::new(write), Kind::Background, false);
    }

    /// Returns once every write so far is on disk, those in the background too.
    pub async fn catch_up(&self) -> Result<(), TaskError> {
        let (reply, answer) = oneshot::channel();
        let nothing = |_: &mut Store| Ok(None::<()>);
        let change = Change { apply: nothing, applied: None, synced: drop, reply };
        self.0.push(Box::new(change), Kind::Background, true);
        answer.await.unwrap_or(Err(TaskError::Stopping))
    }

    /// Reads what is on disk. The read is queued at once, even if the future is never polled.
    pub fn read<T, F>(&self, read: F) -> impl Future<Output = Result<T, TaskError>> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&Store) -> Result<T> + Send + 'static,
    {
        let answer = self.with_file(|file| file.store.note(read(&file.store)));
        async {
            answer
                .await?
                .map_err(|e| TaskError::Unavailable(format!("the journal cannot be read: {e}")))
        }
    }

    /// Runs on the journal's thread between two commits, as a read does.
    pub fn with_file<T, F>(&self, run: F) -> impl Future<Output = Result<T, TaskError>> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&mut JournalFile) -> T + Send + 'static,
    {
        let (reply, answer) = oneshot::channel();
        let mut state = self.0.state.lock();
        if !state.closed {
            state.reads.push(Box::new(move |file| drop(reply.send(run(file)))));
            self.0.rouse(state, true);
        }
        async { answer.await.map_err(|_| TaskError::Stopping) }
    }

    /// Has the next read commit what lingers before it runs.
    pub fn fresh(&self) -> &Self {
        self.0.state.lock().at_once = true;
        self
    }

    pub fn retain(&self, retention: Retention) {
        self.0.state.lock().retention = retention;
    }

    /// Why the journal takes no new tasks, while it does not.
    pub fn error(&self) -> Option<String> {
        self.0.error()
    }

    /// How long to start no task, while nothing at all can be written.
    pub fn pause(&self) -> Option<Duration> {
        self.0.is_failing().then_some(thread::RETRY)
    }

    /// Whether outcomes are piling up in memory, although they are being written.
    pub fn is_behind(&self) -> bool {
        self.0.bytes.load(Relaxed) > BEHIND_BYTES && !self.0.is_failing()
    }

    /// Commits what is left, if it can, and closes the file.
    pub async fn close(&self) {
        let (reply, closed) = oneshot::channel();
        {
            let mut state = self.0.state.lock();
            if state.closed {
                return;
            }
            (state.closing, state.closed) = (Some(reply), true);
            self.0.rouse(state, true);
        }
        let _ = closed.await;
    }
}

struct Change<A, S, T, U> {
    apply: A,
    applied: Option<T>,
    synced: S,
    reply: oneshot::Sender<Result<U, TaskError>>,
}

impl<A, S, T: Send, U: Send> Write for Change<A, S, T, U>
where
    A: FnMut(&mut Store) -> Result<Option<T>> + Send,
    S: FnOnce(Option<T>) -> U + Send,
{
    fn apply(&mut self, store: &mut Store) -> Result<()> {
        (self.apply)(store).map(|applied| self.applied = applied)
    }

    fn synced(self: Box<Self>) {
        let _ = self.reply.send(Ok((self.synced)(self.applied)));
    }

    fn refused(self: Box<Self>, why: TaskError) {
        let _ = self.reply.send(Err(why));
    }
}
