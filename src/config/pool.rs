//! `[pools.NAME]`: the scheduling keys, one handler, and the keys that go with any handler.

use std::collections::BTreeMap;
use std::time::Duration;

use super::callback::{self, CallbackSettings, CallbackTable};
use super::change::{Change, compare};
use super::de::{Keys, keys};
use super::error::{Fault, check_name};
use super::gate::{self, GateSettings, GateTable};
use super::hints::unknown_key;
use super::machine::{Machine, Mode};
use super::program::{self, CommandKeys, ProcessKeys, ProcessSettings, Program, ProgramKeys};
use super::scheduling::{self, SchedulingKeys};
use super::url::{self, UrlKeys, UrlSettings};
use super::values::{Count, RateValue, Size};
use crate::{Config, Rate, WhenFull};

const DEFAULT_MAX_BYTES: usize = 1 << 20;
/// For `url` and for a gate.
pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

/// The keys that only some handlers take, and those handlers.
const HANDLER_KEYS: [(&[&str], &str); 4] = [
    (CommandKeys::KEYS, "command"),
    (ProcessKeys::KEYS, "process"),
    (ProgramKeys::KEYS, "command and process"),
    (UrlKeys::KEYS, "url"),
];

keys! {
    struct CommonKeys {
        /// The largest payload. Default "1MiB".
        max_payload: Option<Size<256>>,
        /// The most that is kept of a task's output. Default "1MiB".
        max_output: Option<Size<256>>,
        /// Keeps the payload of a task that succeeded, as that of any other is. Default false.
        keep_payload: Option<bool>,
        /// Places to send results, by the name that a submit gives.
        callbacks: Option<BTreeMap<String, CallbackTable>>,
        /// Keeps the backlog in NATS JetStream, where several daemons share it. Default false.
        shared: Option<bool>,
        /// A listener that passes HTTP requests to one upstream, under this pool's limits.
        gate: Option<GateTable>,
        /// With shared, tasks that may run at once on all machines together. Default: no limit.
        total_workers: Option<Count<0, { Config::MAX_WORKERS }>>,
        /// With shared, how often tasks may start on all machines together. Default: no limit.
        total_rate: Option<RateValue>,
    }
}

// Each group is read by itself, since serde's `flatten` would lose the key of an error.
#[cfg_attr(feature = "daemon", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "daemon", schemars(rename = "Pool", deny_unknown_fields))]
pub(super) struct PoolTable {
    #[cfg_attr(feature = "daemon", schemars(flatten))]
    scheduling: SchedulingKeys,
    #[cfg_attr(feature = "daemon", schemars(flatten))]
    common: CommonKeys,
    #[cfg_attr(feature = "daemon", schemars(flatten))]
    command: CommandKeys,
    #[cfg_attr(feature = "daemon", schemars(flatten))]
    process: ProcessKeys,
    #[cfg_attr(feature = "daemon", schemars(flatten))]
    program: ProgramKeys,
    #[cfg_attr(feature = "daemon", schemars(flatten))]
    url: UrlKeys,
}

impl PoolTable {
    fn read(table: &toml::Table) -> Result<Self, Fault> {
        let mut known = [SchedulingKeys::KEYS, CommonKeys::KEYS].concat();
        known.extend(HANDLER_KEYS.iter().flat_map(|(keys, _)| *keys));
        if let Some(key) = table.keys().find(|key| !known.contains(&key.as_str())) {
            return Err(Fault::new(key, unknown_key(key, &known)));
        }
        Ok(Self {
            scheduling: Keys::pick(table)?,
            common: Keys::pick(table)?,
            command: Keys::pick(table)?,
            process: Keys::pick(table)?,
            program: Keys::pick(table)?,
            url: Keys::pick(table)?,
        })
    }
}

