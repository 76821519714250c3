//! The HTTP API. [`routes`] lists what it answers, and [`wire`](super::wire) has its types.

mod access;
mod batch;
mod connection;
mod context;
mod dashboard;
mod headers;
mod lines;
mod logs;
mod metrics;
mod openapi;
mod operate;
mod outcomes;
mod reply;
mod request;
mod routes;
mod server;
mod socket;
mod tasks;
mod undelivered;
mod unread;
mod upload;

pub use access::Token;
pub use connection::Transport;
pub use server::Api;
