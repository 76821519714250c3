//! The server behind a gate: its address, the fields that it is sent, and the connections to it.

use std::sync::Arc;
use std::task::Context;
use std::time::Duration;

use anyhow::Context as _;
use hyper::Uri;
use parking_lot::Mutex;

use super::http1::{Input, Output};
use super::suspects::Suspects;
use crate::config::UrlSettings;
use crate::daemon::handler::Health;
use crate::daemon::handler::http::{BoxError, Connections, Protocol, Stream};

pub struct Upstream {
    pub connections: Connections<Link>,
    pub health: Option<Arc<Health>>,
    pub max_hold: Duration,
    pub suspects: Mutex<Suspects>,
    /// The path that every request is below, with no slash at its end.
    pub base: String,
    /// The scheme, and the host and port by which the upstream is called.
    pub origin: String,
    /// The port that goes without saying, with its colon.
    default_port: &'static str,
    /// The lines of `Host` and of the gate's `headers`.
    pub own_fields: Vec<u8>,
    /// The names of the gate's `headers`, which replace a client's.
    pub lent: Vec<String>,
}

impl Upstream {
    pub fn new(pool: &str, settings: &UrlSettings) -> anyhow::Result<Self> {
        let uri: Uri = settings.url.parse().context("the upstream is not valid")?;
        let connections = Connections::new(&uri, settings.ca_file.as_deref())?;
        let (scheme, default_port) =
            if connections.is_tls() { ("https", ":443") } else { ("http", ":80") };
        let host = settings.headers.get("host").map_or(connections.host(), |host| host.expose());
        let mut own_fields = format!("Host: {host}\r\n");
        for (name, value) in settings.headers.iter().filter(|(name, _)| *name != "host") {
            own_fields += &format!("{name}: {}\r\n", value.expose());
        }
        Ok(Self {
            health: Health::of(pool, settings)?,
            max_hold: settings.max_hold,
            suspects: Mutex::default(),
            base: uri.path().trim_end_matches('/').into(),
            origin: format!("{scheme}://{}", host.strip_suffix(default_port).unwrap_or(host)),
            default_port,
            own_fields: own_fields.into(),
            lent: settings.headers.keys().cloned().collect(),
            connections,
        })
    }

    /// Writes an address from a reply so that it means the same to the gate's client: one below the
    /// upstream's path leads back through the gate, and any other leads where it did.
    pub fn write_location(&self, address: &[u8], is_from_root: bool, output: &mut Output) {
        let is_path = address.starts_with(b"/") && !address.starts_with(b"//");
        let path = if is_path { Some(address) } else { self.path_of(address) };
        match path.and_then(|path| path.strip_prefix(self.base.as_bytes())) {
            // A browser would take what follows two slashes for a host.
            Some(rest @ [b'/', b'/' | b'\\' | b'\t', ..]) => output.put(&[b"/.", rest]),
            Some(rest @ [b'/', ..]) => output.put(&[rest]),
            // The gate's `/` is the upstream's path with a slash after it. An upstream that sends
            // a client from there to the bare path tells the two apart, and `/` would be a loop.
            Some(rest @ ([] | [b'?' | b'#', ..])) if self.base.is_empty() || !is_from_root => {
                output.put(&[b"/", rest]);
            }
            _ if is_path => output.put(&[self.origin.as_bytes(), address]),
            _ => output.put(&[address]),
        }
    }

    /// Writes a cookie so that it comes back with the same requests as it would without the gate.
    pub fn write_cookie(&self, cookie: &[u8], output: &mut Output) {
        let mut parts = cookie.split(|byte| *byte == b';');
        output.put(&[parts.next().unwrap_or_default()]);
        for attribute in parts {
            match self.cookie_path(attribute.trim_ascii()).filter(|_| !self.base.is_empty()) {
                Some(path) => output.put(&[b"; Path=", path]),
                None => output.put(&[b";", attribute]),
            }
        }
    }

    /// The gate's name for a `Path` attribute's value, if any request through it can match that.
    fn cookie_path<'a>(&self, attribute: &'a [u8]) -> Option<&'a [u8]> {
        let (name, path) = attribute.split_at_checked("path=".len())?;
        let base = self.base.as_bytes();
        let above = base.strip_prefix(path.strip_suffix(b"/").unwrap_or(path));
        match (path.strip_prefix(base), above) {
            _ if !name.eq_ignore_ascii_case(b"path=") || path.is_empty() => None,
            (Some(rest @ [b'/', ..]), _) => Some(rest),
            (_, Some([] | [b'/', ..])) => Some(b"/"),
            _ => None,
        }
    }

    /// What follows the upstream's origin, in an address that starts with that.
    fn path_of<'a>(&self, address: &'a [u8]) -> Option<&'a [u8]> {
        let scheme = if address.starts_with(b"//") { self.origin.find('/')? } else { 0 };
        let own = &self.origin.as_bytes()[scheme..];
        let (origin, rest) = address.split_at_checked(own.len())?;
        let rest = rest.strip_prefix(self.default_port.as_bytes()).unwrap_or(rest);
        origin.eq_ignore_ascii_case(own).then_some(rest)
    }
}

/// A connection to the upstream, with what has been read from it.
pub struct Link {
    pub stream: Stream,
    pub input: Input,
}

impl Protocol for Link {
    async fn start(stream: Stream) -> Result<Self, BoxError> {
        Ok(Self { stream, input: Input::default() })
    }

    /// Bytes that nobody asked for would be taken for the next request's reply.
    fn is_ready(&mut self, cx: &mut Context<'_>) -> bool {
        self.input.unread().is_empty() && self.input.poll_fill(&mut self.stream, cx).is_pending()
    }
}
