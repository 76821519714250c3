//! The API's spec, generated from the routes and their types.

use utoipa::OpenApi as _;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{Content, OpenApi, Ref, ResponseBuilder};

use crate::daemon::wire::{Problem, Span, StateName};

#[derive(utoipa::OpenApi)]
#[openapi(components(schemas(Problem, Span, StateName)), security(("token" = [])))]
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
    let paths = spec.paths.paths.values_mut();
    for route in paths.flat_map(|path| [&mut path.get, &mut path.post, &mut path.delete]).flatten()
    {
        route.responses.responses.extend([
            ("4XX".into(), problem("Refused; `code` says why. A 429 has `Retry-After`.")),
            ("503".into(), problem("Stopping, overloaded or unable to store; try again.")),
        ]);
    }
    spec
}
