//! Rows that carry a checksum, and how damage to them or to the file shows.

use std::sync::LazyLock;

use rusqlite::types::ValueRef;
use rusqlite::{Connection, Error, ErrorCode, Result, Row, ffi};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::daemon::flood;

pub static META: LazyLock<Table> = LazyLock::new(|| Table::new("meta", 10, 0));
pub static LIVE: LazyLock<Table> = LazyLock::new(|| Table::new("live", 14, 1));
pub static FINISHED: LazyLock<Table> = LazyLock::new(|| Table::new("finished", 18, 2));
pub static KEYS: LazyLock<Table> = LazyLock::new(|| Table::new("keys", 5, 0));
pub static DELIVERIES: LazyLock<Table> = LazyLock::new(|| Table::new("deliveries", 14, 1));

/// A table of schema.sql, whose rows are read and written whole.
pub struct Table {
    /// The number of columns before `checksum`.
    checked: usize,
    insert: String,
    replace: String,
    pub select: String,
    pub delete: String,
}

/// What a table has under a key.
pub enum Stored<T> {
    Sound(T),
    Damaged,
    Missing,
}

impl<T> Stored<T> {
    pub fn sound(self) -> Option<T> {
        if let Self::Sound(value) = self { Some(value) } else { None }
    }
}

impl Table {
    fn new(name: &str, checked: usize, bodies: usize) -> Self {
        Self {
            checked,
            insert: insert_sql("IGNORE", name, checked + 1 + bodies),
            replace: insert_sql("REPLACE", name, checked + 1 + bodies),
            select: format!("SELECT * FROM {name} WHERE rowid = ?"),
            delete: format!("DELETE FROM {name} WHERE rowid = ?"),
        }
    }

    /// Writes a row, in place of any with its key, and returns about its size.
    pub fn put(
        &self,
        db: &Connection,
        checked: &[&[ValueRef]],
        bodies: &[ValueRef],
    ) -> Result<usize> {
        let sum = [ValueRef::Integer(checksum(checked.iter().copied().flatten().copied()))];
        let run = |sql| {
            let mut statement = db.prepare_cached(sql)?;
            let (mut column, mut size) = (0, 0);
            for values in checked.iter().chain(&[&sum[..], bodies]) {
                for value in *values {
                    (column, size) = (column + 1, size + bytes_of(*value).map_or(4, <[u8]>::len));
                    // A statement comes from the cache with every parameter null.
                    if !matches!(value, ValueRef::Null) {
                        statement.raw_bind_parameter(column, value)?;
                    }
                }
            }
            statement.raw_execute().map(|rows| (rows > 0, size))
        };
        // To be able to undo a `REPLACE`, SQLite first copies each page that it changes.
        match run(&self.insert)? {
            (true, size) => Ok(size),
            (false, _) => run(&self.replace).map(|(_, size)| size),
        }
    }

    /// Reads a row with all its columns, if it is sound.
    pub fn read<T>(&self, row: &Row, read: impl FnOnce(&Row) -> Result<T>) -> Result<Stored<T>> {
        if self.is_sound(row) { read(row).map(Stored::Sound) } else { Ok(Stored::Damaged) }
    }

    pub fn is_sound(&self, row: &Row) -> bool {
        let sum = checksum((0..self.checked).map(|column| row.get_ref_unwrap(column)));
        row.get_ref_unwrap(self.checked) == ValueRef::Integer(sum)
    }
}

pub fn insert_sql(on_conflict: &str, table: &str, columns: usize) -> String {
    format!("INSERT OR {on_conflict} INTO {table} VALUES ({})", vec!["?"; columns].join(","))
}

fn bytes_of(value: ValueRef<'_>) -> Option<&[u8]> {
    if let ValueRef::Text(bytes) | ValueRef::Blob(bytes) = value { Some(bytes) } else { None }
}

/// Each value is hashed with its type and the hash so far as the seed. 32 bits are kept.
pub fn checksum<'a>(values: impl IntoIterator<Item = ValueRef<'a>>) -> i64 {
    let hash = values.into_iter().fold(0, |hash, value| match value {
        ValueRef::Null | ValueRef::Real(_) => {
            xxh3_64_with_seed(&[u8::from(value == ValueRef::Null)], hash)
        }
        ValueRef::Integer(number) => xxh3_64_with_seed(&number.to_le_bytes(), hash ^ 1),
        ValueRef::Text(bytes) => xxh3_64_with_seed(bytes, hash ^ 2),
        ValueRef::Blob(bytes) => xxh3_64_with_seed(bytes, hash ^ 3),
    });
    i64::from(hash as i32)
}

/// Logs that a record is damaged, and what that costs.
pub fn report_damage(what: std::fmt::Arguments) {
    if flood::admits("journal", "damaged records") {
        tracing::error!("the journal is damaged: {what}; check the disk");
    }
}

/// Whether SQLite has found its own structure damaged.
pub fn is_corruption(error: &Error) -> bool {
    matches!(error.sqlite_error_code(), Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase))
        || error.sqlite_extended_error_code() == Some(ffi::SQLITE_IOERR_SHORT_READ)
}

/// The error for damage to that structure which SQLite has let through.
pub fn corruption(what: impl ToString) -> Error {
    Error::SqliteFailure(ffi::Error::new(ffi::SQLITE_CORRUPT), Some(what.to_string()))
}
