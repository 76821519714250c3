//! An HTTP/1.1 client for one address, which knows whether a request that failed was ever read.

mod connection;
mod endpoint;
mod socket;
mod trust;

pub use endpoint::{Endpoint, Response};
pub use trust::tls;
