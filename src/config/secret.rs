//! Secrets, and how the file says where one is kept.

use std::fmt;

use super::de::keys;

keys! {
    /// Where a secret is kept: give env or file.
    #[serde(rename = "Secret")]
    pub(super) struct SecretTable {
        /// A variable of the daemon's environment.
        pub env: Option<String>,
        /// A file. Space around its text is dropped.
        pub file: Option<String>,
        /// Text to put before the secret, such as "Bearer ".
        pub prefix: Option<String>,
    }
}

/// Text that is never shown: it has no `Display`, and `Debug` hides it.
#[derive(Clone, PartialEq, Eq, Default)]
pub(crate) struct Secret(String);

impl Secret {
    /// Wraps a value.
    pub fn new(value: impl Into<String>) -> Self {
        Self(value.into())
    }

    /// The value, for the one place that needs it.
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(hidden)")
    }
}
