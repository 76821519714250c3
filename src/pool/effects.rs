//! What a turn of the pool's lock leaves to be done after it. The only user code that runs during a
//! turn is a waker's `clone`, as under tokio's own locks. Waking and dropping one come after.

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use tokio::sync::oneshot;

use super::error::Error;
use super::generation::Generation;
use super::work::Work;

#[derive(Default)]
pub struct Effects {
    /// The usual one or two wakes, kept apart so that they allocate nothing.
    pub wakers: [Option<Waker>; 2],
    pub workers_to_spawn: u32,
    /// Tasks that ended in this turn, and keep the pool from being idle until their outcomes are
    /// delivered.
    pub outcomes: u32,
    pub rare: Vec<Effect>,
}

pub enum Effect {
    Wake(Waker),
    Discard(Waker),
    Admitted(oneshot::Sender<()>),
    End(Work, Error),
    Drained(Arc<Generation>, Duration),
    Idle,
    OthersDone,
    StartTimer,
    WakeTimer,
}

impl Effects {
    #[inline]
    pub fn wake(&mut self, waker: Waker) {
        match &mut self.wakers {
            [free @ None, _] | [_, free @ None] => *free = Some(waker),
            _ => self.push(Effect::Wake(waker)),
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.wakers[0].is_none() && self.workers_to_spawn == 0 && self.rare.is_empty()
    }

    #[inline]
    pub fn discard(&mut self, waker: Option<Waker>) {
        if let Some(waker) = waker {
            self.push(Effect::Discard(waker));
        }
    }

    pub fn end(&mut self, work: Work, error: Error) {
        self.outcomes += 1;
        self.push(Effect::End(work, error));
    }

    #[cold]
    pub fn push(&mut self, effect: Effect) {
        self.rare.push(effect);
    }
}
