//! The writes that let accepted tasks finish, which must succeed even once NATS's storage is full.
//!
//! A task's message is freed only after its outcome is stored, so a full NATS would stay full. Each
//! pool therefore keeps some spare bytes there, and gives them up piece by piece for such writes.
//! With none left, its oldest outcomes go. New tasks are refused until the spare fits again.

use std::time::{Duration, Instant};

use async_nats::jetstream::message::PublishMessage;
use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::connection::{PATIENCE, away, contended, no_storage};
use super::record::unreadable;
use super::streams::{Stream, Streams};
use crate::daemon::flood;
use crate::daemon::task::Result;

/// The pieces of the spare, each about as large as a message can be. They lie among the keys, none
/// of which has a dot. An empty one is written after them, and shows that they all fitted.
const PIECES: usize = 4;
const WHOLE: &str = "spare.whole";
/// The wait before a write is repeated that met another to the same subject.
const CONTENDED: Duration = Duration::from_millis(2);
/// The spare is not put back until NATS has refused nothing for this long.
const CALM: Duration = Duration::from_secs(1);
/// The oldest notes go this part at a time.
const EVICTED_PART: u64 = 16;

/// What may be given up for a write.
#[derive(Clone, Copy, PartialEq)]
pub enum Worth {
    Spare,
    OldOutcomes,
}

impl Streams {
    /// Stores a message, and gives its number, or `None` if it expected another to be the last.
    pub async fn store(
        &self,
        (stream, rest): (Stream, &str),
        message: PublishMessage,
        worth: Worth,
    ) -> Result<Option<u64>> {
        let subject = self.subject(stream, rest);
        if self.connection.check_storage().is_ok() {
            let stored = self.write(&subject, &message).await;
            if stored != Err(no_storage()) {
                return stored;
            }
        }
        Box::pin(self.store_while_full(&subject, &message, worth)).await
    }

    async fn store_while_full(
        &self,
        subject: &str,
        message: &PublishMessage,
        worth: Worth,
    ) -> Result<Option<u64>> {
        // Writes take turns, or all of them would be sent again for each piece that is freed.
        let mut in_vain = self.connection.freeing.lock().await;
        loop {
            match self.write(subject, message).await {
                Err(error) if error == no_storage() => {
                    *in_vain += Box::pin(self.make_room(worth, *in_vain)).await?;
                }
                stored => return stored.inspect(|_| *in_vain = 0),
            }
        }
    }

    async fn write(&self, subject: &str, message: &PublishMessage) -> Result<Option<u64>> {
        let began = Instant::now();
        loop {
            match self.connection.send(subject.into(), message.clone()).await?.await {
                Err(error) if error == contended() && began.elapsed() < PATIENCE => {
                    tokio::time::sleep(CONTENDED).await;
                }
                stored => return stored,
            }
        }
    }

    /// Stores a message if the last on its subject is number `last`, where 0 means none.
    pub async fn swap(&self, to: (Stream, &str), last: u64, body: Bytes) -> Result<Option<u64>> {
        let message = PublishMessage::build().payload(body).expected_last_subject_sequence(last);
        self.store(to, message, Worth::OldOutcomes).await
    }

    /// The record of a key or a name, and its number, which is 0 if there is none.
    pub async fn load<T: DeserializeOwned + Default>(&self, rest: &str) -> Result<(u64, T)> {
        let Some(found) = self.last(Stream::Lines, rest).await? else {
            return Ok((0, T::default()));
        };
        Ok((found.sequence, serde_json::from_slice(&found.payload).map_err(|_| unreadable())?))
    }

    /// Replaces such a record, if it is still number `last`.
    pub async fn save(
        &self,
        rest: &str,
        last: u64,
        record: &impl Serialize,
    ) -> Result<Option<u64>> {
        let body = serde_json::to_vec(record).expect("it is plain data");
        self.swap((Stream::Lines, rest), last, body.into()).await
    }

    /// Stores a message, whatever came before it.
    pub async fn append(&self, to: (Stream, &str), message: PublishMessage) -> Result<()> {
        self.store(to, message, Worth::OldOutcomes).await.map(drop)
    }

    /// Frees some bytes, and returns those that were outcomes.
    async fn make_room(&self, worth: Worth, in_vain: u64) -> Result<u64> {
        if let Some(whole) = self.last(Stream::Keys, WHOLE).await? {
            self.delete(Stream::Keys, whole.sequence).await?;
        }
        if let Some(piece) = self.next(Stream::Keys, "spare.*", 1).await? {
            self.delete(Stream::Keys, piece.sequence).await.map(|()| 0)
        } else if worth == Worth::Spare || in_vain > 2 * self.max_message().await? as u64 {
            // Something else takes whatever is freed, and more outcomes would be lost for nothing.
            Err(no_storage())
        } else {
            self.evict().await
        }
    }

    /// Removes the oldest notes, and returns their bytes.
    async fn evict(&self) -> Result<u64> {
        let (before, pool) = (self.count(Stream::Notes, &[]).await?, &self.pool);
        if before.messages == 0 {
            return Err(no_storage());
        }
        let kept_from = before.first + before.messages.div_ceil(EVICTED_PART);
        self.handle(Stream::Notes).await?.purge().sequence(kept_from).await.map_err(away)?;
        if flood::admits(pool, "evictions from NATS") {
            tracing::warn!(pool, "{pool}: NATS's storage is full, so the oldest outcomes are gone");
        }
        let after = self.count(Stream::Notes, &[]).await?;
        Some(before.bytes.saturating_sub(after.bytes))
            .filter(|_| after.first > before.first)
            .ok_or_else(no_storage)
    }

    /// Puts back what is missing of the spare, if that fits.
    pub async fn keep_spare(&self) -> Result<()> {
        let is_calm = self.connection.since_full().is_none_or(|since| since > CALM);
        if !is_calm || self.last(Stream::Keys, WHOLE).await?.is_some() {
            return Ok(());
        }
        let piece = Bytes::from(vec![0; self.max_message().await?.saturating_sub(1024)]);
        let pieces = (0..PIECES).map(|number| (format!("spare.{number}"), piece.clone()));
        for (rest, body) in pieces.chain([(WHOLE.into(), Bytes::new())]) {
            let message = PublishMessage::build().payload(body).expected_last_subject_sequence(0);
            self.connection.send(self.subject(Stream::Keys, &rest), message).await?.await?;
        }
        *self.connection.freeing.lock().await = 0;
        Ok(())
    }
}
