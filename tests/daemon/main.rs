//! Tests of the real binary, one module a topic.
#![cfg(feature = "daemon")]

mod access;
mod api;
mod harness;
mod outside;
mod service;
