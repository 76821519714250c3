//! `hotpool set`

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::config::{self, Mode, Settings};
use anyhow::{Context, Result};
use toml_edit::{DocumentMut, InlineTable, Item, Table, TableLike, Value};

use super::client::Client;
use super::exit::Exit;
use super::options::GlobalOptions;
use super::{reload, term};
use crate::daemon::wire::{Change, Check, Status};

/// Change settings in the file, and wait for the swap
///
/// The file keeps its comments, owner, mode and symlinks. If the change is refused, the file is as
/// it was.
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
    let edits = args.edits()?;
    let daemon = Client::find_if_running(options).await?;
    let path = match &daemon {
        Some((Client::Unix(_), status)) if options.config.is_none() => {
            status.config.path.clone().into()
        }
        _ => options.config_path(),
    };
    let real = path.canonicalize().with_context(|| format!("cannot find {}", path.display()))?;
    // On the folder, since the file is replaced. It keeps one `set` from undoing another.
    let folder = File::open(real.parent().unwrap_or(&real))?;
    folder.lock()?;
    let old = crate::reload::read_whole(&path)?;
    let new = edit(&old, &edits, &path)?;
    // A file without handlers is for the library, and stays so.
    let parses = |mode| Settings::parse(&old, &path, mode).is_ok();
    let library = daemon.is_none() && !parses(Mode::Client) && parses(Mode::Library);
    Settings::parse(&new, &path, if library { Mode::Library } else { Mode::Client })?;
    let save = |text: &str| {
        replace(&real, &folder, text).with_context(|| format!("cannot replace {}", real.display()))
    };
    let mut changes = None;
    if let Some((client, status)) = &daemon {
        if Path::new(&status.config.path).canonicalize().ok().as_ref() != Some(&real) {
            let (theirs, ours) = (&status.config.path, real.display());
            return Err(Exit::Usage.because(format!("the daemon reads {theirs}, not {ours}")));
        }
        let planned: Check = client.post("/v1/check", new.clone().into()).await?;
        save(&new)?;
        let applied = apply(client, !planned.changes.is_empty()).await;
        if applied.as_ref().is_err_and(|error| Exit::of(error) == Exit::InvalidConfig) {
            save(&old)?;
            let _ = reload::request(client, Vec::new()).await;
        }
        changes = Some(applied?);
    } else {
        save(&new)?;
    }
    let path = path.display().to_string();
    match changes {
        _ if options.json => {
            Ok(term::json(&serde_json::json!({ "path": path, "changes": changes }))?)
        }
        Some(changes) => reload::print(&changes, "no change"),
        None => Ok(term::say(&format!("{}: saved; no daemon is running", term::line(&path)))?),
    }
}

/// Waits for the saved file to apply, and gives what it changed.
async fn apply(client: &Client, differs: bool) -> Result<Vec<Change>> {
    let reload = reload::request(client, Vec::new()).await?;
    if !reload.changes.is_empty() || !differs {
        return Ok(reload.changes);
    }
    // The watcher was quicker.
    let Status { config, .. } = client.status().await?;
    let earlier = config.reloads.into_iter().rfind(|earlier| earlier.hash == reload.hash);
    Ok(earlier.map(|earlier| earlier.changes).unwrap_or_default())
}

fn edit(text: &str, edits: &[(&str, Option<&str>)], path: &Path) -> Result<String> {
    let body = text.trim_start_matches('\u{feff}');
    let Ok(mut document) = body.parse::<DocumentMut>() else {
        // This error gives the line without quoting it.
        Settings::parse(text, path, Mode::Library)?;
        anyhow::bail!("{} cannot be edited", path.display());
    };
    for (key, value) in edits {
        let refuse = |cause: &str| Exit::InvalidConfig.because(format!("{key} {cause}"));
        let mut names: Vec<_> = key.split('.').collect();
        let pools = document.get("pools").and_then(Item::as_table_like);
        let pools: Vec<_> =
            pools.iter().flat_map(|pools| pools.iter()).map(|(name, _)| name).collect();
        if pools.contains(&names[0]) || !["pools", "service", "nats"].contains(&names[0]) {
            names.insert(0, "pools");
        }
        if names[0] == "pools" && !(names.len() > 2 && pools.contains(&names[1])) {
            return Err(refuse(&format!("is not POOL.KEY; the pools are {}", pools.join(", "))));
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
            table.remove(last).ok_or_else(|| refuse("is not in the file"))?;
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

/// Puts a whole new file in place, with the owner and mode of the old.
fn replace(path: &Path, folder: &File, text: &str) -> std::io::Result<()> {
    // A rename needs no right to the file itself, so a read-only file has to be asked.
    rustix::fs::access(path, rustix::fs::Access::WRITE_OK)?;
    let old = fs::metadata(path)?;
    let mut new = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    new.write_all(text.as_bytes())?;
    std::os::unix::fs::fchown(&new, Some(old.uid()), Some(old.gid()))?;
    new.as_file().set_permissions(old.permissions())?;
    new.as_file().sync_all()?;
    new.into_temp_path().persist(path)?;
    folder.sync_all()
}
