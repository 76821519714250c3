//! `hotpool check`

use std::path::{Path, PathBuf};

use crate::config::{self, Mode, Settings};
use anyhow::Result;

use super::client::Client;
use super::exit::Exit;
use super::options::GlobalOptions;
use super::{reload, term};
use crate::daemon::service::release;
use crate::daemon::wire::Check;

/// Check a file, and show what it would change in a running daemon
///
/// If the file's daemon is running, the verdict is the daemon's, with its user and environment.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  hotpool check
  hotpool check pool.toml.new")]
pub struct Args {
    /// The file to check [default: the same as --config]
    file: Option<PathBuf>,
    /// Ask no daemon: check the file as for a fresh start
    #[arg(long)]
    offline: bool,
    /// Check a file for `Pools::watch`, whose pools need no handler
    #[arg(long)]
    library: bool,
}

pub async fn run(args: Args, options: &GlobalOptions) -> Result<()> {
    let path = args.file.clone().unwrap_or_else(|| options.config_path());
    let text = config::read(&path)?;
    let parse = |mode| Settings::parse(&text, &path, mode);
    let settings = parse(if args.library { Mode::Library } else { Mode::Client })?;
    let beside = GlobalOptions { config: options.config.clone().or(args.file), ..options.clone() };
    let daemon = match args.offline || args.library {
        true => None,
        false => match Client::find_if_running(&beside).await {
            Err(error) if Exit::of(&error) == Exit::Denied && options.url.is_none() => None,
            found => found?,
        },
    };
    let (mut changes, mut warnings) = (None, Vec::new());
    if let Some((client, status)) = daemon {
        let renamed = |text: String| renamed(text, &status.config.path, &path);
        let check = client.post::<Check>("/v1/check", text.clone().into()).await;
        let check = check.map_err(|error| match Exit::of(&error) {
            exit @ Exit::InvalidConfig => exit.because(renamed(error.to_string())),
            _ => error,
        })?;
        (changes, warnings) =
            (Some(check.changes), check.warnings.into_iter().map(renamed).collect());
    } else if !args.library {
        let settings = parse(Mode::Daemon)?;
        release::check_state_dir(&release::through_links(&path), &settings.service.state_dir)?;
        warnings = settings.warnings.iter().map(ToString::to_string).collect();
    }
    let (path, pools) = (path.display().to_string(), Vec::from_iter(settings.pools.keys()));
    if options.json {
        return Ok(term::json(&serde_json::json!({
            "path": path, "pools": pools, "changes": changes, "warnings": warnings
        }))?);
    }
    warnings.iter().for_each(|warning| term::warn(warning));
    term::say(&format!("{}: ok, {}", term::line(&path), term::count(pools.len() as u64, "pool")))?;
    let Some(changes) = changes else { return Ok(()) };
    if !changes.is_empty() {
        term::say("a reload would change:")?;
    }
    reload::print(&changes, "a reload would change nothing")
}

/// The daemon names its own file in a refusal, and the lines are those of the one that was checked.
fn renamed(text: String, theirs: &str, ours: &Path) -> String {
    let name = Path::new(theirs).file_name().unwrap_or_default().display();
    match text.split_once(&format!("{name}:")) {
        Some((_, rest)) => format!("{}:{rest}", ours.display()),
        None => text,
    }
}
