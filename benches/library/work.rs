//! What the tasks do. Each reports its end, so that a round can check that none was lost.

use std::cell::Cell;
use std::hint::black_box;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OnceCell, mpsc, oneshot};

/// A counter for each thread, so that counting is not what is measured.
#[repr(align(128))]
struct Shard(AtomicU64);

static SHARDS: [Shard; 64] = [const { Shard(AtomicU64::new(0)) }; 64];
static THREADS: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static SHARD: Cell<usize> = Cell::new(THREADS.fetch_add(1, Relaxed) % SHARDS.len());
}

pub fn complete(number: u64) -> u64 {
    SHARDS[SHARD.get()].0.fetch_add(1, Relaxed);
    black_box(number)
}

/// How many tasks have completed since the last call.
pub fn take_completed() -> u64 {
    SHARDS.iter().map(|shard| shard.0.swap(0, Relaxed)).sum()
}

pub async fn instant(number: u64) -> u64 {
    complete(number)
}

pub async fn yielding(number: u64) -> u64 {
    tokio::task::yield_now().await;
    complete(number)
}

fn arithmetic(steps: u64) {
    black_box((0..steps).fold(black_box(1u64), |x, _| (x ^ x >> 7).wrapping_mul(0x9E37_79B9)));
}

/// The steps that take this machine 2 µs at its fastest.
static STEPS: LazyLock<u64> = LazyLock::new(|| {
    let time = |_| {
        let began = Instant::now();
        arithmetic(100_000);
        began.elapsed().as_nanos() as u64
    };
    2000 * 100_000 / (0..20).map(time).min().unwrap()
});

pub async fn computing(number: u64) -> u64 {
    arithmetic(*STEPS);
    complete(number)
}

/// Keeps the thread for so long.
pub fn burn(time: Duration) {
    let began = Instant::now();
    while began.elapsed() < time {}
}

pub async fn sleeping(number: u64) -> u64 {
    tokio::time::sleep(Duration::from_millis(1)).await;
    complete(number)
}

/// A request to another task, and its reply.
pub async fn asking(number: u64) -> u64 {
    type Question = (u64, oneshot::Sender<u64>);
    static SERVER: LazyLock<mpsc::Sender<Question>> = LazyLock::new(|| {
        let (sender, mut questions) = mpsc::channel::<Question>(1024);
        tokio::spawn(async move {
            while let Some((number, reply)) = questions.recv().await {
                reply.send(number).unwrap();
            }
        });
        sender
    });
    let (reply, answer) = oneshot::channel();
    SERVER.send((number, reply)).await.unwrap();
    complete(answer.await.unwrap())
}

/// Eight bytes to an echo server on loopback and back, over a connection that is kept.
pub async fn echoing(number: u64) -> u64 {
    static IDLE: Mutex<Vec<TcpStream>> = Mutex::new(Vec::new());
    let idle = IDLE.lock().pop();
    let mut connection = match idle {
        Some(connection) => connection,
        None => Box::pin(connect()).await,
    };
    connection.write_u64(number).await.unwrap();
    let echo = connection.read_u64().await.unwrap();
    IDLE.lock().push(connection);
    complete(echo)
}

async fn connect() -> TcpStream {
    static ADDRESS: OnceCell<std::net::SocketAddr> = OnceCell::const_new();
    let listen = async || {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(async move {
            while let Ok((mut connection, _)) = listener.accept().await {
                tokio::spawn(async move {
                    while let Ok(number) = connection.read_u64().await {
                        connection.write_u64(number).await.unwrap();
                    }
                });
            }
        });
        address
    };
    TcpStream::connect(ADDRESS.get_or_init(listen).await).await.unwrap()
}
