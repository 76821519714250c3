//! The `url` handler.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use http::{HeaderName, HeaderValue, Uri};

use super::change::{Change, compare};
use super::de::{TextOr, keys};
use super::error::Fault;
use super::machine::Machine;
use super::secret::{Secret, SecretTable};
use super::values::TimeLimit;

keys! {
    pub(super) struct UrlKeys {
        /// An address that gets each payload in a POST.
        pub url: Option<String>,
        /// For url and a gate: an address that is checked with GET in an outage, in place of tasks.
        health: Option<String>,
        /// For url: headers for every request.
        headers: Option<BTreeMap<String, TextOr<SecretTable>>>,
        /// For url: PEM certificates to trust.
        ca_file: Option<String>,
        /// For url and a gate: the longest hold that a Retry-After can ask for. Default "5m".
        max_hold: Option<TimeLimit>,
    }
}

/// The `url` handler.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct UrlSettings {
    /// An `http` or `https` address with no user name. Its query may be secret.
    pub url: String,
    /// The same kind of address, which answers a GET with 2xx while the downstream is up.
    pub health: Option<String>,
    /// Headers for every request. Names are in lower case; names and values are valid in HTTP.
    pub headers: BTreeMap<String, Secret>,
    /// PEM certificates to trust.
    pub ca_file: Option<PathBuf>,
    /// The longest hold that a `Retry-After` can ask for.
    pub max_hold: Duration,
}

pub(super) fn check(keys: &UrlKeys, url: &str, machine: &Machine) -> Result<UrlSettings, Fault> {
    let (health, max_hold) = outage_keys(keys)?;
    Ok(UrlSettings {
        ca_file: ca_file(url, keys.ca_file.as_deref(), machine)?,
        url: address("url", url)?,
        headers: machine.within("headers", || headers(keys.headers.as_ref(), machine))?,
        health,
        max_hold,
    })
}

/// `health` and `max_hold`, which a gate obeys too.
pub(super) fn outage_keys(keys: &UrlKeys) -> Result<(Option<String>, Duration), Fault> {
    let health = keys.health.as_ref().map(|health| address("health", health)).transpose()?;
    Ok((health, keys.max_hold.as_ref().map_or(Duration::from_secs(300), |span| span.0)))
}

pub(super) fn diff(old: &UrlSettings, new: &UrlSettings) -> Vec<Change> {
    compare!(old, new, UrlSettings {
        shown: max_hold;
        hidden: url, health, headers, ca_file;
    })
}

pub(super) fn headers(
    written: Option<&BTreeMap<String, TextOr<SecretTable>>>,
    machine: &Machine,
) -> Result<BTreeMap<String, Secret>, Fault> {
    let mut headers = BTreeMap::new();
    for (name, value) in written.into_iter().flatten() {
        let (lower, value) = (name.to_ascii_lowercase(), machine.text(name, value)?);
        let cause = if HeaderName::try_from(name).is_err() {
            "is not a header's name"
        } else if ["connection", "content-length", "transfer-encoding"].contains(&lower.as_str()) {
            "is set by hotpool"
        } else if HeaderValue::from_str(value.expose()).is_err() {
            "holds a line break or a control character, which no header can"
        } else if headers.insert(lower, value).is_some() {
            "is given twice"
        } else {
            continue;
        };
        return Err(Fault::new(name, cause));
    }
    Ok(headers)
}

/// Checks an address without quoting it, since its query may hold a secret.
pub(super) fn address(key: &str, written: &str) -> Result<String, Fault> {
    let has_host_and_port = |uri: &Uri, authority: &str| match uri.host() {
        Some("") | None => false,
        Some(host) => host == authority || uri.port_u16().is_some_and(|port| port > 0),
    };
    let uri = written.parse::<Uri>().ok().filter(|_| written.is_ascii());
    let cause = match uri.as_ref().and_then(|uri| Some((uri, uri.authority()?.as_str()))) {
        _ if !written.starts_with("http://") && !written.starts_with("https://") => {
            "must start with http:// or https://"
        }
        _ if written.contains("{payload") => "holds {payload}, but the payload is sent as the body",
        None => "holds a space or another character that must be percent-encoded, or has no host",
        Some((_, authority)) if authority.contains('@') => {
            "holds a user name: send an Authorization header from a file or the environment"
        }
        Some((uri, authority)) if !has_host_and_port(uri, authority) => {
            "has no valid host and port"
        }
        Some(_) => return Ok(written.into()),
    };
    Err(Fault::new(key, cause))
}

pub(super) fn ca_file(
    url: &str,
    written: Option<&str>,
    machine: &Machine,
) -> Result<Option<PathBuf>, Fault> {
    if written.is_some() && url.starts_with("http://") {
        return Err(Fault::new("ca_file", "is for https, and the url is plain http"));
    }
    machine.file("ca_file", written)
}
