//! Keeps other sites' pages out.

use hyper::HeaderMap;
use hyper::header::{HOST, ORIGIN};

use crate::daemon::wire::{Code, Problem};

/// Refuses what a browser sends on behalf of another site. The token stops that on TCP; this
/// stops it behind a proxy that adds the token or uses the Unix socket.
pub fn check_origin(headers: &HeaderMap) -> Result<(), Problem> {
    let Some(origin) = headers.get(ORIGIN) else { return Ok(()) };
    let own = match headers.get("sec-fetch-site") {
        Some(site) => site == "same-origin",
        // Browsers send that header only to HTTPS and loopback addresses.
        None => {
            let authority = origin.to_str().ok().and_then(|origin| origin.split_once("://"));
            authority.zip(headers.get(HOST)).is_some_and(|((_, origin), host)| host == origin)
        }
    };
    own.then_some(())
        .ok_or_else(|| Problem::new(Code::Forbidden, "other sites' pages may not use this API"))
}