/// One pool.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct PoolSettings {
    /// Its limits and policies, which have passed [`Config::check`].
    pub config: Config,
    /// What runs its tasks. Always present for the daemon, and never for the library.
    pub(crate) handler: Option<HandlerSettings>,
    /// Where results may be sent, by the name that a submit gives.
    pub(crate) callbacks: BTreeMap<String, CallbackSettings>,
    /// Its gate, which the library never has.
    pub(crate) gate: Option<GateSettings>,
    /// Whether the backlog is in JetStream. If so, `[nats]` is present.
    pub(crate) shared: bool,
    /// The limits on all machines together. Only a shared pool has them.
    pub(crate) total_workers: Option<usize>,
    pub(crate) total_rate: Option<Rate>,
    /// The largest payload, in bytes.
    pub(crate) max_payload: usize,
    /// Whether a task that succeeded keeps its payload.
    pub(crate) keep_payload: bool,
    /// Why the pool cannot start, if something that it names has been missing since the daemon
    /// started. Its handler and callbacks then hold stand-ins, and must not be used.
    pub(crate) missing: Option<String>,
}

impl PoolSettings {
    /// A pool with only scheduling keys.
    pub(crate) fn bare(config: Config) -> Self {
        Self {
            config,
            handler: None,
            callbacks: BTreeMap::new(),
            gate: None,
            shared: false,
            total_workers: None,
            total_rate: None,
            max_payload: DEFAULT_MAX_BYTES,
            keep_payload: false,
            missing: None,
        }
    }

    /// Whether it has a gate and no handler, and so takes no tasks.
    pub(crate) fn is_only_gate(&self) -> bool {
        self.handler.as_ref().is_some_and(|handler| handler.kind == HandlerKind::OnlyGate)
    }

    /// The scheduling keys that differ, if nothing else does.
    pub(crate) fn retuned_keys(&self, new: &Self) -> Option<Vec<&'static str>> {
        let same = *self == Self { config: self.config.clone(), ..new.clone() };
        same.then(|| scheduling::diff(&self.config, &new.config).iter().map(|c| c.key).collect())
    }

    /// Takes those keys from `other`, unless they do not go with the rest of this pool.
    pub(crate) fn copy_keys(&mut self, other: &Self, keys: &[&str]) {
        let copy = Self {
            config: scheduling::with_keys(&self.config, &other.config, keys),
            ..self.clone()
        };
        let (handler, config) = (self.handler.as_ref().map(|h| h.kind.key()), &copy.config);
        let fits = config.check().is_ok()
            && (!self.shared || check_shared(config, true).is_ok())
            && (handler != Some("process") && self.gate.is_none()
                || config.when_full != WhenFull::CallerRuns);
        if fits && self.retuned_keys(&copy).is_some() {
            *self = copy;
        }
    }
}

/// What runs a pool's tasks.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct HandlerSettings {
    /// Which handler.
    pub kind: HandlerKind,
    /// The bytes kept of a task's output.
    pub max_output: usize,
}

#[cfg(feature = "daemon")]
impl HandlerSettings {
    /// Whether a handler that was made with these settings can be kept under `new`.
    pub fn fits(&self, new: &Self) -> bool {
        match (&self.kind, &new.kind) {
            (HandlerKind::Process(old), HandlerKind::Process(new)) => {
                old.per_process == new.per_process && old.program.starts_as(&new.program)
            }
            _ => self == new,
        }
    }
}

/// The three handlers, or none.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum HandlerKind {
    /// One process for each task.
    Command(Program),
    /// Long-lived processes that take one JSON line for each task.
    Process(ProcessSettings),
    /// One POST for each task.
    Url(UrlSettings),
    /// The pool has a gate, and takes no tasks.
    OnlyGate,
}

impl HandlerKind {
    /// The key that chooses it: `command`, `process`, `url` or `gate`.
    pub fn key(&self) -> &'static str {
        match self {
            Self::Command(_) => "command",
            Self::Process(_) => "process",
            Self::Url(_) => "url",
            Self::OnlyGate => "gate",
        }
    }
}

/// What a pool takes from the other tables of the file.
pub(super) struct Surroundings {
    pub has_nats: bool,
    pub max_connections: usize,
}

