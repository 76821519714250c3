//! A blocking client of the API, with a connection for each request.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::LazyLock;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{HeaderMap, Request};
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tokio::runtime::Runtime;

use super::{PATIENCE, wait_for};

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

/// Where a daemon listens. Clone it to use it on another thread, or across a restart.
#[derive(Debug, Clone)]
pub enum Client {
    Unix(PathBuf),
    Tcp { address: SocketAddr, token: Option<String> },
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Reply {
    #[track_caller]
    pub fn expect(self, status: u16) -> Self {
        assert_eq!(self.status, status, "{}", self.text());
        self
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }

    /// A body of one JSON value a line.
    pub fn lines(&self) -> Vec<Value> {
        self.text().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    request: Request<Full<Bytes>>,
) -> anyhow::Result<Reply> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    let (head, body) = sender.send_request(request).await?.into_parts();
    let body = body.collect().await?.to_bytes();
    Ok(Reply { status: head.status.as_u16(), headers: head.headers, body })
}

impl Client {
    /// One request, which fails if the daemon is away or hangs up.
    pub fn try_request(
        &self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: impl AsRef<[u8]>,
    ) -> anyhow::Result<Reply> {
        let mut request = Request::builder().method(method).uri(path).header("host", "localhost");
        for (name, value) in headers {
            request = request.header(*name, *value);
        }
        if let Self::Tcp { token: Some(token), .. } = self {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let request = request.body(Full::new(Bytes::copy_from_slice(body.as_ref())))?;
        let reply = async {
            match self {
                Self::Unix(path) => exchange(UnixStream::connect(path).await?, request).await,
                Self::Tcp { address, .. } => {
                    exchange(TcpStream::connect(address).await?, request).await
                }
            }
        };
        RUNTIME.block_on(async { tokio::time::timeout(2 * PATIENCE, reply).await? })
    }

    #[track_caller]
    pub fn request(
        &self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: impl AsRef<[u8]>,
    ) -> Reply {
        self.try_request(method, path, headers, body).unwrap()
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Reply {
        self.request("GET", path, &[], "")
    }

    #[track_caller]
    pub fn post(&self, path: &str, body: impl AsRef<[u8]>) -> Reply {
        self.request("POST", path, &[], body)
    }

    #[track_caller]
    pub fn delete(&self, path: &str) -> Reply {
        self.request("DELETE", path, &[], "")
    }

    /// Submits a task that must be accepted, and gives its id.
    #[track_caller]
    pub fn submit(&self, pool: &str, payload: impl AsRef<[u8]>) -> String {
        self.submit_with(pool, "", payload)
    }

    /// The same, with a query such as `class=urgent&delay=1s`.
    #[track_caller]
    pub fn submit_with(&self, pool: &str, query: &str, payload: impl AsRef<[u8]>) -> String {
        let reply = self.post(&format!("/v1/pools/{pool}/tasks?{query}"), payload);
        assert!(matches!(reply.status, 200 | 202), "{reply:?}");
        reply.json()["id"].as_str().unwrap().into()
    }

    #[track_caller]
    pub fn task(&self, id: &str) -> Value {
        self.get(&format!("/v1/tasks/{id}")).expect(200).json()
    }

    /// The task, once it has ended.
    #[track_caller]
    pub fn wait(&self, id: &str) -> Value {
        let path = format!("/v1/tasks/{id}?wait={}s", PATIENCE.as_secs());
        let task = self.get(&path).expect(200).json();
        assert!(task["ended_at"].is_string(), "gave up waiting for {task}");
        task
    }

    #[track_caller]
    pub fn output(&self, id: &str) -> String {
        self.get(&format!("/v1/tasks/{id}/output")).expect(200).text()
    }

    #[track_caller]
    pub fn pool(&self, name: &str) -> Value {
        self.get(&format!("/v1/pools/{name}")).expect(200).json()
    }

    /// The pool, once `condition` holds for it.
    #[track_caller]
    pub fn wait_pool(&self, name: &str, condition: impl Fn(&Value) -> bool) -> Value {
        wait_for(&format!("a condition on pool {name}"), || {
            let reply = self.get(&format!("/v1/pools/{name}"));
            Some(reply.json()).filter(|pool| reply.status == 200 && condition(pool))
        })
    }

    #[track_caller]
    pub fn status(&self) -> Value {
        self.get("/v1/status").expect(200).json()
    }
}
