//! `hotpool reload`

use anyhow::Result;

use super::client::Client;
use super::exit::Exit;
use super::options::GlobalOptions;
use super::term;
use crate::daemon::wire::{Change, Reload, ReloadRequest};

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
    let reload = request(&client, args.restart).await.map_err(|error| match Exit::of(&error) {
        exit @ Exit::InvalidConfig => {
            exit.because(format!("{error}; still running the previous settings"))
        }
        _ => error,
    })?;
    if options.json {
        return Ok(term::json(&reload)?);
    }
    print(&reload.changes, "no change: the daemon already runs what the file says")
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
