//! Keeps a pool's streams to what the machines' files ask for together.
//!
//! A lower limit on a stream deletes outcomes at once. So the highest file wins, and a limit falls
//! only by the change that lowers the last file to ask for it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use indicatif::HumanBytes;
use tokio::time::sleep;

use super::backlog::Backlog;
use super::provide;
use super::remembered::Memory;
use super::shares::{File, Retention, look_period};
use super::streams::Stream;
use crate::daemon::task::Result;

/// The wait before NATS is asked again for limits that it has refused.
const ASK_AGAIN: Duration = Duration::from_secs(30);

pub struct Upkeep {
    backlog: Arc<Backlog>,
    refused: Option<(Retention, Instant)>,
}

impl Upkeep {
    pub async fn run(backlog: Arc<Backlog>) {
        let mut upkeep = Self { backlog, refused: None };
        loop {
            if upkeep.backlog.is_active() && upkeep.backlog.provide().await.is_ok() {
                // What fails here is tried again at the next look.
                let _ = upkeep.backlog.streams().keep_spare().await;
                let _ = upkeep.fit().await;
            }
            let machines = upkeep.backlog.share.coordinator.lock().table.machines.len();
            sleep(Duration::from_millis(look_period(machines))).await;
        }
    }

    /// This machine's file and all the files, once the table has the former. Of two machines that
    /// change theirs at once, the later thus sees both changes.
    fn files(&self) -> Option<(File, Vec<File>)> {
        let share = &self.backlog.share;
        let own = share.member(|member| member.file().clone());
        let table = &share.coordinator.lock().table;
        let is_current = own.shared && *table.file_of(table.machines.get(&share.id)?) == own;
        is_current.then(|| (own, table.files().cloned().collect()))
    }

    async fn fit(&mut self) -> Result<()> {
        let Some((own, files)) = self.files() else { return Ok(()) };
        let highest = files.iter().fold(own.retention, |most, file| most.max(file.retention));
        self.fit_retention(own.retention, highest).await?;
        if files.iter().all(|file| file.ack_wait == own.ack_wait) {
            self.fit_ack_wait(Stream::Tasks).await?;
            self.fit_ack_wait(Stream::Callbacks).await?;
        }
        Ok(())
    }

    async fn fit_retention(&mut self, own: Retention, highest: Retention) -> Result<()> {
        let (backlog, streams) = (&self.backlog, self.backlog.streams());
        let Some(present) = provide::retention(streams).await? else { return Ok(()) };
        let highest = provide::in_nats(streams, highest).await?;
        let before = backlog.remembered.get().unwrap_or_default().retention;
        let choose = |limit: fn(Retention) -> u64| match limit(highest) {
            highest if highest > 0 && limit(own) < limit(before) => highest,
            highest => highest.max(limit(present)),
        };
        let goal = Retention {
            seconds: choose(|it| it.seconds),
            bytes: choose(|it| it.bytes),
            replicas: choose(|it| it.replicas),
        };
        if self.refused.is_some_and(|(refused, at)| refused == goal && at.elapsed() < ASK_AGAIN) {
            return Ok(());
        }
        let set =
            if goal == present { Ok(()) } else { provide::set_retention(streams, goal).await? };
        self.refused = set.is_err().then(|| (goal, Instant::now()));
        let kept = HumanBytes(present.bytes);
        backlog.troubles.lock().retention = match set {
            Err(cause) if goal.bytes > present.bytes => {
                let asked = HumanBytes(goal.bytes);
                Some(format!("NATS keeps {kept} of outcomes, and refuses {asked}: {cause}"))
            }
            Err(cause) => Some(format!("NATS refuses to change the pool's streams: {cause}")),
            Ok(()) if goal.bytes > highest.bytes => Some(format!(
                "NATS keeps {kept} of outcomes, which is more than any running machine's \
                 retain_size; only a save that lowers that key lowers it"
            )),
            Ok(()) => None,
        };
        backlog.remembered.update(|memory| memory.map(|it| Memory { retention: own, ..it }));
        Ok(())
    }

    /// Changes the consumers that have nothing pending. Until then, leases make up the difference.
    async fn fit_ack_wait(&self, stream: Stream) -> Result<()> {
        let (backlog, streams) = (&self.backlog, self.backlog.streams());
        let ack_wait = streams.connection.settings.ack_wait;
        if backlog.ack_waits(stream) == (ack_wait, ack_wait) {
            return Ok(());
        }
        for info in streams.consumer_infos(stream, &backlog.consumers_of(stream)).await? {
            if info.config.ack_wait != ack_wait && info.num_ack_pending == 0 {
                provide::set_ack_wait(streams, stream, info.config).await?;
            }
        }
        Ok(())
    }
}
