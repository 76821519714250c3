//! Lists the outcomes whose delivery was given up, and sends them again.

use std::sync::Arc;

use futures_util::future::try_join_all;

use super::backends::Backends;
use super::runner::TaskRunner;
use crate::daemon::backend::GivenUp;
use crate::daemon::task::{Result, TaskError, Timestamp};

/// Deliveries that are sent again at once.
const CHUNK: usize = 16;

#[derive(Clone)]
pub struct GivenUpDeliveries {
    pub(super) runner: Arc<TaskRunner>,
    pub(super) backends: Arc<Backends>,
}

impl GivenUpDeliveries {
    /// A page of them, oldest first, and where the next page starts.
    pub async fn list(
        &self,
        pool: &str,
        after: Option<&str>,
        limit: usize,
    ) -> Result<(Vec<GivenUp>, Option<String>)> {
        self.runner.member(pool)?;
        let mut page = Vec::new();
        for (number, backend, after) in self.backends.resume(after)? {
            let after = after.map_or(Ok(0), str::parse).map_err(|_| TaskError::BadCursor)?;
            for (position, given_up) in backend.given_up(pool, after, limit - page.len()).await? {
                page.push(given_up);
                if page.len() == limit {
                    return Ok((page, Some(Backends::cursor(number, position))));
                }
            }
        }
        Ok((page, None))
    }

    /// Has those that were given up by now wait for their callbacks again, and counts them.
    pub async fn resend(&self, pool: &str) -> Result<u64> {
        self.runner.member(pool)?;
        let (began, mut resent) = (Timestamp::now(), 0);
        for backend in Vec::from_iter(self.backends.all()) {
            let mut after = 0;
            loop {
                let mut found = backend.given_up(pool, after, CHUNK).await?;
                // One that is given up again meanwhile must not keep this going.
                let last = found.last().map(|(position, _)| *position);
                found.retain(|(_, given_up)| given_up.at <= began);
                let sent = Vec::from_iter(found.iter().map(|(at, _)| backend.resend(pool, *at)));
                resent += try_join_all(sent).await?.into_iter().map(u64::from).sum::<u64>();
                let Some(last) = last else { break };
                after = last;
            }
        }
        Ok(resent)
    }
}
