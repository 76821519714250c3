//! The `tracestate` of W3C Trace Context.

/// What the spec asks every system to pass on.
pub const MAX_TRACESTATE: usize = 512;
/// Entries longer than this are the first to be left out.
const LONG_ENTRY: usize = 128;

/// Shortens a list by whole entries, in the spec's order, since tracing must not fail a task.
pub fn fit_tracestate(list: &str) -> Option<String> {
    let is_printable = |entry: &&str| entry.bytes().all(|byte| matches!(byte, b' '..=b'~'));
    let entries = list.split(',').map(str::trim_ascii).filter(|entry| !entry.is_empty());
    // The spec allows no more entries than this.
    let mut entries = Vec::from_iter(entries.filter(is_printable).take(32));
    while entries.iter().map(|entry| entry.len() + 1).sum::<usize>() > MAX_TRACESTATE + 1 {
        let long = entries.iter().rposition(|entry| entry.len() > LONG_ENTRY);
        entries.remove(long.unwrap_or(entries.len() - 1));
    }
    (!entries.is_empty()).then(|| entries.join(","))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_list_loses_its_long_entries_and_then_its_last() {
        let entry = |key: char, len: usize| format!("{key}={}", "x".repeat(len - 2));
        let fit = |entries: &[String]| fit_tracestate(&entries.join(" , ")).unwrap();
        let exact = [entry('a', 255), entry('b', 256)];
        assert_eq!(fit(&exact), exact.join(","));
        let short = ['b', 'c', 'd', 'e', 'f'].map(|key| entry(key, 120));
        assert_eq!(fit(&[&[entry('a', 129)], &short[..]].concat()), short[..4].join(","));
        assert_eq!(fit_tracestate(" ,a=\n1,"), None);
    }
}
