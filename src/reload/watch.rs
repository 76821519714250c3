//! Hints that the file may have changed, and what they say about its writer.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use notify::event::{AccessKind, ModifyKind};
use notify::{Event, EventKind, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};
use parking_lot::Mutex;

/// What the events say about the last save.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub(super) enum Writer {
    /// No event came.
    #[default]
    Unseen,
    /// It wrote and has not closed.
    Open,
    /// It closed the file, or put a whole one in its place.
    Done,
}

#[derive(Default)]
struct Seen {
    /// Every symlink on the way to the file, and last the file itself.
    chain: Vec<PathBuf>,
    writer: Writer,
    events: u64,
}

impl Seen {
    /// Whether the event concerns the file.
    fn note(&mut self, event: &Event) -> bool {
        if event.need_rescan() {
            // Events were lost. An `Open` that stayed could wait for a close that was among them.
            self.writer = Writer::Unseen;
        } else if event.paths.iter().any(|path| self.chain.contains(path)) {
            self.writer = match event.kind {
                // Only inotify reports closes.
                _ if !cfg!(target_os = "linux") => Writer::Unseen,
                EventKind::Modify(ModifyKind::Data(_)) => Writer::Open,
                EventKind::Access(AccessKind::Close(_)) => Writer::Done,
                EventKind::Modify(ModifyKind::Name(_)) | EventKind::Create(_) => Writer::Done,
                _ => self.writer,
            };
        } else {
            return false;
        }
        self.events += 1;
        true
    }
}

/// Watches the folder of the file, which sees it replaced, and the folder of each symlink on the
/// way, which sees a Kubernetes ConfigMap flip. A watch on the file itself sees writes that come
/// through a bind mount.
pub(super) struct FileWatch {
    watcher: RecommendedWatcher,
    /// Each path with its device and inode, since a watch dies with what it was put on.
    watched: BTreeSet<(PathBuf, u64, u64)>,
    seen: Arc<Mutex<Seen>>,
}

impl FileWatch {
    pub fn new(hint: impl Fn() + Send + 'static) -> notify::Result<Self> {
        let seen = Arc::<Mutex<Seen>>::default();
        let handler = {
            let seen = seen.clone();
            move |event: notify::Result<Event>| {
                if event.is_ok_and(|event| seen.lock().note(&event)) {
                    hint();
                }
            }
        };
        // Opens and read-only closes are left out, or each read would call for another.
        let kinds = EventKindMask::CORE | EventKindMask::ACCESS_CLOSE;
        let config = notify::Config::default().with_event_kinds(kinds);
        Ok(Self { watcher: Watcher::new(handler, config)?, watched: BTreeSet::new(), seen })
    }

    /// Moves the watches to wherever the absolute `path` leads now.
    pub fn follow(&mut self, path: &Path) -> notify::Result<()> {
        let chain = chain(path);
        let places =
            chain.iter().filter_map(|link| link.parent()).chain(chain.last().map(|p| &**p));
        let identify = |path: &Path| path.metadata().ok().map(|m| (path.into(), m.dev(), m.ino()));
        let wanted: BTreeSet<(PathBuf, _, _)> = places.filter_map(identify).collect();
        self.seen.lock().chain = chain;
        for (stale, ..) in self.watched.extract_if(.., |place| !wanted.contains(place)) {
            // The watch has usually gone already, with its inode.
            let _ = self.watcher.unwatch(&stale);
        }
        let mut result = Ok(());
        for place in wanted {
            if !self.watched.contains(&place) {
                match self.watcher.watch(&place.0, RecursiveMode::NonRecursive) {
                    Ok(()) => drop(self.watched.insert(place)),
                    Err(error) if matches!(error.kind, notify::ErrorKind::PathNotFound) => {}
                    Err(error) => result = Err(error),
                }
            }
        }
        result
    }

    /// The writer and the count of events, taking in every event that the kernel has queued.
    pub fn writer(&mut self) -> (Writer, u64) {
        // An update, even an empty one, makes the watcher's thread read the kernel's queue. It passes
        // those events on after it has answered, and before it answers the next request.
        let _ = self.watcher.update_paths(Vec::new());
        let _ = self.watcher.watched_paths();
        let seen = self.seen.lock();
        (seen.writer, seen.events)
    }

    /// Spends a `Done`, so that it cannot vouch for a later save that sends no events.
    pub fn consume(&self, events: u64) {
        let mut seen = self.seen.lock();
        if seen.events == events {
            seen.writer = Writer::Unseen;
        }
    }
}

/// The symlinks that an absolute path passes through, and then where it ends.
fn chain(path: &Path) -> Vec<PathBuf> {
    const MAX_LINKS: usize = 40;
    let mut links = Vec::new();
    let mut rest = path.to_owned();
    let mut at = PathBuf::new();
    loop {
        let mut parts = rest.components();
        let Some(part) = parts.next() else { break };
        match part {
            Component::ParentDir => drop(at.pop()),
            Component::CurDir => {}
            part => at.push(part),
        }
        rest = parts.as_path().to_owned();
        if let Some(target) = at.read_link().ok().filter(|_| links.len() < MAX_LINKS) {
            links.push(at.clone());
            at.pop();
            rest = target.join(rest);
        }
    }
    links.push(at);
    links
}
