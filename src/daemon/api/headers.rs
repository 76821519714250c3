//! The request headers whose specs give them a syntax of their own.

use hyper::HeaderMap;
use hyper::header::{CONTENT_ENCODING, HeaderName, TRANSFER_ENCODING};

use crate::daemon::live::Parent;
use crate::daemon::wire::{Code, Problem};

// A name that is given as text is parsed at each look-up.
pub static TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");
static TRACESTATE: HeaderName = HeaderName::from_static("tracestate");
static IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");
static PARENT: HeaderName = HeaderName::from_static(Parent::HEADER);

fn values<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Result<Vec<&'a str>, Problem> {
    let texts = headers.get_all(name).into_iter().map(|value| str::from_utf8(value.as_bytes()));
    let not_text = |_| Problem::new(Code::BadRequest, format!("the header {name} is not UTF-8"));
    texts.collect::<Result<_, _>>().map_err(not_text)
}

pub fn first(headers: &HeaderMap, name: &HeaderName) -> Result<Option<String>, Problem> {
    Ok(values(headers, name)?.first().map(|text| (*text).into()))
}

/// The name that the daemon gave the process that sends this, if it is one of its own.
pub fn parent(headers: &HeaderMap) -> Option<String> {
    Some(headers.get(&PARENT)?.to_str().ok()?.into())
}

/// A list, which may be spread over several headers.
pub fn tracestate(headers: &HeaderMap) -> Option<String> {
    values(headers, &TRACESTATE).ok().filter(|all| !all.is_empty()).map(|all| all.join(","))
}

/// The spec wants the key in quotes, and most clients send it bare. Both are the same key.
pub fn idempotency_key(headers: &HeaderMap) -> Result<Option<String>, Problem> {
    // Every string of RFC 9651 is also one of JSON, with the same meaning.
    let unquoted = |key| serde_json::from_str(key).unwrap_or_else(|_| String::from(key));
    let mut keys = values(headers, &IDEMPOTENCY_KEY)?.into_iter().map(unquoted);
    let first = keys.next();
    if keys.any(|key| Some(key) != first) {
        return Err(Problem::new(Code::BadRequest, "there are two different Idempotency-Keys"));
    }
    Ok(first)
}

/// Refuses a compressed body, which would otherwise be taken for what it holds.
pub fn check_encoding(headers: &HeaderMap) -> Result<(), Problem> {
    for (name, plain) in [(CONTENT_ENCODING, "identity"), (TRANSFER_ENCODING, "chunked")] {
        let mut codings = headers.get_all(&name).into_iter();
        if codings.any(|value| {
            !value.is_empty() && !value.as_bytes().eq_ignore_ascii_case(plain.as_bytes())
        }) {
            let detail =
                format!("the daemon decodes no {name} but {plain}; send the body as it is");
            return Err(Problem::new(Code::BadRequest, detail));
        }
    }
    Ok(())
}
