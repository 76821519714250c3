//! What a million distinct keys cost under `rate_per_key`, and whether that memory comes back.

use std::time::{Duration, Instant};

use hotpool::{Config, Pool, Rate};

const KEYS: usize = 1_000_000;

fn resident_megabytes() -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|line| line.starts_with("VmRSS")).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() * 1024.0 / 1e6
}

/// What is allocated. The resident figure also has the freed memory that glibc keeps for later.
#[cfg(target_env = "gnu")]
fn heap_megabytes() -> f64 {
    /// Ten counters, of which the fifth is the bytes in mappings and the eighth the other bytes in use.
    #[repr(C)]
    struct Mallinfo2([usize; 10]);
    unsafe extern "C" {
        safe fn mallinfo2() -> Mallinfo2;
    }
    let counters = mallinfo2().0;
    (counters[4] + counters[7]) as f64 / 1e6
}

#[cfg(not(target_env = "gnu"))]
use resident_megabytes as heap_megabytes;

fn memory() -> String {
    format!("{:.1} / {:.1}", heap_megabytes(), resident_megabytes())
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
    let before = memory();
    for key in 0..KEYS {
        pool.task().named_key(&format!("tenant-{key}")).submit(async {}).await.unwrap();
    }
    pool.idle().await;
    let (after, remembered) = (memory(), pool.keys(0).balance_count);
    assert_eq!(pool.stats().totals.succeeded, KEYS as u64);
    let faster = config.rate_per_key(Rate { starts: 1.1, per });
    let reload = micros(|| _ = pool.reconfigure(faster.clone()).unwrap());
    while pool.keys(0).balance_count > 0 {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    let end = memory();
    println!("| 1 in {per:?} | {before} | {after} | {remembered} | {end} | {reload:.0} |");
}

/// The costs that must not grow with the keys that have tasks.
async fn with_backlog(keys: usize) {
    let config = Config::new(0).queue(keys).queue_per_key(10).rate_per_key(Rate::per_second(1));
    let pool = Pool::new(config.clone()).unwrap();
    let before = heap_megabytes();
    for key in 0..keys {
        pool.task().named_key(&format!("tenant-{key}")).try_submit(async {}).unwrap();
    }
    let each = (heap_megabytes() - before) * 1e6 / keys as f64;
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
        "\n| `rate_per_key` | MB allocated / resident, before | As the last task ends | Balances then | Once all are full | A new rate, µs |\n\
         |---|---|---|---|---|---|"
    );
    row(Duration::from_millis(100)).await;
    row(Duration::from_secs(5)).await;
    with_backlog(KEYS).await;
}
