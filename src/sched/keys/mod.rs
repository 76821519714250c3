//! What the scheduler knows about keys, apart from where their tasks wait. Keys are known by their
//! hash.

mod expiring;
mod holds;
mod key;
mod ranking;
mod rates;
mod rules;

pub use expiring::{ByHash, shrink};
pub use holds::Hold;
pub use key::{BY_QUEUED, BY_TASKS, BY_TURN, Claim, Key, Stands};
pub use ranking::Ranking;
pub use rates::Mark;
pub use rules::KeyRules;
