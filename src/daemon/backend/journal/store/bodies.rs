//! Payloads and outputs: small ones in their task's row, and large ones apart.

use bytes::Bytes;
use rusqlite::types::ValueRef;
use rusqlite::{Result, Row};

use super::columns::int;
use super::rows::{checksum, is_corruption};
use super::tables::{Seq, Store};
use crate::daemon::task::{INPUT_BYTES, input_of};

/// The largest body that stands in a row. With the other columns, it fits in a page.
pub(super) const INLINE: usize = 3 << 10;

/// What a row holds of a payload or an output.
#[derive(Clone)]
pub struct Body {
    size: u32,
    checksum: i64,
    /// Empty if the body is kept apart.
    inline: Bytes,
}

/// Where a body is kept if it is large.
#[derive(Clone, Copy)]
pub(super) enum Apart {
    Payload(Seq),
    Output { turn: i64 },
}

impl Body {
    /// A body that is not kept. It reads as damaged, so it cannot be taken for an empty one.
    pub const NONE: Self = Self { size: 0, checksum: 0, inline: Bytes::new() };

    pub fn of(bytes: &Bytes) -> Self {
        let inline = if bytes.len() <= INLINE { bytes.clone() } else { Bytes::new() };
        Self { size: bytes.len() as u32, checksum: checksum([ValueRef::Blob(bytes)]), inline }
    }

    /// Only enough of a body to delete it, which saves reading its bytes.
    pub fn to_delete(bytes: &Bytes) -> Self {
        Self { size: bytes.len() as u32, ..Self::NONE }
    }

    /// Reads the columns `size, checksum`, of which the first has the index `at`, and the bytes.
    pub(super) fn read(row: &Row, at: usize, inline: usize) -> Result<Self> {
        let inline = Bytes::copy_from_slice(row.get_ref(inline)?.as_bytes().unwrap_or_default());
        Ok(Self { size: row.get(at)?, checksum: row.get(at + 1)?, inline })
    }

    pub(super) fn columns(&self) -> [ValueRef<'static>; 2] {
        [int(self.size), int(self.checksum)]
    }

    pub(super) fn inline(&self) -> ValueRef<'_> {
        if self.inline.is_empty() { ValueRef::Null } else { ValueRef::Blob(&self.inline) }
    }

    pub fn is_kept(&self) -> bool {
        (self.size, self.checksum) != (Self::NONE.size, Self::NONE.checksum)
    }

    pub fn size(&self) -> usize {
        self.size as usize
    }

    /// The bytes of it that are in memory.
    pub fn inline_size(&self) -> usize {
        self.inline.len()
    }

    pub(super) fn is_apart(&self) -> bool {
        self.size() > INLINE
    }
}

impl Apart {
    /// A statement with the name of the table in place of `TABLE`, and the key.
    fn sql(self, statement: &str) -> (String, i64) {
        let (table, key) = match self {
            Self::Payload(seq) => ("payloads", seq),
            Self::Output { turn } => ("outputs", turn),
        };
        (statement.replace("TABLE", table), key)
    }
}

impl Store {
    /// Stores the bytes if they are large, and returns what their row must hold.
    pub(super) fn add_body(&self, apart: Apart, bytes: &Bytes) -> Result<Body> {
        let body = Body::of(bytes);
        if body.is_apart() {
            let (sql, key) = apart.sql("INSERT OR REPLACE INTO TABLE VALUES (?1, ?2)");
            self.run(&sql, (key, &bytes[..]))?;
            self.count_written(bytes.len());
        }
        Ok(body)
    }

    /// A body's bytes, unless they are damaged.
    pub(super) fn body(&self, apart: Apart, body: &Body) -> Result<Option<Bytes>> {
        let mut bytes = body.inline.clone();
        if body.is_apart() {
            let (sql, key) = apart.sql("SELECT bytes FROM TABLE WHERE rowid = ?1");
            let copy = |row: &Row| Ok(row.get_ref(0)?.as_bytes().unwrap_or_default().to_vec());
            bytes = self.first(&sql, [key], copy)?.unwrap_or_default().into();
        }
        Ok((checksum([ValueRef::Blob(&bytes)]) == body.checksum).then_some(bytes))
    }

    /// A task's payload, unless it is damaged or is not kept.
    pub fn payload(&self, seq: Seq, body: &Body) -> Result<Option<Bytes>> {
        self.body(Apart::Payload(seq), body)
    }

    /// The start of that payload. Of a large one it reads no more, and so cannot check it.
    pub fn input(&self, seq: Seq, body: &Body) -> Result<Option<String>> {
        if !body.is_apart() {
            return Ok(self.payload(seq, body)?.map(|payload| input_of(&payload)));
        }
        let mut start = [0; INPUT_BYTES];
        let blob = self.db.blob_open(c"main", c"payloads", c"bytes", seq, true);
        match blob.and_then(|blob| blob.read_at_exact(&mut start, 0)) {
            Err(error) if is_corruption(&error) => Err(error),
            read => Ok(read.ok().map(|()| input_of(&start))),
        }
    }

    /// Deletes what is kept apart of a body, or of one whose row is damaged.
    pub(super) fn forget_body(&self, apart: Apart, body: Option<&Body>) -> Result<()> {
        if body.is_none_or(Body::is_apart) {
            let (sql, key) = apart.sql("DELETE FROM TABLE WHERE rowid = ?1");
            self.run(&sql, [key])?;
            // Freeing a page costs a small part of writing it.
            self.count_written(body.map_or(0, Body::size) / 8);
        }
        Ok(())
    }
}
