//! What to say of a key that is not known: ours for another tool's word, or the one that was
//! mistyped. A guess that may be wrong is left out.

/// Other tools' words, and our key for each. A hint is given only in a table that has that key.
const SYNONYMS: &[(&str, &str)] = &[
    ("workers", "concurrency max_concurrency max_concurrent parallel parallelism jobs threads"),
    ("workers", "max_workers num_workers numprocs processes instances size pool_size maxconn"),
    ("queue", "queue_size queue_length max_queue max_queued maxqueue backlog capacity buffer"),
    ("when_full", "overflow on_full policy rejection_policy"),
    ("classes", "priority priorities weights queues"),
    ("rate", "rate_limit ratelimit limiter throttle rps qps"),
    ("timeout", "time_limit task_timeout job_timeout max_runtime deadline timeout_ms timeout_secs"),
    ("queue_timeout", "ttl expires expiry"),
    ("retries", "retry max_retries max_retry attempts max_attempts tries max_tries"),
    ("backoff", "retry_delay retry_backoff retry_interval"),
    ("command", "cmd exec execstart exec_start run script program args arguments entrypoint"),
    ("env", "environment environ env_vars variables"),
    ("dir", "cwd chdir directory workdir working_dir working_directory workingdirectory"),
    ("kill_grace", "stopwaitsecs kill_timeout grace_period stop_grace_period"),
    ("max_tasks", "max_requests max_tasks_per_child maxtasksperchild max_jobs"),
    ("url", "endpoint uri target urls servers"),
    ("callbacks", "webhook webhooks callback_url"),
    ("listen", "port host bind address addr"),
    ("state_dir", "data_dir db database storage"),
    ("stop_timeout", "shutdown_timeout graceful_timeout"),
    ("retain", "retention result_ttl result_expires"),
    ("pools", "queues workers programs jobs"),
    ("service", "server daemon global"),
];

/// Words for what a pool does not do, and what to do in its place.
const ELSEWHERE: &[(&str, &str)] = &[
    ("user group uid gid", "tasks run as the daemon's user, so set User= in its systemd unit"),
    ("cron crontab every interval", "have cron or a systemd timer run `hotpool submit`"),
    ("shell", r#"for a shell, write command = ["sh", "-c", "…"]"#),
    ("autostart autorestart restart", "a worker that exits is always replaced"),
    ("method", "a task is always sent as a POST"),
];

/// The rest of a sentence about a key that is not among `known`.
pub(super) fn unknown_key(key: &str, known: &[&str]) -> String {
    let word = normalized(key);
    let listed = |words: &str| words.split(' ').any(|listed| listed == word);
    let synonym = SYNONYMS.iter().find(|(ours, words)| known.contains(ours) && listed(words));
    let hint = if let Some((ours, _)) = synonym {
        format!("hotpool's key for that is `{ours}`")
    } else if let Some((_, advice)) = ELSEWHERE.iter().find(|(words, _)| listed(words)) {
        advice.to_string()
    } else if let Some(nearest) = nearest(key, known.iter().copied()) {
        format!("the nearest is `{nearest}`")
    } else {
        format!("this table takes {}", known.join(", "))
    };
    format!("is not a known key; {hint}")
}

/// The name that `word` is a slip for: one wrong letter, or two in a long word.
pub(crate) fn nearest<'a>(word: &str, names: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = normalized(word);
    let slips =
        names.into_iter().map(|name| (strsim::osa_distance(&word, &normalized(name)), name));
    slips
        .min()
        .filter(|(slips, _)| *slips <= if word.len() < 7 { 1 } else { 2 })
        .map(|(_, name)| name)
}

fn normalized(word: &str) -> String {
    word.chars().take(64).flat_map(char::to_lowercase).collect::<String>().replace('-', "_")
}
