//! The tokens and the certificate that are in effect.

use std::collections::HashMap;
use std::sync::Arc;

use arc_swap::ArcSwap;
use hyper::HeaderMap;
use hyper::header::AUTHORIZATION;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;

use super::caller::{Caller, Digest, digest};
use super::sign_in::{Links, Session};
use crate::config::{Right, ServiceSettings, tls};
use crate::daemon::task::Timestamp;
use crate::daemon::wire::{Code, Problem};

pub struct Access {
    owner: Arc<Caller>,
    current: ArcSwap<Credentials>,
    /// Tells open connections that `current` has been replaced.
    changed: watch::Sender<()>,
    links: Mutex<Links>,
}

/// What one file says of access.
pub struct Credentials {
    callers: HashMap<Digest, Arc<Caller>>,
    tls: Option<TlsAcceptor>,
}

impl Credentials {
    fn new(owner: &Arc<Caller>, service: &ServiceSettings) -> Result<Self, String> {
        let mut callers = HashMap::from([(owner.secret, owner.clone())]);
        for (name, token) in &service.tokens {
            // A secret whose file has gone is empty.
            for secret in token.secrets.iter().filter(|secret| !secret.expose().is_empty()) {
                let caller = Caller::of_token(name, token, secret.expose());
                if caller.secret == owner.secret {
                    return Err(format!("tokens.{name}.secret is the owner's token, not its own"));
                }
                callers.insert(caller.secret, Arc::new(caller));
            }
        }
        let config = service.tls.as_ref().map(|pair| tls::server_config(pair.expose()));
        let config = config.transpose().map_err(|cause| format!("service.tls {cause}"))?;
        Ok(Self { callers, tls: config.map(|config| Arc::new(config).into()) })
    }
}

/// The secret in `Authorization: Bearer SECRET`.
pub fn bearer(headers: &HeaderMap) -> Result<&str, Problem> {
    let given = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    match given {
        Some((scheme, secret)) if scheme.eq_ignore_ascii_case("bearer") => Ok(secret.trim_start()),
        _ => Err(unauthorized("send a token in the header `Authorization: Bearer TOKEN`")),
    }
}

fn unauthorized(detail: &str) -> Problem {
    Problem::new(Code::Unauthorized, detail)
}

impl Access {
    pub fn new(owner_secret: &str, service: &ServiceSettings) -> anyhow::Result<Arc<Self>> {
        let owner = Arc::new(Caller::owner(owner_secret));
        let current = Credentials::new(&owner, service).map_err(anyhow::Error::msg)?;
        let (current, (changed, links)) = (ArcSwap::from_pointee(current), Default::default());
        Ok(Arc::new(Self { owner, current, changed, links }))
    }

    /// The part of a reload that can fail. It changes nothing.
    pub fn prepare(&self, service: &ServiceSettings) -> Result<Credentials, String> {
        Credentials::new(&self.owner, service)
    }

    pub fn commit(&self, new: Credentials) {
        self.links.lock().retain(|link| new.callers.contains_key(&link.secret));
        self.current.store(Arc::new(new));
        self.changed.send_replace(());
    }

    /// What a new TCP connection must speak, unless that is plain HTTP.
    pub fn tls(&self) -> Option<TlsAcceptor> {
        self.current.load().tls.clone()
    }

    /// Whoever uses the Unix socket.
    pub fn owner(&self) -> Arc<Caller> {
        self.owner.clone()
    }

    /// Whose token or session this is.
    pub fn identify(&self, secret: &str) -> Result<Arc<Caller>, Problem> {
        let known = self.current.load().callers.get(&digest(secret)).cloned();
        known.map_or_else(|| self.resume(secret, Timestamp::now()), Ok)
    }

