//! Creates or checks the journal's file, and keeps a second daemon out.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, bail, ensure};
use rusqlite::config::DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE as NO_CHECKPOINT_ON_CLOSE;
use rusqlite::{Connection, OpenFlags, Params, Row};
use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::io::Errno;

use super::finished::Tally;
use super::{Result, Seq, Slots};

/// The format that this version writes, and the newest that it reads.
const FORMAT: i64 = 1;
/// "hotp", in SQLite's header.
const APPLICATION_ID: i64 = 0x686f_7470;

/// The journal's tables.
pub struct Store {
    pub(super) db: Connection,
    pub(super) tally: Tally,
    pub ids: Ids,
}

/// A state directory that this process has locked and found sound.
pub struct Opened {
    pub store: Store,
    pub slots: Slots,
    /// The highest number that a task has had.
    pub last_seq: Seq,
    /// Holds the lock for as long as it is open.
    pub lock: File,
}

/// Writes and reads task ids: a prefix drawn when the journal was made, then the task's number.
#[derive(Clone)]
pub struct Ids(String);

impl Ids {
    pub fn of(&self, seq: Seq) -> String {
        format!("{}-{seq}", self.0)
    }

    pub fn parse(&self, id: &str) -> Option<Seq> {
        let digits = id.strip_prefix(&self.0)?.strip_prefix('-')?;
        digits.starts_with(|first| ('1'..='9').contains(&first)).then(|| digits.parse().ok())?
    }
}

impl Store {
    /// Opens the journal in `dir`, making both if need be. A journal that is refused is not changed.
    pub fn open(dir: &Path) -> anyhow::Result<Opened> {
        let made = DirBuilder::new().recursive(true).mode(0o700).create(dir);
        made.with_context(|| format!("cannot create the state directory {}", dir.display()))?;
        let lock = lock(dir)?;
        let path = dir.join("journal.db");
        let (store, last_seq) = Self::connect(&path).with_context(|| {
            format!("cannot use the journal {}, which is left as it was", path.display())
        })?;
        File::open(dir)?.sync_all().context("cannot sync the state directory")?;
        let (slots, suspects) = Slots::open(private(&dir.join("running"))?)?;
        // A full disk must not keep the daemon from starting.
        if let Err(error) = store.count_crash(&suspects) {
            tracing::warn!("cannot record which tasks ran when the daemon died: {error}");
        }
        Ok(Opened { store, slots, last_seq, lock })
    }

