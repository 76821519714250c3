//! The API's spec, generated from the routes and their types.

use utoipa::OpenApi as _;
use utoipa::openapi::path::{Operation, Paths};
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{Content, OpenApi, Ref, ResponseBuilder};

use super::guard::Need;
use crate::daemon::wire::{Problem, Span, StateName};

#[derive(utoipa::OpenApi)]
#[openapi(components(schemas(Problem, Span, StateName)))]
struct Common;

/// Adds to the routes what they all share: the token, and errors as problems.
pub fn spec(routes: OpenApi) -> OpenApi {
    let mut spec = Common::openapi().merge_from(routes);
    let token = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    spec.components.get_or_insert_default().add_security_scheme("token", token);
    let problem = |description: &str| {
        let content = Content::new(Some(Ref::from_schema_name("Problem")));
        let response = ResponseBuilder::new().description(description);
        response.content("application/problem+json", content).build().into()
    };
    for route in operations(&mut spec.paths) {
        route.responses.responses.extend([
            ("4XX".into(), problem("Refused; `code` says why. A 429 has `Retry-After`.")),
            ("503".into(), problem("Stopping, overloaded or unable to store; try again.")),
        ]);
    }
    spec
}

pub fn operations(paths: &mut Paths) -> impl Iterator<Item = &mut Operation> {
    let all = paths.paths.values_mut();
    all.flat_map(|p| [&mut p.get, &mut p.post, &mut p.put, &mut p.patch, &mut p.delete]).flatten()
}

/// The ways to meet a need, each a token with one right.
pub fn security(need: Need) -> Vec<SecurityRequirement> {
    let with = |right: Option<String>| SecurityRequirement::new("token", right);
    match need {
        Need::Nothing => vec![SecurityRequirement::default()],
        Need::AnyToken => vec![with(None)],
        need => need.any_of().iter().map(|right| with(Some(right.to_string()))).collect(),
    }
}
