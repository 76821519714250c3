//! The versions of `pool.toml`, and the servers that they name.

use fastrand::Rng;

use super::handlers::{self, Deliveries};
use super::run::{GATE, POOLS, PROCESS, Run, URL};
use crate::harness::{Daemon, Mock};

/// The secret of the token `shop` that is never rotated out.
pub const SHOP_SECRET: &str = "the-lasting-secret-of-shop";

/// Its other secret, which each version replaces.
fn passing_secret(version: u64) -> String {
    format!("the-secret-of-version-{version}")
}

/// Once a version is in effect, its secret must work and the one before must not.
pub fn check_rotation(run: &Run, version: u64) {
    for (version, status) in [(version, 200), (version - 1, 401)] {
        run.with_token(&passing_secret(version)).unwrap().get("/v1/caller").expect(status);
    }
}

pub struct File<'a> {
    run: &'a Run,
    /// The version that the handlers name. It may be an earlier one, so that some swaps keep their
    /// handlers.
    named: u64,
    /// The version that was named by the last save with `rollout = "overlap"`.
    overlapped: u64,
    url: Mock,
    upstream: Mock,
    receiver: Mock,
    pub deliveries: Deliveries,
}

impl<'a> File<'a> {
    pub fn new(daemon: &Daemon, run: &'a Run) -> Self {
        handlers::write_scripts(daemon);
        daemon.write("shop.token", SHOP_SECRET);
        daemon.write("hook.secret", "whsec_dGhlIHNlY3JldCBvZiB0aGUgY2FsbGJhY2s=");
        let [url, upstream] = [URL, GATE].map(|at| handlers::downstream(run.ledgers[at].clone()));
        let deliveries = Deliveries::default();
        let receiver = handlers::receiver(deliveries.clone());
        Self { run, named: 0, overlapped: 0, url, upstream, receiver, deliveries }
    }

    /// Notes a version's limits in the ledgers, and saves it. If it `must_run`, no pool stands still.
    pub fn save(&mut self, daemon: &Daemon, version: u64, must_run: bool, random: &mut Rng) {
        self.named = if random.u8(..4) == 0 { self.named } else { version };
        // The file of the version before is left alone, since a reload may still be reading it.
        let passing = format!("passing-{}.token", version % 2);
        daemon.write(&passing, passing_secret(version));
        let mut text = format!(
            "[service]\nstop_timeout = '{}ms'\nlisten = '127.0.0.1:0'\n\
             [tokens.shop]\nallow = ['submit']\n\
             secret = [{{ file = 'shop.token' }}, {{ file = '{passing}' }}]\n",
            random.choice([1, 5000]).unwrap()
        );
        for (pool, name) in POOLS.iter().enumerate() {
            text += &format!("[pools.{name}]\n");
            text += &self.limits(pool, version, must_run, random);
            text += &self.handler(pool, random);
        }
        daemon.write("pool.toml", text);
    }

    fn limits(&self, pool: usize, version: u64, must_run: bool, random: &mut Rng) -> String {
        let workers = match pool {
            GATE => random.usize(1..=3),
            _ if must_run => 5,
            _ => random.usize(0..=5),
        };
        let paused = pool != GATE && !must_run && random.u8(..10) == 0;
        let (per_key, named_key) = (random.usize(1..=2), random.usize(1..=3));
        let limit = if paused { 0 } else { workers };
        self.run.ledgers[pool].note(format!("limit {version} {limit} a={per_key} b={named_key}"));
        let adaptive = random.u8(..3) == 0;
        let text = format!("workers = {workers}\npaused = {paused}\nadaptive = {adaptive}\n");
        if pool == GATE {
            return text;
        }
        format!(
            "{text}queue = 1000000\nschedule = '{}'\nclasses.urgent = 4\nretries = 1\n\
             backoff = {{ min = '5ms', max = '20ms' }}\nkeep_payload = {}\n\
             per_key = {per_key}\nqueue_per_key = {}\nrate_per_key = '{}/s'\nhold_by = '{}'\n\
             keys.b = {{ per_key = {named_key}, queue_per_key = 1000, rate_per_key = '1000/s' }}\n\
             callbacks.hook = {{ url = '{}', secret.file = 'hook.secret' }}\n",
            random.choice(["fifo", "priority", "weighted"]).unwrap(),
            pool == PROCESS,
            random.choice([1, 3, 1000]).unwrap(),
            random.choice([20, 1000]).unwrap(),
            random.choice(["pool", "key"]).unwrap(),
            self.receiver.url,
        )
    }

    fn handler(&mut self, pool: usize, random: &mut Rng) -> String {
        let env = |named| format!("env = {{ VERSION = '{named}', LIFE.env = 'LIFE' }}");
        let headers =
            |name| format!("headers = {{ {name} = '{}', life.env = 'LIFE' }}", self.named);
        let gate = |upstream: &Mock| {
            let (name, upstream, headers) = (POOLS[pool], &upstream.url, headers("named"));
            format!("gate = {{ listen = '{name}.sock', upstream = '{upstream}', {headers} }}\n")
        };
        match pool {
            PROCESS => {
                let rollout = random.choice(["overlap", "replace"]).unwrap();
                // Under "replace", a task may go to a worker of a later version than the one under
                // which it got its place. So the ledger is told of the last overlap instead.
                if rollout == "overlap" {
                    self.overlapped = self.named;
                }
                let (per_process, env) = (random.choice([1, 1, 3]).unwrap(), env(self.overlapped));
                format!(
                    "process = ['./process', '{}']\nrollout = '{rollout}'\n\
                     per_process = {per_process}\n{env}\n",
                    self.named
                )
            }
            URL => format!("url = '{}'\n{}\n{}", self.url.url, headers("version"), gate(&self.url)),
            GATE => gate(&self.upstream),
            _ => format!("command = ['./command', '{{payload}}']\n{}\n", env(self.named)),
        }
    }
}
