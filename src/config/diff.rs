//! The difference between two sets of settings.

use super::PoolSettings;

/// One setting that differs. It displays as `workers 8 -> 16`, or as `headers changed`.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Change {
    /// The key, within its table.
    pub key: &'static str,
    /// The old and the new value, unless they may hold a secret.
    pub values: Option<(String, String)>,
}

impl std::fmt::Display for Change {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.values {
            Some((old, new)) => write!(f, "{} {old} -> {new}", self.key),
            None => write!(f, "{} changed", self.key),
        }
    }
}

/// The settings of a pool that differ.
pub fn diff(old: &PoolSettings, new: &PoolSettings) -> Vec<Change> {
    todo!("{old:?} {new:?}")
}
