//! The command line: one file a verb. Every verb but `serve` talks to the daemon over HTTP.

mod cancel;
mod check;
mod client;
mod dashboard;
mod exit;
mod generate;
mod input;
mod lines;
mod list;
mod locate;
mod outcomes;
mod reload;
mod retry;
mod set;
mod show;
mod status;
mod submit;
mod term;
mod wait;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use super::service;

const EXAMPLES: &str = "\
Examples:
  hotpool serve
  hotpool submit checksum /etc/passwd --wait
  find /usr/bin -type f | hotpool submit checksum --lines --wait
  hotpool set checksum.workers 16
  hotpool status --watch";

/// Runs tasks in pools whose limits change while the work runs
#[derive(Parser)]
#[command(name = "hotpool", version, after_help = EXAMPLES)]
#[command(after_long_help = format!("{EXAMPLES}\n\n{}", exit::HELP))]
struct Cli {
    #[command(subcommand)]
    verb: Verb,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Options of every command")]
struct Options {
    /// The settings [default: ./pool.toml, else /etc/hotpool/pool.toml]
    #[arg(short, long, global = true, env = "HOTPOOL_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// The daemon's Unix socket [default: found from the settings, else /run/hotpool.sock]
    #[arg(long, global = true, env = "HOTPOOL_SOCKET", value_name = "PATH")]
    socket: Option<PathBuf>,
    /// The daemon's TCP address, in place of a socket, such as http://127.0.0.1:8640
    #[arg(long, global = true, env = "HOTPOOL_URL", hide_env_values = true)]
    url: Option<String>,
    /// A file with the token for --url [default: the token is in $HOTPOOL_TOKEN]
    #[arg(long, global = true, env = "HOTPOOL_TOKEN_FILE", value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Print JSON, one value a line
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Verb {
    /// Run the daemon
    ///
    /// A save of the file, or SIGHUP, applies new settings. SIGTERM or Ctrl-C stops the daemon once
    /// its running tasks have finished, and a second one interrupts them.
    Serve,
    Check(check::Args),
    Submit(submit::Args),
    Status(status::Args),
    List(list::Args),
    Show(show::Args),
    Wait(wait::Args),
    Cancel(cancel::Args),
    Retry(retry::Args),
    Reload(reload::Args),
    Set(set::Args),
    /// Print a link that signs in to the dashboard
    Dashboard,
    #[command(flatten)]
    Generate(generate::Verb),
}

/// Runs the command that the arguments name.
pub fn main() -> ExitCode {
    let Cli { verb, options } = Cli::parse();
    let result = match verb {
        Verb::Serve => service::serve(&options.config_path(), options.json),
        verb => run(verb, &options),
    };
    exit::report(result, options.json)
}

fn run(verb: Verb, options: &Options) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(async {
        match verb {
            Verb::Serve => unreachable!("it makes its own runtime"),
            Verb::Check(args) => check::run(args, options).await,
            Verb::Submit(args) => submit::run(args, options).await,
            Verb::Status(args) => status::run(args, options).await,
            Verb::List(args) => list::run(args, options).await,
            Verb::Show(args) => show::run(args, options).await,
            Verb::Wait(args) => wait::run(args, options).await,
            Verb::Cancel(args) => cancel::run(args, options).await,
            Verb::Retry(args) => retry::run(args, options).await,
            Verb::Reload(args) => reload::run(args, options).await,
            Verb::Set(args) => set::run(args, options).await,
            Verb::Dashboard => dashboard::run(options).await,
            Verb::Generate(verb) => generate::run(verb),
        }
    });
    // A write to a stalled pipe must not keep an interrupted command alive.
    runtime.shutdown_background();
    result
}
