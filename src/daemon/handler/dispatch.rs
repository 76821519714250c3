//! The three kinds of handler behind one type.

use std::pin::pin;
use std::sync::Arc;
use std::time::Instant;

use futures_util::future::{FutureExt, OptionFuture};

use super::child::Context;
use super::command::Command;
use super::outcome::{Outcome, Reply, Request};
use super::process::{Processes, WorkerReport};
use super::url::{Health, Url};
use crate::Limiter;
use crate::config::{HandlerKind, HandlerSettings};

const ONLY_GATE: &str = "the pool has only a gate, and no handler to run a task";

/// What runs the tasks of a pool, for as many generations as its settings fit. Dropping it retires it.
pub struct Handler(Kind);

enum Kind {
    Command(Command),
    Process(Processes),
    Url(Box<Url>),
    OnlyGate,
}

impl Handler {
    /// Makes a handler to follow `previous`, and begins to start its worker processes.
    pub fn new(
        pool: &str,
        settings: &HandlerSettings,
        workers: usize,
        previous: Option<&Self>,
        context: &Context,
    ) -> anyhow::Result<Self> {
        let max_output = settings.max_output;
        Ok(Self(match &settings.kind {
            HandlerKind::Command(program) => {
                Kind::Command(Command::new(pool, program, max_output, context))
            }
            HandlerKind::Process(process) => {
                let previous = previous.and_then(Self::processes);
                Kind::Process(Processes::new(
                    pool,
                    process,
                    (max_output, workers),
                    previous,
                    context,
                ))
            }
            HandlerKind::Url(url) => Kind::Url(Box::new(Url::new(pool, url, max_output)?)),
            HandlerKind::OnlyGate => Kind::OnlyGate,
        }))
    }

    /// Resolves once every worker process is ready or, without `whole`, the first.
    pub fn started(&self, whole: bool) -> impl Future<Output = Result<(), String>> + use<> {
        let started = self.processes().map(|processes| processes.started(whole));
        OptionFuture::from(started).map(|result| result.unwrap_or(Ok(())))
    }

    /// Takes on settings that [fit](HandlerSettings::fits) it.
    pub fn retune(&self, settings: &HandlerSettings, workers: usize) {
        if let (Kind::Process(processes), HandlerKind::Process(process)) = (&self.0, &settings.kind)
        {
            processes.retune(process, settings.max_output, workers);
        }
    }

    /// Tells it that its pool now uses it. It keeps the limiter if its capacity can vary.
    pub fn serve(&self, limiter: Limiter) {
        if let Some(processes) = self.processes() {
            processes.serve(limiter);
        }
    }

    /// What is wrong with its worker processes, if it has any.
    pub fn workers(&self) -> WorkerReport {
        self.processes().map(Processes::report).unwrap_or_default()
    }

    fn processes(&self) -> Option<&Processes> {
        match &self.0 {
            Kind::Process(processes) => Some(processes),
            Kind::Command(_) | Kind::Url(_) | Kind::OnlyGate => None,
        }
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
            Kind::OnlyGate => Outcome::Fatal(ONLY_GATE.into()).into(),
        };
        Reply { began, ..reply }
    }

    /// Says why a payload could never be run, so that its submit can be refused.
    pub fn check_payload(&self, payload: &[u8]) -> Result<(), String> {
        match &self.0 {
            Kind::Command(command) => command.check_payload(payload),
            Kind::Process(_) | Kind::Url(_) => Ok(()),
            Kind::OnlyGate => Err(ONLY_GATE.into()),
        }
    }

    /// Tells idle worker processes to exit now, and busy ones after their task.
    pub fn retire(&self) {
        if let Kind::Process(processes) = &self.0 {
            processes.retire();
        }
    }

    /// The pool's `health` address, if it has one.
    pub fn health(&self) -> Option<&Arc<Health>> {
        match &self.0 {
            Kind::Url(url) => url.health.as_ref(),
            Kind::Command(_) | Kind::Process(_) | Kind::OnlyGate => None,
        }
    }
}
