//! `hotpool set`

use std::fmt::Display;
use std::fs::File;
use std::path::Path;
use std::time::Duration;

use crate::config::{self, Mode, Settings};
use anyhow::{Context, Result};
use toml_edit::{DocumentMut, InlineTable, Item, Key, Table, TableLike, Value};

use super::client::{Client, segment};
use super::exit::Exit;
use super::locate::{LOCAL_FILE, file_of, folder_of};
use super::options::GlobalOptions;
use super::replace::replace;
use super::{reload, term};
use crate::daemon::wire::{Change, Check, Timestamp, TotalSet, TotalState};

/// How long another `set` is kept waiting. The daemon has read this save by then, and may be
/// starting workers for it.
const LOCK_PATIENCE: Duration = Duration::from_millis(500);
/// How long the daemon gets to see that a refused change has been taken back.
const UNDO_PATIENCE: Duration = Duration::from_secs(2);
/// The keys that hold on all machines, where the value in force need not be this file's.
const TOTALS: [&str; 2] = ["total_workers", "total_rate"];

/// Change settings in the file, and wait for the swap
///
/// The file keeps its comments, owner, mode and symlinks. If the change is refused, it is taken
/// back.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  hotpool set checksum.workers 16
  hotpool set mail.rate 100/s mail.backoff.max 1m
  hotpool set service.stop_timeout 2m
  hotpool set --unset mail.rate")]
pub struct Args {
    /// Pairs of POOL.KEY and a value, which is TOML or else a string
    #[arg(
        value_name = "KEY VALUE",
        required_unless_present = "unset",
        allow_negative_numbers = true
    )]
    pairs: Vec<String>,
    /// Remove a key, so that its default applies
    #[arg(long, value_name = "KEY")]
    unset: Vec<String>,
}

impl Args {
    fn edits(&self) -> Result<Vec<(&str, Option<&str>)>> {
        let mut edits: Vec<_> = self.unset.iter().map(|key| (key.as_str(), None)).collect();
        let mut words = self.pairs.iter().map(String::as_str);
        while let Some(word) = words.next() {
            let pair = word.split_once('=').or_else(|| Some((word, words.next()?)));
            let (key, value) =
                pair.ok_or_else(|| Exit::Usage.because(format!("{word} needs a value")))?;
            edits.push((key, Some(value)));
        }
        Ok(edits)
    }
}

pub async fn run(args: Args, options: &GlobalOptions) -> Result<()> {
    change(&args.edits()?, options).await
}

/// Gives each key its value, or removes it, and prints what that changed.
pub async fn change(edits: &[(&str, Option<&str>)], options: &GlobalOptions) -> Result<()> {
    let daemon = Client::find_if_running(options).await?;
    // A daemon that was found by the file in this folder is meant to read that file.
    let names_file = options.config.is_some()
        || daemon.as_ref().is_some_and(|(_, status)| {
            let (ours, theirs) = (Path::new(LOCAL_FILE), file_of(status));
            options.socket.is_none() && ours.exists() && folder_of(ours) != folder_of(&theirs)
        });
    let path = match &daemon {
        Some((Client::Unix(_), status)) if !names_file => file_of(status),
        _ => options.config_path(),
    };
    let real = path.canonicalize().with_context(|| format!("cannot find {}", path.display()))?;
    // On the folder, since the file is replaced. It keeps one `set` from undoing another.
    let folder = File::open(real.parent().unwrap_or(&real))?;
    folder.lock()?;
    let old = crate::reload::read_whole(&path)?;
    let new = edit(&old, edits, &path)?;
    // A file without handlers is for the library, and stays so.
    let parses = |mode| Settings::parse(&old, &path, mode).is_ok();
    let library = daemon.is_none() && !parses(Mode::Client) && parses(Mode::Library);
    let check = |text: &str| {
        let mode = if library { Mode::Library } else { Mode::Client };
        Ok(Settings::parse(text, &path, mode).map(drop)?)
    };
    if let Err(refusal) = check(&new) {
        return Err(blame(refusal, check(&old), &path));
    }
    let save = |text: &str| {
        replace(&real, &folder, text).with_context(|| format!("cannot replace {}", real.display()))
    };
    let (mut changes, mut totals, mut unsent) = (None, Vec::new(), Ok(Vec::new()));
    if let Some((client, status)) = &daemon {
        if file_of(status).canonicalize().ok().as_ref() != Some(&real) {
            let (theirs, ours) = (&status.config.path, real.display());
            return Err(Exit::Usage.because(format!("the daemon reads {theirs}, not {ours}")));
        }
        let check = async |text: &str| client.post::<Check>("/v1/check", text.into()).await;
        if let Err(refusal) = check(&new).await {
            return Err(blame(refusal, check(&old).await.map(drop), &path));
        }
        let before = client.status().await?.config.reloads.pop().map(|last| last.at);
        save(&new)?;
        let mut applying = std::pin::pin!(apply(client, &path, &new, before));
        let applied = match tokio::time::timeout(LOCK_PATIENCE, &mut applying).await {
            Ok(applied) => applied,
            Err(_) => {
                folder.unlock()?;
                applying.await
            }
        };
        if applied.as_ref().is_err_and(|error| Exit::of(error) == Exit::InvalidConfig) {
            folder.lock()?;
            let now = crate::reload::read_whole(&path)?;
            save(&if now == new { old } else { undo(&now, &old, edits, &path)? })?;
            folder.unlock()?;
            let _ = tokio::time::timeout(UNDO_PATIENCE, reload::request(client, Vec::new())).await;
        }
        changes = Some(applied?);
        folder.unlock()?;
        totals = set_totals(client, edits).await?;
    } else {
        save(&new)?;
        unsent = unsent_totals(edits, [&old, &new], &path);
    }
    let path = path.display().to_string();
    match changes {
        _ if options.json => {
            let mut answer = serde_json::json!({ "path": path, "changes": changes });
            if !totals.is_empty() {
                answer["totals"] = serde_json::json!(totals);
            }
            term::json(&answer)?
        }
        Some(changes) if changes.is_empty() && !totals.is_empty() => {}
        Some(changes) => reload::print(&changes, "no change")?,
        None => term::say(&format!("{}: saved; no daemon is running", term::line(&path)))?,
    }
    unsent?.iter().for_each(|warning| term::warn(warning));
    for TotalSet { state, summary } in totals {
        match state {
            TotalState::Overruled => return Err(Exit::Refused.because(summary)),
            TotalState::Unconfirmed => term::warn(&summary),
            _ if options.json => {}
            TotalState::InForce | TotalState::NotShared => term::say(&term::line(&summary))?,
        }
    }
    Ok(())
}

