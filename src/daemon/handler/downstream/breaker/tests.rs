//! A breaker on a real pool.

use futures_util::FutureExt;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpListener;

use super::*;
use crate::config::UrlSettings;

#[tokio::test]
async fn a_limit_that_rests_gives_the_age_of_its_cause_and_the_time_left() {
    let (pool, began) = (Pool::builder(Config::new(8)).build().unwrap(), Instant::now());
    let (mut driver, at) = (Driver::default(), |millis| began + Duration::from_millis(millis));
    // Failures between answers halve the limit, and start no hold.
    for task in 0..9 {
        let (signal, outcome) = match task % 2 {
            0 => (Signal::Failed, Outcome::Unavailable("HTTP 500".into())),
            _ => (Signal::Answered, Outcome::Succeeded),
        };
        let (repeatable, adaptive, alone) = Default::default();
        let (workers, running) = (8, 8);
        let call = Call { task, began, signal, repeatable, workers, adaptive, running, alone };
        driver.observe(&pool, None, call, &outcome, began);
    }
    assert_eq!(driver.limited(at(500)), "HTTP 500; a higher limit is tried in 1 s");
    assert_eq!(driver.limited(at(7500)), "HTTP 500, last seen 7 s ago");
}

const HOUR: Duration = Duration::from_secs(3600);

struct Guarded {
    pool: Pool,
    breaker: Breaker,
    health: Option<Arc<Health>>,
}

impl Guarded {
    fn new(config: Config) -> Self {
        Self { pool: Pool::new(config).unwrap(), breaker: Breaker::default(), health: None }
    }

    fn settle(&self, key: Option<&str>, outcome: Outcome, began: Instant) {
        let id = &fastrand::u64(..).to_ne_bytes();
        let sent =
            Sent { id, key, repeatable: false, health: self.health.as_ref(), under_way: None };
        self.breaker.settle(&self.pool, sent, &outcome, began);
    }

    /// Starts a hold and fails its probes, so that the next is at least 59 s away.
    fn fail_for_long(&self, key: Option<&str>) {
        for hours in 1..20 {
            self.settle(key, Outcome::Unavailable("500".into()), Instant::now() + hours * HOUR);
        }
    }

    /// How many of three tasks could start now.
    fn room(&self, key: &str) -> usize {
        [(); 3].map(|()| self.pool.task().named_key(key).try_acquire()).iter().flatten().count()
    }
}

#[tokio::test]
async fn a_restart_lets_one_probe_of_a_held_pool_start_at_once() {
    let it = Guarded::new(Config::new(8));
    it.fail_for_long(None);
    assert_eq!(it.room("a"), 0);
    it.breaker.restart(&it.pool, None);
    assert_eq!(it.room("a"), 1);
}

#[tokio::test]
async fn a_restart_probes_a_failing_key_at_once_and_lifts_every_other_limit() {
    let it = Guarded::new(Config { hold_by: HoldBy::Key, ..Config::new(8) });
    it.fail_for_long(Some("failing"));
    for key in [Some("refused"), None] {
        it.settle(key, Outcome::Hold(HOUR, "429".into()), Instant::now());
    }
    let keys = ["failing", "refused", "other"];
    assert_eq!(keys.map(|key| it.room(key)), [0, 0, 0]);
    it.breaker.restart(&it.pool, None);
    assert_eq!(keys.map(|key| it.room(key)), [1, 3, 3]);
}

/// A `health` address that always gives this status.
async fn health(status: u16) -> Option<Arc<Health>> {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        let (mut open, reply) =
            (Vec::new(), format!("HTTP/1.0 {status} X\r\nContent-Length: 0\r\n\r\n"));
        while let Ok((mut stream, _)) = listener.accept().await {
            stream.readable().await.unwrap();
            stream.write_all(reply.as_bytes()).await.unwrap();
            open.push(stream);
        }
    });
    let (health, (headers, ca_file, max_hold)) = (Some(url.clone()), Default::default());
    Health::of("p", &UrlSettings { url, health, headers, ca_file, max_hold }).unwrap()
}

