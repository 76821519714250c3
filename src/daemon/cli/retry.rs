//! `hotpool retry`

use anyhow::Result;

use super::client::{Client, segment};
use super::exit::Exit;
use super::options::GlobalOptions;
use super::{cancel, term};
use crate::daemon::wire::Retried;

/// Queue tasks again that ended without success, under the same ids
#[derive(clap::Args)]
#[command(after_help = "Examples:
  hotpool retry ID
  hotpool retry --failed checksum")]
pub struct Args {
    /// Tasks to retry
    #[arg(value_name = "ID", required_unless_present = "failed", conflicts_with = "failed")]
    ids: Vec<String>,
    /// Retry every failed task of this pool
    #[arg(long, value_name = "POOL")]
    failed: Option<String>,
}

pub async fn run(args: Args, options: &GlobalOptions) -> Result<()> {
    let client = Client::find(options).await?;
    let Some(pool) = args.failed else {
        let retry = async |id: &str| {
            client.post(&format!("/v1/tasks/{}/retry", segment(id)), Vec::new()).await
        };
        return cancel::each(&args.ids, retry, options).await;
    };
    let done: Retried =
        client.post(&format!("/v1/pools/{}/retry", segment(&pool)), Vec::new()).await?;
    if options.json {
        term::json(&done)?;
    } else {
        term::say(&format!("{} queued again", term::count(done.retried, "task")))?;
    }
    if done.remaining > 0 {
        let rest = term::count(done.remaining, "task");
        return Err(Exit::TryLater.because(format!("no room for {rest} more; repeat this later")));
    }
    Ok(())
}
