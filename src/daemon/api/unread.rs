//! A batch's answers, kept for a client that sends more before it reads them.

use std::io::{self, Write};
use std::ops::Range;
use std::pin::pin;
use std::sync::Arc;

use futures_util::{Stream, StreamExt};

use super::reply::{Blocks, Json};
use crate::daemon::budget::{BLOCK, Content, Spool};
use crate::daemon::wire::{BatchResult, Code};

/// The most bytes of unread answers. That is enough for 100,000 of the longest.
const MAX_UNREAD: usize = 256 << 20;
/// The most answers that are encoded together.
const GROUP: usize = 64;

/// Sends each answer as soon as the client reads. When no more can be kept, the batch waits for it.
pub async fn send(
    answers: impl Stream<Item = BatchResult>,
    spool: Spool,
    client: Blocks,
) -> Option<()> {
    let mut groups = pin!(answers.map(Json).ready_chunks(GROUP));
    let mut unread = Unread { spool, refused: None };
    loop {
        tokio::select! {
            biased;
            room = client.reserve(), if !unread.is_empty() => room.ok()?.send(unread.pop().await?),
            group = groups.next() => {
                let Some(group) = group.map(Arc::new) else { break };
                if unread.push(&group).await.is_none() {
                    unread.drain(&client).await?;
                    for answer in &*group {
                        client.send(answer.to_vec()).await.ok()?;
                    }
                }
            }
        }
    }
    unread.drain(&client).await
}

struct Unread {
    spool: Spool,
    /// The answers that follow those in the spool.
    refused: Option<RefusedLines>,
}

impl Unread {
    fn is_empty(&self) -> bool {
        self.spool.is_empty() && self.refused.is_none()
    }

    /// `None` if the answers cannot be kept.
    async fn push(&mut self, group: &Arc<Vec<Json<BatchResult>>>) -> Option<()> {
        let refused = RefusedLines::all_of(group);
        if let Some(earlier) = &mut self.refused {
            if let Some(more) = refused.as_ref().filter(|more| earlier.goes_on_with(more)) {
                earlier.lines.end = more.lines.end;
                return Some(());
            }
            (self.spool.size() + earlier.size() < MAX_UNREAD).then_some(())?;
            self.spool.push(earlier.clone()).await.ok()?;
        }
        self.refused = refused;
        if self.refused.is_none() {
            (self.spool.size() < MAX_UNREAD).then_some(())?;
            self.spool.push(group.clone()).await.ok()?;
        }
        Some(())
    }

    async fn pop(&mut self) -> Option<Vec<u8>> {
        if !self.spool.is_empty() {
            return self.spool.pop().await.ok()?;
        }
        let (refused, mut block) = (self.refused.as_mut()?, Vec::with_capacity(BLOCK));
        while block.len() < BLOCK / 2
            && let Some(line) = refused.lines.next()
        {
            refused.answer(line).write_to(&mut block).ok()?;
        }
        self.refused.take_if(|refused| refused.lines.is_empty());
        Some(block)
    }

    async fn drain(&mut self, client: &Blocks) -> Option<()> {
        while !self.is_empty() {
            client.reserve().await.ok()?.send(self.pop().await?);
        }
        Some(())
    }
}

/// Lines in a row that were refused alike. A full pool does that to all the rest of a batch, and
/// written out, those answers could be ten times as long as the batch.
#[derive(Clone)]
struct RefusedLines {
    lines: Range<u64>,
    error: Option<String>,
    code: Option<Code>,
}

impl RefusedLines {
    fn all_of(group: &[Json<BatchResult>]) -> Option<Self> {
        let Json(first) = group.first().filter(|Json(first)| first.id.is_none())?;
        let lines = first.line..first.line + group.len() as u64;
        let alike = |(Json(answer), line): (&Json<BatchResult>, u64)| {
            (answer.line, answer.code, &answer.error) == (line, first.code, &first.error)
        };
        let all_alike = group.iter().zip(lines.clone()).all(alike);
        all_alike.then(|| Self { lines, error: first.error.clone(), code: first.code })
    }

    fn goes_on_with(&self, more: &Self) -> bool {
        (self.lines.end, self.code, &self.error) == (more.lines.start, more.code, &more.error)
    }

    fn answer(&self, line: u64) -> Json<BatchResult> {
        Json(BatchResult { line, id: None, error: self.error.clone(), code: self.code })
    }

    /// The most bytes that the answers take when written out.
    fn size(&self) -> usize {
        (self.lines.end - self.lines.start) as usize * self.answer(self.lines.end).to_vec().len()
    }
}

impl Content for RefusedLines {
    fn write_to(&self, writer: &mut impl Write) -> io::Result<()> {
        self.lines.clone().try_for_each(|line| self.answer(line).write_to(writer))
    }
}

#[cfg(test)]
mod tests {
    use futures_util::stream;

    use super::*;
    use crate::daemon::budget::{Budget, Priority};
    use crate::daemon::task::TaskId;
    use crate::daemon::wire::Problem;

    #[tokio::test]
    async fn no_answer_is_lost_or_moved_when_neither_memory_nor_disk_can_keep_it() {
        let budget = Budget::new("/nonexistent".into());
        let mut taken = budget.no_charge();
        while taken.try_grow(BLOCK, Priority::Client) {}
        let answer = |line: u64| match line / 500 % 3 {
            0 => BatchResult::new(line, Ok(TaskId(line.to_string()))),
            run => BatchResult::new(line, Err(Problem::new(Code::BadRequest, run.to_string()))),
        };
        let answers = (1..5000).filter(|line| line % 700 != 0).map(answer);
        let expected = Vec::from_iter(answers.clone().flat_map(|answer| Json(answer).to_vec()));

        let (client, mut blocks) = tokio::sync::mpsc::channel(1);
        let sent = send(stream::iter(answers), Spool::new(budget, Priority::Client), client);
        let (sent, read) = tokio::join!(sent, stream::poll_fn(|cx| blocks.poll_recv(cx)).concat());
        assert!(sent.is_some() && read == expected);
    }
}
