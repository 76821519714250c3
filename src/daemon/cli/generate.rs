//! `hotpool completions`, `hotpool man` and `hotpool schema`

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};

#[derive(clap::Subcommand)]
pub enum Document {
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

pub fn run(verb: Document, mut command: clap::Command) -> Result<()> {
    let mut text = Vec::new();
    match verb {
        Document::Completions { shell } => {
            clap_complete::generate(shell, &mut command, "hotpool", &mut text);
        }
        Document::Man { folder: None } => clap_mangen::Man::new(command).render(&mut text)?,
        Document::Man { folder: Some(folder) } => std::fs::create_dir_all(&folder)
            .and_then(|()| clap_mangen::generate_to(command, &folder))
            .with_context(|| format!("cannot write to {}", folder.display()))?,
        Document::Schema => writeln!(text, "{:#}", crate::config::schema())?,
    }
    Ok(std::io::stdout().write_all(&text)?)
}
