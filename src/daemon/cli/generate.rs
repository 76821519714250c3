//! `hotpool completions`, `hotpool man` and `hotpool schema`

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::CommandFactory;

use super::Cli;

#[derive(clap::Subcommand)]
pub enum Verb {
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  source <(hotpool completions bash)")]
    Completions { shell: clap_complete::Shell },
    /// Print the man page, or write one for each command into a folder
    #[command(after_help = "Example:\n  hotpool man | man -l -")]
    Man { folder: Option<PathBuf> },
    /// Print the JSON Schema of pool.toml, with which editors complete the file
    #[command(after_help = "Example:\n  hotpool schema > pool.schema.json")]
    Schema,
}

pub fn run(verb: Verb) -> Result<()> {
    let mut text = Vec::new();
    match verb {
        Verb::Completions { shell } => {
            clap_complete::generate(shell, &mut Cli::command(), "hotpool", &mut text);
        }
        Verb::Man { folder: None } => clap_mangen::Man::new(Cli::command()).render(&mut text)?,
        Verb::Man { folder: Some(folder) } => std::fs::create_dir_all(&folder)
            .and_then(|()| clap_mangen::generate_to(Cli::command(), &folder))
            .with_context(|| format!("cannot write to {}", folder.display()))?,
        Verb::Schema => writeln!(text, "{:#}", crate::config::schema())?,
    }
    Ok(std::io::stdout().write_all(&text)?)
}
