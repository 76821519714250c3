//! A [tower](https://docs.rs/tower) layer that runs a service's calls in a pool.
//!
//! ```
//! use hotpool::tower::PoolLayer;
//! use hotpool::{Config, Pool};
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let pool = Pool::new(Config::new(8).per_key(2))?;
//! let layer = PoolLayer::new(pool)
//!     .classify(|request: &http::Request<String>, task| task.key(request.headers().get("x-tenant")));
//! # Ok(()) }
//! ```

mod body;
mod layer;
mod parts;
mod service;

pub use body::{AnyResponse, HoldPermit, HttpResponse, PermitBody};
pub use layer::PoolLayer;
pub use parts::{Classify, IntoError, OnError, Unclassified};
pub use service::PoolService;
