//! From the head of the upstream's reply to the head that the client gets.

use std::time::Duration;

use httparse::{Header, ParserConfig, Status};
use hyper::StatusCode;

use super::error::write_date;
use super::http1::{Field, Framing, Hop, Malformed, Output, field_slots};
use super::request::Request;
use super::upstream::Upstream;
use crate::daemon::handler::http::retry_after;

#[derive(Clone, Copy)]
pub struct Response {
    /// The bytes of the upstream's head.
    pub head_length: usize,
    pub status: StatusCode,
    pub retry_after: Option<Duration>,
    pub framing: Framing,
    /// Whether the upstream's connection can take another request.
    pub keep_alive: bool,
    pub is_event_stream: bool,
}

impl Response {
    /// Whether the connection now carries another protocol, such as WebSocket.
    pub fn is_upgrade(&self) -> bool {
        self.status == StatusCode::SWITCHING_PROTOCOLS
    }

    /// Whether it may last for as long as its client likes.
    pub fn is_endless(&self) -> bool {
        self.is_upgrade() || self.is_event_stream
    }

    /// Whether another head follows.
    pub fn is_interim(&self) -> bool {
        self.status.is_informational() && !self.is_upgrade()
    }
}

/// Reads the head at the start of `input`, and writes the client's. `None` until it is whole.
/// It clears the request's `keep_alive` if the body can end only with the client's connection.
pub fn translate(
    input: &[u8],
    request: &mut Request,
    upstream: &Upstream,
    output: &mut Output,
) -> Result<Option<Response>, Malformed> {
    const NOT_HTTP: Malformed = Malformed("it is not HTTP/1.1, or has too many fields");
    let (mut slots, mut head) = (field_slots(), httparse::Response::new(&mut []));
    let parsed = ParserConfig::default()
        .allow_spaces_after_header_name_in_responses(true)
        .parse_response_with_uninit_headers(&mut head, input, &mut slots);
    let Status::Complete(head_length) = parsed.map_err(|_| NOT_HTTP)? else { return Ok(None) };
    let status = StatusCode::from_u16(head.code.unwrap_or_default()).map_err(|_| NOT_HTTP)?;
    let (fields, reason) = (&*head.headers, head.reason.unwrap_or_default());
    let hop = Hop::read(fields, head.version.unwrap_or_default())?;
    let has_no_length = status.is_informational() || status == StatusCode::NO_CONTENT;
    let framing = match hop.length {
        _ if status == StatusCode::SWITCHING_PROTOCOLS => Framing::UntilClose,
        _ if has_no_length || request.is_head || status == StatusCode::NOT_MODIFIED => {
            Framing::Length(0)
        }
        Some(length) => Framing::Length(length),
        None if hop.chunked => Framing::Chunked,
        None => Framing::UntilClose,
    };
    let mut response = Response {
        head_length,
        status,
        retry_after: None,
        framing,
        keep_alive: hop.keep_alive && framing != Framing::UntilClose,
        is_event_stream: false,
    };
    if response.is_upgrade() && !request.offers_upgrade {
        return Err(Malformed("it switches to a protocol that nobody asked for"));
    }
    if response.is_interim() && request.is_http_1_0 {
        return Ok(Some(response));
    }

    output.put(&["HTTP/1.1 ", status.as_str(), " ", reason, "\r\n"].map(str::as_bytes));
    let mut has_date = false;
    for (kind, Header { name, value }) in hop.end_to_end(fields) {
        match kind {
            Field::ContentLength if has_no_length => continue,
            Field::OwnError => continue,
            Field::Location | Field::SetCookie => {
                output.put(&[name.as_bytes(), b": "]);
                match kind {
                    Field::Location => upstream.write_location(value, request.is_for_root, output),
                    _ => upstream.write_cookie(value, output),
                }
                output.put(&[b"\r\n"]);
                continue;
            }
            Field::Date => has_date = true,
            Field::RetryAfter => response.retry_after = retry_after(value),
            Field::ContentType => {
                let media_type = value.split(|byte| *byte == b';').next().unwrap_or_default();
                response.is_event_stream =
                    media_type.trim_ascii().eq_ignore_ascii_case(b"text/event-stream");
            }
            _ => {}
        }
        output.field(name, value);
    }
    if response.is_upgrade() {
        let protocols = fields.iter().filter(|field| Field::of(field.name) == Field::Upgrade);
        protocols.for_each(|field| output.field(field.name, field.value));
        output.field("Connection", b"upgrade");
        request.keep_alive = false;
    } else if !response.is_interim() {
        match framing {
            Framing::Length(_) => {}
            _ if request.is_http_1_0 => request.keep_alive = false,
            _ => output.field("Transfer-Encoding", b"chunked"),
        }
        if !has_date {
            write_date(output);
        }
        output.put(&[request.connection_line()]);
    }
    output.put(&[b"\r\n"]);
    Ok(Some(response))
}
