//! The daemon and its CLI. Nothing here is public API.

pub mod access;
pub mod api;
pub mod backend;
pub mod budget;
pub mod cli;
pub mod engine;
pub mod flood;
pub mod gate;
pub mod handler;
pub mod live;
pub mod monitor;
mod places;
#[cfg(test)]
mod seeded;
pub mod service;
pub mod stderr;
pub mod task;
pub mod wire;
