//! An HTTP server on loopback that stands in for a downstream or a callback's receiver.

use std::sync::Arc;

use axum::response::IntoResponse;
use bytes::Bytes;
use hyper::HeaderMap;
use tokio::runtime::{Builder, Runtime};

/// Answers every request with a function, which may block. Dropping it ends the server.
pub struct Mock {
    pub url: String,
    runtime: Option<Runtime>,
}

impl Mock {
    pub fn start<R: IntoResponse + Send + 'static>(
        answer: impl Fn(HeaderMap, Bytes) -> R + Send + Sync + 'static,
    ) -> Self {
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let (url, answer) =
            (format!("http://{}/", listener.local_addr().unwrap()), Arc::new(answer));
        let handle = move |headers, body| async move {
            tokio::task::spawn_blocking(move || answer(headers, body)).await.unwrap()
        };
        runtime.spawn(axum::serve(listener, axum::Router::new().fallback(handle)).into_future());
        Self { url, runtime: Some(runtime) }
    }
}

impl Drop for Mock {
    fn drop(&mut self) {
        self.runtime.take().unwrap().shutdown_background();
    }
}
