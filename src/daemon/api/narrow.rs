//! The status, as a token for some pools sees it.

use crate::config::ConfigError;
use crate::daemon::task::Scope;
use crate::daemon::wire::{ConfigStatus, Status};
use crate::reload;

const ELSEWHERE: &str = "the cause is shown to a token for all pools";

/// Leaves out other pools, and whatever may name them.
pub fn status(status: &mut Status, file: &reload::Status, scope: &Scope) {
    let is_own = |error: &&ConfigError| {
        let key = error.key.as_ref().and_then(|key| key.strip_prefix("pools."));
        key.and_then(|key| key.split('.').next()).is_some_and(|pool| scope.has_pool(pool))
    };
    // Every field is named, so that a new one does not compile until its audience is decided.
    let Status {
        version: _,
        pid: _,
        started_at: _,
        stopping: _,
        listen: _,
        tls: _,
        retain_size: _,
        backlog_bytes: _,
        backlog_size: _,
        log_lines_dropped: _,
        token_file,
        journal_error,
        journal_loss,
        hidden_backlogs,
        config: ConfigStatus { path: _, path_base64: _, hash: _, error, reloads, pending, warnings },
        pools,
        orphaned,
    } = status;
    reloads.retain_mut(|reload| {
        reload.changes.retain(|change| change.pool.as_ref().is_some_and(|p| scope.has_pool(p)));
        reload.warnings.clear();
        !reload.changes.is_empty()
    });
    let own_pending = file.pending.iter().cloned().filter_map(|mut pending| {
        pending.pools.retain(|pool| scope.has_pool(pool));
        (!pending.pools.is_empty()).then(|| pending.to_string())
    });
    *pending = own_pending.collect();
    *warnings = file.warnings.iter().filter(is_own).map(ToString::to_string).collect();
    pools.retain(|pool, _| scope.has_pool(pool));
    orphaned.retain(|orphaned| scope.has_pool(&orphaned.pool));
    hidden_backlogs.retain(|notice| notice.split(' ').next().is_some_and(|p| scope.has_pool(p)));
    *token_file = None;
    let foreign_error = error.as_mut().filter(|_| file.error.iter().find(is_own).is_none());
    for cause in
        [foreign_error, journal_error.as_mut(), journal_loss.as_mut()].into_iter().flatten()
    {
        *cause = ELSEWHERE.into();
    }
}
