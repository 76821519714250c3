//! From a request to the function that answers it, past the checks of access and load.

use std::sync::Arc;

use hyper::header::{ALLOW, HeaderValue};

use super::connection::{Client, Transport};
use super::reply::{self, Answer, Response};
use super::request::Request;
use super::{Api, access, batch, dashboard, openapi, operate, tasks};
use crate::daemon::wire::{Code, Problem};

#[derive(Clone, Copy)]
enum Route<'a> {
    Submit(&'a str),
    Batch(&'a str),
    RetryFailed(&'a str),
    Pool(&'a str),
    History(&'a str),
    List,
    Task(&'a str),
    Output(&'a str),
    Retry(&'a str),
    Outcomes,
    Status,
    Reload,
    Check,
    Metrics,
    Spec,
    Health,
    Page(&'static dashboard::File),
}

impl<'a> Route<'a> {
    fn find(path: &'a str) -> Option<Self> {
        let Some(rest) = path.strip_prefix("/v1/") else {
            return match path {
                "/healthz" => Some(Self::Health),
                "/metrics" => Some(Self::Metrics),
                "/openapi.json" => Some(Self::Spec),
                _ => dashboard::find(path).map(Self::Page),
            };
        };
        let mut parts = rest.splitn(3, '/');
        Some(match (parts.next()?, parts.next(), parts.next()) {
            ("pools", Some(pool), Some("tasks")) => Self::Submit(pool),
            ("pools", Some(pool), Some("batch")) => Self::Batch(pool),
            ("pools", Some(pool), Some("retry")) => Self::RetryFailed(pool),
            ("pools", Some(pool), Some("history")) => Self::History(pool),
            ("pools", Some(pool), None) => Self::Pool(pool),
            ("tasks", None, _) => Self::List,
            ("tasks", Some(id), None) => Self::Task(id),
            ("tasks", Some(id), Some("output")) => Self::Output(id),
            ("tasks", Some(id), Some("retry")) => Self::Retry(id),
            ("outcomes", None, _) => Self::Outcomes,
            ("status", None, _) => Self::Status,
            ("reload", None, _) => Self::Reload,
            ("check", None, _) => Self::Check,
            _ => return None,
        })
    }

    fn methods(self) -> &'static str {
        match self {
            Self::Submit(_) | Self::Batch(_) | Self::RetryFailed(_) | Self::Retry(_) => "POST",
            Self::Outcomes | Self::Reload | Self::Check => "POST",
            Self::Task(_) => "GET, HEAD, DELETE",
            _ => "GET, HEAD",
        }
    }

    /// Needs no token, and so tells nothing about pools or tasks.
    fn is_public(self) -> bool {
        matches!(self, Self::Health | Self::Page(_))
    }

    /// Needed to see and end an overload, so answered without a seat.
    fn is_vital(self) -> bool {
        self.is_public()
            || matches!(
                self,
                Self::Status | Self::Reload | Self::Check | Self::Metrics | Self::History(_)
            )
    }
}

pub async fn answer(
    api: &Api,
    client: &Arc<Client>,
    request: hyper::Request<hyper::body::Incoming>,
) -> Response {
    let (head, body) = request.into_parts();
    let request = Request { head: &head, body, patience: api.connections.client_timeout };
    dispatch(api, client, request).await.unwrap_or_else(reply::problem)
}

async fn dispatch(api: &Api, client: &Arc<Client>, request: Request<'_>) -> Answer {
    let head = request.head;
    let route = Route::find(head.uri.path());
    if !route.is_some_and(Route::is_public) {
        access::check_origin(&head.headers)?;
        if client.transport == Transport::Tcp {
            api.token.check(&head.headers)?;
        }
    }
    let route = route
        .ok_or_else(|| Problem::new(Code::NotFound, "no such path; /openapi.json lists them"))?;
    let methods = route.methods();
    if !methods.split(", ").any(|method| head.method == method) {
        let detail = format!("this path takes {methods}");
        let mut response = reply::problem(Problem::new(Code::MethodNotAllowed, detail));
        response.headers_mut().insert(ALLOW, HeaderValue::from_static(methods));
        return Ok(response);
    }
    if !route.is_vital() {
        client.take_seat(&api.connections)?;
    }
    match route {
        Route::Submit(pool) => tasks::submit(api, pool, request).await,
        Route::Batch(pool) => batch::submit_batch(api, client, pool, request).await,
        Route::RetryFailed(pool) => tasks::retry_failed(api, pool).await,
        Route::Pool(pool) => operate::pool(api, pool, request.query()?).await,
        Route::History(pool) => operate::history(api, pool),
        Route::List => tasks::list(api, request.query()?).await,
        Route::Task(id) if head.method == "DELETE" => {
            tasks::cancel(api, id, request.query()?).await
        }
        Route::Task(id) => tasks::show(api, id, request.query()?).await,
        Route::Output(id) => tasks::output(api, id, request.query()?).await,
        Route::Retry(id) => tasks::retry(api, id).await,
        Route::Outcomes => tasks::outcomes(api, client, request).await,
        Route::Status => Ok(operate::status(api)),
        Route::Reload => operate::reload(api, request).await,
        Route::Check => operate::check(api, request).await,
        Route::Metrics => operate::metrics(api),
        Route::Spec => Ok(openapi::spec()),
        Route::Health => operate::health(api),
        Route::Page(file) => Ok(file.response()),
    }
}
