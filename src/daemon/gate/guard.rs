//! Who may use a gate that adds `headers`, which it lends to whoever gets in.

use std::net::IpAddr;
use std::sync::Arc;

use httparse::Header;
use hyper::HeaderMap;
use hyper::header::{HeaderName, HeaderValue};
use hyper::http::uri::Authority;

use super::error::{Cause, GateError};
use crate::config::Right;
use crate::daemon::access::{Access, bearer, check_origin};
use crate::daemon::api::Client;
use crate::daemon::wire::{Code, Problem};

/// Who can reach a listener.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Exposure {
    /// Those whom its file's permissions let in.
    Unix,
    /// This machine's programs, and the pages in its browsers.
    Loopback,
    Network,
}

pub struct Guard {
    pub exposure: Exposure,
    pub access: Arc<Access>,
}

impl Guard {
    /// Whether `Authorization` is meant for the gate, and so must not reach the upstream.
    pub fn takes_token(&self) -> bool {
        self.exposure == Exposure::Network
    }

    /// It notes with `client` whose token it has, so that a reload which revokes that cuts it off.
    pub fn check(
        &self,
        pool: &str,
        fields: &[Header<'_>],
        client: &Client,
    ) -> Result<(), GateError> {
        let value = |name: &str| {
            fields.iter().find(|field| field.name.eq_ignore_ascii_case(name)).map(|it| it.value)
        };
        // A page can also send a GET with no `Origin`, as for an image.
        let is_foreign = matches!(value("sec-fetch-site"), Some(b"cross-site" | b"same-site"));
        if is_foreign || (value("origin").is_some() && check_origin(&to_map(fields)).is_err()) {
            return Err(GateError::new(
                Cause::Forbidden,
                "other sites' pages may not use this gate",
            ));
        }
        match self.exposure {
            // A site can point its own name at 127.0.0.1, which makes its pages same-origin.
            Exposure::Loopback if !value("host").is_none_or(is_local) => Err(GateError::new(
                Cause::Forbidden,
                "this gate adds headers, so call it by its IP address or as localhost",
            )),
            Exposure::Network => self.check_token(pool, fields, client).map_err(|problem| {
                let is_unknown = problem.code == Code::Unauthorized;
                let cause = if is_unknown { Cause::Unauthorized } else { Cause::Forbidden };
                GateError::new(cause, problem.detail)
            }),
            Exposure::Loopback | Exposure::Unix => Ok(()),
        }
    }

    fn check_token(
        &self,
        pool: &str,
        fields: &[Header<'_>],
        client: &Client,
    ) -> Result<(), Problem> {
        let caller = self.access.identify(bearer(&to_map(fields))?)?;
        caller.require(&[Right::Submit])?;
        caller.require_pool(pool)?;
        client.set_caller(Some(caller));
        Ok(())
    }
}

/// The fields that the API's checks read.
fn to_map(fields: &[Header<'_>]) -> HeaderMap {
    let read = |field: &Header<'_>| {
        let names = ["authorization", "host", "origin", "sec-fetch-site"];
        let name = names.into_iter().find(|name| field.name.eq_ignore_ascii_case(name))?;
        Some((HeaderName::from_static(name), HeaderValue::from_bytes(field.value).ok()?))
    };
    fields.iter().filter_map(read).collect()
}

/// Whether no other site can own this `Host`.
fn is_local(host: &[u8]) -> bool {
    Authority::try_from(host).is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        let last_label = name.rsplit('.').next().unwrap_or_default();
        name.parse::<IpAddr>().is_ok() || last_label.eq_ignore_ascii_case("localhost")
    })
}
