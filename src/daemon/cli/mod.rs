//! The command line: one file a verb. Every verb but `serve` talks to the daemon over HTTP.

mod backup;
mod cancel;
mod check;
mod client;
mod dashboard;
mod exit;
mod filter;
mod flags;
mod generate;
mod input;
mod lines;
mod list;
mod locate;
mod logs;
mod machines;
mod options;
mod outcomes;
mod pause;
mod reload;
mod reorder;
mod replace;
mod retry;
mod set;
mod show;
mod socket;
mod status;
mod submit;
mod term;
mod token;
mod undelivered;
mod wait;

use std::process::ExitCode;

use clap::error::{ContextKind, ContextValue};
use clap::{CommandFactory, Parser, Subcommand};

use self::options::GlobalOptions;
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
    options: GlobalOptions,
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
    Logs(logs::Args),
    Wait(wait::Args),
    Cancel(cancel::Args),
    Retry(retry::Args),
    Undelivered(undelivered::Args),
    Backup(backup::Args),
    Reload(reload::Args),
    Set(set::Args),
    /// Start no more of a pool's tasks, until `resume`
    ///
    /// It sets `paused` in the file. The pool still accepts tasks, and keeps its size and processes.
    Pause(pause::Args),
    /// Let a paused pool start tasks again
    Resume(pause::Args),
    /// Print a link that signs in to the dashboard, once
    Dashboard(dashboard::Args),
    /// Print the path of the socket that the daemon listens on
    Socket,
    #[command(flatten)]
    Generate(generate::Document),
}

/// Runs the command that the arguments name.
pub fn main() -> ExitCode {
    let Cli { verb, options } = Cli::try_parse().unwrap_or_else(|error| redirect(error).exit());
    let result = match verb {
        Verb::Serve => service::serve(&options.config_path(), options.json),
        verb => run(verb, &options),
    };
    exit::report(result, options.json)
}

/// Points other tools' words for `list` to it. By spelling alone, `search` would lead to `serve`.
fn redirect(mut error: clap::Error) -> clap::Error {
    if let Some(ContextValue::String(word)) = error.get(ContextKind::InvalidSubcommand)
        && ["search", "find", "query", "tasks", "ls", "ps"].contains(&word.as_str())
    {
        error.insert(ContextKind::SuggestedSubcommand, ContextValue::String("list".into()));
    }
    error
}

fn run(verb: Verb, options: &GlobalOptions) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(async {
        match verb {
            Verb::Serve => unreachable!("it makes its own runtime"),
            Verb::Check(args) => check::run(args, options).await,
            Verb::Submit(args) => submit::run(args, options).await,
            Verb::Status(args) => status::run(args, options).await,
            Verb::List(args) => list::run(args, options).await,
            Verb::Show(args) => show::run(args, options).await,
            Verb::Logs(args) => logs::run(args, options).await,
            Verb::Wait(args) => wait::run(args, options).await,
            Verb::Cancel(args) => cancel::run(args, options).await,
            Verb::Retry(args) => retry::run(args, options).await,
            Verb::Undelivered(args) => undelivered::run(args, options).await,
            Verb::Backup(args) => backup::run(args, options).await,
            Verb::Reload(args) => reload::run(args, options).await,
            Verb::Set(args) => set::run(args, options).await,
            Verb::Pause(args) => pause::run(args, true, options).await,
            Verb::Resume(args) => pause::run(args, false, options).await,
            Verb::Dashboard(args) => dashboard::run(args, options).await,
            Verb::Socket => socket::run(options).await,
            Verb::Generate(verb) => generate::run(verb, Cli::command()),
        }
    });
    // A write to a stalled pipe must not keep an interrupted command alive.
    runtime.shutdown_background();
    result
}
