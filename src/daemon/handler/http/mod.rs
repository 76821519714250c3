//! An HTTP/1.1 client for one address, which knows whether a request that failed was ever read.

mod connection;
mod endpoint;
mod socket;
mod status;
mod trust;

pub use connection::{BoxError, Connections, Protocol, Stream};
pub use endpoint::{Endpoint, Response};
pub use socket::unacknowledged;
pub use status::{describe, retry_after, trouble};
pub use trust::tls;
