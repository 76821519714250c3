//! The daemon and its CLI. Nothing here is public API.

pub mod api;
pub mod attempt;
pub mod cli;
pub mod engine;
pub mod flood;
pub mod handler;
pub mod journal;
pub mod monitor;
pub mod service;
pub mod shared;
pub mod wire;
