//! The HTTP API. [`routes`] lists what it answers, and [`wire`](super::wire) has its types.

mod backup;
mod batch;
mod bulk;
mod connection;
mod context;
mod dashboard;
mod guard;
mod handshake;
mod headers;
mod lines;
mod logs;
mod metrics;
mod narrow;
mod openapi;
mod operate;
mod outcomes;
mod reply;
mod request;
mod routes;
mod server;
mod sign_in;
mod socket;
mod tasks;
mod undelivered;
mod unread;
mod upload;

pub use connection::{Client, Connections, Transport, Turn};
pub use server::{Api, keep_alive};
