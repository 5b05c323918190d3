//! A memory budget, in random programs.

use cuda_await::{Result, Submission};

use super::{LENGTHS, World};

pub const LIMIT: usize = 4 * LENGTHS[3] * size_of::<u32>();

impl World {
    pub fn charge(&mut self, queue: usize, len: usize) {
        self.charged[queue] = None;
        let grant = self.budget.try_reserve(len * size_of::<u32>());
        // A fault leaks buffers, which may leave the budget too small for good.
        let grant = if self.faulted {
            grant.ok()
        } else {
            self.check(grant)
        };
        self.charged[queue] = grant.map(|grant| self.queues[queue].charged_to(&grant));
    }

    /// Like `submit`, for a change that leaves the model as it was if an allocation fails.
    pub fn submit_charged(
        &mut self,
        queue: usize,
        read: usize,
        change: impl FnOnce(&Submission, &mut Self) -> Result<()>,
    ) {
        let queue = self.charged[queue].as_ref().unwrap_or(&self.queues[queue]);
        self.submit_to(&queue.clone(), read, change);
    }

    pub fn check_budget(&self) {
        let stats = self.budget.stats();
        assert!(stats.used <= stats.peak && stats.peak <= LIMIT, "{stats:?}");
        assert!(self.faulted || stats.limit == LIMIT, "{stats:?}");
    }
}
