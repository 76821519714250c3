//! Cuts standard input into payloads.

use std::ffi::OsStr;
use std::io::{self, BufRead, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use tokio::sync::mpsc;

/// The most memory that lines read ahead may take.
const READ_AHEAD_BYTES: usize = 256 << 20;
const BOM: &[u8] = "\u{feff}".as_bytes();

pub struct Line {
    /// From 1, counting blank lines too.
    pub number: u64,
    /// `None` if it is longer than the limit.
    pub payload: Option<Vec<u8>>,
}

/// Reads on a thread of its own. An error ends the input. With `paths`, each is made absolute.
pub fn read_lines(separator: u8, limit: usize, paths: bool) -> mpsc::Receiver<io::Result<Line>> {
    let (sender, receiver) = mpsc::channel((READ_AHEAD_BYTES / limit.max(1)).clamp(1, 4096));
    std::thread::spawn(move || {
        let mut input = io::BufReader::with_capacity(64 << 10, io::stdin());
        for number in 1.. {
            let Some(line) = next_line(&mut input, number, separator, limit).transpose() else {
                return;
            };
            let line = match line {
                Ok(Line { payload: Some(payload), .. }) if is_blank(&payload, separator) => {
                    continue;
                }
                Ok(Line { number, payload: Some(path) }) if paths => {
                    absolute(&path).map(|path| Line { number, payload: Some(path) })
                }
                line => line,
            };
            let failed = line.is_err();
            if sender.blocking_send(line).is_err() || failed {
                return;
            }
        }
    });
    receiver
}

/// A path that means the same in any folder. The file need not exist, and symlinks are kept.
pub fn absolute(path: &[u8]) -> io::Result<Vec<u8>> {
    Ok(std::path::absolute(OsStr::from_bytes(path))?.into_os_string().into_vec())
}

fn is_blank(payload: &[u8], separator: u8) -> bool {
    if separator == b'\n' { payload.trim_ascii().is_empty() } else { payload.is_empty() }
}

fn next_line(
    input: &mut impl BufRead,
    number: u64,
    separator: u8,
    limit: usize,
) -> io::Result<Option<Line>> {
    let (mut line, most) = (Vec::new(), limit + BOM.len() + b"\r\n".len());
    if input.by_ref().take(most as u64).read_until(separator, &mut line)? == 0 {
        return Ok(None);
    }
    if line.pop_if(|last| *last == separator).is_none() && line.len() == most {
        input.skip_until(separator)?;
    }
    if separator == b'\n' {
        if number == 1 && (line.starts_with(b"\xff\xfe") || line.starts_with(b"\xfe\xff")) {
            return Err(io::Error::other("it is UTF-16; save it as UTF-8"));
        }
        if line.contains(&0) {
            let cause = "has a NUL; for `find -print0` add --null, and save UTF-16 as UTF-8";
            return Err(io::Error::other(format!("line {number} {cause}")));
        }
        // On any line, since files that each have one are often joined with `cat`.
        if line.starts_with(BOM) {
            line.drain(..BOM.len());
        }
        while line.pop_if(|last| *last == b'\r').is_some() {}
        if number == 1 && line.contains(&b'\r') {
            return Err(io::Error::other(
                "its lines end in CR alone; convert them with `tr '\\r' '\\n'`",
            ));
        }
    }
    Ok(Some(Line { number, payload: (line.len() <= limit).then_some(line) }))
}
