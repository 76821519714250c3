//! The gate. Most tests play both the client and the upstream, byte by byte.

mod access;
mod adaptive;
mod clients;
mod limits;
mod messages;
mod outages;
mod reloads;
pub mod rig;
mod sharing;
