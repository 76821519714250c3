//! From the head of a client's request to the head that the upstream gets.

use httparse::{Header, Status};

use super::error::{Cause, GateError};
use super::guard::Guard;
use super::http1::{
    Body, Field, Framing, Hop, Malformed, Output, elements, field_slots, is_same_name,
};
use super::path::may_climb;
use super::route::Route;
use super::suspects::Target;
use super::upstream::Upstream;
use crate::daemon::api;
use crate::daemon::task::MAX_NAME;

/// What the gate needs to know of a request once its head has been written.
#[derive(Clone, Copy)]
pub struct Request {
    /// The bytes of the client's head.
    pub head_length: usize,
    pub framing: Framing,
    pub is_head: bool,
    pub is_http_1_0: bool,
    pub keep_alive: bool,
    pub expects_continue: bool,
    pub offers_upgrade: bool,
    /// Whether it is an OPTIONS whose `Max-Forwards` ends here.
    pub is_for_gate: bool,
    /// Whether its path is `/`.
    pub is_for_root: bool,
    pub target: Target,
}

impl Request {
    /// Trailers could pose as the gate's `headers` to a server that merges them with the head.
    pub fn body(&self, upstream: &Upstream) -> Body {
        Body::new(self.framing, true).keeping_trailers(upstream.lent.is_empty())
    }

    /// The line of a reply that says what becomes of the client's connection.
    pub fn connection_line(&self) -> &'static [u8] {
        match (self.keep_alive, self.is_http_1_0) {
            (false, _) => b"Connection: close\r\n",
            (true, true) => b"Connection: keep-alive\r\n",
            (true, false) => b"",
        }
    }
}

/// A request's key and class, which are empty if it has none.
#[derive(Default)]
pub struct Labels {
    key: String,
    class: String,
}

impl Labels {
    pub fn key(&self) -> Option<&str> {
        Some(self.key.as_str()).filter(|key| !key.is_empty())
    }

    pub fn class(&self) -> Option<&str> {
        Some(self.class.as_str()).filter(|class| !class.is_empty())
    }
}

/// Checks the head at the start of `input`, and writes the upstream's. `None` until it is whole.
pub fn translate(
    input: &[u8],
    route: &Route,
    (guard, client): (&Guard, &api::Client),
    labels: &mut Labels,
    output: &mut Output,
) -> Result<Option<Request>, GateError> {
    let (mut slots, mut head) = (field_slots(), httparse::Request::new(&mut []));
    let head_length = match head.parse_with_uninit_headers(input, &mut slots) {
        Ok(Status::Complete(length)) => length,
        Ok(Status::Partial) => return Ok(None),
        Err(httparse::Error::TooManyHeaders) => return Err(head_too_large()),
        Err(error) => {
            let detail = format!("this is not a request in plain HTTP/1.1: {error}");
            return Err(GateError::new(Cause::BadRequest, detail));
        }
    };
    let (method, version) = (head.method.unwrap_or_default(), head.version.unwrap_or_default());
    let (fields, upstream) = (&*head.headers, &*route.upstream);
    let hop = Hop::read(fields, version)?;
    let mut hosts = fields.iter().filter(|field| field.name.eq_ignore_ascii_case("host"));
    let host = hosts.next().map(|field| field.value);
    if hosts.next().is_some() || host.is_none() && version > 0 {
        return Err(Malformed("it must have exactly one Host").into());
    }
    // The one would open a way to any host, and the other would echo the gate's `headers`.
    if method == "CONNECT" || method.eq_ignore_ascii_case("TRACE") {
        return Err(GateError::new(Cause::NotImplemented, format!("a gate passes no {method}")));
    }
    if !upstream.lent.is_empty() {
        guard.check(route.admission.pool_name(), fields, client)?;
    }
    read_label(route.key_header.as_deref(), fields, &mut labels.key)?;
    read_label(route.class_header.as_deref(), fields, &mut labels.class)?;

    output.reset();
    let path = write_request_line(method, head.path.unwrap_or_default(), upstream, output)?;
    let mut request = Request {
        head_length,
        framing: if hop.chunked {
            Framing::Chunked
        } else {
            Framing::Length(hop.length.unwrap_or(0))
        },
        is_head: method == "HEAD",
        is_http_1_0: version == 0,
        keep_alive: hop.keep_alive,
        expects_continue: false,
        offers_upgrade: false,
        is_for_gate: false,
        is_for_root: path.len() <= 1,
        target: Target::new(method, path),
    };
    let hides_token = !upstream.lent.is_empty() && guard.takes_token();
    for (kind, Header { name, value }) in hop.end_to_end(fields) {
        match kind {
            Field::Host => {}
            Field::Authorization if hides_token => {}
            Field::PathOverride if !upstream.base.is_empty() => {}
            Field::Expect if request.is_http_1_0 => {}
            Field::MaxForwards if method == "OPTIONS" => {
                match str::from_utf8(value).ok().and_then(|text| text.parse::<u64>().ok()) {
                    Some(0) => request.is_for_gate = true,
                    Some(hops) => output.format(format_args!("{name}: {}\r\n", hops - 1)),
                    None => return Err(Malformed("its Max-Forwards is not a number").into()),
                }
            }
            _ if upstream.lent.iter().any(|lent| is_same_name(lent, name)) => {}
            Field::Destination => write_destination(value, host, upstream, output)?,
            _ => {
                request.expects_continue |= kind == Field::Expect;
                output.field(name, value);
            }
        }
    }
    write_hop(&hop, fields, &mut request, output);
    Ok(Some(request))
}

