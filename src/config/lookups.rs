//! What was found on the machine for each program, file and secret that the settings name.
//!
//! The machine changes under a running daemon. A reload is judged by what its save brings in, so
//! that one pool's lost program does not keep the operator from retuning the others.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt;

use super::error::Fault;

/// By the full key and what it asks for. `None` stands for something that was never found,
/// or for a token's secret that has gone.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Found(BTreeMap<(Vec<String>, String), Option<OsString>>);

impl Found {
    pub fn extend(&mut self, newer: &Self) {
        self.0.extend(newer.0.clone());
    }

    pub fn lacks_a_token(&self) -> bool {
        self.0.iter().any(|((key, _), found)| key[0] == "tokens" && found.is_none())
    }
}

impl fmt::Debug for Found {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(hidden)")
    }
}

/// What becomes of a file that names something which is missing.
#[derive(Clone, Copy)]
pub(crate) enum Missing<'a> {
    Refuse,
    /// A pool that names it cannot start, and the others can. So it is with a token.
    HoldPool,
    /// The file is refused, unless the settings in effect name the same thing.
    RefuseIfNew(&'a Found),
}

pub(super) struct Lookups<'a> {
    missing: Missing<'a>,
    pub found: RefCell<Found>,
    pub warnings: RefCell<Vec<Fault>>,
    never_found: RefCell<Option<String>>,
}

impl<'a> Lookups<'a> {
    pub fn new(missing: Missing<'a>) -> Self {
        let (found, warnings, never_found) = Default::default();
        Self { missing, found, warnings, never_found }
    }

    #[cfg(feature = "daemon")]
    pub fn is_reload(&self) -> bool {
        matches!(self.missing, Missing::RefuseIfNew(_))
    }

    /// What `find` finds, or else what it found before. `None` is for a pool that cannot start, or
    /// a secret that lets nobody in.
    pub fn look(
        &self,
        key: Vec<String>,
        asked: String,
        find: impl FnOnce() -> Result<OsString, String>,
    ) -> Result<Option<OsString>, String> {
        let may_lack = key[0] == "pools" || key[0] == "tokens";
        let (is_read_again, entry) = (may_lack || key == ["service", "tls"], (key, asked));
        let before = match self.missing {
            Missing::RefuseIfNew(Found(before)) => before.get(&entry).cloned(),
            Missing::HoldPool if may_lack => Some(None),
            _ => None,
        };
        let found = match before {
            // Only a start reads these, so a rotated one must not look like a change of the file.
            Some(before) if !is_read_again => before,
            None => Some(find()?),
            Some(before) => find().map_or_else(|cause| self.go_on(&entry.0, &cause, before), Some),
        };
        self.found.borrow_mut().0.insert(entry, found.clone());
        Ok(found)
    }

    fn go_on(&self, key: &[String], cause: &str, before: Option<OsString>) -> Option<OsString> {
        let before = before.filter(|_| key[0] != "tokens");
        let effect = if key[0] == "tokens" {
            "that secret lets nobody in until it is put right"
        } else if key[0] == "service" {
            "the certificate that was read before is still served"
        } else if before.is_some() {
            "the pool keeps the setting that it had"
        } else {
            let key = key[2..].join(".");
            self.never_found.borrow_mut().get_or_insert_with(|| format!("{key} {cause}"));
            "the pool is held until that is put right"
        };
        let warning = Fault { key: key.into(), cause: format!("{cause}; {effect}") };
        self.warnings.borrow_mut().push(warning);
        before
    }

    /// The first thing since the last call that is missing, and has never been found.
    pub fn take_never_found(&self) -> Option<String> {
        self.never_found.take()
    }
}
