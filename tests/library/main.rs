//! The library, as its users see it.

#[cfg(feature = "reload")]
mod config;
mod pool;
#[cfg(feature = "reload")]
mod watch;
