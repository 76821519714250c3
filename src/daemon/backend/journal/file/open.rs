//! Opens `journal.db`, checks what a start depends on, and puts a new file in its place.

use std::fs::{self, File};
use std::io::ErrorKind::NotFound;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use rusqlite::config::DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE as NO_CHECKPOINT_ON_CLOSE;
use rusqlite::{Connection, ErrorCode, OpenFlags};

use super::loss::LossNotice;
use super::state_dir::{log_of, private};
use crate::daemon::backend::journal::store::{self, Losses, Store};

/// The format that this version writes, and the newest that it reads.
const FORMAT: i64 = 2;
/// "hotp", in SQLite's header.
const APPLICATION_ID: i64 = 0x686f_7470;
const REMEDY: &str = "restore it from a backup, or move it away to start empty";

/// Opens the journal, making it if need be. A journal that is refused is not changed.
pub fn open(path: &Path) -> anyhow::Result<Store> {
    // SQLite would take an empty file for a new journal, and delete the log beside it.
    let length = |path: &Path| fs::metadata(path).map_or(0, |file| file.len());
    let orphaned_log = length(path) == 0 && length(&log_of(path)) > 0;
    ensure!(!orphaned_log, "it is missing or empty, but journal.db-wal is not; {REMEDY}");
    if draft_of(path).exists() {
        fs::remove_file(draft_of(path))?;
    }
    open_any_format(path).map_err(explain)
}

/// Adds what to do about an error of SQLite's.
pub fn explain(error: anyhow::Error) -> anyhow::Error {
    match error.downcast_ref::<rusqlite::Error>() {
        Some(cause) if store::is_corruption(cause) => anyhow!("it is damaged ({cause}); {REMEDY}"),
        Some(cause) if cause.sqlite_error_code() == Some(ErrorCode::DatabaseBusy) => {
            anyhow!("another hotpool is already running on it, or another program has it open")
        }
        _ => error,
    }
}

fn open_any_format(path: &Path) -> anyhow::Result<Store> {
    let db = connect(path)?;
    match format(&db)? {
        None => create(db, "WAL"),
        Some(1) => {
            check(&db, "PRAGMA quick_check(1)")?;
            tracing::info!("upgrading the journal from format 1 to format {FORMAT}");
            let draft = Draft::write(path, |new| store::from_format_1(&db, new));
            let (draft, ()) =
                draft.context("cannot upgrade it, which needs room for a second copy")?;
            // This empties and removes the old log, which must not be taken for the new file's.
            set_mode(&db, "DELETE")?;
            drop(db);
            draft.install(path)?;
            reopen(path)
        }
        Some(_) => {
            let mut store = Store::new(use_log(db)?)?;
            // Only what a start reads whole is checked, so finished tasks add nothing to its time.
            let mut checks = ["PRAGMA quick_check(live)", "PRAGMA quick_check(deliveries)"].iter();
            match checks.try_for_each(|pragma| check(&store.db, pragma)) {
                Err(error) if store::is_corruption(&error) => rebuild(&mut store, path)?,
                checked => return Ok(checked.map(|()| store)?),
            }
            reopen(path)
        }
    }
}

/// Opens a journal that this process has just written.
pub fn reopen(path: &Path) -> anyhow::Result<Store> {
    Ok(Store::new(use_log(connect(path)?)?)?)
}

fn connect(path: &Path) -> anyhow::Result<Connection> {
    // Made here for its mode, which SQLite copies to the log.
    drop(private(path)?);
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let db = Connection::open_with_flags(path, flags)?;
    db.set_db_config(NO_CHECKPOINT_ON_CLOSE, true)?;
    db.busy_timeout(Duration::from_secs(1))?;
    db.execute_batch(
        "PRAGMA locking_mode = EXCLUSIVE; PRAGMA synchronous = FULL; PRAGMA temp_store = MEMORY",
    )?;
    Ok(db)
}

fn use_log(db: Connection) -> rusqlite::Result<Connection> {
    set_mode(&db, "WAL").map(|()| db)
}

/// SQLite answers with the new mode before it commits the change. Only `query_one` reads on past
/// that row, to the error of a full disk.
fn set_mode(db: &Connection, mode: &str) -> rusqlite::Result<()> {
    db.query_one(&format!("PRAGMA journal_mode = {mode}"), [], |_| Ok(()))
}

/// Lets go of the files, and leaves them as they are. Every later use of the store fails.
pub fn disconnect(store: &mut Store) -> rusqlite::Result<()> {
    store.is_frozen.set(false);
    Connection::open_in_memory().map(|nothing| store.db = nothing)
}

pub fn is_disconnected(store: &Store) -> bool {
    store.db.path() == Some("")
}

