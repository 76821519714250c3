//! Task ids, which are opaque to users and tell the daemon where to look.

use std::fmt;

use serde::{Deserialize, Serialize};

/// `PREFIX-N` for task N of a journal, and `POOL.NONCE.N` for a shared task that was first stored
/// as message N of its pool's backlog. Any other text names no task.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct TaskId(pub String);

/// The parts of a shared task's id that lead to it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct SharedId<'a> {
    pub pool: &'a str,
    pub message: u64,
}

impl TaskId {
    pub fn local(prefix: &str, seq: i64) -> Self {
        Self([prefix, "-", &seq.to_string()].concat())
    }

    /// Its number, if it belongs to the journal with this prefix.
    pub fn as_local(&self, prefix: &str) -> Option<i64> {
        let digits = self.0.strip_prefix(prefix)?.strip_prefix('-')?;
        digits.starts_with(|first| ('1'..='9').contains(&first)).then(|| digits.parse().ok())?
    }

    /// The start of a shared id, which [`stored_as`](Self::stored_as) completes.
    pub fn unstored(pool: &str, nonce: u64) -> Self {
        Self(format!("{pool}.{:012x}", nonce >> 16))
    }

    pub fn stored_as(&self, message: u64) -> Self {
        Self(format!("{self}.{message}"))
    }

    /// `None` unless the id is a shared one, which can stand in a subject and match only itself.
    pub fn as_shared(&self) -> Option<SharedId<'_>> {
        let is_token = |text: &str| {
            let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
            (1..=128).contains(&text.len()) && text.bytes().all(plain)
        };
        let (pool, rest) = self.0.split_once('.')?;
        let (nonce, message) = rest.split_once('.')?;
        let message = message.parse().ok().filter(|message| *message > 0)?;
        (is_token(pool) && is_token(nonce)).then_some(SharedId { pool, message })
    }
}

impl fmt::Display for TaskId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_cannot_name_more_than_one_subject() {
        let id = TaskId::unstored("a-b", 15).stored_as(7);
        assert_eq!(id.as_shared(), Some(SharedId { pool: "a-b", message: 7 }));
        for text in ["0f-7", "a.*.7", "a.>.7", "a.0f.0", "a.0f.7.1", "a b.0f.7", ".0f.7", "a.\n.7"]
        {
            assert_eq!(TaskId(text.into()).as_shared(), None, "{text}");
        }
    }
}
