//! `hotpool reload`

use std::path::Path;

use anyhow::Result;

use super::client::Client;
use super::exit::Exit;
use super::locate::{LOCAL_FILE, file_of, folder_of};
use super::options::GlobalOptions;
use super::term;
use crate::config;
use crate::daemon::service::release::real;
use crate::daemon::wire::{Change, Reload, ReloadRequest};
use crate::reload::after_refusal;

/// Make the daemon read its file now, and wait for the swap
///
/// A save applies by itself. This also reads secrets again, and fails if the file is refused.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  hotpool reload
  hotpool reload --restart resize")]
pub struct Args {
    /// Start new processes for this pool although its settings are the same, to roll out new code
    #[arg(long, value_name = "POOL", num_args = 1..)]
    restart: Vec<String>,
}

pub async fn run(args: Args, options: &GlobalOptions) -> Result<()> {
    let client = Client::find(options).await?;
    // The file by which the daemon was found is the one that is meant.
    let meant = options.url.is_none() && (options.socket.is_none() || options.config.is_some());
    let ours = options.config.clone().unwrap_or_else(|| LOCAL_FILE.into());
    let theirs = file_of(&client.status().await?);
    if meant && ours.exists() && theirs.exists() {
        refuse_another_release(&ours, &theirs, !args.restart.is_empty())?;
    }
    let text = config::read(&ours).ok();
    let reload = request(&client, args.restart).await.map_err(|error| match Exit::of(&error) {
        exit @ Exit::InvalidConfig => {
            exit.because(format!("{error}; {}", after_refusal(&error.to_string())))
        }
        _ => error,
    })?;
    if let Some(text) = text.filter(|_| meant && ours.file_name() == theirs.file_name()) {
        refuse_stale_copy(&ours, &text, &reload)?;
    }
    if options.json {
        return Ok(term::json(&reload)?);
    }
    reload.warnings.iter().for_each(|warning| term::warn(warning));
    print(&reload.changes, "no change: the daemon already runs what the file says")
}

/// A daemon that was started inside one release stays there, and would roll out its old code.
fn refuse_another_release(ours: &Path, theirs: &Path, restarts: bool) -> Result<()> {
    if folder_of(ours) == folder_of(theirs) || (real(ours) == real(theirs) && !restarts) {
        return Ok(());
    }
    Err(Exit::Usage.because(format!(
        "the daemon reads {}, not {}, so nothing was reloaded; start it with a --config that leads \
         to the new file, such as through the symlink that a deploy swaps",
        theirs.display(),
        folder_of(ours).unwrap_or_default().join(ours.file_name().unwrap_or_default()).display(),
    )))
}

/// Fails if the daemon read something else than the `text` that the file had all the while.
pub fn refuse_stale_copy(file: &Path, text: &str, reload: &Reload) -> Result<()> {
    if reload.hash == crate::reload::hash(text) || config::read(file).ok().as_deref() != Some(text)
    {
        return Ok(());
    }
    Err(Exit::Other.because(format!(
        "the daemon does not see what {} now says. A mount of a single file keeps the old one when \
         it is replaced, so mount its folder",
        file.display()
    )))
}

pub async fn request(client: &Client, restart: Vec<String>) -> Result<Reload> {
    client.post("/v1/reload", serde_json::to_vec(&ReloadRequest { restart })?).await
}

pub fn print(changes: &[Change], if_none: &str) -> Result<()> {
    if changes.is_empty() {
        term::say(if_none)?;
    }
    Ok(changes.iter().try_for_each(|change| term::say(&term::line(&change.summary)))?)
}
