//! The file as a whole.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::change::Change;
use super::de::{self, keys};
use super::error::{self, ConfigError, Fault, check_name};
use super::gate;
use super::lookups::{Found, Missing};
use super::machine::{Machine, Mode};
use super::nats::{self, NatsSettings, NatsTable};
use super::pool::{self, PoolSettings, Surroundings};
use super::service::{self, ServiceSettings, ServiceTable};
use super::text::{check_size, read, unreadable};
use super::tokens::{self, TokenTable};

/// The most pools in a file.
pub const MAX_POOLS: usize = 1024;
const MAX_WARNINGS: usize = 20;

keys! {
    /// The settings of hotpool. Relative paths start from this file's folder.
    #[serde(rename = "pool.toml")]
    struct Document {
        /// The daemon's own settings.
        service: Option<ServiceTable>,
        /// The NATS JetStream servers that hold shared pools. A change needs a restart.
        nats: Option<NatsTable>,
        /// Who may use the API beside its owner, by name.
        tokens: Option<BTreeMap<String, TokenTable>>,
        /// The pools, by name.
        #[cfg_attr(feature = "daemon", schemars(with = "Option<BTreeMap<String, pool::PoolTable>>"))]
        pools: Option<BTreeMap<String, toml::Table>>,
    }
}

/// What a checked file says: plain data, with defaults filled in and absolute paths.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Settings {
    /// The `[service]` table.
    pub(crate) service: ServiceSettings,
    /// The `[nats]` table.
    pub(crate) nats: Option<NatsSettings>,
    /// The `[pools.NAME]` tables. A name holds only ASCII letters, digits, `-` and `_`.
    pub pools: BTreeMap<String, PoolSettings>,
    /// Every variable that the file names as `{ env = "NAME" }`, in any table.
    pub(crate) secret_variables: BTreeSet<String>,
    /// What is amiss, although the file is accepted.
    pub(crate) warnings: Vec<ConfigError>,
    pub(crate) found: Found,
}

impl Settings {
    /// Reads and checks a file.
    pub fn load(path: impl AsRef<Path>, mode: Mode) -> Result<Self, ConfigError> {
        Self::parse(&read(path.as_ref())?, path, mode)
    }

    /// Checks the text of a file. `path` names it in errors, and relative paths start from its
    /// folder.
    pub fn parse(text: &str, path: impl AsRef<Path>, mode: Mode) -> Result<Self, ConfigError> {
        Self::parse_with(text, path.as_ref(), mode, Missing::Refuse, None)
    }

    /// With a `section`, a dotted key, the pools are that table's and the rest of the file is not read.
    pub(crate) fn parse_with(
        text: &str,
        path: &Path,
        mode: Mode,
        missing: Missing,
        section: Option<&str>,
    ) -> Result<Self, ConfigError> {
        check_size(text.len(), path)?;
        if text.trim_start_matches('\u{feff}').trim().is_empty() {
            return Err(ConfigError::new(path, "is empty"));
        }
        let document = text.parse().map_err(|error| error::syntax(&error, text, path))?;
        let mut folder =
            std::path::absolute(path).map_err(|e| ConfigError::new(path, unreadable(&e)))?;
        folder.pop();
        let machine = Machine::new(folder, mode, missing);
        let locate = |mut fault: Fault| {
            if let Some(section) = section {
                fault.key.splice(..1, section.split('.').map(String::from));
            }
            fault.locate(text, path)
        };
        let file = match section {
            Some(section) => only_section(document, section),
            None => de::read(&toml::Value::Table(document)),
        };
        let settings = file.and_then(|file| check(file, &machine)).map_err(locate)?;
        // Finding a line parses the file again, so there is a bound.
        let warnings = machine.lookups.warnings.take().into_iter().take(MAX_WARNINGS);
        Ok(Self { warnings: warnings.map(locate).collect(), ..settings })
    }

    /// The changes under `[service]`, unless one of them, or one under `[nats]`, needs a restart.
    pub(crate) fn diff_service(&self, new: &Self) -> Result<Vec<Change>, Fault> {
        let changes = service::diff(&self.service, &new.service).map_err(|f| f.under("service"))?;
        nats::diff(self.nats.as_ref(), new.nats.as_ref())?;
        Ok(changes)
    }
}

/// The file as if it held only this table, under the name `pools`.
fn only_section(document: toml::Table, section: &str) -> Result<Document, Fault> {
    let document = toml::Value::Table(document);
    let Some(pools) = section.split('.').try_fold(&document, |table, key| table.get(key)) else {
        let cause = format!("is missing: add a table such as [{section}.NAME]");
        return Err(Fault::new("pools", cause));
    };
    de::read(&toml::Value::Table([("pools".into(), pools.clone())].into_iter().collect()))
}

fn check(file: Document, machine: &Machine) -> Result<Settings, Fault> {
    let daemon = machine.mode != Mode::Library;
    let table = file.service.filter(|_| daemon).unwrap_or_default();
    let mut service = machine.within("service", || service::check(table, machine))?;
    let table = file.nats.filter(|_| daemon);
    let nats =
        table.map(|table| machine.within("nats", || nats::check(table, machine))).transpose()?;
    let Some(tables) = file.pools else {
        return Err(Fault::new("pools", "is missing: add a table such as [pools.NAME]"));
    };
    if tables.len() > MAX_POOLS {
        let cause = format!("has {} entries, expected at most {MAX_POOLS}", tables.len());
        return Err(Fault::new("pools", cause));
    }
    let named = file.tokens.filter(|_| daemon).unwrap_or_default();
    let is_pool = |name: &str| tables.contains_key(name);
    service.tokens = machine.within("tokens", || tokens::check(named, is_pool, machine))?;
    let around =
        Surroundings { has_nats: nats.is_some(), max_connections: service.max_connections };
    let pools = tables.iter().map(|(name, table)| {
        check_name(name, name)?;
        Ok((name.clone(), machine.within(name, || pool::check(table, &around, machine))?))
    });
    let pools: BTreeMap<_, _> = machine.within("pools", || pools.collect())?;
    let gates = pools.iter().filter_map(|(name, pool)| Some((name, pool.gate.as_ref()?)));
    gate::check_addresses(gates, service.listen)?;
    Ok(Settings {
        pools,
        service,
        nats,
        secret_variables: machine.secret_variables.take(),
        warnings: Vec::new(),
        found: machine.lookups.found.take(),
    })
}

/// The JSON Schema of `pool.toml`, with which editors complete and check the file.
#[cfg(feature = "daemon")]
pub fn schema() -> serde_json::Value {
    use schemars::transform::RecursiveTransform;

    // TOML has no null: an optional key is just absent.
    let without_null = |schema: &mut schemars::Schema| {
        for key in ["type", "anyOf"] {
            let Some(value) = schema.get_mut(key) else { continue };
            let Some(kinds) = value.as_array_mut() else { continue };
            kinds.retain(|kind| kind != "null" && kind["type"] != "null");
            if key == "type" && kinds.len() == 1 {
                *value = kinds.remove(0);
            }
        }
    };
    let settings = schemars::generate::SchemaSettings::draft07();
    let generator = settings.with_transform(RecursiveTransform(without_null)).into_generator();
    generator.into_root_schema_for::<Document>().into()
}
