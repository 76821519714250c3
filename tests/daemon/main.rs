//! Tests of the real binary, one module a topic.
#![cfg(feature = "daemon")]

mod access;
mod api;
mod backlog;
mod behaviour;
mod budget;
mod callers;
mod cli;
mod clock;
mod command;
mod connections;
mod damage;
mod dashboard;
mod downstream;
mod exits;
mod harness;
mod http;
mod incident;
mod isolation;
mod journal;
mod keys;
mod ledger;
mod lines;
mod outside;
mod paths;
mod policies;
mod process;
mod real_files;
mod recovery;
mod reload;
mod service;
mod shared;
mod state_dir;
mod torture;
mod upgrade;
mod url;
