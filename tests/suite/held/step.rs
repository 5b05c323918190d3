//! What one operation works with: the world, a queue, and random choices of its own.

use std::cell::RefCell;
use std::fmt;
use std::ops::Deref;
use std::rc::Rc;

use anyhow::{Result, ensure};
use cuda_await::{Deliver, ErrorKind, GpuFuture, Queue, Submission};
use fastrand::Rng;

use super::operations::Operation;
use super::plan::{pick, size};
use super::stock::{Known, Stocked};
use super::tasks::Task;
use super::world::World;

/// The places in the driver that a closure and its queue's room may take together.
const PLACES: usize = 1000;
const POOL_ROOM: usize = 128;

/// Ends an operation early, without failing the test.
#[derive(Debug)]
pub struct Skipped;

impl fmt::Display for Skipped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("skipped")
    }
}

impl std::error::Error for Skipped {}

pub struct Step {
    world: Rc<World>,
    operation: &'static Operation,
    rng: RefCell<Rng>,
    pub queue: Queue,
    pub room: usize,
    /// Closures go to the `Gpu`'s pool, and not to `queue`.
    pub pooled: bool,
}

impl Deref for Step {
    type Target = World;

    fn deref(&self) -> &World {
        &self.world
    }
}

impl Step {
    /// Steps that have the same `aim` go to the same queue.
    pub fn new(world: &Rc<World>, operation: &'static Operation, aim: u64, seed: u64) -> Self {
        let mut aim = Rng::with_seed(aim);
        let (queue, room) = pick(&mut aim, &world.queues.borrow());
        Self {
            world: Rc::clone(world),
            operation,
            rng: RefCell::new(Rng::with_seed(seed)),
            queue,
            room,
            pooled: world.uses_pool && aim.bool(),
        }
    }

    pub fn below(&self, end: usize) -> usize {
        self.rng.borrow_mut().usize(..end)
    }

    pub fn one_in(&self, times: usize) -> bool {
        self.below(times) == 0
    }

    /// A value for an element. Many can be added up without overflow.
    pub fn value(&self) -> u32 {
        self.below(1 << 12) as u32
    }

    /// From 1 to `most` things that each cost `cost` launches, or as many as the budget allows.
    pub fn size(&self, most: usize, cost: f64) -> usize {
        let affordable = (self.budget.get() / cost) as usize;
        let size = size(&mut self.rng.borrow_mut(), most);
        let size = size.min(affordable).max(1);
        self.budget.update(|left| left - size as f64 * cost);
        size
    }

    /// Takes a buffer out of the stock, or skips the operation if there is none.
    pub fn take<B: Stocked>(&self) -> Result<Known<B>> {
        let mut stock = B::stock(self).borrow_mut();
        ensure!(!stock.is_empty(), Skipped);
        let index = self.below(stock.len());
        Ok(stock.swap_remove(index))
    }

    /// Puts a buffer in the stock, while its work may still be pending.
    pub fn put<B: Stocked>(&self, buffer: B, value: u32) {
        B::stock(self).borrow_mut().push(Known { buffer, value });
    }

    /// Submits a small closure, in any of the ways that there are.
    pub async fn submit<D: Deliver>(
        &self,
        work: impl FnOnce(&Submission) -> cuda_await::Result<D>,
    ) -> Result<GpuFuture<D>> {
        self.submit_large(0, work).await
    }

    /// Submits a closure that takes up to `places` in the driver, and skips the operation if it is
    /// rightly refused for that.
    pub async fn submit_large<D: Deliver>(
        &self,
        places: usize,
        work: impl FnOnce(&Submission) -> cuda_await::Result<D>,
    ) -> Result<GpuFuture<D>> {
        let mut work = Some(work);
        let mut once = |s: &Submission| work.take().unwrap()(s);
        let submitted = if self.pooled {
            self.gpu.submit(once).await
        } else if self.one_in(4) {
            let tried = self.queue.try_submit(&mut once);
            match (tried, work) {
                (Err(error), Some(work)) if error.kind() == ErrorKind::Full => {
                    self.queue.submit(work).await
                }
                (tried, _) => tried,
            }
        } else {
            self.queue.submit(once).await
        };
        let too_large = places > PLACES - if self.pooled { POOL_ROOM } else { self.room };
        match submitted {
            Err(error) if too_large && error.kind() == ErrorKind::InvalidInput => {
                Err(Skipped.into())
            }
            submitted => Ok(submitted?),
        }
    }

    /// Leaves `future` to a task of its own, which checks that it gives `expected`.
    pub fn expect<T: PartialEq + fmt::Debug + 'static>(
        &self,
        future: impl Future<Output = cuda_await::Result<T>> + 'static,
        expected: T,
    ) {
        let task = Task::new(self.operation, async move {
            let found = future.await?;
            ensure!(found == expected, "expected {expected:?}, found {found:?}");
            Ok(())
        });
        self.spawned.borrow_mut().push(task);
    }
}