    fn resume(&self, token: &str, now: Timestamp) -> Result<Arc<Caller>, Problem> {
        let (session, signature) =
            Session::parse(token).ok_or_else(|| unauthorized("the token is wrong"))?;
        let current = self.current.load();
        let maker = current.callers.values().find(|maker| {
            maker.name == session.name
                && session.is_signed(&self.owner.secret, &maker.secret, &signature)
        });
        let maker = maker.filter(|_| now < session.expires_at).ok_or_else(|| {
            unauthorized("this sign-in has ended; `hotpool dashboard` gives a new link")
        })?;
        Ok(Arc::new(maker.signed_in(session.read_only, session.expires_at)))
    }

    /// Ends once a reload has taken away the secret or a right of whoever `caller` then gives.
    /// Call it before that caller is identified, so that no reload falls in between.
    pub fn revoked(&self, caller: impl Fn() -> Option<Arc<Caller>>) -> impl Future<Output = ()> {
        let mut changed = self.changed.subscribe();
        async move {
            let stands = |caller: Arc<Caller>| {
                let current = self.current.load();
                current.callers.get(&caller.secret).is_some_and(|now| now.covers(&caller))
            };
            while changed.changed().await.is_ok() && caller().is_none_or(stands) {}
        }
    }

    /// Gives the code of a link that signs in with the caller's rights, or only to read.
    pub fn new_link(&self, maker: &Caller, read_only: bool, expires_at: Timestamp) -> String {
        self.links.lock().add(maker, read_only || !maker.may(Right::Operate), expires_at)
    }

    /// Uses up a link's code, and gives a session's token and its end.
    pub fn sign_in(&self, code: &str, now: Timestamp) -> Result<(String, Timestamp), Problem> {
        let (link, current) = (self.links.lock().take(code, now), self.current.load());
        let found = link.and_then(|link| Some((current.callers.get(&link.secret)?, link)));
        let (maker, link) = found.ok_or_else(|| {
            unauthorized(
                "this link has been used or has expired; `hotpool dashboard` gives another",
            )
        })?;
        let session = Session::begin(&maker.name, link.read_only, now);
        let name = &maker.name;
        tracing::info!(token = name, "a sign-in to the dashboard with token {name}");
        Ok((session.token(&self.owner.secret, &maker.secret), session.expires_at))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::config::{Mode, Settings};

    const HOUR: Duration = Duration::from_secs(3600);

    fn access() -> Arc<Access> {
        let settings = Settings::parse("[pools]", "pool.toml", Mode::Client).unwrap();
        Access::new("0123456789abcdef", &settings.service).unwrap()
    }

    #[test]
    fn links_and_sessions_end_in_time() {
        let (access, now) = (access(), Timestamp::now());
        let link = || access.new_link(&access.owner(), false, now + HOUR);
        assert!(access.sign_in(&link(), now + HOUR).is_err());
        let (token, _) = access.sign_in(&link(), now).unwrap();
        assert!(access.resume(&token, now + 11 * HOUR).is_ok());
        assert!(access.resume(&token, now + 12 * HOUR).is_err());
    }

    #[test]
    fn a_session_that_has_been_altered_is_refused() {
        let (access, now) = (access(), Timestamp::now());
        let code = access.new_link(&access.owner(), true, now + HOUR);
        let (token, end) = access.sign_in(&code, now).unwrap();
        assert!(!access.identify(&token).unwrap().may(Right::Operate));
        let later = token.replace(&end.millis().to_string(), &(end + HOUR).millis().to_string());
        for altered in [&token.replace(".true.", ".false."), &later, &token[..token.len() - 3]] {
            assert!(access.identify(altered).is_err(), "{altered}");
        }
    }

    #[test]
    fn a_token_keeps_only_its_latest_links() {
        let (access, now) = (access(), Timestamp::now());
        let codes =
            Vec::from_iter((0..65).map(|_| access.new_link(&access.owner(), true, now + HOUR)));
        assert!(access.sign_in(&codes[0], now).is_err() && access.sign_in(&codes[1], now).is_ok());
    }
}