/// The pool and the key of each total among the edited keys.
fn totals_in(edits: &[(&str, Option<&str>)]) -> Vec<(String, String)> {
    let total = |key| {
        let names = names_in(key);
        match Vec::from_iter(names.iter().map(String::as_str))[..] {
            [pool, key] | ["pools", pool, key] if TOTALS.contains(&key) => {
                Some((pool.into(), key.into()))
            }
            _ => None,
        }
    };
    edits.iter().filter_map(|(key, _)| total(key)).collect()
}

/// Has each of those hold on all machines, even if the file had that value.
async fn set_totals(client: &Client, edits: &[(&str, Option<&str>)]) -> Result<Vec<TotalSet>> {
    let mut answers = Vec::new();
    for (pool, key) in totals_in(edits) {
        let path = format!("/v1/pools/{}/totals?key={key}", segment(&pool));
        answers.push(client.post(&path, Vec::new()).await?);
    }
    Ok(answers)
}

/// A warning for each total that was saved with no daemon running, given the file before and after.
/// It fails for one that the file had already, which the daemon's next start will not see as a change.
fn unsent_totals(
    edits: &[(&str, Option<&str>)],
    texts: [&str; 2],
    path: &Path,
) -> Result<Vec<String>> {
    let files = texts.map(|text| Settings::parse(text, path, Mode::Client).ok());
    let mut warnings = Vec::new();
    for (pool, key) in totals_in(edits) {
        let [old, new] = files.each_ref().map(|file| file.as_ref()?.pools.get(&pool));
        let Some((old, new)) = old.zip(new).filter(|(old, new)| old.shared && new.shared) else {
            continue;
        };
        let is_same = match key.as_str() {
            "total_workers" => old.total_workers == new.total_workers,
            _ => old.total_rate == new.total_rate,
        };
        let advice = "to change it now, run this where a daemon is running";
        if is_same {
            return Err(Exit::Unreachable.because(format!(
                "{pool}: {key} of all machines has not changed, since the file had that value; {advice}"
            )));
        }
        warnings.push(format!(
            "{pool}: the other machines keep their {key} until this daemon starts; {advice}"
        ));
    }
    Ok(warnings)
}

/// Says what to do if the edited file is refused for a fault that it had `before` the edit too.
fn blame(refusal: anyhow::Error, before: Result<()>, path: &Path) -> anyhow::Error {
    // The edit may have moved the fault to another line, so only what follows that is compared.
    let fault = |error: &anyhow::Error| Some(error.to_string().split_once(": ")?.1.to_owned());
    match before {
        Err(old) if Exit::of(&old) == Exit::InvalidConfig && fault(&old) == fault(&refusal) => {
            in_the_way(old, path)
        }
        _ => refusal,
    }
}

fn in_the_way(fault: impl Display, path: &Path) -> anyhow::Error {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.into());
    Exit::InvalidConfig.because(format!(
        "{fault}\n\
         nothing was changed: that fault was in the file already, and a file applies whole or not at all\n  \
         1. mend it in {}, or take back the edit that made it\n  \
         2. run this command again\n\
         the rest of that edit applies once the file is mended; `hotpool check FILE` shows what a copy would change",
        path.display()
    ))
}

