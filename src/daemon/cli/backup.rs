//! `hotpool backup`

use std::fs::File;
use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use hyper::Method;
use indicatif::HumanBytes;

use super::client::Client;
use super::exit::Exit;
use super::options::GlobalOptions;
use super::term;
use crate::daemon::service::signals::StopSignals;

/// Copy the journal while the daemon serves
///
/// The copy has every task that was acknowledged before it began, with its payload. To restore it,
/// stop the daemon, and make the copy the only file in an empty state_dir, as journal.db.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  hotpool backup /var/backups/hotpool.db
  hotpool backup - | gzip > hotpool.db.gz")]
pub struct Args {
    /// Where to write it, or - for standard output. A file there is replaced once the copy is whole
    file: PathBuf,
}

pub async fn run(Args { file }: Args, options: &GlobalOptions) -> Result<()> {
    let client = Client::find(options).await?;
    let pools = client.status().await?.pools;
    let shared = Vec::from_iter(
        pools.iter().filter(|(_, pool)| pool.shared.is_some()).map(|(name, _)| &**name),
    );
    if !shared.is_empty() {
        term::warn(&format!(
            "the tasks of {} are in NATS, and not in this backup",
            shared.join(", ")
        ));
    }
    if file == Path::new("-") {
        if std::io::stdout().is_terminal() {
            return Err(Exit::Usage.because("a backup is not text; name a file, or use a pipe"));
        }
        return copy(&client, &mut std::io::stdout()).await.map(drop);
    }
    let name = file.display();
    if file.metadata().is_ok_and(|found| !found.is_file()) {
        return Err(Exit::Usage.because(format!("{name} is not a file; - writes to a pipe")));
    }
    let dir = file.with_file_name(".");
    if file.file_name().is_some_and(|name| dir.join(name).with_extension("db-wal").exists()) {
        return Err(Exit::Usage.because(format!("{name} belongs to a journal that is in use")));
    }
    let mut signals = StopSignals::new()?;
    // Only its owner can read it, as with the journal.
    let mut draft =
        tempfile::NamedTempFile::new_in(&dir).with_context(|| format!("cannot write {name}"))?;
    let bytes = tokio::select! {
        copied = copy(&client, &mut draft) => copied?,
        () = signals.next() => return Err(Exit::Interrupted.because("interrupted")),
    };
    let install = || {
        draft.as_file().sync_all()?;
        draft.persist(&file)?;
        File::open(dir)?.sync_all()
    };
    install().with_context(|| format!("cannot write {name}"))?;
    if options.json {
        return Ok(term::json(&serde_json::json!({ "bytes": bytes }))?);
    }
    Ok(term::say(&format!("wrote {} to {}", HumanBytes(bytes), term::line(&name.to_string())))?)
}

async fn copy(client: &Client, to: &mut impl Write) -> Result<u64> {
    let (mut body, mut bytes) = (client.send(Method::GET, "/v1/backup", &[], Vec::new()).await?, 0);
    while let Some(block) =
        body.block().await.context("the backup broke off; see the daemon's log")?
    {
        to.write_all(&block).context("cannot write the backup")?;
        bytes += block.len() as u64;
    }
    Ok(to.flush().map(|()| bytes)?)
}
