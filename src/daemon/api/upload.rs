//! A batch's body, read ahead of its answer.
//!
//! nginx sends no more of a request once the answer has begun. It gives the body's length and has
//! all of it at hand, so such a body is taken in first. Any other is read as it is needed.

use std::time::Duration;

use axum::body::{Body, HttpBody};
use bytes::Bytes;
use tokio::time::{Instant, timeout};

use super::request::{next_chunk, within};
use crate::daemon::budget::Spool;
use crate::daemon::wire::Problem;

/// The longest body that is read ahead.
const MOST_AHEAD: u64 = 64 << 20;
/// The most time spent waiting for it, since its client may be waiting for answers.
const AHEAD_WAIT: Duration = Duration::from_secs(1);

pub struct Upload {
    ahead: Spool,
    /// What was read after those bytes.
    then: Option<Result<Option<Bytes>, Problem>>,
    body: Body,
    patience: Duration,
}

impl Upload {
    pub async fn start(mut body: Body, ahead: Spool, patience: Duration) -> Result<Self, Problem> {
        let reads_ahead = body.size_hint().exact().is_some_and(|length| length <= MOST_AHEAD);
        // Reading sends `100 Continue`, which cannot follow the answer's own status.
        let first = within(patience, next_chunk(&mut body)).await?;
        let mut upload = Self { ahead, then: Some(Ok(first)), body, patience };
        if reads_ahead {
            upload.read_ahead().await;
        }
        Ok(upload)
    }

    async fn read_ahead(&mut self) {
        let mut left = AHEAD_WAIT;
        while let Some(Ok(Some(chunk))) = &self.then
            && !self.body.is_end_stream()
            && self.ahead.push(chunk.clone()).await.is_ok()
        {
            let began = Instant::now();
            self.then = None;
            self.then = timeout(left, next_chunk(&mut self.body)).await.ok();
            left = left.saturating_sub(began.elapsed());
        }
    }

    /// Whether [`Self::next`] can do without the client.
    pub fn is_at_hand(&self) -> bool {
        !self.ahead.is_empty() || self.then.is_some() || self.body.is_end_stream()
    }

    pub async fn next(&mut self) -> Result<Option<Bytes>, Problem> {
        if let Some(block) = self.ahead.pop().await? {
            return Ok(Some(block.into()));
        }
        match self.then.take() {
            Some(read) => read,
            None => within(self.patience, next_chunk(&mut self.body)).await,
        }
    }
}
