//! `hotpool dashboard`

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Context, Result};

use super::client::{Client, segment};
use super::exit::Exit;
use super::locate::exact_path;
use super::options::GlobalOptions;
use super::term;

pub async fn run(options: &GlobalOptions) -> Result<()> {
    let client = Client::find(options).await?;
    let status = client.status().await?;
    let (base, token) = match (&client, status.listen.zip(status.token_file)) {
        (Client::Tcp { url, bearer, .. }, _) => {
            (url.to_string(), bearer.to_str()?.trim_start_matches("Bearer ").to_owned())
        }
        (Client::Unix(_), Some((listen, file))) => {
            let mut address: SocketAddr = listen.parse()?;
            if address.ip().is_unspecified() {
                address.set_ip(Ipv4Addr::LOCALHOST.into());
            }
            let file = options
                .token_file
                .clone()
                .unwrap_or_else(|| exact_path(file, status.token_file_base64));
            let token = std::fs::read_to_string(&file)
                .with_context(|| format!("cannot read the token in {}", file.display()))?;
            (format!("http://{address}"), token)
        }
        (Client::Unix(_), None) => {
            return Err(Exit::Refused.because(
                "the dashboard needs TCP: put `listen = \"127.0.0.1:8640\"` under [service], and \
                 restart the daemon",
            ));
        }
    };
    let token = segment(token.trim_start_matches('\u{feff}').trim());
    let url = format!("{}/#token={token}", base.trim_end_matches('/'));
    Ok(if options.json { term::json(&serde_json::json!({ "url": url })) } else { term::say(&url) }?)
}
