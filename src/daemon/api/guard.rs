//! What a route needs of its caller, which is checked before the route's function runs.

use std::sync::Arc;

use axum::extract::{FromRequestParts, RawPathParams, Request, State};
use axum::middleware::Next;
use axum::response::IntoResponse;
use hyper::StatusCode;
use hyper::http::request::Parts;

use super::connection::Client;
use super::context::ApiContext;
use super::reply::Answer;
use super::request::bad;
use crate::config::Right;
use crate::daemon::access::Caller;
use crate::daemon::task::{Scope, TaskError, TaskId};
use crate::daemon::wire::Problem;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Need {
    /// Not even a token, so the route must tell nothing about pools or tasks.
    Nothing,
    AnyToken,
    Submit,
    /// `read`, or `submit` for the caller's own tasks.
    ReadOwn,
    Read,
    /// Each such request is logged with the token's name.
    Operate,
    Metrics,
}

impl Need {
    /// The rights of which a caller must have one, if there are any.
    pub fn any_of(self) -> &'static [Right] {
        match self {
            Self::Nothing | Self::AnyToken => &[],
            Self::Submit => &[Right::Submit],
            Self::ReadOwn => &[Right::Read, Right::Submit],
            Self::Read => &[Right::Read],
            Self::Operate => &[Right::Operate],
            Self::Metrics => &[Right::Metrics],
        }
    }
}

/// What a route is about, which decides how it is kept to the caller's pools and tasks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Subject {
    /// The `{pool}` in its path, which must be one of the caller's.
    Pool,
    /// The task with the `{id}` in its path. Somebody else's is unknown.
    Task,
    /// Whatever the caller may see. The route's function leaves out the rest.
    Narrowed,
    /// Every pool, so a token for some of them is refused.
    Daemon,
}

impl Subject {
    pub fn of_path(path: &str) -> Self {
        if path.contains("{id}") {
            Self::Task
        } else if path.contains("{pool}") {
            Self::Pool
        } else {
            Self::Daemon
        }
    }
}

pub struct Guard {
    pub api: Arc<ApiContext>,
    /// The name of the route's function.
    pub operation: String,
    pub need: Need,
    pub subject: Subject,
    pub takes_seat: bool,
}

impl Guard {
    pub async fn run(State(guard): State<Arc<Self>>, request: Request, next: Next) -> Answer {
        let (mut head, body) = request.into_parts();
        let caller = Client::of(&head.extensions).caller()?;
        let action = (guard.need == Need::Operate).then(|| Action::new(&guard, &caller, &head));
        let response = match guard.check(&caller, &mut head).await {
            Ok(()) => next.run(Request::from_parts(head, body)).await,
            Err(problem) => problem.into_response(),
        };
        if let Some(mut action) = action {
            action.status = Some(response.status());
        }
        Ok(response)
    }

    async fn check(&self, caller: &Caller, head: &mut Parts) -> Result<(), Problem> {
        match (self.need, self.subject) {
            (Need::AnyToken, _) => return Ok(()),
            // Nothing would keep such a route to the caller's own tasks.
            (Need::ReadOwn, Subject::Pool | Subject::Daemon) => caller.require(&[Right::Read])?,
            (need, _) => caller.require(need.any_of())?,
        }
        match self.subject {
            Subject::Pool if caller.pools.is_some() => {
                caller.require_pool(&parameter(head, "pool").await?)?;
            }
            Subject::Daemon => caller.require_all_pools()?,
            _ => {}
        }
        if self.takes_seat {
            Client::of(&head.extensions).take_seat(caller)?;
        }
        let scope = (self.subject == Subject::Task).then(|| caller.scope());
        if let Some(scope) = scope.filter(|scope| *scope != Scope::default()) {
            let id = TaskId(parameter(head, "id").await?);
            // Boxed, to keep the future of every other request small.
            if !scope.has(&Box::pin(self.api.engine.tasks.show(&id, None)).await?) {
                return Err(TaskError::UnknownTask(id.to_string()).into());
            }
        }
        Ok(())
    }
}

async fn parameter(head: &mut Parts, name: &str) -> Result<String, Problem> {
    let all = RawPathParams::from_request_parts(head, &()).await.ok();
    let value = all.iter().flatten().find(|(key, _)| *key == name).map(|(_, value)| value.into());
    value.ok_or_else(|| bad("the path is not UTF-8"))
}

/// A request to operate. It is logged as it is dropped, so hanging up does not hide it.
struct Action {
    what: String,
    token: String,
    status: Option<StatusCode>,
}

impl Action {
    fn new(guard: &Guard, caller: &Caller, head: &Parts) -> Self {
        let (name, through) =
            (&caller.name, if caller.is_sign_in() { " in the dashboard" } else { "" });
        let (operation, target) = (guard.operation.replace('_', " "), head.uri.to_string());
        let what = format!("{operation} by token {name}{through}: {} {target:.500}", head.method);
        Self { what, token: name.clone(), status: None }
    }
}

impl Drop for Action {
    fn drop(&mut self) {
        let Self { what, token, status } = &*self;
        match status {
            Some(status) => tracing::info!(token, "{what}, answered {status}"),
            None => tracing::info!(token, "{what}, left before the answer"),
        }
    }
}
