//! Who gets in, and what they may do: tokens, sign-ins to the dashboard, and TLS. Every listener of
//! the daemon asks the one [`Access`], which follows reloads.

mod caller;
mod origin;
mod owner;
mod registry;
mod sign_in;

pub use caller::Caller;
pub use origin::check_origin;
pub use owner::owner_secret;
pub use registry::{Access, bearer};
