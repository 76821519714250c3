//! Tests of the real binary, one module a topic.
#![cfg(feature = "daemon")]

mod harness;
