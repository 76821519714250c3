//! `hotpool dashboard`

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::Result;

use super::client::{Client, query};
use super::exit::Exit;
use super::options::GlobalOptions;
use super::term;
use crate::daemon::wire::{Link, LinkQuery, Span, Status};

#[derive(clap::Args)]
pub struct Args {
    /// Let whoever signs in look, and change nothing
    #[arg(long)]
    read_only: bool,
    /// How long the link may wait to be used, up to 24h [default: 5m]
    #[arg(long, value_name = "DURATION")]
    valid_for: Option<Span>,
}

pub async fn run(args: Args, options: &GlobalOptions) -> Result<()> {
    let client = Client::find(options).await?;
    let base = match &client {
        Client::Tcp { url, .. } => url.to_string(),
        Client::Unix(_) => local_url(client.status().await?)?,
    };
    let asked = query(&LinkQuery { read_only: Some(args.read_only), valid_for: args.valid_for });
    let Link { code, expires_at } = client.post(&format!("/v1/links?{asked}"), Vec::new()).await?;
    let url = format!("{}/#code={code}", base.trim_end_matches('/'));
    if options.json {
        return Ok(term::json(&serde_json::json!({ "url": url, "expires_at": expires_at }))?);
    }
    Ok(term::say(&url)?)
}

fn local_url(Status { listen, tls, .. }: Status) -> Result<String> {
    let Some(listen) = listen else {
        return Err(Exit::Refused.because(
            "the dashboard needs TCP: put `listen = \"127.0.0.1:8640\"` under [service], and \
             restart the daemon",
        ));
    };
    let mut address: SocketAddr = listen.parse()?;
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    Ok(format!("{}://{address}", if tls { "https" } else { "http" }))
}
