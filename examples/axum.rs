//! A web service that answers 429 when its pool is full, and is retuned by editing its `pool.toml`.
//!
//! ```sh
//! cargo run --example axum --features tower
//! ```

use std::time::Duration;

use axum::Router;
use axum::http::{StatusCode, header::RETRY_AFTER};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use hotpool::tower::PoolLayer;
use hotpool::{Error, Pools};

const SETTINGS: &str = "[pools.reports]\nworkers = 2\nqueue = 2\nwhen_full = \"reject\"\n";

async fn report() -> &'static str {
    tokio::time::sleep(Duration::from_secs(1)).await;
    "a slow report\n"
}

fn refusal(error: Error) -> Response {
    let status = if error.is_overload() {
        StatusCode::TOO_MANY_REQUESTS
    } else {
        StatusCode::SERVICE_UNAVAILABLE
    };
    (status, [(RETRY_AFTER, "1")], format!("{error}\n")).into_response()
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    tracing_subscriber::fmt().init();
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("pool.toml");
    std::fs::write(&file, SETTINGS)?;

    let pools = Pools::watch(&file).await?;
    let limit = PoolLayer::new(pools.get("reports")?).or_else(refusal);
    let app = Router::new().route("/", get(report)).layer(limit);

    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    println!("Try: seq 8 | xargs -P8 -I@ curl -s http://{address}/");
    println!("Then raise `workers` in {}, and try again.", file.display());
    axum::serve(listener, app)
        .with_graceful_shutdown(async { _ = tokio::signal::ctrl_c().await })
        .await?;
    Ok(())
}
