//! Files with tokens, and clients that hold them.

use crate::harness::{Client, Daemon};

pub const LISTEN: &str = "service.listen = '127.0.0.1:0'";

pub fn secret(name: &str) -> String {
    format!("the-long-secret-of-{name}")
}

/// Writes `NAME.token` for each name.
pub fn write_secrets<'a>(daemon: &Daemon, names: impl IntoIterator<Item = &'a str>) {
    names.into_iter().for_each(|name| daemon.write(&format!("{name}.token"), secret(name)));
}

/// A line that declares a token, whose secret is in `NAME.token`.
pub fn token(name: &str, allow: &[&str], pools: Option<&[&str]>) -> String {
    let pools = pools.map(|pools| format!(", pools = {pools:?}")).unwrap_or_default();
    format!("tokens.{name} = {{ secret.file = '{name}.token', allow = {allow:?}{pools} }}\n")
}

impl Daemon {
    pub fn address(&self) -> std::net::SocketAddr {
        self.status()["listen"].as_str().unwrap().parse().unwrap()
    }

    pub fn with_token(&self, token: Option<&str>) -> Client {
        Client::Tcp { address: self.address(), token: token.map(String::from) }
    }

    /// A client with the secret that [`write_secrets`] made for this name.
    pub fn holder(&self, name: &str) -> Client {
        self.with_token(Some(&secret(name)))
    }
}

#[track_caller]
pub fn link_code(maker: &Client, query: &str) -> String {
    maker.post(&format!("/v1/links?{query}"), "").expect(200).json()["code"]
        .as_str()
        .unwrap()
        .into()
}

/// A client of the session that a link's code gives.
#[track_caller]
pub fn sign_in(daemon: &Daemon, code: &str) -> Client {
    let session = daemon.with_token(Some(code)).post("/v1/session", "").expect(200).json();
    daemon.with_token(session["token"].as_str())
}
