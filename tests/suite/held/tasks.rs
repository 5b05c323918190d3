//! A program's futures, polled and dropped one at a time under the watchdog.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use anyhow::{Result, anyhow};
use fastrand::Rng;
use futures::future::LocalBoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::task::unconstrained;

use super::operations::Operation;
use super::step::Skipped;
use super::watchdog::Watchdog;
use super::world::World;

/// After the release, some task must end at least this often.
const PATIENCE: Duration = Duration::from_secs(15);

pub struct Failure {
    pub operation: Option<&'static Operation>,
    error: anyhow::Error,
}

impl Failure {
    fn of(operation: &'static Operation, error: anyhow::Error) -> Self {
        let error = error.context(operation.name);
        let operation = Some(operation);
        Self { operation, error }
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        let operation = None;
        Self { operation, error }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#}", self.error)
    }
}

pub struct Task {
    operation: &'static Operation,
    future: LocalBoxFuture<'static, Result<()>>,
    woken: Arc<Woken>,
}

struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

impl Task {
    pub fn new(
        operation: &'static Operation,
        future: impl Future<Output = Result<()>> + 'static,
    ) -> Self {
        Self {
            operation,
            future: future.boxed_local(),
            woken: Arc::new(Woken(false.into())),
        }
    }
}

pub struct Tasks<'a> {
    world: &'a World,
    watchdog: &'a Watchdog,
    pending: Vec<Task>,
}

impl<'a> Tasks<'a> {
    pub fn new(world: &'a World, watchdog: &'a Watchdog) -> Self {
        Self {
            world,
            watchdog,
            pending: Vec::new(),
        }
    }

    /// Polls a task once, and then each task that it has started.
    pub fn poll(&mut self, mut task: Task) -> Result<(), Failure> {
        task.woken.0.store(false, SeqCst);
        let operation = task.operation;
        let waker = Waker::from(Arc::clone(&task.woken));
        // All tasks share this test's Tokio budget, which would soon turn every poll away.
        let poll = || unconstrained(&mut task.future).poll_unpin(&mut Context::from_waker(&waker));
        match self.watch(operation, "a poll", poll) {
            Ok(Poll::Ready(outcome)) => self.judge(operation, outcome)?,
            pending_or_blocked => {
                self.pending.push(task);
                _ = pending_or_blocked?;
            }
        }
        let spawned = self.world.spawned.take();
        spawned.into_iter().try_for_each(|task| self.poll(task))
    }

    /// Polls a few tasks that were woken, and one that may not have been.
    pub fn poll_some(&mut self, rng: &mut Rng) -> Result<(), Failure> {
        for _ in 0..4 {
            let is_woken = |task: &Task| task.woken.0.load(SeqCst);
            let Some(index) = self.pending.iter().position(is_woken) else {
                break;
            };
            let task = self.pending.remove(index);
            self.poll(task)?;
        }
        self.any(rng).map_or(Ok(()), |task| self.poll(task))
    }

    pub fn cancel_one(&mut self, rng: &mut Rng) -> Result<(), Failure> {
        match self.any(rng) {
            Some(task) => self.watch(task.operation, "a drop", || drop(task)),
            None => Ok(()),
        }
    }

    fn any(&mut self, rng: &mut Rng) -> Option<Task> {
        let index = rng.choice(0..self.pending.len())?;
        Some(self.pending.remove(index))
    }

    /// Awaits every task, once the device has been released.
    pub async fn finish(mut self) -> Result<(), Failure> {
        let mut running = FuturesUnordered::new();
        let mut unfinished = Vec::new();
        loop {
            for task in self.pending.drain(..).chain(self.world.spawned.take()) {
                let index = unfinished.len();
                unfinished.push(Some(task.operation));
                running.push(task.future.map(move |outcome| (index, outcome)));
            }
            let Ok(next) = tokio::time::timeout(PATIENCE, running.next()).await else {
                let oldest = unfinished.into_iter().flatten().next().unwrap();
                let error = anyhow!("it hung after the release, with {} tasks", running.len());
                return Err(Failure::of(oldest, error));
            };
            let Some((index, outcome)) = next else {
                return Ok(());
            };
            self.judge(unfinished[index].take().unwrap(), outcome)?;
        }
    }

    fn watch<T>(
        &self,
        operation: &'static Operation,
        kind: &'static str,
        call: impl FnOnce() -> T,
    ) -> Result<T, Failure> {
        let returned = self.watchdog.watch(call);
        if self.watchdog.has_fired() {
            let locks = match self.world.may_be_locked.get() {
                false => "",
                true => ", after a call that takes the driver's lock",
            };
            let error = anyhow!("{kind} blocked until the device was released{locks}");
            return Err(Failure::of(operation, error));
        }
        Ok(returned)
    }

    fn judge(&self, operation: &'static Operation, outcome: Result<()>) -> Result<(), Failure> {
        let is_allowed = |error: &anyhow::Error| {
            error.is::<Skipped>() || error.downcast_ref().is_some_and(|it| self.world.allows(it))
        };
        match outcome {
            Err(error) if !is_allowed(&error) => Err(Failure::of(operation, error)),
            _ => Ok(()),
        }
    }
}
