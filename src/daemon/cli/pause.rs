//! `hotpool pause` and `hotpool resume`

use anyhow::Result;

use super::client::Client;
use super::exit::Exit;
use super::options::GlobalOptions;
use super::{set, term};
use crate::daemon::wire::Pool;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  hotpool pause mail thumbnails
  hotpool resume mail")]
pub struct Args {
    #[arg(value_name = "POOL", required = true)]
    pools: Vec<String>,
}

pub async fn run(args: Args, paused: bool, options: &GlobalOptions) -> Result<()> {
    let status = Client::find_if_running(options).await?.map(|(_, status)| status);
    let known = |name: &String| status.as_ref()?.pools.get(name);
    if let Some(Pool { name, .. }) = args.pools.iter().filter_map(known).find(|pool| pool.removed) {
        let why = format!("pool {name} was removed from the file; put it back first");
        return Err(Exit::Refused.because(why));
    }
    let keys = Vec::from_iter(args.pools.iter().map(|pool| format!("pools.{pool}.paused")));
    let value = paused.to_string();
    set::change(&Vec::from_iter(keys.iter().map(|key| (&**key, Some(&*value)))), options).await?;
    for pool in args.pools.iter().filter_map(known).filter(|_| !options.json) {
        let caveats = [
            (
                paused && pool.running > 0,
                &*format!("its running {}s go on to their end", pool.noun()),
            ),
            (
                paused && pool.shared.is_some(),
                &*format!(
                    "it is shared, and the other machines go on; `hotpool set {}.total_workers 0` \
                     pauses them all",
                    pool.name
                ),
            ),
            (
                !paused && pool.shared.as_ref().is_some_and(|it| it.total_workers == Some(0)),
                "total_workers is 0, so it still starts nothing",
            ),
            (!paused && pool.workers == 0, "workers is 0, so it still starts nothing"),
        ];
        for (_, caveat) in caveats.iter().filter(|(applies, _)| *applies) {
            term::warn(&format!("{}: {caveat}", pool.name));
        }
    }
    Ok(())
}
