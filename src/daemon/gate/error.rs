//! The answers that a gate makes itself. Each says so in the header `Hotpool-Error`.

use std::time::{Duration, SystemTime};

use httpdate::HttpDate;
use hyper::StatusCode;

use super::http1::{Malformed, Output};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    BadRequest,
    Unauthorized,
    Forbidden,
    SlowClient,
    Full,
    Expired,
    HeadTooLarge,
    NotImplemented,
    Unreachable,
    BadReply,
    Held,
    Stopping,
    TimedOut,
}

impl Cause {
    fn status_and_code(self) -> (StatusCode, &'static str) {
        match self {
            Self::BadRequest => (StatusCode::BAD_REQUEST, "bad_request"),
            Self::Unauthorized => (StatusCode::UNAUTHORIZED, "unauthorized"),
            Self::Forbidden => (StatusCode::FORBIDDEN, "forbidden"),
            Self::SlowClient => (StatusCode::REQUEST_TIMEOUT, "slow_client"),
            Self::Full => (StatusCode::TOO_MANY_REQUESTS, "full"),
            Self::Expired => (StatusCode::TOO_MANY_REQUESTS, "expired"),
            Self::HeadTooLarge => (StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, "too_large"),
            Self::NotImplemented => (StatusCode::NOT_IMPLEMENTED, "not_implemented"),
            Self::Unreachable => (StatusCode::BAD_GATEWAY, "unreachable"),
            Self::BadReply => (StatusCode::BAD_GATEWAY, "bad_reply"),
            Self::Held => (StatusCode::SERVICE_UNAVAILABLE, "held"),
            Self::Stopping => (StatusCode::SERVICE_UNAVAILABLE, "stopping"),
            Self::TimedOut => (StatusCode::GATEWAY_TIMEOUT, "timed_out"),
        }
    }
}

#[derive(Debug)]
pub struct GateError {
    cause: Cause,
    detail: String,
    /// Only a request that the upstream never got is invited to come again.
    retry_after: Option<Duration>,
}

impl GateError {
    pub fn new(cause: Cause, detail: impl Into<String>) -> Self {
        use Cause::{Expired, Full, Held, Stopping, Unreachable};
        let may_pass = matches!(cause, Full | Expired | Held | Stopping | Unreachable);
        Self { cause, detail: detail.into(), retry_after: may_pass.then_some(Duration::ZERO) }
    }

    pub fn held(reason: impl Into<String>, left: Duration) -> Self {
        Self { retry_after: Some(left), ..Self::new(Cause::Held, reason) }
    }

    /// Writes it as an RFC 9457 problem, as the API would. `connection` is that field's line.
    pub fn write(&self, is_head: bool, connection: &[u8], output: &mut Output) {
        let (status, code) = self.cause.status_and_code();
        let problem = serde_json::json!({
            "title": status.canonical_reason(),
            "status": status.as_u16(),
            "code": code,
            "detail": format!("hotpool: {}", self.detail),
        });
        let body = format!("{problem}\n");
        output.format(format_args!(
            "HTTP/1.1 {status}\r\nHotpool-Error: {code}\r\nCache-Control: no-store\r\n\
             Content-Type: application/problem+json\r\nContent-Length: {}\r\n",
            body.len()
        ));
        write_date(output);
        if let Some(pause) = self.retry_after {
            output.format(format_args!("Retry-After: {}\r\n", pause.as_secs_f64().ceil().max(1.0)));
        }
        if self.cause == Cause::Unauthorized {
            output.field("WWW-Authenticate", b"Bearer");
        }
        output.put(&[connection, b"\r\n", if is_head { b"" } else { body.as_bytes() }]);
    }
}

impl From<Malformed> for GateError {
    fn from(Malformed(why): Malformed) -> Self {
        Self::new(Cause::BadRequest, format!("the request cannot be passed on: {why}"))
    }
}

pub fn write_date(output: &mut Output) {
    output.format(format_args!("Date: {}\r\n", HttpDate::from(SystemTime::now())));
}
