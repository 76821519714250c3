//! Tells the submits that running tasks make, and which of them must not wait for room.
//!
//! A task that waits for room in its own pool keeps the worker that would make it, and so do tasks
//! of pools that submit to each other in a circle. Any other submit of a task waits as usual, so
//! that a slow stage of a pipeline still holds back the one before it.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use parking_lot::Mutex;
use ring::rand::{SystemRandom, generate};

type Processes = Mutex<HashMap<Arc<str>, Arc<Process>>>;

#[derive(Default)]
pub struct Parents {
    /// By the name that each was given.
    processes: Arc<Processes>,
    /// For each pool, the others that its tasks have submitted to.
    feeds: Mutex<HashMap<Arc<str>, HashSet<Arc<str>>>>,
}

struct Process {
    pool: Arc<str>,
    has_task: AtomicBool,
}

/// A command or a worker, which is known by its name until this is dropped.
///
/// The name is a process's and not a task's, so that it serves a worker's threads and children too.
/// It cannot be guessed, so no other caller can pass a queue with it.
pub struct Parent {
    pub name: Arc<str>,
    process: Arc<Process>,
    all: Arc<Processes>,
}

impl Parent {
    /// The variable in which a process is told its name, and the header in which it says it.
    pub const VARIABLE: &str = "HOTPOOL_PARENT";
    pub const HEADER: &str = "hotpool-parent";

    pub fn set_has_task(&self, has_task: bool) {
        self.process.has_task.store(has_task, Release);
    }
}

impl Drop for Parent {
    fn drop(&mut self) {
        self.all.lock().remove(&self.name);
    }
}

impl Parents {
    /// Names a new process, which has no task yet.
    pub fn add(&self, pool: &Arc<str>) -> Parent {
        let random = generate(&SystemRandom::new()).expect("the system has random numbers");
        let name = Arc::from(format!("{:032x}", u128::from_le_bytes(random.expose())));
        let process = Arc::new(Process { pool: pool.clone(), has_task: false.into() });
        self.processes.lock().insert(Arc::clone(&name), process.clone());
        Parent { name, process, all: self.processes.clone() }
    }

    /// Notes a submit to a pool that exists, and says whether it is a follow-up: the process of
    /// this name has a task now, and room in that pool may depend on the end of that task.
    pub fn follows_up(&self, name: &str, pool: &str) -> bool {
        let process = self.processes.lock().get(name).cloned();
        let Some(process) = process.filter(|it| it.has_task.load(Acquire)) else { return false };
        if *process.pool == *pool {
            return true;
        }
        let mut feeds = self.feeds.lock();
        feeds.entry(process.pool.clone()).or_default().insert(pool.into());
        let (mut reached, mut unvisited) = (HashSet::new(), vec![pool]);
        while let Some(next) = unvisited.pop() {
            let fed = feeds.get(next).into_iter().flatten().map(|fed| &**fed);
            unvisited.extend(fed.filter(|fed| reached.insert(*fed)));
        }
        reached.contains(&*process.pool)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_task_that_runs_follows_up_and_only_within_a_circle() {
        let parents = Parents::default();
        let [a, b, c] = ["a", "b", "c"].map(|pool| parents.add(&pool.into()));
        assert!(!parents.follows_up(&a.name, "a"));
        [&a, &b, &c].into_iter().for_each(|parent| parent.set_has_task(true));
        assert!(parents.follows_up(&a.name, "a"));
        assert!(!parents.follows_up(&a.name, "b") && !parents.follows_up(&b.name, "c"));
        assert!(parents.follows_up(&c.name, "a") && parents.follows_up(&a.name, "b"));
        assert!(!parents.follows_up(&a.name, "d"));
        let name = a.name.clone();
        drop(a);
        assert!(!parents.follows_up(&name, "a"));
    }
}
