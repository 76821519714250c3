//! `Pools::watch`.

use std::time::Duration;

use hotpool::{Error, Pools};
use tokio::sync::oneshot;

struct Watched {
    pools: Pools,
    dir: tempfile::TempDir,
}

impl Watched {
    async fn new(text: &str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join("pool.toml"), text).unwrap();
        Self { pools: Pools::watch(dir.path().join("pool.toml")).await.unwrap(), dir }
    }

    /// Saves the file, and gives the log's words for what the watcher made of it.
    async fn save(&self, text: &str) -> String {
        let before = self.pools.status().history.len();
        std::fs::write(self.dir.path().join("new"), text).unwrap();
        std::fs::rename(self.dir.path().join("new"), self.dir.path().join("pool.toml")).unwrap();
        for _ in 0..30_000 {
            match self.pools.status().history.get(before).map(|record| &record.result) {
                Some(Ok(report)) => return report.to_string(),
                Some(Err(error)) => return error.to_string(),
                None => tokio::time::sleep(Duration::from_millis(2)).await,
            }
        }
        panic!("the save was not noticed");
    }
}

#[tokio::test]
async fn a_save_swaps_the_pool_under_its_handle_and_leaves_the_others_alone() {
    let file = Watched::new("pools.mail.workers = 0\npools.other.workers = 1").await;
    let mail = file.pools.get("mail").unwrap();
    let tasks = [mail.submit(async { 1 }).await.unwrap(), mail.submit(async { 2 }).await.unwrap()];
    assert_eq!(
        file.save("pools.mail = { workers = 0, rate = '100/s' }\npools.other.workers = 1").await,
        "mail: rate none -> 100/s, generation 2, 2 queued tasks carried over"
    );
    file.save("pools.mail.workers = 2\npools.other.workers = 1").await;
    for (task, value) in tasks.into_iter().zip(1..) {
        assert_eq!(task.await, Ok(value));
    }
    assert_eq!((mail.generation(), file.pools.get("other").unwrap().generation()), (3, 1));
    assert!(file.pools.reload().await.unwrap().is_empty());
    let unknown = file.pools.get("mial").unwrap_err().to_string();
    assert_eq!(unknown, r#"no pool is named "mial"; the nearest is "mail""#);
}

#[tokio::test]
async fn one_good_change_and_one_bad_apply_neither() {
    let file = Watched::new("pools.a.workers = 1\npools.b.workers = 1").await;
    let error = file.save("pools.a.workers = 2\npools.b.workers = -1").await;
    assert!(error.ends_with("pool.toml:2: pools.b.workers is -1, expected 0 or more"), "{error}");
    assert_eq!(file.pools.get("a").unwrap().config().workers, 1);
    assert_eq!(file.pools.reload().await.unwrap_err().to_string(), error);
    file.save("\u{feff}pools.a.workers = 2\r\npools.b.workers = 1").await;
    assert_eq!(file.pools.get("a").unwrap().config().workers, 2);
    assert_eq!(file.pools.status().error, None);
}

#[tokio::test]
async fn a_removed_pool_finishes_its_backlog_and_its_handle_works_when_it_returns() {
    let file = Watched::new("pools.a.workers = 1").await;
    let pool = file.pools.get("a").unwrap();
    let (open, gate) = oneshot::channel::<()>();
    let running = pool.submit(gate).await.unwrap();
    let queued = pool.submit(async { 7 }).await.unwrap();
    let removed = file.save("pools.b.workers = 1").await;
    assert_eq!(removed, "b: added, generation 1\na: removed, 1 queued task left to finish");
    assert!(file.pools.get("a").is_err());
    assert_eq!(pool.run(async {}).await, Err(Error::Closed));
    open.send(()).unwrap();
    assert_eq!((running.await, queued.await), (Ok(Ok(())), Ok(7)));
    assert!(file.save("pools.a.workers = 2").await.starts_with("a: returned, workers 1 -> 2"));
    assert_eq!(pool.run(async { 8 }).await, Ok(8));
}

#[tokio::test]
async fn shutdown_drains_every_pool_and_ends_the_watch() {
    let file = Watched::new("pools.a.workers = 1\npools.b.workers = 1").await;
    for pool in file.pools.all() {
        pool.submit(tokio::task::yield_now()).await.unwrap();
    }
    let reports = file.pools.shutdown().await;
    assert_eq!(Vec::from_iter(reports.values().map(|report| report.totals.succeeded)), [1, 1]);
    assert!(file.pools.reload().await.is_err());
}

#[tokio::test]
async fn sighup_reloads_when_asked_for() {
    let file = Watched::new("pools.a.workers = 1").await;
    file.pools.reload_on_sighup().unwrap();
    file.save("pools.a.workers = -1").await;
    rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::HUP).unwrap();
    let signalled = async {
        while file.pools.status().history[0].trigger != hotpool::reload::Trigger::Signal {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), signalled).await.unwrap();
}

#[tokio::test]
async fn one_section_of_a_programs_own_file_is_watched_and_the_rest_is_left_alone() {
    let text =
        |workers| format!("service = 'shop'\npools = 3\n[app.limits.mail]\nworkers = {workers}\n");
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("pool.toml");
    std::fs::write(&path, text(2)).unwrap();
    let missing = Pools::watch_section(&path, "app.limit").await.unwrap_err().to_string();
    assert!(missing.contains(":3: app.limit is missing"), "{missing}");

    let watched = Watched { pools: Pools::watch_section(&path, "app.limits").await.unwrap(), dir };
    watched.save(&text(5)).await;
    let refusal = watched.save(&text(-1)).await;
    assert!(refusal.contains(":4: app.limits.mail.workers is -1"), "{refusal}");
    assert_eq!(watched.pools.get("mail").unwrap().config().workers, 5);
}

#[test]
fn a_config_is_read_and_checked_within_a_programs_own_settings() {
    let read = toml::from_str::<std::collections::BTreeMap<String, hotpool::Config>>;
    let config = hotpool::Config::new(2).timeout(Duration::from_secs(30));
    assert_eq!(read("mail = { workers = 2, timeout = '30s' }").unwrap()["mail"], config);
    for (keys, cause) in [("workers = -1", "workers is -1"), ("workers = 1, qeue = 1", "`queue`")] {
        let error = read(format!("mail = {{ {keys} }}").leak()).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
