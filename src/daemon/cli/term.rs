//! Writes to the terminal. Text from tasks and clients stays text there, and a closed pipe is an
//! error rather than a panic.

use std::fmt::Write as _;
use std::io::{self, IsTerminal, Write};

use serde::Serialize;

use crate::daemon::wire::Timestamp;

/// Whether a terminal would act on the character, or reorder the text around it.
fn is_active(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn escape(text: &str, keep: &[char]) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if is_active(c) && !keep.contains(&c) {
            safe.extend(c.escape_default())
        } else {
            safe.push(c)
        }
    }
    safe
}

/// Text made safe, and kept to one line.
pub fn line(text: &str) -> String {
    escape(text, &[])
}

/// Text made safe, with its lines and tabs.
pub fn block(text: &str) -> String {
    escape(&text.replace("\r\n", "\n"), &['\n', '\t'])
}

/// Safe text, with each line moved to the right.
pub fn indented(text: &str) -> String {
    block(text).lines().map(|line| format!("\n    {line}")).collect()
}

/// Prints a line that has been made safe.
pub fn say(text: &str) -> io::Result<()> {
    writeln!(io::stdout(), "{text}")
}

pub fn warn(text: &str) {
    let _ = writeln!(io::stderr(), "hotpool: {}", block(text));
}

/// JSON on one line, with the active characters that JSON allows escaped too.
pub fn json_text(value: &impl Serialize) -> String {
    let json = serde_json::to_string(value).expect("the API's types are valid JSON");
    if !json.contains(is_active) {
        return json;
    }
    json.chars().fold(String::new(), |mut safe, c| {
        let _ = if is_active(c) { write!(safe, "\\u{:04x}", c as u32) } else { safe.write_char(c) };
        safe
    })
}

pub fn json(value: &impl Serialize) -> io::Result<()> {
    say(&json_text(value))
}

/// Prints tasks' output: byte for byte, unless it goes to a terminal.
pub fn output(bytes: &[u8]) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    if stdout.is_terminal() && !bytes.is_empty() {
        let text = block(&String::from_utf8_lossy(bytes));
        return writeln!(stdout, "{}", text.strip_suffix('\n').unwrap_or(&text));
    }
    stdout.write_all(bytes)?;
    stdout.flush()
}

/// Columns under a heading. Cells have been made safe.
pub fn table<const N: usize>(heading: [&str; N], rows: &[[String; N]]) -> String {
    let heading = heading.map(String::from);
    let all = || std::iter::once(&heading).chain(rows);
    let widths: [_; N] = std::array::from_fn(|column| {
        all().map(|row| console::measure_text_width(&row[column])).max().unwrap_or(0)
    });
    let lines = all().map(|row| {
        let pad = |(cell, width): (&String, usize)| {
            console::pad_str(cell, width, console::Alignment::Left, None).into_owned()
        };
        row.iter().zip(widths).map(pad).collect::<Vec<_>>().join("  ").trim_end().to_owned()
    });
    lines.collect::<Vec<_>>().join("\n")
}

/// A length of time, to about two figures.
pub fn seconds(seconds: f64) -> String {
    match seconds {
        ..0.001 => format!("{:.0}µs", seconds * 1e6),
        ..0.01 => format!("{:.1}ms", seconds * 1e3),
        ..1.0 => format!("{:.0}ms", seconds * 1e3),
        ..10.0 => format!("{seconds:.1}s"),
        ..120.0 => format!("{seconds:.0}s"),
        ..7200.0 => format!("{:.0}m", seconds / 60.0),
        ..172_800.0 => format!("{:.0}h", seconds / 3600.0),
        _ => format!("{:.0}d", seconds / 86_400.0),
    }
}

pub fn age(moment: Timestamp) -> String {
    seconds(Timestamp::now().since(moment).as_secs_f64())
}

/// `1 task`, `2 tasks`.
pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
