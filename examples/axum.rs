//! A web service that streams reports to its tenants. One tenant cannot take all its workers, it
//! answers 429 when it is full, and it is retuned by editing its own settings file.
//!
//! ```sh
//! cargo run --example axum --features tower
//! ```

use std::convert::Infallible;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use axum::http::{StatusCode, header::RETRY_AFTER};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use futures_util::stream::{self, StreamExt};
use hotpool::tower::PoolLayer;
use hotpool::{Error, Pool, Pools};

/// The service's own file, of which hotpool reads only `[limits]`.
const SETTINGS: &str = r#"
title = "Reports"

[limits.reports]
workers = 2
per_key = 1
queue = 2
when_full = "reject"
"#;

/// Its worker stays taken until the last row has been sent, or the client has gone.
async fn report() -> Body {
    Body::from_stream(stream::iter(1..=3).then(async |row| {
        tokio::time::sleep(Duration::from_millis(500)).await;
        Ok::<_, Infallible>(format!("row {row}\n"))
    }))
}

fn answer_error(error: Error) -> Response {
    if error.is_overload() {
        return (StatusCode::TOO_MANY_REQUESTS, [(RETRY_AFTER, "1")], "busy\n").into_response();
    }
    // A panic's message may hold anything, so it goes to the log and never to the client.
    tracing::error!(%error, "a report was not made");
    match error {
        Error::Panicked(_) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
        _ => StatusCode::SERVICE_UNAVAILABLE.into_response(),
    }
}

fn limit(routes: Router, pool: Pool) -> Router {
    let layer = PoolLayer::new(pool)
        .classify(|request: &Request, task| task.key(request.headers().get("x-tenant")))
        .or_else(answer_error);
    routes.layer(layer)
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    tracing_subscriber::fmt().init();
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("service.toml");
    std::fs::write(&file, SETTINGS)?;

    let pools = Pools::watch_section(&file, "limits").await?;
    let app = limit(Router::new().route("/", get(report)), pools.get("reports")?);

    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    println!("Try: seq 8 | xargs -P8 -I@ curl -s -H 'x-tenant: @' http://{address}/");
    println!("Then raise `workers` in {}, and try again.", file.display());
    axum::serve(listener, app)
        .with_graceful_shutdown(async { _ = tokio::signal::ctrl_c().await })
        .await?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;
    use tower::ServiceExt;

    use super::*;

    fn app(routes: Router) -> Router {
        let settings: toml::Table = SETTINGS.parse().unwrap();
        limit(routes, Pool::new(settings["limits"]["reports"].clone().try_into().unwrap()).unwrap())
    }

    async fn fetch(app: &Router, tenant: &str) -> (u16, String) {
        let request = Request::get("/").header("x-tenant", tenant).body(Body::empty()).unwrap();
        let (head, body) = app.clone().oneshot(request).await.unwrap().into_parts();
        let body = axum::body::to_bytes(body, 1000).await.unwrap();
        (head.status.as_u16(), String::from_utf8(body.into()).unwrap())
    }

    #[tokio::test(start_paused = true)]
    async fn a_tenant_streams_one_report_at_a_time_and_delays_no_other() {
        let (app, began) = (app(Router::new().route("/", get(report))), Instant::now());
        let timed = async |tenant| (fetch(&app, tenant).await.0, began.elapsed().as_millis());
        let answers = futures_util::future::join_all(["a", "a", "a", "a", "b"].map(timed)).await;
        assert_eq!(answers, [(200, 1500), (200, 3000), (200, 4500), (429, 0), (200, 1500)]);
        assert_eq!(fetch(&app, "a").await.1, "row 1\nrow 2\nrow 3\n");
    }

    #[tokio::test]
    async fn a_client_never_sees_a_panics_message() {
        async fn broken() {
            panic!("the password is hunter2");
        }
        assert_eq!(fetch(&app(Router::new().route("/", get(broken))), "a").await, (500, "".into()));
    }
}
