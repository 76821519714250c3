//! Tests of the real binary, one module a topic.
#![cfg(feature = "daemon")]

mod access;
mod api;
mod callbacks;
mod harness;
mod idempotency;
mod journal;
mod ledger;
mod outside;
mod policies;
mod real_files;
mod recovery;
mod service;
mod torture;
