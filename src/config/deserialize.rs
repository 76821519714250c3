//! A [`Config`] within a program's own settings, in any format that describes itself.

use std::collections::BTreeMap;

use serde::de::{Deserialize, Deserializer, Error};
use toml::Value;

use super::{de, scheduling};
use crate::Config;

/// Reads and checks the keys of a `[pools.NAME]` table that the library has, written as in
/// `pool.toml`: `"4x"` workers, a `"30s"` timeout, a `"100/s"` rate. A null leaves its key unset,
/// and an unknown key is an error.
impl<'de> Deserialize<'de> for Config {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let keys = BTreeMap::<String, Option<Value>>::deserialize(deserializer)?;
        let table = keys.into_iter().filter_map(|(key, value)| Some((key, value?))).collect();
        de::read(&Value::Table(table))
            .and_then(|keys| scheduling::check(&keys))
            .map_err(|fault| D::Error::custom(format!("{} {}", fault.key.join("."), fault.cause)))
    }
}
