//! From `pool.toml` to checked [`Settings`], and the difference between two of them.
//!
//! The daemon's keys (`[service]`, `[nats]`, handlers and callbacks) are not part of this API.

// Each table has one file, with its keys as they are written, its checked settings, the step from
// the one to the other, and the comparison of two.
mod callback;
mod gate;
mod nats;
mod pool;
mod program;
mod scheduling;
mod service;
mod settings;
#[cfg(feature = "daemon")]
pub(crate) mod tls;
mod tokens;
mod url;

mod change;
mod de;
mod deserialize;
mod error;
mod executable;
mod hints;
mod lookups;
mod machine;
mod placeholder;
mod secret;
mod text;
mod values;

pub use change::Change;
pub use error::ConfigError;
pub(crate) use error::Fault;
pub(crate) use hints::nearest;
pub(crate) use lookups::Missing;
pub use machine::Mode;
pub use pool::{PoolSettings, diff};
#[cfg(feature = "daemon")]
pub use settings::schema;
pub use settings::{MAX_POOLS, Settings};
pub use text::{MAX_FILE, read};
pub(crate) use text::{decode, head, open, unreadable};
#[cfg(feature = "daemon")]
pub(crate) use {
    callback::CallbackSettings,
    gate::{GateSettings, Listen},
    nats::{NatsSettings, common_keys},
    placeholder::Placeholder,
    pool::{DEFAULT_TIMEOUT, HandlerKind, HandlerSettings},
    program::{ProcessSettings, Program, Rollout},
    service::{LogFormat, ServiceSettings},
    tokens::{OWNER, Right, TokenSettings, check_secret},
    url::UrlSettings,
    values::parse_duration,
};