    fn connect(path: &Path) -> anyhow::Result<(Self, Seq)> {
        const REMEDY: &str = "restore it from a backup, or move it away to start empty";
        // SQLite would take an empty file for a new journal, and delete the log beside it.
        let length = |path: &Path| fs::metadata(path).map_or(0, |file| file.len());
        let orphaned_log = length(path) == 0 && length(&path.with_extension("db-wal")) > 0;
        ensure!(!orphaned_log, "it is missing or empty, but journal.db-wal is not; {REMEDY}");
        // Made here for its mode, which SQLite copies to the log.
        drop(private(path)?);
        let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let db = Connection::open_with_flags(path, flags)?;
        db.set_db_config(NO_CHECKPOINT_ON_CLOSE, true)?;
        db.set_prepared_statement_cache_capacity(40);
        db.execute_batch("PRAGMA locking_mode = EXCLUSIVE")?;
        let is_new = check(&db, REMEDY).map_err(|error| {
            use rusqlite::ErrorCode::{DatabaseCorrupt, NotADatabase};
            match error.downcast_ref().and_then(rusqlite::Error::sqlite_error_code) {
                Some(DatabaseCorrupt | NotADatabase) => {
                    anyhow::anyhow!("it is damaged ({error}); {REMEDY}")
                }
                _ => error,
            }
        })?;
        db.execute_batch(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA temp_store = MEMORY;
             PRAGMA journal_size_limit = 16777216",
        )?;
        if is_new {
            let digit = || fastrand::digit(36);
            let prefix: String = std::iter::repeat_with(digit).take(8).collect();
            db.execute_batch(&format!(
                "BEGIN; {} INSERT INTO meta VALUES ('{prefix}', 0);
                 PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {FORMAT}; COMMIT",
                include_str!("schema.sql")
            ))?;
        }
        let (prefix, last_seq) = db.query_one(
            "SELECT prefix, max(last_seq, ifnull((SELECT max(seq) FROM live), 0),
                ifnull((SELECT max(seq) FROM finished), 0)) FROM meta",
            [],
            |row| Ok((row.get(0)?, row.get(1)?)),
        )?;
        let tally = Tally::count(&db)?;
        db.set_db_config(NO_CHECKPOINT_ON_CLOSE, false)?;
        Ok((Self { db, tally, ids: Ids(prefix) }, last_seq))
    }

    /// Runs `change` as one synced transaction, or not at all.
    pub(super) fn commit<T>(&mut self, change: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let tally = self.tally;
        let result = self.run("BEGIN", []).and_then(|_| change(self));
        let result = result.and_then(|value| self.run("COMMIT", []).map(|_| value));
        if result.is_err() {
            self.tally = tally;
            // After some errors SQLite has rolled back by itself.
            let _ = self.run("ROLLBACK", []);
        }
        result
    }

    /// Whether there is room for more than a few tasks.
    pub(super) fn probe(&mut self) -> Result<()> {
        self.run("INSERT INTO probe VALUES (randomblob(262144))", [])?;
        self.run("DELETE FROM probe", []).map(drop)
    }

    /// Runs a statement, and says whether it changed a row.
    pub(super) fn run(&self, sql: &str, params: impl Params) -> Result<bool> {
        Ok(self.db.prepare_cached(sql)?.execute(params)? > 0)
    }

    pub(super) fn first<T>(
        &self,
        sql: &str,
        params: impl Params,
        read: impl FnOnce(&Row) -> Result<T>,
    ) -> Result<Option<T>> {
        self.db.prepare_cached(sql)?.query(params)?.next()?.map(read).transpose()
    }
}

/// Refuses a file that is not a sound journal of a known format, and says whether it is new.
fn check(db: &Connection, remedy: &str) -> anyhow::Result<bool> {
    let number = |sql| db.query_one(sql, [], |row| row.get::<_, i64>(0));
    let (application, format) = (number("PRAGMA application_id")?, number("PRAGMA user_version")?);
    if (application, format) == (0, 0) && number("SELECT count(*) FROM sqlite_schema")? == 0 {
        return Ok(true);
    }
    ensure!(application == APPLICATION_ID, "it is another program's database");
    ensure!(
        format <= FORMAT,
        "it has format {format}, and this hotpool reads up to {FORMAT}; run a newer version"
    );
    let verdict: String = db.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
    let fault = verdict.lines().last().unwrap_or_default();
    ensure!(verdict == "ok", "it is damaged ({fault}); {remedy}");
    Ok(false)
}

/// A record lock belongs to this process alone. With `flock`, a task that is between fork and exec
/// when the daemon is killed would keep the next daemon out.
fn lock(dir: &Path) -> anyhow::Result<File> {
    let file = private(&dir.join("lock"))?;
    match fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive) {
        Ok(()) => Ok(file),
        Err(Errno::AGAIN | Errno::ACCESS) => {
            bail!("another hotpool is already running on {}", dir.display())
        }
        Err(error) => Err(error).with_context(|| format!("cannot lock {}", dir.display())),
    }
}

fn private(path: &Path) -> anyhow::Result<File> {
    let mut options = File::options();
    options.read(true).write(true).create(true).truncate(false).mode(0o600);
    options.open(path).with_context(|| format!("cannot open {}", path.display()))
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    #[test]
    fn a_child_that_outlives_the_daemon_does_not_keep_its_lock() {
        let dir = tempfile::tempdir().unwrap();
        let inherited = super::lock(dir.path()).unwrap();
        let mut child = Command::new("sleep").arg("60").stdin(inherited).spawn().unwrap();
        let again = super::lock(dir.path());
        child.kill().unwrap();
        child.wait().unwrap();
        again.unwrap();
    }
}
