//! The token that goes with `--url`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use hyper::header::HeaderValue;

use super::exit::Exit;
use super::options::GlobalOptions;

pub enum Token {
    /// It is read for each request, so that a long command lives through a rotation.
    File(PathBuf),
    /// From the environment, or from a pipe, which can be read only once.
    Fixed(String),
}

impl Token {
    pub fn find(options: &GlobalOptions) -> Result<Self> {
        match &options.token_file {
            Some(file) if file.is_file() => Ok(Self::File(file.clone())),
            Some(pipe) => read(pipe).map(Self::Fixed),
            None => std::env::var("HOTPOOL_TOKEN").map(Self::Fixed).map_err(|_| {
                Exit::Denied.because("--url needs a token: give --token-file, or set HOTPOOL_TOKEN")
            }),
        }
    }

    /// The value of `Authorization`.
    pub fn header(&self) -> Result<HeaderValue> {
        let text = match self {
            Self::File(file) => &read(file)?,
            Self::Fixed(text) => text,
        };
        let bearer = format!("Bearer {}", text.trim_start_matches('\u{feff}').trim());
        bearer.try_into().context("the token is not one line of text")
    }
}

fn read(file: &Path) -> Result<String> {
    std::fs::read_to_string(file)
        .with_context(|| format!("cannot read the token in {}", file.display()))
}
