//! A copy of the journal, read a block at a time between commits.

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};

use super::writer::Writer;
use crate::daemon::task::{Result, TaskError};

/// A whole `journal.db`, with every task that had been acknowledged when it began.
pub struct Backup {
    pub bytes: u64,
    pub blocks: BoxStream<'static, Result<Vec<u8>>>,
}

pub async fn begin(writer: Writer) -> Result<Backup> {
    let failed = |why| {
        tracing::warn!("the backup failed: {why}");
        TaskError::Unavailable(format!("the backup failed: {why}"))
    };
    let reader = writer.fresh().with_file(|file| file.begin_backup()).await?.map_err(failed)?;
    let reader = reader.ok_or_else(|| TaskError::Full("another backup is under way".into()))?;
    let bytes = reader.left;
    let blocks = stream::try_unfold((writer, Some(reader)), move |(writer, reader)| async move {
        let Some(mut reader) = reader else { return Ok(None) };
        let read = writer.with_file(move |file| (file.read_backup(&mut reader), reader));
        let (block, reader) = read.await?;
        // The next backup may begin as soon as the last block has been read.
        let rest = Some(reader).filter(|reader| reader.left > 0);
        Ok(Some((block.map_err(failed)?, (writer, rest))))
    });
    Ok(Backup { bytes, blocks: blocks.boxed() })
}
