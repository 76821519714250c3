//! An index of a pool's unfinished tasks by label, key and caller. It is built as they are read.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;

use super::store::Seq;
use crate::daemon::task::{Options, Term};

/// A term stands as a hash of 64 bits whose key is secret, so no two are expected to meet.
#[derive(Default)]
pub struct LiveTerms {
    hasher: RandomState,
    entries: BTreeSet<(u64, Seq)>,
}

impl LiveTerms {
    pub fn add(&mut self, seq: Seq, options: &Options) {
        self.entries.extend(options.terms().map(|term| (self.hasher.hash_one(term), seq)));
    }

    /// Without `options`, as for a damaged task, it goes through the whole index.
    pub fn remove(&mut self, seq: Seq, options: Option<&Options>) {
        let Some(options) = options else { return self.entries.retain(|entry| entry.1 != seq) };
        for term in options.terms() {
            self.entries.remove(&(self.hasher.hash_one(term), seq));
        }
    }

    pub fn tasks_with(&self, term: Term) -> TasksWith<'_> {
        TasksWith { entries: &self.entries, hash: self.hasher.hash_one(term) }
    }
}

/// The tasks that have one term.
#[derive(Clone, Copy)]
pub struct TasksWith<'a> {
    entries: &'a BTreeSet<(u64, Seq)>,
    hash: u64,
}

impl<'a> TasksWith<'a> {
    pub fn contains(self, seq: Seq) -> bool {
        self.entries.contains(&(self.hash, seq))
    }

    pub fn newest(self, within: &Range<Seq>) -> impl Iterator<Item = Seq> + use<'a> {
        let entries = self.entries.range((self.hash, within.start)..(self.hash, within.end));
        entries.rev().map(|entry| entry.1)
    }
}
