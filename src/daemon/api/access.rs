//! Who gets in: holders of the token, and no other site's pages.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use crate::config::ServiceSettings;
use anyhow::{Context, anyhow, ensure};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine as _};
use hyper::HeaderMap;
use hyper::header::{AUTHORIZATION, HOST, ORIGIN};
use ring::rand::{SecureRandom, SystemRandom};
use subtle::ConstantTimeEq;

use crate::daemon::wire::{Code, Problem};

const SHORTEST_TOKEN: usize = 16;

/// The secret that TCP clients present.
pub struct Token(String);

impl Token {
    /// Reads `token_file`, or else the token in the state directory, which the first start makes.
    pub fn load(service: &ServiceSettings) -> anyhow::Result<Self> {
        let path = service.token_path();
        let shown = path.display();
        if service.token_file.is_none() && !path.exists() {
            create(&path).with_context(|| format!("cannot write the token to {shown}"))?;
        }
        let text =
            fs::read_to_string(&path).with_context(|| format!("cannot read the token {shown}"))?;
        let token = text.trim_start_matches('\u{feff}').trim();
        ensure!(
            token.len() >= SHORTEST_TOKEN && token.bytes().all(|byte| byte.is_ascii_graphic()),
            "the token in {shown} must be {SHORTEST_TOKEN} or more ASCII characters, with no spaces"
        );
        Ok(Self(token.into()))
    }

    pub fn check(&self, headers: &HeaderMap) -> Result<(), Problem> {
        let given = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok());
        let detail = match given.and_then(|value| value.split_once(' ')) {
            Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => {
                if token.trim_start().as_bytes().ct_eq(self.0.as_bytes()).into() {
                    return Ok(());
                }
                "the token is wrong"
            }
            _ => "send the daemon's token in the header `Authorization: Bearer TOKEN`",
        };
        Err(Problem::new(Code::Unauthorized, detail))
    }
}

fn create(path: &Path) -> anyhow::Result<()> {
    let mut secret = [0; 32];
    SystemRandom::new().fill(&mut secret).map_err(|_| anyhow!("no source of randomness"))?;
    // By rename, so that a crash leaves no empty token to refuse the next start.
    let draft = path.with_extension("new");
    let mut file =
        File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
    writeln!(file, "{}", BASE64_URL_SAFE_NO_PAD.encode(secret))?;
    file.sync_all()?;
    Ok(fs::rename(draft, path)?)
}

/// Refuses what a browser sends on behalf of another site. The token stops that on TCP; this
/// stops it behind a proxy that adds the token or uses the Unix socket.
pub fn check_origin(headers: &HeaderMap) -> Result<(), Problem> {
    let Some(origin) = headers.get(ORIGIN) else { return Ok(()) };
    let own = match headers.get("sec-fetch-site") {
        Some(site) => site == "same-origin",
        // Browsers send that header only to HTTPS and loopback addresses.
        None => {
            let authority = origin.to_str().ok().and_then(|origin| origin.split_once("://"));
            authority.zip(headers.get(HOST)).is_some_and(|((_, origin), host)| host == origin)
        }
    };
    own.then_some(())
        .ok_or_else(|| Problem::new(Code::Forbidden, "other sites' pages may not use this API"))
}
