//! The start of a payload, by which people tell one task from another.

/// The characters of a payload that a task shows.
const INPUT_CHARS: usize = 200;
/// The most bytes that those can take.
pub const INPUT_BYTES: usize = 4 * INPUT_CHARS;

/// Bytes that are not UTF-8 show as U+FFFD.
pub fn input_of(payload: &[u8]) -> String {
    // In ASCII, which most payloads are, a byte is a character.
    let start = &payload[..payload.len().min(INPUT_CHARS)];
    if let Some(text) = str::from_utf8(start).ok().filter(|text| text.is_ascii()) {
        return text.into();
    }
    let text = String::from_utf8_lossy(&payload[..payload.len().min(INPUT_BYTES)]);
    let end = text.char_indices().nth(INPUT_CHARS).map_or(text.len(), |(at, _)| at);
    text[..end].into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_input_ends_between_characters_however_wide_they_are() {
        for wide in ["a", "é", "€", "🦀"] {
            let payload = format!("x{}", wide.repeat(900));
            assert_eq!(input_of(payload.as_bytes()), format!("x{}", wide.repeat(199)));
        }
        assert_eq!(input_of(b"a\xff\0"), "a\u{fffd}\0");
    }
}
