//! Decides who is admitted and who runs next. No I/O, no clock, no user code.

mod settings;

pub use settings::{Backoff, Config, DEFAULT_CLASS, InvalidConfig, Rate, Schedule, WhenFull};