#[tokio::test]
async fn after_a_restart_the_new_handlers_health_check_decides() {
    let it = Guarded { health: health(503).await, ..Guarded::new(Config::new(8)) };
    it.fail_for_long(None);
    it.breaker.restart(&it.pool, health(200).await.as_ref());
    assert_eq!(it.room("a"), 0);
    let probe = tokio::time::timeout(Duration::from_secs(30), it.pool.acquire()).await;
    assert!(probe.is_ok_and(|probe| probe.is_ok()));
}

#[tokio::test]
async fn calls_that_hung_beside_a_quick_answer_do_not_hold_an_adaptive_pool() {
    let it = Guarded::new(Config::new(100).adaptive(true));
    let long_ago = Instant::now() - Duration::from_secs(30);
    it.settle(None, Outcome::Succeeded, Instant::now());
    (0..20).for_each(|_| it.settle(None, Outcome::TimedOut("timed out".into()), long_ago));
    assert!(!it.breaker.is_limiting());
}

#[tokio::test]
async fn a_probe_starts_although_hung_calls_fill_an_adaptive_limit() {
    let it = Guarded::new(Config::new(100).adaptive(true));
    let hung = Vec::from_iter(std::iter::from_fn(|| it.pool.try_acquire().ok()));
    assert!(hung.len() < 100);
    it.fail_for_long(None);
    it.breaker.probe_now(&it.pool);
    assert_eq!(it.room("a"), 1);
    it.breaker.reset();
    assert_eq!(it.room("a"), 0);
}

#[tokio::test]
async fn a_probe_is_not_made_due_for_a_task_that_waits() {
    let it = Guarded::new(Config::new(8));
    it.fail_for_long(None);
    let mut waiting = Box::pin(it.pool.acquire());
    assert!(waiting.as_mut().now_or_never().is_none());
    it.breaker.probe_now(&it.pool);
    assert!(waiting.now_or_never().is_none());
    it.breaker.probe_now(&it.pool);
    assert_eq!(it.room("a"), 1);
}

#[tokio::test]
async fn a_keys_probe_that_runs_is_joined_by_another_only_once_it_is_overdue() {
    for (patience, room) in [(PROBE_PATIENCE, 0), (PROBE_PATIENCE - 2 * MAX_FREE_GAP, 1)] {
        let it = Guarded::new(Config { hold_by: HoldBy::Key, ..Config::new(8) });
        it.fail_for_long(Some("a"));
        it.pool.probe_key("a", Duration::ZERO, patience);
        let _probe = it.pool.task().named_key("a").try_acquire().unwrap();
        it.breaker.replace_lost_probe(&it.pool, "a");
        assert_eq!(it.room("a"), room);
    }
}

#[tokio::test]
async fn the_hung_probes_of_a_key_take_at_most_a_quarter_of_the_workers() {
    let it = Guarded::new(Config { hold_by: HoldBy::Key, ..Config::new(12) });
    it.fail_for_long(Some("a"));
    it.pool.probe_key("a", Duration::ZERO, PROBE_PATIENCE);
    let mut probes = Vec::new();
    while let Ok(probe) = it.pool.task().named_key("a").try_acquire() {
        probes.push(probe);
        // The probe has become overdue.
        it.pool.probe_key("a", PROBE_PATIENCE - 2 * MAX_FREE_GAP, PROBE_PATIENCE);
        it.breaker.replace_lost_probe(&it.pool, "a");
    }
    assert_eq!(probes.len(), 3);
}

#[tokio::test]
async fn probes_that_are_given_up_leave_no_room_for_a_burst() {
    let it = Guarded::new(Config::new(8));
    it.fail_for_long(None);
    let probes = [(); 4].map(|()| {
        it.breaker.probe_now(&it.pool);
        it.pool.try_acquire().unwrap()
    });
    for _probe in probes {
        it.breaker.ended(Instant::now() + 30 * HOUR);
    }
    assert_eq!(it.room("a"), 1);
}
