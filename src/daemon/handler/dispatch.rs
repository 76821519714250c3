//! The three kinds of handler behind one type.

use std::pin::pin;
use std::sync::Arc;
use std::time::Instant;

use super::child::Context;
use super::command::Command;
use super::outcome::{Reply, Request};
use super::process::Processes;
use super::url::{Health, Url};
use crate::config::{HandlerKind, HandlerSettings};

/// What runs the tasks of one generation of a pool. Dropping it retires it.
pub struct Handler(Kind);

enum Kind {
    Command(Command),
    Process(Processes),
    Url(Box<Url>),
}

impl Handler {
    /// Prepares a handler. Worker processes have all reported ready when this returns.
    pub async fn start(
        pool: &str,
        settings: &HandlerSettings,
        workers: usize,
        context: &Context,
    ) -> anyhow::Result<Self> {
        let max_output = settings.max_output;
        Ok(Self(match &settings.kind {
            HandlerKind::Command(program) => {
                Kind::Command(Command::new(pool, program, max_output, context))
            }
            HandlerKind::Process(process) => {
                Kind::Process(Processes::start(pool, process, max_output, workers, context).await?)
            }
            HandlerKind::Url(url) => Kind::Url(Box::new(Url::new(pool, url, max_output)?)),
        }))
    }

    /// Runs one attempt. Once `stop` fires or the request's `timeout` passes, it ends what it
    /// started and only then returns. Dropping the future kills the attempt's processes at once.
    pub async fn run(&self, request: Request<'_>, stop: impl Future<Output = ()>) -> Reply {
        let (began, stop) = (Instant::now(), pin!(stop));
        let reply = match &self.0 {
            // Boxed, so that its larger state is not copied for every task of the faster handlers.
            Kind::Command(command) => Box::pin(command.run(request, stop)).await,
            Kind::Process(processes) => processes.run(request, stop).await,
            Kind::Url(url) => url.run(request, stop).await,
        };
        Reply { began, ..reply }
    }

    /// Says why a payload could never be run, so that its submit can be refused.
    pub fn check_payload(&self, payload: &[u8]) -> Result<(), String> {
        match &self.0 {
            Kind::Command(command) => command.check_payload(payload),
            Kind::Process(_) | Kind::Url(_) => Ok(()),
        }
    }

    /// Tells idle worker processes to exit now, and busy ones after their task.
    pub fn retire(&self) {
        if let Kind::Process(processes) = &self.0 {
            processes.retire();
        }
    }

    /// The pool's `health` address, if it has one.
    pub(super) fn health(&self) -> Option<&Arc<Health>> {
        match &self.0 {
            Kind::Url(url) => url.health.as_ref(),
            Kind::Command(_) | Kind::Process(_) => None,
        }
    }
}
