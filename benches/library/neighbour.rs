//! What a busy pool does to the rest of its runtime. Each shape gives a delay in seconds.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use hotpool::Pool;
use tokio::runtime::Builder;
use tokio::sync::{Barrier, mpsc, oneshot};

use crate::contenders::{Contender, Permits, Size};
use crate::support::{Bench, entrant, median};
use crate::work::burn;

const MICROSECOND: Duration = Duration::from_micros(1);

macro_rules! pair {
    ($shape:ident $arguments:tt) => {
        vec![entrant("", || $shape::<Pool> $arguments), entrant("", || $shape::<Permits<true>> $arguments)]
    };
}

pub fn run() {
    println!("\n| Delay | Runtime | hotpool | Semaphore + spawn | Ratio |\n|---|---|---|---|---|");
    for (threads, runtime) in ["current_thread", "1 thread", "2 threads"].into_iter().enumerate() {
        let mut builder = Builder::new_current_thread();
        if threads > 0 {
            builder = Builder::new_multi_thread();
            builder.worker_threads(threads);
        }
        let bench = Bench::new(builder.enable_all().build().unwrap(), 5);
        for (name, entrants) in [
            ("a 10 ms sleep, beside tasks of 0.5 ms", pair!(late_timer(500 * MICROSECOND))),
            ("a 10 ms sleep, beside tasks of 2 µs", pair!(late_timer(2 * MICROSECOND))),
            ("the last of 500 first polls", pair!(last_first_poll())),
            ("a reply, before tasks of 5 ms", pair!(reply(0, false))),
            ("the same, after 1,000 instant tasks", pair!(reply(1000, false))),
            ("the same, all of one future type", pair!(reply(1000, true))),
        ] {
            let Some(results) = bench.interleave(&format!("neighbour: {name}"), entrants) else {
                continue;
            };
            let millis =
                Vec::from_iter(results.into_iter().map(|(_, rounds)| median(rounds) * 1e3));
            if let [ours, peer] = millis[..] {
                println!(
                    "| {name} | {runtime} | {ours:.3} ms | {peer:.3} ms | {:.2} |",
                    ours / peer
                );
            }
        }
    }
}

/// How much longer than 10 ms a sleep takes on average, while 4 workers have a backlog.
async fn late_timer<C: Contender>(each: Duration) -> f64 {
    const SLEEP: Duration = Duration::from_millis(10);
    let (mut pool, over) =
        (C::new(Size { workers: 4, queue: 8000 }), Arc::new(AtomicBool::new(false)));
    let feeding = over.clone();
    let feeder = tokio::spawn(async move {
        while !feeding.load(Relaxed) {
            let over = feeding.clone();
            pool.submit(async move { burn(each * u32::from(!over.load(Relaxed))) }).await;
        }
        pool.drain().await;
    });
    let began = Instant::now();
    for _ in 0..5 {
        tokio::time::sleep(SLEEP).await;
    }
    let late = began.elapsed() / 5 - SLEEP;
    over.store(true, Relaxed);
    feeder.await.unwrap();
    late.as_secs_f64()
}

/// When the last of 500 tasks begins on 500 free workers, beside 50 tasks that are always busy.
async fn last_first_poll<C: Contender>() -> f64 {
    let busy = [(); 50].map(|()| {
        tokio::spawn(poll_fn(|cx| {
            burn(100 * MICROSECOND);
            cx.waker().wake_by_ref();
            Poll::<()>::Pending
        }))
    });
    let (mut pool, all) = (C::new(Size { workers: 500, queue: 500 }), Arc::new(Barrier::new(500)));
    let ((last, mut was_last), began) = (mpsc::unbounded_channel(), Instant::now());
    for _ in 0..500 {
        let (all, last) = (all.clone(), last.clone());
        let task = async move {
            if all.wait().await.is_leader() {
                last.send(began.elapsed()).unwrap();
            }
        };
        pool.submit(task).await;
    }
    let took = was_last.recv().await.unwrap();
    busy.iter().for_each(|task| task.abort());
    pool.drain().await;
    took.as_secs_f64()
}

/// One type of future for any code.
struct Opaque(Pin<Box<dyn Future<Output = ()> + Send>>);

impl Future for Opaque {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        self.0.as_mut().poll(cx)
    }
}

/// From a task's reply to its receiver, when the pool's one worker has long tasks to do next.
async fn reply<C: Contender>(instant_tasks: usize, one_type: bool) -> f64 {
    let mut pool = C::new(Size { workers: 1, queue: 2000 });
    macro_rules! submit {
        ($task:expr) => {
            if one_type {
                pool.submit(Opaque(Box::pin($task))).await
            } else {
                pool.submit($task).await
            }
        };
    }
    let (reply, replied) = oneshot::channel::<Instant>();
    let receiver = tokio::spawn(async { replied.await.unwrap().elapsed() });
    // The backlog builds up behind this.
    pool.submit(tokio::time::sleep(Duration::from_millis(3))).await;
    for _ in 0..instant_tasks {
        submit!(async {});
    }
    submit!(async { reply.send(Instant::now()).unwrap() });
    for _ in 0..8 {
        submit!(async { burn(5000 * MICROSECOND) });
    }
    pool.drain().await;
    receiver.await.unwrap().as_secs_f64()
}
