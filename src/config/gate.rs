//! `[pools.NAME.gate]`: a listener that passes HTTP requests to one upstream.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use http::{HeaderName, Uri};

use super::change::{Change, Show, compare};
use super::de::{TextOr, keys};
use super::error::Fault;
use super::machine::Machine;
use super::secret::SecretTable;
use super::url::{self, UrlKeys, UrlSettings};
use super::values::Address;

/// Fields that concern one connection, beside those that no `headers` may name.
const HOP_BY_HOP: [&str; 4] = ["keep-alive", "proxy-connection", "te", "upgrade"];

keys! {
    #[serde(rename = "Gate")]
    pub(super) struct GateTable {
        /// An IP address and a port, or the path of a Unix socket.
        listen: String,
        /// The address that requests go to. Their paths are put below its own.
        upstream: String,
        /// A request header that gives the key, for the limits on keys.
        key_header: Option<String>,
        /// A request header that gives the class.
        class_header: Option<String>,
        /// Headers for every request. Beyond loopback and Unix sockets, clients then need a token.
        headers: Option<BTreeMap<String, TextOr<SecretTable>>>,
        /// PEM certificates to trust.
        ca_file: Option<String>,
    }
}

/// A pool's gate.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct GateSettings {
    pub listen: Listen,
    /// Its `url` has no query. `health` and `max_hold` are the pool's.
    pub upstream: UrlSettings,
    /// Header names, in lower case.
    pub key_header: Option<String>,
    pub class_header: Option<String>,
}

/// Where a gate listens.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Listen {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

impl Listen {
    /// Whether the system chooses the port.
    pub fn is_any_port(&self) -> bool {
        matches!(self, Self::Tcp(address) if address.port() == 0)
    }

    /// Whether a URL leads here, as far as can be told without looking up a name.
    fn is_reached_by(&self, url: &str) -> bool {
        let (Self::Tcp(own), Ok(url)) = (self, url.parse::<Uri>()) else { return false };
        let usual_port = if url.scheme_str() == Some("https") { 443 } else { 80 };
        let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
        let is_local = host.eq_ignore_ascii_case("localhost");
        let ip = if is_local { Ok(Ipv4Addr::LOCALHOST.into()) } else { host.parse::<IpAddr>() };
        let takes_loopback =
            |ip: IpAddr| own.ip().is_unspecified() && ip.is_ipv4() == own.is_ipv4();
        url.port_u16().unwrap_or(usual_port) == own.port()
            && ip.is_ok_and(|ip| ip == own.ip() || ip.is_loopback() && takes_loopback(ip))
    }
}

impl fmt::Display for Listen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(f),
            Self::Unix(path) => path.display().fmt(f),
        }
    }
}

impl Show for Listen {
    fn show(&self) -> String {
        self.to_string()
    }
}

pub(super) fn check(
    table: &GateTable,
    pool: &UrlKeys,
    machine: &Machine,
) -> Result<GateSettings, Fault> {
    let (health, max_hold) = url::outage_keys(pool)?;
    machine.within("gate", || {
        let address = url::address("upstream", &table.upstream)?;
        if address.contains(['?', '#']) {
            return Err(Fault::new(
                "upstream",
                "holds a ? or #, but each request has its own query",
            ));
        }
        let listen = listen(&table.listen, machine)?;
        if listen.is_reached_by(&address) {
            return Err(Fault::new(
                "upstream",
                "is the gate's own address, so requests would loop",
            ));
        }
        let headers = machine.within("headers", || {
            let mut names = table.headers.iter().flatten().map(|(name, _)| name);
            match names.find(|name| HOP_BY_HOP.contains(&name.to_ascii_lowercase().as_str())) {
                Some(name) => Err(Fault::new(name, "is set by hotpool")),
                None => url::headers(table.headers.as_ref(), machine),
            }
        })?;
        let ca_file = url::ca_file(&address, table.ca_file.as_deref(), machine)?;
        Ok(GateSettings {
            listen,
            upstream: UrlSettings { url: address, health, headers, ca_file, max_hold },
            key_header: header_name("key_header", table.key_header.as_deref())?,
            class_header: header_name("class_header", table.class_header.as_deref())?,
        })
    })
}

fn listen(written: &str, machine: &Machine) -> Result<Listen, Fault> {
    let is_path = !written.contains(':') && (written.contains('/') || written.ends_with(".sock"));
    if is_path {
        return machine.path("listen", written).map(Listen::Unix);
    }
    Address::try_from(toml::Value::from(written)).map(|it| Listen::Tcp(it.0)).map_err(|expected| {
        let cause =
            format!(r#"is {written:.60?}, expected {expected}, or a path such as "./api.sock""#);
        Fault::new("listen", cause)
    })
}

fn header_name(key: &str, written: Option<&str>) -> Result<Option<String>, Fault> {
    let Some(written) = written else { return Ok(None) };
    let name =
        HeaderName::try_from(written).map_err(|_| Fault::new(key, "is not a header's name"))?;
    if ["authorization", "cookie", "proxy-authorization"].contains(&name.as_str()) {
        return Err(Fault::new(key, "names a header that holds secrets, which status would show"));
    }
    Ok(Some(name.as_str().into()))
}

/// Refuses a gate whose address something else in the file has.
pub(super) fn check_addresses<'a>(
    gates: impl Iterator<Item = (&'a String, &'a GateSettings)>,
    api: Option<SocketAddr>,
) -> Result<(), Fault> {
    let api = api.map(Listen::Tcp);
    let mut taken = Vec::from_iter(api.iter().map(|listen| (listen, "service.listen".to_owned())));
    for (name, gate) in gates.filter(|(_, gate)| !gate.listen.is_any_port()) {
        if let Some((_, owner)) = taken.iter().find(|(listen, _)| **listen == gate.listen) {
            let fault = Fault::new("listen", format!("is the same as {owner}"));
            return Err(fault.under("gate").under(name).under("pools"));
        }
        taken.push((&gate.listen, format!("pools.{name}.gate.listen")));
    }
    Ok(())
}

pub(super) fn diff(old: Option<&GateSettings>, new: Option<&GateSettings>) -> Vec<Change> {
    let [from, to] = [old, new].map(|gate| gate.map(|gate| gate.listen.clone()));
    let mut changes = Vec::from_iter((from != to).then(|| Change::shown("gate", &from, &to)));
    if let Some((old, new)) = old.zip(new) {
        changes.extend(compare!(old, new, GateSettings {
            hidden: upstream, key_header, class_header;
            apart: listen;
        }));
    }
    changes
}