pub(super) fn check(
    written: &toml::Table,
    around: &Surroundings,
    machine: &Machine,
) -> Result<PoolSettings, Fault> {
    let table = PoolTable::read(written)?;
    let mut pool = PoolSettings::bare(scheduling::check(&table.scheduling)?);
    if machine.mode == Mode::Library {
        return Ok(pool);
    }
    pool.config.submit_timeout.get_or_insert(Duration::from_secs(5));
    if table.url.url.is_some() {
        pool.config.timeout.get_or_insert(DEFAULT_TIMEOUT);
    }
    if table.scheduling.max_waiters.is_none() {
        // Each waiter holds a connection, and one full pool must not take them all.
        pool.config.max_waiters = around.max_connections.div_ceil(2);
    }
    let CommonKeys {
        max_payload,
        max_output,
        keep_payload,
        callbacks,
        shared,
        total_workers,
        total_rate,
        gate,
    } = &table.common;
    let bytes =
        |size: &Option<Size<_>>| size.as_ref().map_or(DEFAULT_MAX_BYTES, |size| size.0 as usize);
    let kind = handler(&table, written, &pool.config, machine)?;
    pool.handler = Some(HandlerSettings { kind, max_output: bytes(max_output) });
    pool.gate = gate.as_ref().map(|gate| gate::check(gate, &table.url, machine)).transpose()?;
    if pool.gate.is_some() && pool.config.when_full == WhenFull::CallerRuns {
        let cause = r#"is "caller-runs", which would let requests past the gate's limit"#;
        return Err(Fault::new("when_full", cause));
    }
    if pool.is_only_gate() {
        default_for_gate(&mut pool.config, written, around);
    }
    if pool.gate.is_some() && pool.config.workers > around.max_connections {
        let cause = "is above service.max_connections, which bounds the gate's clients";
        machine.warn("workers", cause);
    }
    for (name, table) in callbacks.iter().flatten() {
        let checked = machine.within("callbacks", || {
            check_name(name, name)?;
            machine.within(name, || callback::check(table, machine))
        });
        pool.callbacks.insert(name.clone(), checked?);
    }
    pool.missing = machine.lookups.take_never_found();
    pool.max_payload = bytes(max_payload);
    pool.keep_payload = *keep_payload == Some(true);
    pool.shared = *shared == Some(true);
    pool.total_workers = total_workers.as_ref().map(|count| count.0);
    pool.total_rate = total_rate.as_ref().map(|rate| rate.0);
    if pool.total_rate.is_some_and(|rate| !rate.starts.is_normal() || rate.starts < 0.0) {
        let cause = "is not above 0; to pause all machines, set total_workers to 0";
        return Err(Fault::new("total_rate", cause));
    }
    let mut totals = ["total_workers", "total_rate"].into_iter();
    if let Some(key) = totals.find(|key| written.contains_key(*key) && !pool.shared) {
        return Err(Fault::new(key, "is a limit across machines, and needs shared = true"));
    }
    if pool.shared {
        check_shared(&pool.config, around.has_nats)?;
    }
    Ok(pool)
}

/// A request that waits holds a connection, in the queue as before it, so there is only the queue.
/// It leaves room for the connections that are to be told that it is full.
fn default_for_gate(config: &mut Config, written: &toml::Table, around: &Surroundings) {
    if !written.contains_key("when_full") {
        config.when_full = WhenFull::Reject;
    }
    if !written.contains_key("queue") {
        config.queue = config.queue.min(around.max_connections.div_ceil(2));
    }
}

