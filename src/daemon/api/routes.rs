//! The table of routes, from which both the router and the spec are made.

use axum::Router;
use axum::extract::Request;
use axum::middleware::map_request;
use axum::response::IntoResponse;
use axum::routing::get;
use hyper::header::ALLOW;
use hyper::{StatusCode, Uri};
use utoipa_axum::router::{OpenApiRouter, UtoipaMethodRouterExt};
use utoipa_axum::routes;

use super::connection::Client;
use super::context::{Context, Daemon};
use super::reply::{self, Response};
use super::{batch, dashboard, logs, openapi, operate, outcomes, tasks, undelivered};
use crate::daemon::wire::{Code, Problem};

/// Whether a path needs no token, and so tells nothing about pools or tasks. Every other path is
/// closed, whether or not it has a route.
pub fn is_public(path: &str) -> bool {
    path == "/healthz" || dashboard::FILES.iter().any(|file| file.path == path)
}

pub fn router(context: Context) -> Router {
    // These are needed to see and end an overload, so they are answered without a seat.
    let vital = [
        routes!(operate::status),
        routes!(operate::history),
        routes!(operate::reload),
        routes!(operate::check),
        routes!(operate::metrics),
        routes!(operate::health),
    ];
    let seated = [
        routes!(tasks::submit),
        routes!(batch::submit_batch),
        routes!(tasks::show, tasks::cancel),
        routes!(tasks::output),
        routes!(logs::logs),
        routes!(tasks::retry),
        routes!(tasks::retry_failed),
        routes!(tasks::list),
        routes!(outcomes::outcomes),
        routes!(undelivered::list_undelivered),
        routes!(undelivered::resend_undelivered),
        routes!(operate::pool),
    ];
    let seated = seated.map(|route| route.map(|route| route.route_layer(map_request(take_seat))));
    let all = vital.into_iter().chain(seated).fold(OpenApiRouter::default(), OpenApiRouter::routes);
    let (mut router, paths) = all.split_for_parts();
    for file in &dashboard::FILES {
        router = router.route(file.path, get(async || file.response()));
    }
    router
        .route(
            "/openapi.json",
            get(move |api: Daemon| reply::json(api.spool(), openapi::spec(paths))),
        )
        .fallback(not_found)
        .with_state(context.into())
}

/// A stray slash is not skipped, since `/v1/tasks/$ID` with no id would then list every task.
async fn not_found(uri: Uri) -> Problem {
    let stray = uri.path().ends_with('/') || uri.path().contains("//");
    let cause = if stray { ", since it has a slash too many or a name missing" } else { "" };
    Problem::new(Code::NotFound, format!("no such path{cause}; /openapi.json lists them"))
}

async fn take_seat(request: Request) -> Result<Request, Problem> {
    Client::of(request.extensions()).take_seat().map(|()| request)
}

/// Makes a problem of the router's bare 405. A fallback could not, since it is not told `Allow`.
pub fn explain_method(response: Response) -> Response {
    if response.status() != StatusCode::METHOD_NOT_ALLOWED {
        return response;
    }
    let allow = response.headers()[ALLOW].to_str().unwrap_or_default().replace(',', ", ");
    let problem = Problem::new(Code::MethodNotAllowed, format!("this path takes {allow}"));
    ([(ALLOW, allow)], problem).into_response()
}
