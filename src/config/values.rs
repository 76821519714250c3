//! The kinds of value in the file. Each refusal says what was expected.

use std::net::SocketAddr;
use std::time::Duration;

use serde::Deserialize;
use toml::Value;

use crate::{Config, Rate};

/// A time to wait, which may be zero.
pub(super) type WaitTime = DurationIn<0, 365>;
/// A time that something may take.
pub(super) type TimeLimit = DurationIn<1, 365>;
pub(super) type Places<const MIN: usize> = Count<MIN, { Config::MAX_QUEUE }>;
pub(super) type Tries = Count<0, 1_000_000>;

/// Declares a value: its type, its JSON Schema and how it is read.
macro_rules! value {
    ($(#[$doc:meta])* $name:ident $(<$(const $bound:ident),*>)? ($inner:ty), $schema:tt, $read:expr) => {
        $(#[$doc])*
        #[derive(Deserialize)]
        #[serde(try_from = "Value")]
        pub(super) struct $name $(<$(const $bound: usize),*>)? (pub $inner);

        impl $(<$(const $bound: usize),*>)? TryFrom<Value> for $name $(<$($bound),*>)? {
            type Error = String;

            fn try_from(value: Value) -> Result<Self, String> {
                let read: fn(&Value) -> Result<$inner, String> = $read;
                read(&value).map(Self)
            }
        }

        #[cfg(feature = "daemon")]
        impl $(<$(const $bound: usize),*>)? schemars::JsonSchema for $name $(<$($bound),*>)? {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> std::borrow::Cow<'static, str> {
                std::any::type_name::<Self>().into()
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!($schema)
            }
        }
    };
}

value!(
    /// A whole number within bounds.
    Count<const MIN, const MAX>(usize),
    { "type": "integer", "minimum": MIN, "maximum": MAX },
    |value| match value.as_integer().map(usize::try_from) {
        Some(Ok(count)) if count > MAX => Err(format!("at most {MAX}")),
        Some(Ok(count)) if count >= MIN => Ok(count),
        Some(_) => Err(format!("{MIN} or more")),
        None if value.is_str() => Err("a whole number, without quotes".into()),
        None => Err("a whole number".into()),
    }
);

value!(
    /// A number of workers, or so many for each core.
    Workers(usize),
    {
        "type": ["integer", "string"],
        "minimum": 0,
        "maximum": Config::MAX_WORKERS,
        "pattern": "^[0-9.]+ ?[xX]$",
        "examples": [8, "4x"]
    },
    |value| {
        if value.is_integer() {
            return Count::<0, { Config::MAX_WORKERS }>::try_from(value.clone()).map(|n| n.0);
        }
        let each = value.as_str().and_then(|text| number(text.trim().strip_suffix(['x', 'X'])?));
        let each = each.ok_or(r#"a whole number such as 8, or "4x" for four a core"#)?;
        // This is the least of the CPU affinity and the cgroup's quota.
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Ok((each * cores as f64).ceil() as usize)
    }
);

value!(
    /// A duration, which may be zero only if `MIN_MILLIS` is.
    DurationIn<const MIN_MILLIS, const MAX_DAYS>(Duration),
    { "type": "string", "pattern": "^ *[0-9]", "examples": ["250ms", "30s", "5m", "1h 30m"] },
    |value| {
        let text = value.as_str().ok_or(r#"a duration with a unit, in quotes, such as "30s""#)?;
        match parse_duration(text)? {
            span if span.as_millis() < MIN_MILLIS as u128 => {
                Err(format!("at least {:?}", Duration::from_millis(MIN_MILLIS as u64)))
            }
            span if span.as_secs() > MAX_DAYS as u64 * 86_400 => Err(format!("at most {MAX_DAYS}d")),
            span => Ok(span),
        }
    }
);

value!(
    /// A number of bytes.
    Size<const MAX_MIB>(u64),
    {
        "type": ["integer", "string"],
        "minimum": 0,
        "pattern": "^[0-9.]+ ?([kKmMgGtT][iI]?)?[bB]$",
        "examples": ["64KiB", "1MiB", "1GiB"]
    },
    |value| {
        let bytes = value.as_integer().and_then(|bytes| bytes.try_into().ok());
        match bytes.or_else(|| size(value.as_str()?)) {
            None => Err(r#"a size such as "64KiB", "10MB" or "1GiB""#.into()),
            Some(bytes) if bytes > (MAX_MIB as u64) << 20 => Err(format!("at most {MAX_MIB}MiB")),
            Some(bytes) => Ok(bytes),
        }
    }
);

value!(
    /// Starts in a period.
    RateValue(Rate),
    { "type": "string", "pattern": "^[0-9. ]+/", "examples": ["100/s", "30/m", "1000/h", "5/10s"] },
    |value| {
        let rate = value.as_str().and_then(|text| {
            let (starts, per) = text.split_once('/')?;
            let per = parse_duration(per).or_else(|_| parse_duration(&format!("1{}", per.trim()))).ok()?;
            let sane = (Duration::from_millis(1)..=Duration::from_secs(86_400)).contains(&per);
            sane.then_some(Rate { starts: number(starts)?, per })
        });
        rate.ok_or_else(|| r#"a rate such as "100/s", "30/m", "1000/h" or "5/10s""#.into())
    }
);

value!(
    /// An address to listen on.
    Address(SocketAddr),
    { "type": "string", "examples": ["127.0.0.1:8640"] },
    |value| {
        let address = value.as_str().map(|text| text.replacen("localhost:", "127.0.0.1:", 1));
        let address = address.and_then(|text| text.parse().ok());
        address.ok_or_else(|| r#"an IP address and a port, such as "127.0.0.1:8640""#.into())
    }
);

value!(
    /// A program and its arguments.
    Argv(Vec<String>),
    { "type": "array", "items": { "type": "string" }, "minItems": 1 },
    |value| {
        let expected = r#"a list of strings such as ["gzip", "-9"], which runs with no shell"#;
        strings(value).ok_or_else(|| expected.into())
    }
);

value!(
    /// One string or several.
    OneOrMore(Vec<String>),
    { "type": ["string", "array"], "items": { "type": "string" }, "minItems": 1 },
    |value| {
        let one = value.as_str().map(|text| vec![text.to_owned()]);
        one.or_else(|| strings(value)).ok_or_else(|| "a string or a list of strings".into())
    }
);

/// A list of at least one string, with no NUL.
fn strings(value: &Value) -> Option<Vec<String>> {
    let items = value.as_array().filter(|items| !items.is_empty())?.iter();
    items.map(|item| item.as_str().filter(|text| !text.contains('\0')).map(String::from)).collect()
}

/// Digits with at most one point: no sign, exponent, `inf` or `nan`.
fn number(text: &str) -> Option<f64> {
    let text = text.trim();
    let plain = text.len() < 20 && text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
    text.parse().ok().filter(|_| plain)
}

/// Reads a duration for the file, the API and the CLI alike. The error says what was expected.
pub(crate) fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    // humantime reads "5M" as five months, which whoever typed it hardly meant.
    if text.contains('M') {
        return Err("a duration with its unit in lower case: m is minutes, and ms milliseconds");
    }
    humantime::parse_duration(text.trim())
        .map_err(|_| "a duration with a unit, such as 250ms, 30s, 5m, 2h or 7d")
}

fn size(text: &str) -> Option<u64> {
    let (digits, unit) = text.split_at(text.find(|c: char| c.is_ascii_alphabetic())?);
    let unit = unit.trim().to_ascii_lowercase();
    let power = |units: [&str; 5]| units.iter().position(|name| *name == unit).map(|n| n as i32);
    let binary = power(["b", "kib", "mib", "gib", "tib"]).map(|n| 1024f64.powi(n));
    let scale = binary.or_else(|| power(["b", "kb", "mb", "gb", "tb"]).map(|n| 1000f64.powi(n)))?;
    Some((number(digits)? * scale) as u64)
}
