//! Signing in to the dashboard. A link holds a code that works once, and buys a session.
//!
//! Codes are kept in memory. A session is signed and is kept nowhere, so it outlives a restart, and
//! it ends with the secret that its link was made with.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine as _};
use ring::hmac;
use subtle::ConstantTimeEq;

use super::caller::{Caller, Digest, digest};
use super::owner::new_secret;
use crate::daemon::task::Timestamp;

const SESSION_LIFE: Duration = Duration::from_secs(12 * 3600);
/// The unused links that one token may have. One more ends its oldest.
const MAX_LINKS: usize = 64;

pub(super) struct Link {
    code: Digest,
    /// The secret that it was made with.
    pub secret: Digest,
    pub read_only: bool,
    expires_at: Timestamp,
}

/// The links that have not been used, by their token's name.
#[derive(Default)]
pub(super) struct Links(HashMap<String, VecDeque<Link>>);

impl Links {
    /// Gives the new link's code.
    pub fn add(&mut self, maker: &Caller, read_only: bool, expires_at: Timestamp) -> String {
        let (code, links) = (new_secret(), self.0.entry(maker.name.clone()).or_default());
        if links.len() == MAX_LINKS {
            links.pop_front();
        }
        links.push_back(Link { code: digest(&code), secret: maker.secret, read_only, expires_at });
        code
    }

    pub fn take(&mut self, code: &str, now: Timestamp) -> Option<Link> {
        let code = digest(code);
        let link = self.0.values_mut().find_map(|links| {
            let index = links.iter().position(|link| link.code.ct_eq(&code).into())?;
            links.remove(index)
        });
        link.filter(|link| now < link.expires_at)
    }

    pub fn retain(&mut self, is_kept: impl Fn(&Link) -> bool) {
        self.0.values_mut().for_each(|links| links.retain(&is_kept));
        self.0.retain(|_, links| !links.is_empty());
    }
}

/// What a session's token says: `session.NAME.READ_ONLY.EXPIRY`, and then a signature of that.
pub(super) struct Session<'a> {
    pub name: &'a str,
    pub read_only: bool,
    pub expires_at: Timestamp,
}

impl<'a> Session<'a> {
    pub fn begin(name: &'a str, read_only: bool, now: Timestamp) -> Self {
        Self { name, read_only, expires_at: now + SESSION_LIFE }
    }

    /// What a token claims, and its signature, which is yet to be checked.
    pub fn parse(token: &'a str) -> Option<(Self, Vec<u8>)> {
        let parts = Vec::from_iter(token.splitn(5, '.'));
        let ["session", name, read_only, expiry, signature] = parts[..] else { return None };
        let expires_at = Timestamp::from_millis(expiry.parse().ok()?);
        let session = Self { name, read_only: read_only.parse().ok()?, expires_at };
        Some((session, BASE64_URL_SAFE_NO_PAD.decode(signature).ok()?))
    }

    pub fn token(&self, owner: &Digest, maker: &Digest) -> String {
        let signature = hmac::sign(&key(owner, maker), self.claim().as_bytes());
        format!("{}.{}", self.claim(), BASE64_URL_SAFE_NO_PAD.encode(signature))
    }

    pub fn is_signed(&self, owner: &Digest, maker: &Digest, signature: &[u8]) -> bool {
        hmac::verify(&key(owner, maker), self.claim().as_bytes(), signature).is_ok()
    }

    fn claim(&self) -> String {
        format!("session.{}.{}.{}", self.name, self.read_only, self.expires_at.millis())
    }
}

/// The owner's secret is part of it, so that a session is no help in guessing a weak token.
fn key(owner: &Digest, maker: &Digest) -> hmac::Key {
    hmac::Key::new(hmac::HMAC_SHA256, [*owner, *maker].as_flattened())
}