/// Closes a journal that is in its place, which moves the log into it and removes the log.
pub fn close(store: Store) {
    let _ = store.db.set_db_config(NO_CHECKPOINT_ON_CLOSE, false);
}

/// Moves the log's pages into the journal, after which the log is written from its start again.
pub fn checkpoint(store: &Store) -> rusqlite::Result<()> {
    store.is_frozen.set(false);
    store.db.query_row("PRAGMA wal_checkpoint(RESTART)", [], |_| Ok(()))
}

fn create(db: Connection, journal_mode: &str) -> anyhow::Result<Store> {
    db.execute_batch("PRAGMA auto_vacuum = INCREMENTAL")?;
    set_mode(&db, journal_mode)?;
    let header =
        format!("PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {FORMAT}");
    Ok(Store::create(db, &header)?)
}

/// Refuses a file that is not a journal of a known format. Returns the format, unless it is new.
fn format(db: &Connection) -> anyhow::Result<Option<i64>> {
    let number = |sql| db.query_one(sql, [], |row| row.get::<_, i64>(0));
    let (application, format) = (number("PRAGMA application_id")?, number("PRAGMA user_version")?);
    if (application, format) == (0, 0) && number("SELECT count(*) FROM sqlite_schema")? == 0 {
        return Ok(None);
    }
    ensure!(application == APPLICATION_ID, "it is another program's database");
    ensure!(
        format <= FORMAT,
        "it has format {format}, and this hotpool reads up to {FORMAT}; run a newer version"
    );
    Ok(Some(format))
}

fn check(db: &Connection, pragma: &str) -> rusqlite::Result<()> {
    let verdict: String = db.query_row(pragma, [], |row| row.get(0))?;
    let fault = verdict.lines().last().unwrap_or_default();
    if verdict == "ok" { Ok(()) } else { Err(store::corruption(fault)) }
}

/// Replaces a damaged journal with all that can be read of it, and disconnects the store.
pub fn rebuild(store: &mut Store, path: &Path) -> anyhow::Result<()> {
    let draft = Draft::write(path, |new| store::salvage(store, new));
    let (draft, losses) = draft.context("cannot rebuild it, which needs room for a second copy")?;
    // The old file is made whole in itself, in case of a kill before the new one is in place. That
    // fails if the log is what is damaged. A link keeps the old file for inspection, if links work.
    let (_, damaged) = (checkpoint(store), path.with_extension("damaged.db"));
    let _ = fs::remove_file(&damaged);
    let kept = match fs::hard_link(path, &damaged) {
        Ok(()) => format!("the damaged file is kept as {}", damaged.display()),
        Err(error) => format!("the damaged file could not be kept: {error}"),
    };
    let lost = describe(&losses);
    let report =
        format!("the journal was damaged and has been rebuilt{lost}; check the disk; {kept}");
    if losses.tables.contains(&"live") {
        LossNotice::beside(path).write(&report)?;
    }
    disconnect(store)?;
    draft.install(path)?;
    tracing::error!("{report}");
    Ok(())
}

pub fn describe(Losses { rows, tables }: &Losses) -> String {
    let rows = (*rows > 0).then(|| format!("; records lost: {rows}"));
    let pages = tables.iter().map(|table| match *table {
        "live" => "; an unknown number of unfinished tasks were lost, and will not run unless \
                   they are submitted again"
            .into(),
        "finished" => "; the records of some finished tasks were lost".into(),
        "keys" => "; some idempotency keys were lost".into(),
        "deliveries" => "; some undelivered callbacks were lost".into(),
        other => format!("; some {other} were lost"),
    });
    rows.into_iter().chain(pages).collect()
}

fn draft_of(path: &Path) -> PathBuf {
    path.with_extension("new")
}

/// A whole new journal beside the old one. It is renamed into place, so a kill at any point leaves
/// one of the two. Dropping it deletes it.
pub struct Draft(PathBuf);

impl Draft {
    pub fn write<T>(
        beside: &Path,
        fill: impl FnOnce(&mut Store) -> store::Result<T>,
    ) -> anyhow::Result<(Self, T)> {
        let draft = Self(draft_of(beside));
        private(&draft.0)?.set_len(0)?;
        let filled = create(connect(&draft.0)?, "MEMORY")?.commit(fill)?;
        Ok((draft, filled))
    }

    /// Takes the place of `path`, and removes the log there, which belongs to another file.
    pub fn install(self, path: &Path) -> anyhow::Result<()> {
        remove_log(path)?;
        let dir = File::open(path.with_file_name("."))?;
        dir.sync_all()?;
        fs::rename(&self.0, path)?;
        Ok(dir.sync_all()?)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

pub fn remove_log(path: &Path) -> std::io::Result<()> {
    fs::remove_file(log_of(path)).or_else(|e| if e.kind() == NotFound { Ok(()) } else { Err(e) })
}
