//! The daemon's backends, and the one place that chooses between them.

use std::sync::Arc;

use crate::config::{PoolSettings, Settings};
use crate::daemon::backend::journal::Journal;
use crate::daemon::backend::nats::{HiddenBacklogs, Nats};
use crate::daemon::backend::{Backend, Runner};
use crate::daemon::task::{Result, TaskError, TaskId};

/// A backend that a list has yet to go through: its number, itself, and its own cursor, if any.
type Leg<'a> = (usize, &'a dyn Backend, Option<&'a str>);

pub struct Backends {
    pub journal: Journal,
    pub nats: Option<Nats>,
    pub hidden: HiddenBacklogs,
}

impl Backends {
    pub async fn open(settings: &Settings, runner: Arc<dyn Runner>) -> anyhow::Result<Self> {
        let journal = Journal::open(settings, runner.clone()).await?;
        let state_dir = &settings.service.state_dir;
        let nats = settings.nats.clone().map(|nats| Nats::open(nats, state_dir, runner));
        let hidden =
            if nats.is_some() { Default::default() } else { HiddenBacklogs::find(state_dir) };
        hidden.notices().iter().for_each(|notice| tracing::error!("{notice}"));
        Ok(Self { journal, nats, hidden })
    }

    /// In the order in which their tasks are listed.
    pub fn all(&self) -> impl Iterator<Item = &dyn Backend> {
        [&self.journal as _].into_iter().chain(self.nats.as_ref().map(|nats| nats as _))
    }

    /// What is left of a list after a cursor.
    pub fn resume<'a>(&'a self, after: Option<&'a str>) -> Result<Vec<Leg<'a>>> {
        let parse = |text: &'a str| {
            let (number, own) = text.split_at_checked(1)?;
            Some((number.parse().ok().filter(|number| *number < self.all().count())?, Some(own)))
        };
        let (first, mut own) = after.map_or(Some((0, None)), parse).ok_or(TaskError::BadCursor)?;
        Ok(self
            .all()
            .enumerate()
            .skip(first)
            .map(|(n, backend)| (n, backend, own.take()))
            .collect())
    }

    pub fn cursor(backend: usize, own: impl std::fmt::Display) -> String {
        format!("{backend}{own}")
    }

    /// Where a pool's new tasks go.
    pub fn of_pool(&self, settings: &PoolSettings) -> &dyn Backend {
        self.choose(settings.shared)
    }

    pub fn of_task(&self, id: &TaskId) -> &dyn Backend {
        self.choose(id.as_shared().is_some())
    }

    fn choose(&self, shared: bool) -> &dyn Backend {
        self.nats.as_ref().filter(|_| shared).map_or(&self.journal, |nats| nats)
    }
}
