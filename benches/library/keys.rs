//! What a million distinct keys cost under `rate_per_key`, and whether that memory comes back.

use std::time::{Duration, Instant};

use hotpool::{Config, Pool, Rate};

const KEYS: usize = 1_000_000;

fn resident_megabytes() -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|line| line.starts_with("VmRSS")).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() * 1024.0 / 1e6
}

/// The same once glibc has returned to the system the freed memory that it keeps for later.
fn trimmed_megabytes() -> f64 {
    #[cfg(target_env = "gnu")]
    {
        unsafe extern "C" {
            safe fn malloc_trim(pad: usize) -> i32;
        }
        malloc_trim(0);
    }
    resident_megabytes()
}

fn micros(action: impl Fn()) -> f64 {
    let began = Instant::now();
    action();
    began.elapsed().as_secs_f64() * 1e6
}

/// Each key runs one task, and is then remembered for `per`.
async fn row(per: Duration) {
    let config = Config::new(8).rate_per_key(Rate { starts: 1.0, per });
    let pool = Pool::new(config.clone()).unwrap();
    let before = trimmed_megabytes();
    for key in 0..KEYS {
        pool.task().named_key(&format!("tenant-{key}")).submit(async {}).await.unwrap();
    }
    pool.idle().await;
    let (after, remembered) = (resident_megabytes(), pool.keys(0).balance_count);
    assert_eq!(pool.stats().totals.succeeded, KEYS as u64);
    let faster = config.rate_per_key(Rate { starts: 1.1, per });
    let reload = micros(|| _ = pool.reconfigure(faster.clone()).unwrap());
    while pool.keys(0).balance_count > 0 {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    let (end, trimmed) = (resident_megabytes(), trimmed_megabytes());
    println!(
        "| 1 in {per:?} | {before:.1} | {after:.1} | {remembered} | {end:.1} | {trimmed:.1} | {reload:.0} |"
    );
}

/// The costs that must not grow with the keys that have tasks.
async fn with_backlog(keys: usize) {
    let config = Config::new(0).queue(keys).queue_per_key(10).rate_per_key(Rate::per_second(1));
    let pool = Pool::new(config.clone()).unwrap();
    let before = trimmed_megabytes();
    for key in 0..keys {
        pool.task().named_key(&format!("tenant-{key}")).try_submit(async {}).unwrap();
    }
    let each = (resident_megabytes() - before) * 1e6 / keys as f64;
    let report = micros(|| assert_eq!(pool.keys(10).active_count, keys));
    let stricter = config.queue_per_key(5).per_key(1).rate_per_key(Rate::per_minute(1));
    let reload = micros(|| _ = pool.reconfigure(stricter.clone()).unwrap());
    println!(
        "\nWith {keys} keys of one queued task each: {each:.0} bytes a key and task, \
         a report in {report:.0} µs, and new limits in {reload:.0} µs."
    );
    pool.shutdown().await;
}

pub async fn report() {
    println!(
        "\n| `rate_per_key` | MB before | MB as the last task ends | Balances then | MB once all are full | After `malloc_trim` | A new rate, µs |\n\
         |---|---|---|---|---|---|---|"
    );
    row(Duration::from_millis(100)).await;
    row(Duration::from_secs(5)).await;
    with_backlog(KEYS).await;
}
