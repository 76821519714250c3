//! `hotpool wait`

use anyhow::Result;

use super::client::{Client, Reconnect, segment};
use super::exit::Exit;
use super::options::GlobalOptions;
use super::outcomes::Printer;
use super::term;
use crate::daemon::wire::{Pool, Span};

/// Wait for tasks and print their output, or wait for a pool to empty
#[derive(clap::Args)]
#[command(after_help = "Examples:
  hotpool wait \"$(hotpool submit checksum /etc/passwd)\"
  hotpool wait --pool checksum --timeout 10m")]
pub struct Args {
    /// Tasks to wait for; the command fails unless all succeed
    #[arg(value_name = "ID", required_unless_present = "pool", conflicts_with = "pool")]
    ids: Vec<String>,
    /// Wait until this pool has no unfinished task
    #[arg(long)]
    pool: Option<String>,
    /// Give up after this long, such as 30s; the tasks go on
    #[arg(long, value_name = "DURATION")]
    timeout: Option<Span>,
}

pub async fn run(args: Args, options: &GlobalOptions) -> Result<()> {
    let client = Client::find(options).await?;
    let wait = async {
        match &args.pool {
            Some(pool) => until_empty(&client, pool, options.json).await,
            None => Printer::wait_for(&client, &args.ids, options.json).await,
        }
    };
    let Some(limit) = args.timeout else { return wait.await };
    let late = |_| Err(Exit::TimedOut.because(format!("still unfinished after {limit}")));
    tokio::time::timeout(limit.0, wait).await.unwrap_or_else(late)
}

async fn until_empty(client: &Client, pool: &str, json: bool) -> Result<()> {
    let (path, mut reconnect) =
        (format!("/v1/pools/{}?wait=20s", segment(pool)), Reconnect::default());
    loop {
        match reconnect.ride(client.get::<Pool>(&path).await).await? {
            Some(pool) if pool.unfinished() == 0 && json => return Ok(term::json(&pool)?),
            Some(pool) if pool.unfinished() == 0 => return Ok(()),
            // A daemon that is stopping answers at once.
            _ => tokio::time::sleep(std::time::Duration::from_millis(50)).await,
        }
    }
}
