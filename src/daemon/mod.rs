//! The daemon and its CLI. They use only the library's public API.

pub mod handler;
pub mod wire;
