//! Keeps log lines that every task can cause from drowning the others.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::Mutex;

/// Lines of one kind that a pool may log in a [`WINDOW`]. The rest are counted.
const MOST: u64 = 10;
const WINDOW: Duration = Duration::from_secs(10);

/// A pool, and what its lines are about.
type Kind = (String, &'static str);

/// The lines of each window that is open.
static WINDOWS: Mutex<BTreeMap<Kind, u64>> = Mutex::new(BTreeMap::new());

/// Counts a line about `what`, a plural, and says whether to log it.
pub fn admits(pool: &str, what: &'static str) -> bool {
    let lines =
        *WINDOWS.lock().entry((pool.into(), what)).and_modify(|lines| *lines += 1).or_insert(1);
    if lines == 1 {
        let kind = (pool.to_owned(), what);
        tokio::spawn(async move {
            tokio::time::sleep(WINDOW).await;
            let window = WINDOWS.lock().remove_entry(&kind);
            window.into_iter().for_each(close);
        });
    }
    lines <= MOST
}

/// Logs the counts so far, for a daemon that is about to exit.
pub fn flush() {
    let open = std::mem::take(&mut *WINDOWS.lock());
    open.into_iter().for_each(close);
}

fn close(((pool, what), lines): (Kind, u64)) {
    if lines > MOST {
        tracing::warn!(pool, "{pool}: {what} not logged: {}", lines - MOST);
    }
}
