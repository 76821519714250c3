//! Runs the same random steps with and without the lane, and compares.

use super::*;
use crate::sched::{Config, End, Patience, Request, Time};

/// A scheduler whose workers and submitters act at once, with or without a lane.
struct Twin {
    sched: Sched<u32>,
    lane: Option<Lane<u32, (u32, u64)>>,
    running: Vec<Ticket>,
    started: Vec<u32>,
    refused: Vec<u32>,
    relays: u32,
}

const NOW: Time = Time(0);

impl Twin {
    fn new(config: &Config, lane: bool) -> Self {
        let mut sched = Sched::new(config.clone(), &mut { NOW });
        sched.pin_busy();
        Self {
            sched,
            lane: lane.then(Lane::default),
            running: vec![],
            started: vec![],
            refused: vec![],
            relays: 0,
        }
    }

    fn began(&mut self, ticket: Ticket, task: u32) {
        if !self.running.contains(&ticket) {
            self.running.push(ticket);
            self.started.push(task);
        }
    }

    fn look_at(&mut self, ticket: Ticket) {
        match self.sched.entry(ticket).map(|entry| (entry.phase(), entry.load)) {
            Some((Phase::Running, task)) => self.began(ticket, task),
            Some((Phase::Ended(_), _)) => self.refused.push(self.sched.release(ticket)),
            _ => {}
        }
    }

    fn catch_up(&mut self) {
        while let Some(ticket) = self.sched.next_change() {
            self.look_at(ticket);
        }
        let Some(mut lane) = self.lane.take() else { return };
        while let Some((task, waiter)) = lane.invite(&self.sched) {
            assert!(lane.come_back(Waiter(waiter)));
            lane.push(&mut self.sched, task, &mut { NOW });
        }
        while lane.startable(&self.sched) > 0 {
            let (ticket, task) = lane.start(&mut self.sched, 0, &mut { NOW });
            self.began(ticket, task);
        }
        self.lane = Some(lane);
    }

    fn empty_lane(&mut self) {
        let Some(lane) = &mut self.lane else { return };
        let waiters = Vec::from_iter(lane.empty_into(
            &mut self.sched,
            &mut { NOW },
            |_, task, load| *load = task,
            || 0,
        ));
        for (_, waiter) in waiters {
            self.submit_to_scheduler(waiter.unwrap().0, None);
        }
    }

    fn submit_to_scheduler(&mut self, task: u32, key: Option<u64>) {
        let ticket = self.sched.submit(
            &Request { key, ..Request::default() },
            Patience::AsConfigured,
            task,
            &mut { NOW },
        );
        self.look_at(ticket.unwrap());
    }

    fn submit(&mut self, task: u32, key: Option<u64>) {
        match self
            .lane
            .as_mut()
            .filter(|_| key.is_none())
            .map(|lane| (lane.offer(&self.sched), lane))
        {
            Some((Offer::Room, lane)) => lane.push(&mut self.sched, task, &mut { NOW }),
            Some((Offer::Full, lane)) => _ = lane.wait((task, lane.waiters_made + 1)),
            _ => {
                self.empty_lane();
                self.submit_to_scheduler(task, key);
            }
        }
    }

    fn finish(&mut self, which: usize) {
        let ticket = self.running.remove(which);
        match self.lane.as_mut().and_then(|lane| lane.relay(&mut self.sched, ticket, &mut { NOW }))
        {
            Some((ticket, task)) => {
                self.relays += 1;
                self.began(ticket, task);
            }
            None => _ = self.sched.finish(ticket, End::Succeeded, &mut { NOW }, |load| load),
        }
    }

    fn books(&mut self) -> impl PartialEq + std::fmt::Debug + use<> {
        self.empty_lane();
        let stats = self.sched.stats(&mut { NOW });
        (stats.totals, stats.running, stats.queued, stats.blocked, stats.draining)
    }
}

#[test]
fn a_pool_does_the_same_with_the_lane_as_without() {
    let mut relays = 0;
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let config = |random: &mut fastrand::Rng| {
            let when_full = random.choice([
                WhenFull::Block,
                WhenFull::Block,
                WhenFull::Reject,
                WhenFull::DropOldest,
            ]);
            Config::new(random.usize(..4))
                .queue(random.usize(..6))
                .max_waiters(4)
                .when_full(when_full.unwrap())
        };
        let first = config(&mut random);
        let mut twins = [Twin::new(&first, true), Twin::new(&first, false)];
        for task in 1..300 {
            let (step, which, next) = (random.u8(..100), random.usize(..), config(&mut random));
            let [with, without] = twins.each_mut().map(|twin| {
                match step {
                    0..50 => twin.submit(task, (step < 2).then_some(1)),
                    50..94 if !twin.running.is_empty() => twin.finish(which % twin.running.len()),
                    94 => {
                        twin.empty_lane();
                        twin.sched.cap(
                            crate::sched::OwnerId::BUILT_IN,
                            (which % 4 < 2).then_some(which % 4),
                            &mut { NOW },
                        );
                    }
                    95..97 => {
                        twin.empty_lane();
                        twin.sched.reconfigure(next.clone(), &mut { NOW });
                    }
                    _ => {}
                }
                twin.catch_up();
                (twin.started.clone(), twin.refused.clone(), (step >= 97).then(|| twin.books()))
            });
            assert_eq!(with, without, "seed {seed}, step {task}");
        }
        relays += twins[0].relays;
    }
    assert!(relays > 1000, "{relays}");
}
