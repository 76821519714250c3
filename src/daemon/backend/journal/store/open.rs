//! Creates, checks or migrates the journal's file, and keeps a second daemon out.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, bail, ensure};
use rusqlite::config::DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE as NO_CHECKPOINT_ON_CLOSE;
use rusqlite::{Connection, OpenFlags};
use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::io::Errno;

use super::migrate;
use super::tables::Store;

/// The format that this version writes, and the newest that it reads.
const FORMAT: i64 = 2;
/// "hotp", in SQLite's header.
const APPLICATION_ID: i64 = 0x686f_7470;
const REMEDY: &str = "restore it from a backup, or move it away to start empty";

/// A state directory that this process has locked and found sound.
pub struct Opened {
    pub store: Store,
    /// Names the tasks that are running.
    pub running: File,
    /// Holds the lock for as long as it is open.
    pub lock: File,
}

/// Opens the journal in `dir`, making both if need be. A journal that is refused is not changed.
pub fn open(dir: &Path) -> anyhow::Result<Opened> {
    let made = DirBuilder::new().recursive(true).mode(0o700).create(dir);
    made.with_context(|| format!("cannot create the state directory {}", dir.display()))?;
    let lock = lock(dir)?;
    let path = dir.join("journal.db");
    let store = open_file(&path).with_context(|| {
        format!("cannot use the journal {}, which is left as it was", path.display())
    })?;
    File::open(dir)?.sync_all().context("cannot sync the state directory")?;
    Ok(Opened { store, running: private(&dir.join("running"))?, lock })
}

fn open_file(path: &Path) -> anyhow::Result<Store> {
    // SQLite would take an empty file for a new journal, and delete the log beside it.
    let length = |path: &Path| fs::metadata(path).map_or(0, |file| file.len());
    let orphaned_log = length(path) == 0 && length(&path.with_extension("db-wal")) > 0;
    ensure!(!orphaned_log, "it is missing or empty, but journal.db-wal is not; {REMEDY}");
    let mut db = connect(path)?;
    let format = check(&db).map_err(|error| {
        use rusqlite::ErrorCode::{DatabaseCorrupt, NotADatabase};
        match error.downcast_ref().and_then(rusqlite::Error::sqlite_error_code) {
            Some(DatabaseCorrupt | NotADatabase) => {
                anyhow::anyhow!("it is damaged ({error}); {REMEDY}")
            }
            _ => error,
        }
    })?;
    if format == Some(1) {
        tracing::info!("upgrading the journal from format 1 to format {FORMAT}");
        let draft = path.with_extension("new");
        let upgraded = upgrade(db, &draft, path);
        let _ = fs::remove_file(&draft);
        upgraded.context("cannot upgrade it, which needs room for a second copy")?;
        db = connect(path)?;
    }
    db.execute_batch(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA temp_store = MEMORY;
         PRAGMA journal_size_limit = 16777216",
    )?;
    if format.is_none() {
        create(&db)?;
    }
    let store = Store::new(db)?;
    store.db.set_db_config(NO_CHECKPOINT_ON_CLOSE, false)?;
    Ok(store)
}

fn connect(path: &Path) -> anyhow::Result<Connection> {
    // Made here for its mode, which SQLite copies to the log.
    drop(private(path)?);
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let db = Connection::open_with_flags(path, flags)?;
    db.set_db_config(NO_CHECKPOINT_ON_CLOSE, true)?;
    db.execute_batch("PRAGMA locking_mode = EXCLUSIVE")?;
    Ok(db)
}

fn create(db: &Connection) -> rusqlite::Result<()> {
    let prefix: String = std::iter::repeat_with(|| fastrand::digit(36)).take(8).collect();
    db.execute_batch(&format!(
        "BEGIN; {} INSERT INTO meta VALUES ('{prefix}', 0);
         PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {FORMAT}; COMMIT",
        include_str!("schema.sql")
    ))
}

/// Writes a whole new journal and renames it over the old, so a kill at any point leaves one of them.
fn upgrade(old: Connection, draft: &Path, path: &Path) -> anyhow::Result<()> {
    private(draft)?.set_len(0)?;
    let db = connect(draft)?;
    db.execute_batch("PRAGMA journal_mode = MEMORY; PRAGMA synchronous = FULL")?;
    create(&db)?;
    Store::new(db)?.commit(|new| migrate::from_format_1(&old, new))?;
    // This empties and removes the old log, which must not be taken for the new file's.
    old.execute_batch("PRAGMA journal_mode = DELETE")?;
    drop(old);
    let dir = File::open(path.with_file_name("."))?;
    dir.sync_all()?;
    fs::rename(draft, path)?;
    Ok(dir.sync_all()?)
}

/// Refuses a file that is not a sound journal of a known format. Returns the format, unless it is new.
fn check(db: &Connection) -> anyhow::Result<Option<i64>> {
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
    let verdict: String = db.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
    let fault = verdict.lines().last().unwrap_or_default();
    ensure!(verdict == "ok", "it is damaged ({fault}); {REMEDY}");
    Ok(Some(format))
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
