//! Writes to the terminal. Text from tasks and clients stays text there, and a closed pipe is an
//! error rather than a panic.

use std::fmt::Write as _;
use std::io::{self, IsTerminal, Write};

use serde::Serialize;

use crate::daemon::wire::Timestamp;

/// What stands between two columns.
pub const GAP: &str = "  ";

/// The most columns that a task's input takes in a line of text.
pub const INPUT_WIDTH: usize = 60;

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

/// The width that output must keep to, if it goes to a terminal or `COLUMNS` is set.
pub fn width() -> Option<usize> {
    let given = std::env::var("COLUMNS").ok().and_then(|text| text.parse().ok());
    given.or_else(|| Some(console::Term::stdout().size_checked()?.1.into())).filter(|it| *it > 0)
}

/// Columns under a heading. Cells have been made safe.
pub fn table<const N: usize>(heading: [&str; N], rows: &[[String; N]]) -> String {
    let heading = heading.map(String::from);
    aligned(&Vec::from_iter(std::iter::once(&heading).chain(rows))).join("\n")
}

/// A line for each row, with its cells in columns.
pub fn aligned(rows: &[impl AsRef<[String]>]) -> Vec<String> {
    let columns = 0..rows.first().map_or(0, |row| row.as_ref().len());
    let widths = Vec::from_iter(columns.map(|column| column_width(rows, column)));
    let pad = |(cell, width): (&String, &usize)| {
        console::pad_str(cell, *width, console::Alignment::Left, None).into_owned()
    };
    let cells = rows.iter().map(|row| Vec::from_iter(row.as_ref().iter().zip(&widths).map(pad)));
    cells.map(|cells| cells.join(GAP).trim_end().to_owned()).collect()
}

pub fn column_width(rows: &[impl AsRef<[String]>], column: usize) -> usize {
    rows.iter().map(|row| console::measure_text_width(&row.as_ref()[column])).max().unwrap_or(0)
}

/// A task's input on one line, within a width. Paths differ at their end, and most other inputs at
/// their start, so it is the middle that goes.
pub fn input(text: &str, width: usize) -> String {
    let text = line(text.trim_end());
    if console::measure_text_width(&text) <= width {
        return text;
    }
    let backwards = String::from_iter(text.chars().rev());
    let end = console::truncate_str(&backwards, width.saturating_sub(width / 3 + 1), "");
    let start = console::truncate_str(&text, width / 3, "");
    format!("{start}…{}", String::from_iter(end.chars().rev()))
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
