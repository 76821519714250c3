//! The journal's file in the state directory: opening it, its room, and repairs while it is open.

mod journal_file;
mod loss;
mod open;
mod snapshot;
mod space;
mod state_dir;

pub use journal_file::JournalFile;
pub use loss::LossNotice;
