//! The status, as a token for some pools sees it.

use crate::config::ConfigError;
use crate::daemon::task::Scope;
use crate::daemon::wire::{ConfigStatus, Status};
use crate::reload;

const ELSEWHERE: &str = "the cause is shown to a token for all pools";

/// Leaves out other pools, and whatever may name them.
pub fn status(mut status: Status, file: &reload::Status, scope: &Scope) -> Status {
    let is_own = |error: &&ConfigError| {
        let key = error.key.as_ref().and_then(|key| key.strip_prefix("pools."));
        key.and_then(|key| key.split('.').next()).is_some_and(|pool| scope.has_pool(pool))
    };
    let ConfigStatus { path, path_base64, hash, mut reloads, .. } = status.config;
    reloads.retain_mut(|reload| {
        reload.changes.retain(|change| change.pool.as_ref().is_some_and(|p| scope.has_pool(p)));
        reload.warnings.clear();
        !reload.changes.is_empty()
    });
    let pending = file.pending.iter().cloned().filter_map(|mut pending| {
        pending.pools.retain(|pool| scope.has_pool(pool));
        (!pending.pools.is_empty()).then(|| pending.to_string())
    });
    status.config = ConfigStatus {
        path,
        path_base64,
        hash,
        reloads,
        error: file.error.as_ref().map(|error| match is_own(&error) {
            true => error.to_string(),
            false => ELSEWHERE.into(),
        }),
        pending: pending.collect(),
        warnings: file.warnings.iter().filter(is_own).map(ToString::to_string).collect(),
    };
    status.pools.retain(|pool, _| scope.has_pool(pool));
    status.orphaned.retain(|orphaned| scope.has_pool(&orphaned.pool));
    status.token_file = None;
    for trouble in [&mut status.journal_error, &mut status.journal_loss].into_iter().flatten() {
        *trouble = ELSEWHERE.into();
    }
    status
}
