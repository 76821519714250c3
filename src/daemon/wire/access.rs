//! Callers, and signing in to the dashboard.

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::time::Span;
use crate::daemon::task::Timestamp;

/// Whoever sent the request.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Caller {
    /// The token's name, or `owner`.
    pub name: String,
    /// Of `submit`, `read`, `operate` and `metrics`.
    pub allow: Vec<String>,
    /// Null for all.
    pub pools: Option<Vec<String>>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct LinkQuery {
    /// Whether whoever signs in may only look.
    pub read_only: Option<bool>,
    /// How long the link may wait to be used. Default `5m`, and at most `24h`.
    pub valid_for: Option<Span>,
}

/// What signs in to the dashboard once, as `/#code=CODE`.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Link {
    pub code: String,
    pub expires_at: Timestamp,
}

/// A sign-in to the dashboard.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Session {
    /// It is sent like any other token.
    pub token: String,
    pub expires_at: Timestamp,
}
