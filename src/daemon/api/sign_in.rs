//! The routes about callers: who they are, and how they sign in to the dashboard.

use std::time::Duration;

use hyper::HeaderMap;

use super::context::Daemon;
use super::reply::{self, Answer};
use super::request::{Request, bad};
use crate::daemon::access::{bearer, check_origin};
use crate::daemon::wire::{Caller, Link, LinkQuery, Session, Timestamp};

const LINK_LIFE: Duration = Duration::from_secs(5 * 60);
const LONGEST_LINK_LIFE: Duration = Duration::from_secs(24 * 3600);

/// Show the rights of the token that asks
#[utoipa::path(
    get, path = "/v1/caller", tag = "access",
    responses((status = 200, body = Caller, description = "Its name, its rights and its pools.")),
)]
pub async fn caller(api: Daemon, Request { caller, .. }: Request) -> Answer {
    let shown = Caller {
        name: caller.name.clone(),
        allow: caller.rights.iter().map(ToString::to_string).collect(),
        pools: caller.pools.clone().map(Vec::from_iter),
    };
    reply::json(api.vital_spool(), shown).await
}

/// Make a link that signs in to the dashboard once
#[utoipa::path(
    post, path = "/v1/links", tag = "access", params(LinkQuery),
    responses((status = 200, body = Link, description = "It gives no more rights than the caller has.")),
)]
pub async fn new_link(api: Daemon, request: Request) -> Answer {
    // Otherwise a sign-in could renew itself for ever.
    if request.caller.is_sign_in() {
        return Err(request.caller.refuse("may not make links"));
    }
    let LinkQuery { read_only, valid_for } = request.query()?;
    let life = valid_for.map_or(LINK_LIFE, Into::into);
    if life > LONGEST_LINK_LIFE {
        return Err(bad("valid_for is too long, expected at most 24h"));
    }
    let expires_at = Timestamp::now() + life;
    let code = api.access.new_link(&request.caller, read_only.unwrap_or(false), expires_at);
    reply::json(api.vital_spool(), Link { code, expires_at }).await
}

/// Sign in to the dashboard, with a link's code in place of a token
#[utoipa::path(
    post, path = "/v1/session", tag = "access",
    responses((status = 200, body = Session, description = "The code is used up.")),
)]
pub async fn sign_in(api: Daemon, headers: HeaderMap) -> Answer {
    check_origin(&headers)?;
    let (token, expires_at) = api.access.sign_in(bearer(&headers)?, Timestamp::now())?;
    reply::json(api.vital_spool(), Session { token, expires_at }).await
}
