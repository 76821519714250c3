//! POSTs to one address, on kept-alive connections, with no redirects followed.

use std::error::Error;
use std::io;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context as _, ensure};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::header::{HOST, HeaderMap, HeaderValue, RETRY_AFTER, USER_AGENT};
use hyper::{Method, StatusCode, Uri};
use hyper_rustls::{ConfigBuilderExt, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};

use super::{Captured, Outcome};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// Many servers close a connection after 5 idle seconds, and a request sent just then is lost.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);

pub struct Endpoint {
    client: Client<HttpsConnector<HttpConnector>, Full<Bytes>>,
    uri: Uri,
    /// What every request carries.
    pub headers: HeaderMap,
}

pub struct Response {
    pub status: StatusCode,
    pub retry_after: Option<Duration>,
    pub body: Captured,
}

impl Endpoint {
    pub fn new(url: &str, ca_file: Option<&Path>) -> anyhow::Result<Self> {
        let uri: Uri = url.parse().context("the url is not valid")?;
        let mut headers = HeaderMap::new();
        headers.insert(HOST, uri.authority().context("the url has no host")?.as_str().parse()?);
        let agent = concat!("hotpool/", env!("CARGO_PKG_VERSION"));
        headers.insert(USER_AGENT, HeaderValue::from_static(agent));

        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        let connector = HttpsConnectorBuilder::new()
            .with_tls_config(tls(&uri, ca_file)?)
            .https_or_http()
            .enable_http1()
            .wrap_connector(tcp);
        let client = Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIMEOUT)
            .build(connector);
        Ok(Self { client, uri, headers })
    }

    /// Sends one request, and reads the reply's body up to `max_body` bytes.
    pub async fn post(
        &self,
        headers: HeaderMap,
        body: Bytes,
        max_body: usize,
    ) -> Result<Response, Outcome> {
        let mut request = hyper::Request::new(Full::new(body));
        *request.method_mut() = Method::POST;
        *request.uri_mut() = self.uri.clone();
        *request.headers_mut() = headers;
        let response = self.client.request(request).await.map_err(|error| {
            let starved = causes(&error).find_map(|cause| cause.downcast_ref::<io::Error>());
            match error.is_connect() {
                true => starved.and_then(Outcome::starved_by).unwrap_or_else(|| {
                    Outcome::Unreachable(self.explain("cannot connect to", &error))
                }),
                false => Outcome::Unavailable(self.explain("no reply from", &error)),
            }
        })?;

        let (head, mut incoming) = response.into_parts();
        let mut body = Captured::default();
        while !body.cut
            && let Some(frame) = incoming.frame().await
        {
            let frame = frame
                .map_err(|error| Outcome::Unavailable(self.explain("broken reply from", &error)))?;
            body.bytes.extend_from_slice(frame.data_ref().map_or(&[], |data| data));
            body.keep_first(max_body);
        }
        let retry_after = head.headers.get(RETRY_AFTER).and_then(|value| value.to_str().ok());
        let retry_after = retry_after.and_then(|text| parse_retry_after(text, SystemTime::now()));
        Ok(Response { status: head.status, retry_after, body })
    }

    /// Names the host only: the rest of a url may be secret.
    fn explain(&self, what: &str, error: &(dyn Error + 'static)) -> String {
        let host = self.uri.authority().map_or("", |authority| authority.as_str());
        format!("{what} {host}: {}", causes(error).last().unwrap_or(error))
    }
}

impl Response {
    /// The pause that a 429 or 503 asks for.
    pub fn hold(&self) -> Option<Duration> {
        self.retry_after.filter(|_| matches!(self.status.as_u16(), 429 | 503))
    }

    pub fn describe(&self) -> String {
        let reason = self.status.canonical_reason().unwrap_or_default();
        format!("HTTP {} {reason}", self.status.as_u16()).trim_end().to_owned()
    }
}

fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}

/// Trusts the certificates in `ca_file` if there is one, and otherwise the system's.
pub fn tls(uri: &Uri, ca_file: Option<&Path>) -> anyhow::Result<ClientConfig> {
    #[expect(deprecated, reason = "ring lacks only post-quantum key exchange")]
    let provider = rustls::crypto::ring::default_provider().into();
    let builder =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    let mut roots = RootCertStore::empty();
    if let Some(path) = ca_file {
        let cannot = || format!("cannot read certificates from {}", path.display());
        for certificate in CertificateDer::pem_file_iter(path).with_context(cannot)? {
            roots.add(certificate.with_context(cannot)?).with_context(cannot)?;
        }
        ensure!(!roots.is_empty(), "{} holds no PEM certificate", path.display());
    } else if uri.scheme_str() == Some("https") {
        let hint = "the system has no trusted certificates; install ca-certificates or set ca_file";
        return Ok(builder.with_native_roots().context(hint)?.with_no_client_auth());
    }
    Ok(builder.with_root_certificates(roots).with_no_client_auth())
}

/// Reads seconds or a date.
fn parse_retry_after(text: &str, now: SystemTime) -> Option<Duration> {
    if text.starts_with(|first: char| first.is_ascii_digit()) {
        let seconds: f64 = text.parse().ok()?;
        return Some(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX));
    }
    Some(httpdate::parse_http_date(text).ok()?.duration_since(now).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        let now = httpdate::parse_http_date("Sun, 06 Nov 1994 08:49:37 GMT").unwrap();
        let seconds = |text| parse_retry_after(text, now).map(|pause| pause.as_secs_f64());
        assert_eq!(seconds("120"), Some(120.0));
        assert_eq!(seconds("0.5"), Some(0.5));
        assert_eq!(seconds("Sun, 06 Nov 1994 08:50:07 GMT"), Some(30.0));
        assert_eq!(seconds("Sun, 06 Nov 1994 08:00:00 GMT"), Some(0.0));
        assert_eq!(parse_retry_after(&"9".repeat(400), now), Some(Duration::MAX));
        for nonsense in ["", "-1", "soon", "NaN", "5 minutes"] {
            assert_eq!(seconds(nonsense), None, "{nonsense}");
        }
    }
}
