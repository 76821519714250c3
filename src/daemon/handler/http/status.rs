//! What the status of a reply says about its server.

use std::time::{Duration, SystemTime};

use hyper::StatusCode;

use crate::daemon::handler::outcome::Outcome;

/// The outcome of a reply from a server that is overloaded or failing, if this is one.
pub fn trouble(
    status: StatusCode,
    retry_after: Option<Duration>,
    max_hold: Duration,
) -> Option<Outcome> {
    Some(match (status.as_u16(), retry_after) {
        (429 | 503, Some(pause)) => Outcome::Hold(pause.min(max_hold), describe(status)),
        (408 | 429, _) => Outcome::Refused(describe(status)),
        (500.., _) => Outcome::Unavailable(describe(status)),
        _ => return None,
    })
}

pub fn describe(status: StatusCode) -> String {
    let reason = status.canonical_reason().unwrap_or_default();
    format!("HTTP {} {reason}", status.as_u16()).trim_end().to_owned()
}

/// The pause that a `Retry-After` asks for.
pub fn retry_after(value: &[u8]) -> Option<Duration> {
    parse_retry_after(str::from_utf8(value).ok()?, SystemTime::now())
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
