//! Submits, cancels, requests to gates, backups, reloads, bad files, stops and kills, at random and
//! over all three handlers, checked against what the clients were told and what the tasks wrote in
//! their ledgers.
//!
//! `HOTPOOL_TORTURE_RELOADS` (40), `HOTPOOL_TORTURE_KILLS` (4) and `HOTPOOL_TORTURE_SEED` (1) set the
//! run. The seed fixes what is done, and the machine how it interleaves.

mod backups;
mod clients;
mod file;
mod gates;
mod handlers;
mod judge;
mod run;

use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{channel, sync_channel};
use std::thread;

use fastrand::Rng;
use parking_lot::Mutex;

use self::file::File;
use self::run::Run;
use crate::harness::{Daemon, Signal, wait_for};
use crate::ledger::size;

const CLIENTS: usize = 4;
/// Errands for the clients between two reloads.
const ERRANDS: usize = 6;
/// The pool that each client of a gate calls.
const CALLERS: [usize; 5] = [run::GATE, run::GATE, run::GATE, run::GATE, run::URL];

/// What the seed makes sure of in the shortest run.
const ALWAYS_SEEN: [&str; 10] = [
    "succeeded",
    "failed",
    "cancelled",
    "timed out",
    "bulk cancels",
    "unique submits",
    "callbacks",
    "with a token",
    "requests answered",
    "backups",
];
/// What depends on timing, so that only a run of 1,000 reloads is sure to meet it.
const SEEN_IN_TIME: [&str; 6] = [
    "merged",
    "retried in bulk",
    "refused for a key",
    "refused by the downstream",
    "requests across a reload",
    "run again after a stop or kill",
];

#[test]
fn no_task_is_lost_or_ends_twice_and_the_limit_holds() {
    let (reloads, kills) = (size("HOTPOOL_TORTURE_RELOADS", 40), size("HOTPOOL_TORTURE_KILLS", 4));
    let mut random = Rng::with_seed(size("HOTPOOL_TORTURE_SEED", 1));
    let mut daemon = Daemon::new("");
    let run = &Run::new(&daemon);
    let mut file = File::new(&daemon, run);
    file.save(&daemon, 0, true, &mut random);
    run.start(&mut daemon);

    let (send_errand, errands) = sync_channel(ERRANDS);
    let (send_backup, backups) = channel();
    let errands = &Mutex::new(errands);
    let requests = thread::scope(|scope| {
        // Dropped on a panic too, so that every thread ends.
        let (ending, send_errand, send_backup) = (run.ends_on_drop(), send_errand, send_backup);
        let clients = Vec::from_iter((0..CLIENTS).map(|client| {
            let seeds = std::iter::from_fn(|| errands.lock().recv().ok());
            scope.spawn(move || seeds.for_each(|seed| clients::errand(run, client, seed)))
        }));
        let callers = CALLERS.map(|pool| scope.spawn(move || gates::call(run, pool)));
        let backups = scope.spawn(|| backups.into_iter().for_each(|()| backups::check(run)));
        for version in 1..=reloads {
            let is_due = |times: u64| version * times / reloads > (version - 1) * times / reloads;
            let has_failed = clients.iter().chain([&backups]).any(|thread| thread.is_finished());
            assert!(!has_failed && !callers.iter().any(|thread| thread.is_finished()));
            for seed in [(); ERRANDS].map(|()| random.u64(..)) {
                wait_for("a free client", || send_errand.try_send(seed).ok());
            }
            if is_due(2 + kills / 10) {
                send_backup.send(()).unwrap();
            }
            if random.u8(..10) == 0 {
                let bad = ["", "[pools.url]\nworkers = -1", "[pools.command\n"];
                daemon.reconfigure(random.choice(bad).unwrap()).expect(422);
                run.count("bad files");
            }
            file.save(&daemon, version, version == reloads, &mut random);
            if random.bool() {
                daemon.signal(Signal::HUP);
            }
            // Half of the kills come while the daemon is still applying the save.
            if !is_due(kills) || random.bool() {
                daemon.post("/v1/reload", "").expect(200);
                file::check_rotation(run, version);
            }
            run.count("reloads");
            if is_due(kills) {
                run.restart(&mut daemon, Daemon::kill);
                run.count("kills");
            } else if random.u64(..2 * reloads) < kills {
                run.restart(&mut daemon, |daemon| assert!(daemon.stop().success()));
                run.count("stops");
            }
            run.applied.store(version, SeqCst);
        }
        drop(ending);
        callers.map(|caller| caller.join().unwrap())
    });

    let audits = judge::tasks(run, &file);
    for (pool, requests) in CALLERS.into_iter().zip(&requests) {
        gates::judge(requests, &audits[pool]);
    }
    let events = run.events();
    println!("{events:?}, peaks {:?}", audits.map(|audit| audit.peak));
    for event in ALWAYS_SEEN.iter().chain(SEEN_IN_TIME.iter().filter(|_| reloads >= 1000)) {
        assert!(events.contains_key(event), "the run had no case of {event:?}");
    }
}
