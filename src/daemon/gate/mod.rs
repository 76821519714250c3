//! The gate: passes HTTP requests to one upstream, under a pool's limits.
//!
//! One task serves a client's connection and does all the I/O of its requests, in buffers that it
//! reuses. Every head and every chunk is parsed and written anew, so the upstream and the gate
//! cannot disagree on where a request ends.

mod admission;
mod client;
mod clock;
mod error;
mod exchange;
mod guard;
mod http1;
mod path;
mod patience;
mod request;
mod response;
mod route;
mod server;
mod session;
mod sharing;
mod slot;
mod suspects;
mod upstream;

pub use guard::Exposure;
pub use route::Route;
pub use server::Gate;
pub use session::admit;
pub use upstream::Upstream;
