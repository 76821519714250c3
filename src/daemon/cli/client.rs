//! The HTTP client, with a connection for each request.

use std::cell::Cell;
use std::fmt::Display;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bytes::{Bytes, BytesMut};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HOST};
use hyper::{Method, Request, StatusCode, Uri};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioIo;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::net::{TcpStream, UnixStream};
use tower_service::Service;

use super::exit::{Exit, may_pass};
use super::locate::owner_of;
use super::options::GlobalOptions;
use super::term;
use super::token::Token;
use crate::daemon::handler::http::tls;
use crate::daemon::live::Parent;
use crate::daemon::service::socket::SocketPath;
use crate::daemon::task::Timestamp;
use crate::daemon::wire::{Problem, Room, RoomQuery, Status};

/// The longest wait for an answer that the daemon gives at once.
const PATIENCE: Duration = Duration::from_secs(30);
/// How long a daemon that was started a moment ago gets to show itself, as after `hotpool serve &`.
const START_GRACE: Duration = Duration::from_secs(2);
/// How long a command in progress waits for the daemon to come back.
const RECONNECT_FOR: Duration = Duration::from_secs(120);

/// The longest refusal that is read.
const MAX_PROBLEM: usize = 1 << 20;

type Sender = SendRequest<Full<Bytes>>;

pub enum Client {
    Unix(PathBuf),
    Tcp {
        url: Uri,
        tls: Option<Box<HttpsConnector<HttpConnector>>>,
        token: Token,
        reached: Cell<bool>,
    },
}

/// A name or an id as one segment of a path.
pub fn segment(name: &str) -> impl Display {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
    utf8_percent_encode(name, RESERVED)
}

pub fn query(options: &impl Serialize) -> String {
    serde_urlencoded::to_string(options).expect("a query is a flat struct")
}

fn lost(error: impl Display) -> anyhow::Error {
    Exit::Unreachable.for_now(format!("lost the connection to the daemon: {error}"))
}

async fn connect_unix(path: &Path) -> std::io::Result<UnixStream> {
    let short = SocketPath::new(path)?;
    UnixStream::connect(&short.path).await
}

async fn first_listening(sockets: &[PathBuf]) -> Result<Option<&PathBuf>> {
    for socket in sockets {
        match connect_unix(socket).await {
            Ok(_) => return Ok(Some(socket)),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                return Err(Exit::Denied.because(format!(
                    "no permission to use {}: be the daemon's user, or in the socket's group",
                    socket.display()
                )));
            }
            Err(_) => {}
        }
    }
    Ok(None)
}

/// What a status means that is not the daemon's own, but a proxy's or another server's.
fn foreign(place: &str, status: StatusCode) -> anyhow::Error {
    let message = format!("{place} answered {status}, and the answer is not hotpool's");
    match status.as_u16() {
        401 | 403 | 407 | 511 => Exit::Denied.because(message),
        429 => Exit::TryLater.for_now(message),
        408 | 502..=504 | 520..=524 => Exit::Unreachable.for_now(message),
        ..400 | 404 | 405 | 410 | 421 => Exit::Unreachable.because(message + "; check the address"),
        400..500 => Exit::Refused.because(message),
        _ => Exit::Other.because(message),
    }
}

/// Makes a submit safe to send again after its answer was lost.
pub fn new_idempotency_key() -> String {
    let mut bytes = [0; 16];
    let filled = ring::rand::SecureRandom::fill(&ring::rand::SystemRandom::new(), &mut bytes);
    filled.expect("the system has random numbers");
    // By this form, the daemon stores the keys of one moment together.
    let seconds = (Timestamp::now().millis() / 1000) as u32;
    format!("hotpool~{seconds:08x}~{:032x}", u128::from_le_bytes(bytes))
}

fn no_daemon(options: &GlobalOptions) -> anyhow::Error {
    let tried = Vec::from_iter(options.sockets().iter().map(|it| it.display().to_string()));
    Exit::Unreachable.because(format!(
        "no daemon is listening on {}; start one with `hotpool serve`, or name it with \
         --config, --socket or --url",
        tried.join(" or ")
    ))
}

impl Client {
    pub async fn find(options: &GlobalOptions) -> Result<Self> {
        Self::find_within(START_GRACE, options).await?.ok_or_else(|| no_daemon(options))
    }