pub fn head_too_large() -> GateError {
    GateError::new(Cause::HeadTooLarge, "a request's head may have 64 KiB and 256 fields")
}

fn read_label(
    name: Option<&str>,
    fields: &[Header<'_>],
    label: &mut String,
) -> Result<(), GateError> {
    label.clear();
    let Some(name) = name else { return Ok(()) };
    let mut given = fields.iter().filter(|field| field.name.eq_ignore_ascii_case(name));
    let Some(first) = given.next() else { return Ok(()) };
    match str::from_utf8(first.value) {
        Ok(text) if text.len() <= MAX_NAME && given.next().is_none() => label.push_str(text),
        _ => {
            let detail = format!("{name} must come once, with up to {MAX_NAME} bytes of UTF-8");
            return Err(GateError::new(Cause::BadRequest, detail));
        }
    }
    Ok(())
}

/// Writes the first line and the gate's own fields, and gives the path that was asked for.
fn write_request_line<'a>(
    method: &str,
    target: &'a str,
    upstream: &Upstream,
    output: &mut Output,
) -> Result<&'a str, Malformed> {
    // The host of a whole address is passed over, as `Host` is.
    let (slash, target) = match target {
        _ if target.starts_with('/') => ("", target),
        "*" if method == "OPTIONS" && upstream.base.is_empty() => ("", target),
        _ => match target.split_once("://") {
            Some(("http" | "https", rest)) => {
                let target = rest.find(['/', '?']).map_or("", |end| &rest[end..]);
                (if target.starts_with('/') { "" } else { "/" }, target)
            }
            _ => return Err(Malformed("its path does not start with a slash")),
        },
    };
    let path = target.split_once('?').map_or(target, |(path, _)| path);
    if !upstream.base.is_empty() && may_climb(path.as_bytes()) {
        return Err(Malformed("its path could lead out of the upstream's"));
    }
    let line = [method, " ", &upstream.base, slash, target, " HTTP/1.1\r\n"];
    output.put(&line.map(str::as_bytes));
    output.put(&[&upstream.own_fields]);
    Ok(path)
}

/// A destination names a resource as a request's path does, so it gets the same treatment.
fn write_destination(
    address: &[u8],
    host: Option<&[u8]>,
    upstream: &Upstream,
    output: &mut Output,
) -> Result<(), Malformed> {
    let at_gate = |scheme: &[u8]| {
        let own = [scheme, host?].concat();
        let (origin, path) = address.split_at_checked(own.len())?;
        (origin.eq_ignore_ascii_case(&own) && path.starts_with(b"/")).then_some(path)
    };
    let (origin, base, rest) = match at_gate(b"http://").or_else(|| at_gate(b"https://")) {
        Some(path) => (&*upstream.origin, &*upstream.base, path),
        None if address.starts_with(b"/") && !address.starts_with(b"//") => {
            ("", &*upstream.base, address)
        }
        None if upstream.base.is_empty() => ("", "", address),
        // Even a bare name could lead anywhere, since some servers look for it in their root.
        None => return Err(Malformed("its Destination is no path or address of this gate")),
    };
    if !upstream.base.is_empty() && may_climb(rest) {
        return Err(Malformed("its Destination could lead out of the upstream's path"));
    }
    output.put(&[b"Destination: ", origin.as_bytes(), base.as_bytes(), rest, b"\r\n"]);
    Ok(())
}

/// Ends the head with the fields of the gate's own connection to the upstream.
fn write_hop(hop: &Hop, fields: &[Header<'_>], request: &mut Request, output: &mut Output) {
    let listed = |name: &'static str| {
        let named = fields.iter().filter(move |field| field.name.eq_ignore_ascii_case(name));
        named.flat_map(|field| elements(field.value))
    };
    // Within another version of HTTP, requests would pass neither the limit nor the check of paths.
    let carries_requests = |protocol: &[u8]| {
        let protocol = protocol.to_ascii_lowercase();
        [&b"h2"[..], b"http", b"tls"].iter().any(|name| protocol.starts_with(name))
    };
    if hop.upgrade {
        for protocol in listed("upgrade").filter(|protocol| !carries_requests(protocol)) {
            output.field("Upgrade", protocol);
            request.offers_upgrade = true;
        }
    }
    if request.offers_upgrade {
        output.field("Connection", b"upgrade");
    }
    if !request.is_http_1_0 && listed("te").any(|coding| coding.eq_ignore_ascii_case(b"trailers")) {
        output.put(&[b"TE: trailers\r\nConnection: te\r\n"]);
    }
    if hop.chunked {
        output.field("Transfer-Encoding", b"chunked");
    }
    output.put(&[b"Via: 1.", if request.is_http_1_0 { b"0" } else { b"1" }, b" hotpool\r\n\r\n"]);
}
