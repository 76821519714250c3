//! What the machines of a pool tell each other.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// So many workers, and so much of a rate.
pub type Amount = [u64; 2];
pub const WORKERS: usize = 0;
pub const RATE: usize = 1;
pub const BOTH: [usize; 2] = [WORKERS, RATE];
pub const UNLIMITED: u64 = u64::MAX;
/// A rate of one start a second. Rates are whole numbers so that shares add up exactly.
pub const PER_SECOND: u64 = 1_000_000_000;

/// Milliseconds. A moment is counted on one machine's clock, and means nothing on another's.
pub type Millis = u64;

/// What a machine's file says of the things that all machines have in common.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct File {
    /// False for a machine that only finishes the backlog, and so has no say.
    pub shared: bool,
    pub totals: Amount,
    pub retention: Retention,
    pub ack_wait: Millis,
    /// The keys that ought to be alike on all machines, with their values as they are shown.
    pub shown: BTreeMap<String, String>,
}

/// The limits of a pool's streams, of which a lower one loses something.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Retention {
    pub seconds: u64,
    pub bytes: u64,
    /// 0 if the file leaves it open.
    pub replicas: u64,
}

impl Retention {
    /// The higher of each limit.
    pub fn max(self, other: Self) -> Self {
        Self {
            seconds: self.seconds.max(other.seconds),
            bytes: self.bytes.max(other.bytes),
            replicas: self.replicas.max(other.replicas),
        }
    }
}

/// How a machine came by the total in its file.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Origin {
    /// The other machines have heard of it before.
    Known,
    /// The machine has just begun to share the pool, for the first time or again.
    New,
    /// Somebody changed it at this moment, when the machine had heard of the save in this round.
    Saved { at: Millis, heard: u64 },
}

/// A total that is in force.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Total {
    pub value: u64,
    /// `None` if the pool has never had such a total.
    pub source: Option<Source>,
    /// The round of its last save, or 0.
    pub last_save: u64,
}

/// How a total got its value, and the name of the machine that it came from.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Source {
    Saved(String),
    File(String),
    Recalled(String),
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Load {
    /// What it could put to use now.
    pub wants: Amount,
    /// The most that its own file lets it use.
    pub most: Amount,
    pub running: u64,
    /// The most messages of the backlog that it has lately had in hand.
    pub pulled: u64,
    /// Changes whenever it starts a task under a share.
    pub started: u64,
    /// Whether it holds back its starts, since its downstream is failing.
    pub is_held: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Report {
    pub machine: u64,
    pub name: String,
    /// Higher in each report of a machine, across its restarts too.
    pub sent: Millis,
    /// How long it may be silent before its share goes to others.
    pub lease: Millis,
    pub file: File,
    pub origins: [Origin; 2],
    /// The round of each total's last save when it began to share the pool. The table forgets a
    /// machine that stops or is silent.
    pub joined_after: [u64; 2],
    /// The totals that were in force at its last answer.
    pub recalls: Amount,
    /// Its share, or what it has running if that is more.
    pub holds: Amount,
    pub load: Load,
    /// The tasks that are submitted to it each second. Only advice goes by this.
    pub arrivals: f32,
    /// Whether somebody waits for what follows from it.
    pub urgent: bool,
    pub leaving: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Answer {
    /// The last report that the table has from the machine. One report may get several answers.
    pub sent: Millis,
    pub round: u64,
    pub totals: [Total; 2],
    pub share: Amount,
    /// The part of a start that comes with a share of the rate, if the machine had none.
    pub balance: f64,
    /// Its place in the line to take over from the coordinator.
    pub rank: usize,
    /// Whether the coordinator has left.
    pub vacant: bool,
}
