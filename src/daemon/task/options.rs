//! What a submitter says about a task, and what stays with it for life.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::error::{Result, TaskError};
use super::term::Term;
use super::tracestate::MAX_TRACESTATE;

/// The longest name or header value, in bytes.
pub const MAX_NAME: usize = 256;

/// The most labels of one task.
pub const MAX_LABELS: usize = 8;

/// The most retries that a task can ask for, as for a pool.
const MAX_RETRIES: u32 = 1_000_000;

/// Both backends store these as JSON under the names of the fields, so a new option needs no
/// migration, and a field is never renamed.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Options {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub class: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    /// The callback that is told of the outcome.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub callback: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content_type: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub traceparent: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tracestate: Option<String>,
    /// In place of the pool's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<Duration>,
    /// In place of the pool's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retries: Option<u32>,
    /// The name of the token that it was submitted with, unless that was the owner's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub caller: Option<String>,
    /// Texts to find it by, each once.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub labels: Vec<String>,
    /// Tasks with one such name merge while they wait, and never run together.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unique: Option<String>,
}

impl Options {
    /// Each text but the labels, with its name and the most bytes that it may have.
    #[inline]
    fn named_texts(&self) -> [(&'static str, &Option<String>, usize); 8] {
        let Self { class, key, callback, content_type, traceparent, tracestate, .. } = self;
        [
            ("class", class, MAX_NAME),
            ("key", key, MAX_NAME),
            ("unique name", &self.unique, MAX_NAME),
            ("callback", callback, MAX_NAME),
            ("token's name", &self.caller, MAX_NAME),
            ("content type", content_type, MAX_NAME),
            ("traceparent", traceparent, MAX_NAME),
            ("tracestate", tracestate, MAX_TRACESTATE),
        ]
    }

    /// All that the task can be found by.
    pub fn terms(&self) -> impl Iterator<Item = Term<'_>> {
        let labels = self.labels.iter().map(|label| Term::Label(label));
        labels
            .chain(self.key.as_deref().map(Term::Key))
            .chain(self.caller.as_deref().map(Term::Caller))
            .chain(self.unique_name())
    }

    /// The bytes of its texts.
    pub fn size(&self) -> usize {
        let named = self.named_texts();
        named
            .iter()
            .filter_map(|(_, text, _)| text.as_ref())
            .chain(&self.labels)
            .map(String::len)
            .sum()
    }

    pub fn unique_name(&self) -> Option<Term<'_>> {
        let caller = self.caller.as_deref().unwrap_or_default();
        self.unique.as_deref().map(|name| Term::Unique { caller, name })
    }

    /// The option, if any, for which one task cannot stand for both submits.
    pub fn conflict(&self, other: &Self) -> Option<&'static str> {
        let callbacks = self.callback.as_ref().zip(other.callback.as_ref());
        let callback = callbacks.is_some_and(|(own, other)| own != other).then_some("callback");
        (self.key != other.key).then_some("key").or(callback)
    }

    /// Takes what goes with the payload of a newer submit, and what that adds.
    pub fn merge_newer(&mut self, newer: &Self) {
        self.content_type.clone_from(&newer.content_type);
        self.callback = self.callback.take().or_else(|| newer.callback.clone());
        self.labels = newest_labels(&self.labels, &newer.labels);
    }

    /// Takes what an older submit adds.
    pub fn merge_older(&mut self, older: &Self) {
        self.callback = self.callback.take().or_else(|| older.callback.clone());
        self.labels = newest_labels(&older.labels, &self.labels);
    }

    /// The most bytes that its labels take in JSON.
    pub fn most_label_bytes(&self) -> usize {
        self.labels.iter().map(|label| 6 * label.len() + 16).sum()
    }

    pub fn check(&self) -> Result<()> {
        if self.timeout.is_some_and(|timeout| timeout < Duration::from_millis(1)) {
            return Err(TaskError::Invalid("the timeout must be at least 1ms".into()));
        }
        if self.retries.is_some_and(|retries| retries > MAX_RETRIES) {
            return Err(TaskError::Invalid(format!("retries must be at most {MAX_RETRIES}")));
        }
        if self.labels.len() > MAX_LABELS {
            return Err(TaskError::Invalid(format!("a task has at most {MAX_LABELS} labels")));
        }
        if self.labels.iter().any(String::is_empty) {
            return Err(TaskError::Invalid("a label is empty".into()));
        }
        // An unset variable in a client would otherwise make all of its tasks one.
        if self.unique.as_deref() == Some("") {
            return Err(TaskError::Invalid("the unique name is empty".into()));
        }
        for (name, text, limit) in self.named_texts() {
            check_size(name, text.as_ref().map_or(0, String::len), limit)?;
        }
        self.labels.iter().try_for_each(|label| check_size("label", label.len(), MAX_NAME))
    }
}

/// Each label once, without the oldest where there are too many.
fn newest_labels(older: &[String], newer: &[String]) -> Vec<String> {
    let older = older.iter().filter(|label| !newer.contains(label));
    let mut all = Vec::from_iter(older.chain(newer).cloned());
    all.split_off(all.len().saturating_sub(MAX_LABELS))
}

pub fn check_size(name: &str, size: usize, limit: usize) -> Result<()> {
    if size <= limit {
        return Ok(());
    }
    Err(TaskError::TooLarge(format!("the {name} has {size} bytes, and the limit is {limit}")))
}

#[cfg(test)]
impl Options {
    /// Options that take as many bytes in JSON as any of a shared task can, but for labels.
    pub fn largest() -> Self {
        let name = || Some("\u{1}".repeat(MAX_NAME));
        Self {
            class: name(),
            key: name(),
            callback: name(),
            content_type: name(),
            traceparent: name(),
            tracestate: Some("\"".repeat(MAX_TRACESTATE)),
            timeout: Some(Duration::MAX),
            retries: Some(MAX_RETRIES),
            caller: Some("n".repeat(64)),
            labels: Vec::new(),
            unique: None,
        }
    }
}
