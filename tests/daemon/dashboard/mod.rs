//! The dashboard, in a real browser.

mod actions;
mod browser;
mod pools;
mod session;
mod tasks;
