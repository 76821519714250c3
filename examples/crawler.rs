//! A crawler whose tasks submit the links that they find, two at a time for each host.
//!
//! ```sh
//! cargo run --example crawler --no-default-features
//! ```

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use hotpool::{Config, Error, Pool};
use parking_lot::Mutex;

const HOSTS: u32 = 20;
const PAGES: u32 = 5000;

/// Stands in for HTTP. Each page links to ten further pages, and back to the first.
async fn fetch_links(page: u32) -> Vec<u32> {
    tokio::time::sleep(Duration::from_millis(2)).await;
    (page * 10 + 1..=page * 10 + 10).filter(|link| *link < PAGES).chain([0]).collect()
}

struct Crawler {
    pool: Pool,
    seen: Mutex<HashSet<u32>>,
}

impl Crawler {
    /// It is boxed because it is recursive.
    fn follow(self: Arc<Self>, page: u32) -> BoxFuture<'static, Result<(), Error>> {
        Box::pin(async move {
            if self.seen.lock().insert(page) {
                // If every running task waited here for room in the queue, none would ever come.
                let task = self.pool.task().key(page % HOSTS).beyond_queue();
                task.submit(self.clone().visit(page)).await?;
            }
            Ok(())
        })
    }

    async fn visit(self: Arc<Self>, page: u32) {
        for link in fetch_links(page).await {
            if let Err(error) = self.clone().follow(link).await {
                eprintln!("page {link} is left out: {error}");
            }
        }
    }
}

/// Returns how many pages were visited.
async fn crawl() -> Result<u64, Box<dyn std::error::Error>> {
    let pool = Pool::new(Config::new(32).queue(100).per_key(2))?;
    Arc::new(Crawler { pool: pool.clone(), seen: Mutex::default() }).follow(0).await?;
    // A task submits its links before it ends, so the pool is idle only when the crawl is over.
    // `shutdown` would refuse those links.
    pool.idle().await;
    Ok(pool.stats().totals.succeeded)
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("visited {} pages", crawl().await?);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn every_page_is_visited_once_through_a_small_queue() {
    assert_eq!(crawl().await.unwrap(), u64::from(PAGES));
}