    /// Looks for this long, and then for as long as a daemon is seen to be starting.
    async fn find_within(grace: Duration, options: &GlobalOptions) -> Result<Option<Self>> {
        if let Some(url) = &options.url {
            return Self::tcp(url, options).map(Some);
        }
        let sockets = options.sockets();
        let (began, mut has_said) = (Instant::now(), false);
        loop {
            if let Some(socket) = first_listening(&sockets).await? {
                return Ok(Some(Self::Unix(socket.clone())));
            }
            let (starting, waited) = (sockets.iter().find_map(|it| owner_of(it)), began.elapsed());
            match starting {
                None if waited >= grace => return Ok(None),
                Some(pid) if waited >= PATIENCE => {
                    return Err(Exit::Unreachable.because(format!(
                        "the daemon, process {pid}, is not listening after {PATIENCE:?}; see its log"
                    )));
                }
                Some(pid) if waited >= START_GRACE && !has_said && !options.json => {
                    has_said = true;
                    term::warn(&format!("waiting for the daemon, process {pid}, to start"));
                }
                _ => {}
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    /// The daemon and its status, or `None` if none is running and none was named.
    pub async fn find_if_running(options: &GlobalOptions) -> Result<Option<(Self, Status)>> {
        let client = match Self::find_within(Duration::ZERO, options).await? {
            Some(client) => client,
            None if options.socket.is_some() => return Err(no_daemon(options)),
            None => return Ok(None),
        };
        let status = client.status().await?;
        Ok(Some((client, status)))
    }

    fn tcp(url: &str, options: &GlobalOptions) -> Result<Self> {
        let url = if url.contains("://") { url.parse() } else { format!("http://{url}").parse() };
        let usable = |url: &Uri| matches!(url.scheme_str(), Some("http" | "https"));
        let url = url.ok().filter(usable);
        let url = url.ok_or_else(|| Exit::Usage.because("--url must be like http://HOST:PORT"))?;
        let token = Token::find(options)?;
        let tls = (url.scheme_str() == Some("https")).then(|| {
            let trusted = tls(&url, options.ca_file.as_deref())?;
            let mut tcp = HttpConnector::new();
            tcp.enforce_http(false);
            tcp.set_nodelay(true);
            let builder = HttpsConnectorBuilder::new().with_tls_config(trusted);
            anyhow::Ok(Box::new(builder.https_only().enable_http1().wrap_connector(tcp)))
        });
        Ok(Self::Tcp { tls: tls.transpose()?, url, token, reached: false.into() })
    }

    async fn connect(&self) -> Result<Sender> {
        async fn handshake(
            stream: impl hyper::rt::Read + hyper::rt::Write + Unpin + Send + 'static,
        ) -> Result<Sender> {
            let (sender, connection) = http1::handshake(stream).await?;
            tokio::spawn(connection);
            Ok(sender)
        }

        match self {
            Self::Unix(path) => handshake(TokioIo::new(connect_unix(path).await?)).await,
            Self::Tcp { url, tls: Some(tls), .. } => {
                let stream = tls.clone().call(url.clone()).await;
                handshake(stream.map_err(anyhow::Error::from_boxed)?).await
            }
            Self::Tcp { url, .. } => {
                let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
                let stream = TcpStream::connect((host, url.port_u16().unwrap_or(80))).await?;
                stream.set_nodelay(true)?;
                handshake(TokioIo::new(stream)).await
            }
        }
    }

    /// The body of a successful answer. A refusal is a [`Problem`].
    pub async fn send(
        &self,
        method: Method,
        path: &str,
        headers: &[(&str, &str)],
        body: Vec<u8>,
    ) -> Result<Body> {
        let mut request = Request::builder().method(method);
        let place = match self {
            Self::Unix(socket) => {
                request = request.uri(path).header(HOST, "localhost");
                socket.display().to_string()
            }
            Self::Tcp { url, token, .. } => {
                let host = url.authority().and_then(|all| all.as_str().rsplit('@').next());
                request = request.uri(format!("{}{path}", url.path().trim_end_matches('/')));
                request = request.header(HOST, host.unwrap_or_default());
                request = request.header(AUTHORIZATION, token.header()?);
                host.unwrap_or_default().into()
            }
        };
        if let Ok(parent) = std::env::var(Parent::VARIABLE) {
            request = request.header(Parent::HEADER, parent);
        }
        for (name, value) in headers {
            request = request.header(*name, *value);
        }
        let request = request.body(Full::new(body.into()));
        let request = request.map_err(|error| Exit::Usage.because(error.to_string()))?;
        let connected = tokio::time::timeout(PATIENCE, self.connect()).await;
        let mut sender = connected.unwrap_or_else(|late| Err(late.into())).map_err(|error| {
            let mut message = format!("cannot reach a daemon at {place}: {error:#}");
            if message.contains("UnknownIssuer") || message.contains("CaUsedAsEndEntity") {
                message += "; give its certificate, or that of its CA, with --ca-file";
            }
            match self {
                // A wrong address or certificate will not mend, so only a daemon that was there is
                // waited for.
                Self::Tcp { reached, .. } if !reached.get() => Exit::Unreachable.because(message),
                _ => Exit::Unreachable.for_now(message),
            }
        })?;
        if let Self::Tcp { reached, .. } = self {
            reached.set(true);
        }
        let answer = sender.send_request(request).await.map_err(|error| match error.is_parse() {
            true => Exit::Unreachable.because(format!("{place} does not answer in HTTP: {error}")),
            false => lost(error),
        });
        let (head, incoming) = answer?.into_parts();
        // A sign-in page comes with 200.
        let page = head
            .headers
            .get(CONTENT_TYPE)
            .is_some_and(|kind| kind.as_bytes().starts_with(b"text/html"));
        if head.status.is_success() && !page {
            return Ok(Body { incoming, unread: BytesMut::new() });
        }
        let body = Limited::new(incoming, MAX_PROBLEM).collect().await.unwrap_or_default();
        Err(match serde_json::from_slice::<Problem>(&body.to_bytes()) {
            Ok(problem) => problem.into(),
            Err(_) => foreign(&place, head.status),
        })
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        let answer = async { self.send(Method::GET, path, &[], Vec::new()).await?.json().await };
        let late = |_| Err(lost(format!("no answer in {PATIENCE:?}")));
        tokio::time::timeout(PATIENCE, answer).await.unwrap_or_else(late)
    }

    pub async fn post<T: DeserializeOwned>(&self, path: &str, body: Vec<u8>) -> Result<T> {
        self.send(Method::POST, path, &[], body).await?.json().await
    }

    pub async fn room(&self, pool: &str, key: Option<&str>) -> Result<Room> {
        let asked = query(&RoomQuery { key: key.map(String::from) });
        self.get(&format!("/v1/pools/{}/room?{asked}", segment(pool))).await
    }

    pub async fn status(&self) -> Result<Status> {
        self.get("/v1/status").await
    }
}

pub struct Body {
    incoming: Incoming,
    unread: BytesMut,
}

fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    serde_json::from_slice(json).context("cannot read the answer; is the daemon the same version?")
}

impl Body {
    pub async fn bytes(self) -> Result<Bytes> {
        Ok(self.incoming.collect().await.map_err(lost)?.to_bytes())
    }

    pub async fn json<T: DeserializeOwned>(self) -> Result<T> {
        parse(&self.bytes().await?)
    }

    /// What has arrived next, or `None` at the end.
    pub async fn block(&mut self) -> Result<Option<Bytes>> {
        let frame = self.incoming.frame().await.transpose().map_err(lost)?;
        Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
    }

    /// The next lines of a stream, as many as have arrived, or `None` at its end.
    pub async fn lines<T: DeserializeOwned>(&mut self) -> Result<Option<Vec<T>>> {
        while let Some(chunk) = self.block().await? {
            let before = self.unread.len();
            self.unread.extend_from_slice(&chunk);
            if let Some(end) = chunk.iter().rposition(|byte| *byte == b'\n') {
                let whole = self.unread.split_to(before + end + 1);
                return whole
                    .split_inclusive(|byte| *byte == b'\n')
                    .map(|l| parse(l).map(Some))
                    .collect();
            }
        }
        Ok(None)
    }
}

/// Carries a command that is under way through a restart of the daemon.
#[derive(Default)]
pub struct Reconnect(Option<Instant>);

impl Reconnect {
    /// Passes a success on. After an error that may pass, pauses and gives `None`.
    pub async fn ride<T>(&mut self, result: Result<T>) -> Result<Option<T>> {
        let error = match result {
            Ok(value) => {
                self.0 = None;
                return Ok(Some(value));
            }
            Err(error) => error,
        };
        if !may_pass(&error) || self.0.is_some_and(|since| since.elapsed() > RECONNECT_FOR) {
            return Err(error);
        }
        self.0.get_or_insert_with(|| {
            term::warn(&format!("{error:#}; trying again for up to {RECONNECT_FOR:?}"));
            Instant::now()
        });
        tokio::time::sleep(Duration::from_millis(100)).await;
        Ok(None)
    }
}
