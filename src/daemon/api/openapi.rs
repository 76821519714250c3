//! The API's spec, generated from the routes and their types.

use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{Content, Ref, ResponseBuilder};
use utoipa::{Modify, OpenApi};

use super::reply::{self, Response};
use super::{batch, operate, tasks};
use crate::daemon::wire::{Problem, Span, State};

#[derive(OpenApi)]
#[openapi(
    paths(
        tasks::submit,
        batch::submit_batch,
        tasks::show,
        tasks::output,
        tasks::cancel,
        tasks::retry,
        tasks::retry_failed,
        tasks::list,
        tasks::outcomes,
        operate::pool,
        operate::history,
        operate::status,
        operate::reload,
        operate::check,
        operate::metrics,
        operate::health,
    ),
    components(schemas(Problem, Span, State)),
    security(("token" = [])),
    modifiers(&Common),
)]
struct Spec;

/// Adds what every route shares: the token, and errors as problems.
struct Common;

impl Modify for Common {
    fn modify(&self, spec: &mut utoipa::openapi::OpenApi) {
        let token = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
        spec.components.get_or_insert_default().add_security_scheme("token", token);
        let problem = |description: &str| {
            let content = Content::new(Some(Ref::from_schema_name("Problem")));
            let response = ResponseBuilder::new().description(description);
            response.content("application/problem+json", content).build().into()
        };
        let paths = spec.paths.paths.values_mut();
        for route in paths.flat_map(|path| [&mut path.get, &mut path.post, &mut path.delete]) {
            let Some(route) = route else { continue };
            route.responses.responses.extend([
                ("4XX".into(), problem("Refused; `code` says why. A 429 has `Retry-After`.")),
                ("503".into(), problem("Stopping, overloaded or unable to store; try again.")),
            ]);
        }
    }
}

pub fn spec() -> Response {
    reply::ok(&Spec::openapi())
}
