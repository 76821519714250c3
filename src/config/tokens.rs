//! `[tokens.NAME]`: who may use the API beside its owner, and for what.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use super::change::Change;
use super::de::{OneOrList, keys};
use super::error::{Fault, check_name};
use super::machine::Machine;
use super::secret::{Secret, SecretTable};

/// The name of whoever holds the daemon's own token, or uses its Unix socket.
pub(crate) const OWNER: &str = "owner";
const SHORTEST_SECRET: usize = 16;
/// A request's headers must have room for it.
const LONGEST_SECRET: usize = 4096;

keys! {
    #[serde(rename = "Token")]
    pub(super) struct TokenTable {
        /// Where its secret is kept. Give a list of the old and the new one to rotate it.
        secret: OneOrList<SecretTable>,
        /// What its holder may do.
        allow: Vec<Right>,
        /// The pools that it may use. Default: all.
        pools: Option<BTreeSet<String>>,
    }
}

/// Something that a token may do.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, serde::Deserialize)]
#[cfg_attr(feature = "daemon", derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Right {
    /// Submit tasks, and read those that it submitted.
    Submit,
    /// See the status and every task.
    Read,
    /// Read, and cancel, retry, pause, reload and back up.
    Operate,
    /// Scrape the metrics.
    Metrics,
}

impl fmt::Display for Right {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Submit => "submit",
            Self::Read => "read",
            Self::Operate => "operate",
            Self::Metrics => "metrics",
        })
    }
}

/// One token.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct TokenSettings {
    /// Any of them is accepted. One is empty if it is missing, or in a mode that reads none.
    pub secrets: Vec<Secret>,
    /// With `Operate` it has `Read` too.
    pub allow: BTreeSet<Right>,
    /// `None` for all.
    pub pools: Option<BTreeSet<String>>,
}

/// By name.
pub(crate) type Tokens = BTreeMap<String, TokenSettings>;

/// Refuses text that is easy to guess, or that a header cannot carry.
pub(crate) fn check_secret(secret: &str) -> Result<(), String> {
    let fits = (SHORTEST_SECRET..=LONGEST_SECRET).contains(&secret.len());
    if fits && secret.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Ok(());
    }
    Err(format!(
        "must be {SHORTEST_SECRET} or more ASCII characters (at most {LONGEST_SECRET}), on one \
         line and with no spaces"
    ))
}

pub(super) fn check(
    tables: BTreeMap<String, TokenTable>,
    is_pool: impl Fn(&str) -> bool,
    machine: &Machine,
) -> Result<Tokens, Fault> {
    let (mut tokens, mut holders) = (Tokens::new(), BTreeMap::new());
    for (name, table) in tables {
        check_name(&name, &name)?;
        if name == OWNER {
            return Err(Fault::new(&name, "is the name of the daemon's own token: choose another"));
        }
        let token = machine.within(&name, || check_one(table, &is_pool, machine))?;
        for secret in token.secrets.iter().map(Secret::expose).filter(|text| !text.is_empty()) {
            let holder = holders.entry(secret.to_owned()).or_insert_with(|| name.clone());
            if *holder != name {
                let cause = format!("is that of tokens.{holder} too: each token needs its own");
                return Err(Fault::new("secret", cause).under(&name));
            }
        }
        tokens.insert(name, token);
    }
    Ok(tokens)
}

fn check_one(
    TokenTable { secret: sources, allow, pools }: TokenTable,
    is_pool: impl Fn(&str) -> bool,
    machine: &Machine,
) -> Result<TokenSettings, Fault> {
    let sources = sources.into_list();
    for (key, is_empty) in [
        ("secret", sources.is_empty()),
        ("allow", allow.is_empty()),
        ("pools", pools.as_ref().is_some_and(BTreeSet::is_empty)),
    ] {
        if is_empty {
            return Err(Fault::new(key, "is an empty list; to revoke the token, remove its table"));
        }
    }
    if sources.iter().any(|source| source.prefix.is_some()) {
        return Err(Fault::new("secret", "has a prefix, which only a header takes"));
    }
    // Removing a pool must not be refused for a token that still names it.
    for pool in pools.iter().flatten().filter(|pool| !is_pool(pool)) {
        machine.warn("pools", &format!("has {pool:.64?}, which is no pool of this file"));
    }
    let mut allow = BTreeSet::from_iter(allow);
    if allow.contains(&Right::Operate) {
        allow.insert(Right::Read);
    }
    let secrets = sources.iter().map(|from| machine.checked_secret("secret", from, check_secret));
    Ok(TokenSettings { secrets: secrets.collect::<Result<_, _>>()?, allow, pools })
}

/// A change for each token that differs, such as `token none -> shop (submit; mail)`.
pub(super) fn diff(old: &Tokens, new: &Tokens) -> Vec<Change> {
    let names = BTreeSet::from_iter(old.keys().chain(new.keys()));
    let changes = names.into_iter().filter(|name| old.get(*name) != new.get(*name)).map(|name| {
        let show = |tokens: &Tokens| tokens.get(name).map_or("none".into(), |t| describe(name, t));
        let (old, mut new) = (show(old), show(new));
        if old == new {
            new += " with another secret";
        }
        Change { key: "token", values: Some((old, new)) }
    });
    changes.collect()
}

fn describe(name: &str, TokenSettings { secrets, allow, pools }: &TokenSettings) -> String {
    let mut parts = vec![Vec::from_iter(allow.iter().map(Right::to_string)).join(", ")];
    parts.extend(pools.clone().map(|pools| format!("in {}", Vec::from_iter(pools).join(", "))));
    let usable = secrets.iter().filter(|secret| !secret.expose().is_empty()).count();
    parts.extend((usable != 1).then(|| format!("{usable} secrets")));
    format!("{name} ({})", parts.join("; "))
}