/// Waits for the saved file to apply, and gives what it changed. `before` is the time of the last
/// reload before the save.
async fn apply(
    client: &Client,
    path: &Path,
    text: &str,
    before: Option<Timestamp>,
) -> Result<Vec<Change>> {
    let hash = crate::reload::hash(text);
    // The watcher may be quicker than the request, and the request also waits for earlier saves
    // whose workers are still starting. So the history says what this save did.
    let recorded = async || {
        let mut reloads = client.status().await?.config.reloads.into_iter();
        anyhow::Ok(reloads.find(|reload| Some(reload.at) > before && reload.hash == hash))
    };
    let watch = async {
        loop {
            tokio::time::sleep(Duration::from_millis(100)).await;
            if let Some(reload) = recorded().await? {
                return Ok(reload.changes);
            }
        }
    };
    let answer = tokio::select! {
        changes = watch => return changes,
        answer = reload::request(client, Vec::new()) => answer,
    };
    match recorded().await? {
        Some(reload) => Ok(reload.changes),
        None => {
            let answer = answer?;
            reload::refuse_stale_copy(path, text, &answer).map(|()| answer.changes)
        }
    }
}

/// Gives the edited keys their `old` values again, in a file that has since had other changes.
fn undo(now: &str, old: &str, edits: &[(&str, Option<&str>)], path: &Path) -> Result<String> {
    let old = toml::Value::Table(old.parse()?);
    let value = |key: &str| {
        let inside = |table| {
            names_in(key).iter().try_fold(table, |table: &toml::Value, name| table.get(name))
        };
        old.get("pools").and_then(inside).or_else(|| inside(&old)).map(ToString::to_string)
    };
    let values = Vec::from_iter(edits.iter().map(|(key, _)| (*key, value(key))));
    edit(now, &Vec::from_iter(values.iter().map(|(key, value)| (*key, value.as_deref()))), path)
}

/// The parts of a dotted key. One with a dot of its own is quoted, as in TOML.
fn names_in(key: &str) -> Vec<String> {
    match Key::parse(key) {
        Ok(names) => names.iter().map(|name| name.get().into()).collect(),
        Err(_) => key.split('.').map(String::from).collect(),
    }
}

fn edit(text: &str, edits: &[(&str, Option<&str>)], path: &Path) -> Result<String> {
    let body = text.trim_start_matches('\u{feff}');
    let Ok(mut document) = body.parse::<DocumentMut>() else {
        // This error gives the line without quoting it.
        Settings::parse(text, path, Mode::Library).map_err(|fault| in_the_way(fault, path))?;
        anyhow::bail!("{} cannot be edited", path.display());
    };
    for (key, value) in edits {
        let refuse = |cause: &str| Exit::InvalidConfig.because(format!("{key} {cause}"));
        let names = names_in(key);
        let mut names = Vec::from_iter(names.iter().map(String::as_str));
        let pools = document.get("pools").and_then(Item::as_table_like);
        let pools: Vec<_> =
            pools.iter().flat_map(|pools| pools.iter()).map(|(name, _)| name).collect();
        if pools.contains(&names[0]) || !["pools", "service", "nats"].contains(&names[0]) {
            names.insert(0, "pools");
        }
        match names[..] {
            ["pools", pool, _, ..] if pools.contains(&pool) => {}
            ["pools", pool, _, ..] => {
                let why = format!("there is no pool {pool}; the pools are {}", pools.join(", "));
                return Err(Exit::Refused.because(why));
            }
            ["pools", ..] => {
                return Err(refuse(&format!(
                    "is not POOL.KEY; the pools are {}",
                    pools.join(", ")
                )));
            }
            _ => {}
        }
        let last = names.pop().unwrap_or_default();
        let mut table: &mut dyn TableLike = document.as_table_mut();
        for (depth, name) in names.iter().enumerate() {
            let empty = if depth == 0 { Table::new().into() } else { InlineTable::new().into() };
            let inner = table.entry(name).or_insert(empty).as_table_like_mut();
            table =
                inner.ok_or_else(|| refuse(&format!("cannot be set: {name} is not a table")))?;
        }
        let Some(value) = value else {
            let is_total = matches!(names[..], ["pools", _]) && TOTALS.contains(&last);
            if table.remove(last).is_none() && !is_total {
                return Err(refuse("is not in the file"));
            }
            continue;
        };
        let mut value: Value = value.trim().parse().unwrap_or_else(|_| (*value).into());
        if let Some(old) = table.get_mut(last).and_then(Item::as_value_mut) {
            *value.decor_mut() = old.decor().clone();
            *old = value;
        } else {
            table.insert(last, value.into());
        }
    }
    let mut edited = document.to_string();
    if body.contains("\r\n") {
        edited = edited.replace("\r\n", "\n").replace('\n', "\r\n");
    }
    let edited = format!("{}{edited}", &text[..text.len() - body.len()]);
    anyhow::ensure!(edited.len() <= config::MAX_FILE, "the file would be too large");
    Ok(edited)
}
