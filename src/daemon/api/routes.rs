//! The table of routes and their rights, from which both the router and the spec are made.

use std::collections::BTreeSet;
use std::sync::Arc;

use axum::Router;
use axum::middleware::from_fn_with_state;
use axum::response::IntoResponse;
use axum::routing::get;
use hyper::header::ALLOW;
use hyper::{StatusCode, Uri};
use utoipa_axum::router::{OpenApiRouter, UtoipaMethodRouter};
use utoipa_axum::routes;

use super::context::{ApiContext, Daemon};
use super::guard::{Guard, Need, Subject};
use super::reply::{self, Response};
use super::{
    backup, batch, bulk, dashboard, logs, openapi, operate, outcomes, sign_in, tasks, undelivered,
};
use crate::daemon::wire::{Code, Problem};

/// The guard checks the `{pool}` or the `{id}` in a path. A route with neither is only for tokens
/// that have all pools, unless it is marked as one that narrows its own answer.
fn table() -> Vec<Route> {
    vec![
        vital(Need::Nothing, routes!(operate::health)),
        vital(Need::Nothing, routes!(sign_in::sign_in)),
        vital(Need::AnyToken, routes!(sign_in::caller)).narrowed(),
        vital(Need::Read, routes!(sign_in::new_link)).narrowed(),
        vital(Need::Read, routes!(operate::status)).narrowed(),
        vital(Need::Read, routes!(operate::history)),
        vital(Need::Operate, routes!(operate::reload)),
        vital(Need::Operate, routes!(operate::check)),
        vital(Need::Operate, routes!(operate::set_total)),
        vital(Need::Metrics, routes!(operate::metrics)).narrowed(),
        seated(Need::Submit, routes!(tasks::submit)),
        seated(Need::Submit, routes!(batch::submit_batch)),
        seated(Need::Submit, routes!(operate::room)),
        seated(Need::ReadOwn, routes!(tasks::show)),
        seated(Need::ReadOwn, routes!(tasks::output)),
        seated(Need::ReadOwn, routes!(tasks::payload)),
        seated(Need::ReadOwn, routes!(logs::logs)),
        seated(Need::ReadOwn, routes!(tasks::list)).narrowed(),
        seated(Need::ReadOwn, routes!(outcomes::outcomes)).narrowed(),
        seated(Need::Read, routes!(operate::pool)),
        seated(Need::Read, routes!(undelivered::list_undelivered)),
        seated(Need::Operate, routes!(tasks::cancel)),
        seated(Need::Operate, routes!(tasks::retry)),
        seated(Need::Operate, routes!(bulk::cancel_all)),
        seated(Need::Operate, routes!(bulk::retry_all)),
        seated(Need::Operate, routes!(backup::backup)),
        seated(Need::Operate, routes!(undelivered::resend_undelivered)),
    ]
}

type Function = UtoipaMethodRouter<Arc<ApiContext>>;

struct Route {
    function: Function,
    need: Need,
    is_narrowed: bool,
    takes_seat: bool,
}

fn seated(need: Need, function: Function) -> Route {
    Route { function, need, is_narrowed: false, takes_seat: true }
}

/// A route that is needed to see and end an overload, and so is answered without a seat.
fn vital(need: Need, function: Function) -> Route {
    Route { takes_seat: false, ..seated(need, function) }
}

impl Route {
    /// Says that its function leaves out whatever lies outside the caller's scope.
    fn narrowed(self) -> Self {
        Self { is_narrowed: true, ..self }
    }

    fn path(&self) -> &str {
        self.function.1.paths.keys().next().expect("a route has a path")
    }

    /// Its function behind a guard, with its rights in its spec.
    fn guarded(self, api: &Arc<ApiContext>) -> Function {
        let subject = match Subject::of_path(self.path()) {
            Subject::Daemon if self.is_narrowed => Subject::Narrowed,
            subject => subject,
        };
        let Self { function: (schemas, mut paths, mut methods), need, takes_seat, .. } = self;
        let spec = openapi::operations(&mut paths).next().expect("a route has a method");
        spec.security = Some(openapi::security(need));
        if need != Need::Nothing {
            let operation = spec.operation_id.clone().unwrap_or_default();
            let guard = Guard { api: api.clone(), operation, need, subject, takes_seat };
            methods = methods.route_layer(from_fn_with_state(Arc::new(guard), Guard::run));
        }
        (schemas, paths, methods)
    }
}

/// The paths that need no token. Every other path is closed, whether or not it has a route.
pub fn public_paths() -> BTreeSet<String> {
    let routes = table().into_iter().filter(|route| route.need == Need::Nothing);
    let files = dashboard::FILES.iter().map(|file| file.path.to_owned());
    routes.map(|route| route.path().to_owned()).chain(files).collect()
}

pub fn router(context: ApiContext) -> Router {
    let context = Arc::new(context);
    let guarded = table().into_iter().map(|route| route.guarded(&context));
    let all = guarded.fold(OpenApiRouter::default(), OpenApiRouter::routes);
    let (mut router, paths) = all.split_for_parts();
    for file in dashboard::FILES {
        router = router.route(file.path, get(async || file.response()));
    }
    router
        .route(
            "/openapi.json",
            get(move |api: Daemon| reply::json(api.spool(), openapi::spec(paths))),
        )
        .fallback(not_found)
        .with_state(context)
}

/// A stray slash is not skipped, since `/v1/tasks/$ID` with no id would then list every task.
async fn not_found(uri: Uri) -> Problem {
    let stray = uri.path().ends_with('/') || uri.path().contains("//");
    let cause = if stray { ", since it has a slash too many or a name missing" } else { "" };
    Problem::new(Code::NotFound, format!("no such path{cause}; /openapi.json lists them"))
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
