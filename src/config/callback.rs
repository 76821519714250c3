//! `callbacks.NAME`: a place to send a pool's results.

use std::path::PathBuf;

use super::de::keys;
use super::error::Fault;
use super::machine::Machine;
use super::secret::{Secret, SecretTable};
use super::url::{address, ca_file};
use super::values::Tries;

keys! {
    #[serde(rename = "Callback")]
    pub(super) struct CallbackTable {
        /// The address that gets each result in a POST.
        url: String,
        /// The key that signs each delivery, as Standard Webhooks specifies.
        secret: SecretTable,
        /// Further deliveries after one that fails. By default they go on for 3 days.
        retries: Option<Tries>,
        /// PEM certificates to trust.
        ca_file: Option<String>,
    }
}

/// A place to send results.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct CallbackSettings {
    /// An `http` or `https` address with no user name. Its query may be secret.
    pub url: String,
    /// The signing secret as given: `whsec_` and base64, or else the key's own bytes.
    pub secret: Secret,
    /// Further deliveries after one that fails. With none given, they go on for 3 days.
    pub retries: Option<u32>,
    /// PEM certificates to trust.
    pub ca_file: Option<PathBuf>,
}

pub(super) fn check(table: &CallbackTable, machine: &Machine) -> Result<CallbackSettings, Fault> {
    Ok(CallbackSettings {
        url: address("url", &table.url)?,
        secret: signing_secret(table, machine)?,
        retries: table.retries.as_ref().map(|count| count.0 as u32),
        ca_file: ca_file(&table.url, table.ca_file.as_deref(), machine)?,
    })
}

fn signing_secret(table: &CallbackTable, machine: &Machine) -> Result<Secret, Fault> {
    const MAKE_ONE: &str = "make one with `echo whsec_$(openssl rand -base64 32)`";
    let secret = machine.secret("secret", &table.secret)?;
    let is_base64 = |text: &str| {
        let digit = |byte: u8| byte.is_ascii_alphanumeric() || b"+/".contains(&byte);
        !text.is_empty() && text.len() % 4 != 1 && text.bytes().all(digit)
    };
    match secret.expose().strip_prefix("whsec_") {
        Some(key) if !is_base64(key.trim_end_matches('=')) => {
            return Err(Fault::new(
                "secret",
                format!("must go on in base64 after whsec_: {MAKE_ONE}"),
            ));
        }
        None if !secret.expose().is_empty() => {
            let cause = "does not start with whsec_, so the Standard Webhooks libraries cannot \
                verify with it as it is. Give them whsec_ and its base64, or";
            machine.warn("secret", &format!("{cause} {MAKE_ONE}"));
        }
        _ => {}
    }
    Ok(secret)
}
