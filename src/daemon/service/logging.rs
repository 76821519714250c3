//! The log, on stderr: an event a line, as text or JSON.

use std::fmt::{self, Write as _};
use std::time::SystemTime;

use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

use crate::config::LogFormat;
use crate::daemon::stderr::LogWriter;

/// `HOTPOOL_LOG` chooses what is logged, such as `warn` or `hotpool=debug`.
pub fn init(format: LogFormat) -> std::io::Result<()> {
    let writer = LogWriter::start()?;
    let asked = std::env::var("HOTPOOL_LOG").ok().filter(|text| !text.is_empty());
    let asked = asked.map(|text| text.parse::<Targets>());
    let usual = Targets::new().with_default(LevelFilter::WARN).with_target("hotpool", Level::INFO);
    let filter = asked.as_ref().and_then(|asked| asked.as_ref().ok()).cloned().unwrap_or(usual);
    let layer = tracing_subscriber::fmt::layer().with_writer(move || writer);
    let layer = layer.log_internal_errors(false);
    let layer = match format {
        LogFormat::Text => layer.event_format(Text { journal: stderr_is_journal() }).boxed(),
        LogFormat::Json => layer.json().flatten_event(true).with_target(false).boxed(),
    };
    tracing_subscriber::registry().with(layer).with(filter).init();
    if let Some(Err(error)) = asked {
        tracing::warn!("HOTPOOL_LOG is ignored: {error}");
    }
    // The usual hook writes straight to stderr, and would wait for its reader.
    std::panic::set_hook(Box::new(|panic| tracing::error!("{panic}")));
    Ok(())
}

fn stderr_is_journal() -> bool {
    let stream = rustix::fs::fstat(std::io::stderr()).map(|s| format!("{}:{}", s.st_dev, s.st_ino));
    stream.is_ok_and(|stream| std::env::var("JOURNAL_STREAM") == Ok(stream))
}

/// `TIME LEVEL message key=value`. The journal has its own time, and takes the level as a prefix.
struct Text {
    journal: bool,
}

impl<S, N> FormatEvent<S, N> for Text
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        _: &FmtContext<'_, S, N>,
        mut out: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let level = *event.metadata().level();
        match level {
            _ if !self.journal => {
                write!(out, "{} {level:5} ", humantime::format_rfc3339_millis(SystemTime::now()))?;
            }
            Level::ERROR => out.write_str("<3>")?,
            Level::WARN => out.write_str("<4>")?,
            Level::INFO => out.write_str("<6>")?,
            _ => out.write_str("<7>")?,
        }
        let (mut message, mut fields) = (String::new(), Vec::new());
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| match field.name() {
            "message" => message = format!("{value:?}"),
            name => fields.push((name, format!("{value:?}"))),
        });
        let mut line = message.clone();
        for (name, value) in fields {
            let bare = value.trim_matches('"');
            let said = message.starts_with(&format!("{bare}:"))
                || message.contains(&format!("{name} {bare}"));
            if !said {
                write!(line, " {name}={value}")?;
            }
        }
        // Text from tasks must not start a line of its own, or reach a terminal as a command.
        for c in line.chars() {
            if c.is_control() { write!(out, "{}", c.escape_debug()) } else { out.write_char(c) }?;
        }
        writeln!(out)
    }
}