fn handler(
    table: &PoolTable,
    written: &toml::Table,
    config: &Config,
    machine: &Machine,
) -> Result<HandlerKind, Fault> {
    const CHOICE: &str = "one of command, process and url";
    Ok(match (&table.command.command, &table.process.process, &table.url.url) {
        (Some(argv), None, None) => {
            refuse_keys_of_others(written, "command")?;
            let program = program::check(&table.program, "command", &argv.0, machine)?;
            HandlerKind::Command(program::check_command(&table.command, program))
        }
        (None, Some(argv), None) => {
            refuse_keys_of_others(written, "process")?;
            let program = program::check(&table.program, "process", &argv.0, machine)?;
            HandlerKind::Process(program::check_process(&table.process, program, config)?)
        }
        (None, None, Some(address)) => {
            refuse_keys_of_others(written, "url")?;
            HandlerKind::Url(url::check(&table.url, address, machine)?)
        }
        (None, None, None) if table.common.gate.is_some() => {
            if let Some(key) = ["headers", "ca_file"].iter().find(|key| written.contains_key(**key))
            {
                return Err(Fault::new(key, "is for url; the gate's goes in the gate's own table"));
            }
            refuse_keys_of_others(written, "gate")?;
            HandlerKind::OnlyGate
        }
        (None, None, None) => {
            return Err(Fault {
                key: Vec::new(),
                cause: format!("has no handler: give it {CHOICE}, or a gate"),
            });
        }
        (.., address) => {
            let key = if address.is_some() { "url" } else { "process" };
            return Err(Fault::new(key, format!("is a second handler: keep {CHOICE}")));
        }
    })
}

fn refuse_keys_of_others(written: &toml::Table, handler: &str) -> Result<(), Fault> {
    let is_for_gate = |key| written.contains_key("gate") && ["health", "max_hold"].contains(&key);
    for (keys, handlers) in HANDLER_KEYS.iter().filter(|(_, names)| !names.contains(handler)) {
        if let Some(key) =
            keys.iter().find(|key| written.contains_key(**key) && !is_for_gate(**key))
        {
            return Err(Fault::new(
                key,
                format!("is for {handlers} pools, and this has {handler}"),
            ));
        }
    }
    Ok(())
}

/// Refuses the settings that cannot keep their meaning across machines.
fn check_shared(config: &Config, has_nats: bool) -> Result<(), Fault> {
    let (key, cause) = if !has_nats {
        ("shared", "needs a [nats] table with a url")
    } else if config.when_full == WhenFull::DropOldest {
        ("when_full", r#"is "drop-oldest", but a shared backlog never discards accepted work"#)
    } else if config.when_full == WhenFull::CallerRuns {
        ("when_full", r#"is "caller-runs", but a shared task must be stored before it runs"#)
    } else if config.queue == 0 {
        ("queue", "is 0, but every task of a shared pool passes through its backlog")
    } else if config.queue_per_key == Some(0) {
        ("queue_per_key", "is 0, but every task of a shared pool passes through its backlog")
    } else if config.keys.values().any(|own| own.queue_per_key == Some(0)) {
        (
            "keys",
            "has a queue_per_key of 0, but every task of a shared pool passes through its backlog",
        )
    } else {
        return Ok(());
    };
    Err(Fault::new(key, cause))
}

/// The settings of a pool that differ.
pub fn diff(old: &PoolSettings, new: &PoolSettings) -> Vec<Change> {
    let mut changes = scheduling::diff(&old.config, &new.config);
    changes.extend(compare!(old, new, PoolSettings {
        shown: shared, total_workers, total_rate, keep_payload;
        sizes: max_payload;
        hidden: callbacks;
        apart: config, handler, gate, missing;
    }));
    changes.extend(gate::diff(old.gate.as_ref(), new.gate.as_ref()));
    let (Some(old), Some(new)) = (&old.handler, &new.handler) else { return changes };
    changes.extend(compare!(old, new, HandlerSettings { sizes: max_output; apart: kind; }));
    changes.extend(match (&old.kind, &new.kind) {
        (HandlerKind::Command(old), HandlerKind::Command(new)) => {
            program::diff("command", old, new)
        }
        (HandlerKind::Process(old), HandlerKind::Process(new)) => program::diff_process(old, new),
        (HandlerKind::Url(old), HandlerKind::Url(new)) => url::diff(old, new),
        (HandlerKind::OnlyGate, HandlerKind::OnlyGate) => Vec::new(),
        (old, new) => vec![Change::shown("handler", &old.key(), &new.key())],
    });
    changes
}
