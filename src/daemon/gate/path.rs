//! Keeps a request below the upstream's path.
//!
//! A path goes on byte for byte, and servers differ in how they read one. So a path is refused if
//! any server might find a step upwards in it.

use std::borrow::Cow;

use memchr::memmem;
use percent_encoding::percent_decode;

/// How often a chain of servers might decode one path.
const DECODINGS: usize = 4;

/// What some servers take for a dot or a slash: overlong UTF-8, `%u` escapes and Unicode's
/// compatibility forms.
const LOOKALIKES: [(&[u8], &[u8]); 14] = [
    (b"\xc0\xae", b"."),
    (b"\xe0\x80\xae", b"."),
    (b"%u002e", b"."),
    ("\u{2024}".as_bytes(), b"."),
    ("\u{2025}".as_bytes(), b".."),
    ("\u{fe30}".as_bytes(), b".."),
    ("\u{fe52}".as_bytes(), b"."),
    ("\u{ff0e}".as_bytes(), b"."),
    (b"\xc0\xaf", b"/"),
    (b"\xc1\x9c", b"/"),
    (b"%u002f", b"/"),
    (b"%u005c", b"/"),
    ("\u{ff0f}".as_bytes(), b"/"),
    ("\u{ff3c}".as_bytes(), b"/"),
];

/// Whether a path, without its query, has a segment that could be read as `..`.
pub fn may_climb(path: &[u8]) -> bool {
    let mut path = Cow::Borrowed(path);
    for _ in 0..DECODINGS {
        if path.split(|byte| b"/\\".contains(byte)).any(is_step_up) {
            return true;
        }
        if path.iter().all(|byte| byte.is_ascii() && *byte != b'%') {
            return false;
        }
        let decoded = decode(&path);
        if decoded == *path {
            return false;
        }
        path = decoded.into();
    }
    true
}

/// Servers cut a segment at its parameters or a NUL, and some drop spaces and further dots.
fn is_step_up(segment: &[u8]) -> bool {
    let name = segment.split(|byte| b";?#\0".contains(byte)).next().unwrap_or_default();
    name.iter().all(|byte| matches!(byte, b'.' | b'+' | ..=b' '))
        && name.iter().filter(|byte| **byte == b'.').count() > 1
}

fn decode(path: &[u8]) -> Vec<u8> {
    let mut decoded = Vec::from_iter(percent_decode(path).map(|byte| byte.to_ascii_lowercase()));
    for (lookalike, plain) in LOOKALIKES {
        let (mut replaced, mut rest) = (Vec::new(), 0);
        for found in memmem::find_iter(&decoded, lookalike) {
            replaced.extend([&decoded[rest..found], plain].concat());
            rest = found + lookalike.len();
        }
        decoded.splice(..rest, replaced);
    }
    decoded
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_step_up_is_found() {
        let dots = [".", "%2e", "%2E", "%252e", "%%32%65", "%c0%ae", "%u002E", "%ef%bc%8e", "．"];
        for (first, second) in dots.iter().flat_map(|a| dots.map(|b| (a, b))) {
            for before in ["/", "/a//", "/a%2f", "/a\\", "/a%255C", "/a%c0%af"] {
                for after in ["", "/x", "%2Fx", "\\x", ";a=b/x", "%00/x", "%20/x", "%09", "%3fx"] {
                    let path = format!("{before}{first}{second}{after}");
                    assert!(may_climb(path.as_bytes()), "{path}");
                }
            }
        }
        assert!(may_climb(b"/%25252525252e%25252525252e/"));
    }

    #[test]
    fn ordinary_paths_pass() {
        for path in [
            "/",
            "//a/./b",
            "/a..b/..c/d..",
            "/v1...v2",
            "/a%2Fb/100%25/%",
            "/caf%C3%A9/é",
            "/.git",
        ] {
            assert!(!may_climb(path.as_bytes()), "{path}");
        }
    }
}
