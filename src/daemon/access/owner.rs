//! The daemon's own token, which may do everything.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, anyhow};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine as _};
use ring::rand::{SecureRandom, SystemRandom};

use crate::config::{ServiceSettings, check_secret};

/// Reads `token_file`, or else the token in the state directory, which the first start makes.
pub fn owner_secret(service: &ServiceSettings) -> anyhow::Result<String> {
    let path = service.token_path();
    let shown = path.display();
    if service.token_file.is_none() && !path.exists() {
        create(&path).with_context(|| format!("cannot write the token to {shown}"))?;
    }
    let text =
        fs::read_to_string(&path).with_context(|| format!("cannot read the token {shown}"))?;
    let secret = text.trim_start_matches('\u{feff}').trim();
    check_secret(secret).map_err(|cause| anyhow!("the token in {shown} {cause}"))?;
    Ok(secret.into())
}

/// 256 random bits, as text that is safe in a URL.
pub(super) fn new_secret() -> String {
    let mut secret = [0; 32];
    SystemRandom::new().fill(&mut secret).expect("the system has random numbers");
    BASE64_URL_SAFE_NO_PAD.encode(secret)
}

fn create(path: &Path) -> std::io::Result<()> {
    // By rename, so that a crash leaves no empty token to refuse the next start.
    let draft = path.with_extension("new");
    let mut file =
        File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
    writeln!(file, "{}", new_secret())?;
    file.sync_all()?;
    fs::rename(draft, path)
}
