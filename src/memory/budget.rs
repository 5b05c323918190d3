//! Device memory as back-pressure.

use std::fmt;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;

use futures::future::select;

use crate::admission::{Account, Budget, Line, Waiter};
use crate::runtime::{Coop, Engine, Phase};
use crate::{Error, ErrorKind, Priority, Result};

/// A number of bytes of device memory that requests wait their turn for, from
/// [`Gpu::memory_budget`](crate::Gpu::memory_budget).
///
/// It is like a semaphore whose permits return only when the device is done with the memory, however
/// the request ended. Waiters are served in order of arrival, so a large one is not starved, but
/// those of a [`High` queue](crate::Queue::reserve) go first. Cloning is cheap.
///
/// A budget sets no memory aside. It holds if all budgets together, and whatever is allocated outside
/// them, fit on the device.
///
/// # Examples
///
/// ```
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
/// # let queue = gpu.queue().await?;
/// let budget = gpu.memory_budget(gpu.memory().await?.free / 2)?;
///
/// let grant = budget.reserve(1 << 20).await?;
/// let kept = queue.charged_to(&grant).upload(&[0_u8; 1000]).await?;
/// drop(grant);
/// assert_eq!(budget.stats().used, 1000);
/// drop(kept);
/// assert_eq!(budget.stats().used, 0);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct MemoryBudget(pub(crate) Arc<Line<Budget>>);

/// A snapshot from [`MemoryBudget::stats`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BudgetStats {
    /// The budget's bytes, less those of buffers that were leaked.
    pub limit: usize,
    /// Bytes in grants, and in the buffers that have outlived theirs.
    pub used: usize,
    /// The most that `used` has been.
    pub peak: usize,
    /// Reservations that are waiting.
    pub waiting: usize,
}

impl MemoryBudget {
    pub(crate) fn new(engine: &Arc<Engine>, bytes: usize) -> Self {
        Self(Line::new(engine, Budget::new(bytes)))
    }

    /// Waits until `bytes` are free, and takes them all at once.
    ///
    /// Reserve all that a request needs in one call. Two requests that each hold a grant and wait for
    /// another can wait for ever.
    ///
    /// # Errors
    ///
    /// More than the whole budget is [`InvalidInput`](ErrorKind::InvalidInput) at once. A fault or a
    /// shutdown fails every waiter.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, nothing was taken, and its place in line passes on.
    pub async fn reserve(&self, bytes: usize) -> Result<Grant> {
        self.reserve_at(Priority::Normal, bytes).await
    }

    pub(crate) async fn reserve_at(&self, priority: Priority, bytes: usize) -> Result<Grant> {
        Coop::proceed().await;
        if let Some(grant) = self.grant_at_once(bytes)? {
            return Ok(grant);
        }
        let mut waiter = Waiter::until(Phase::Draining).with_priority(priority);
        poll_fn(|cx| self.0.poll_take(&mut waiter, bytes, cx)).await??;
        Ok(self.grant(bytes))
    }

    /// Takes `bytes` if that needs no waiting.
    ///
    /// # Errors
    ///
    /// Fails with [`Full`](ErrorKind::Full) if too few are free, or others are waiting. Otherwise it
    /// fails as [`reserve`](Self::reserve) does.
    pub fn try_reserve(&self, bytes: usize) -> Result<Grant> {
        self.grant_at_once(bytes)?.ok_or_else(|| {
            let BudgetStats { limit, used, waiting, .. } = self.stats();
            let message = format!(
                "{bytes} bytes cannot be had just now: {used} of the memory budget's {limit} are in \
                 use, and {waiting} reservations are waiting"
            );
            Error::new(ErrorKind::Full, message)
        })
    }

    fn grant_at_once(&self, bytes: usize) -> Result<Option<Grant>> {
        if self.0.try_take(bytes)?.transpose()?.is_some() || bytes == 0 {
            return Ok(Some(self.grant(bytes)));
        }
        self.0.inspect(|budget| budget.require_possible(bytes))?;
        Ok(None)
    }

    fn grant(&self, bytes: usize) -> Grant {
        Grant(Arc::new(OpenAccount(Account::open(&self.0, bytes))))
    }

    /// Resolves while a reservation is waiting, with the bytes that the first in line lacks.
    ///
    /// It is for a cache of buffers, which can then evict. Dropped buffers that work still uses are on
    /// their way back, so their bytes are not wanted again. Call it only while there is something to
    /// evict, as it resolves at once for as long as bytes are lacking.
    ///
    /// # Errors
    ///
    /// Fails after a fault or a shutdown.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future has no effect.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// # let queue = gpu.queue().await?;
    /// let budget = gpu.memory_budget(1000)?;
    /// let mut cache = vec![queue.charged_to(&budget.reserve(600).await?).upload(&[0_u8; 600]).await?];
    /// let evict = async {
    ///     assert_eq!(budget.wanted().await?, 100);
    ///     Ok(cache.clear())
    /// };
    /// let (grant, ()) = futures::try_join!(budget.reserve(500), evict)?;
    /// # Ok(()) }
    /// ```
    pub async fn wanted(&self) -> Result<usize> {
        Coop::proceed().await;
        let health = &self.0.engine().health;
        let wanted = self.0.inspect(|budget| Arc::clone(&budget.wanted));
        loop {
            let notified = pin!(wanted.notified());
            health.admitting()?;
            match self.0.change(Budget::watch_shortfall) {
                0 => _ = select(notified, pin!(health.until(|| health.admitting().err()))).await,
                lacking => return Ok(lacking),
            }
        }
    }

    /// Returns a snapshot of the counters.
    pub fn stats(&self) -> BudgetStats {
        let waiting = self.0.waiting();
        self.0.inspect(|budget| BudgetStats {
            limit: budget.limit,
            used: budget.used,
            peak: budget.peak,
            waiting,
        })
    }
}

impl fmt::Debug for MemoryBudget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("MemoryBudget").field(&self.stats()).finish()
    }
}

/// Bytes that were [reserved](MemoryBudget::reserve) for one request.
///
/// It pays for all that is allocated through a queue that is
/// [charged to it](crate::Queue::charged_to). When its last clone and its last such queue are
/// dropped, all bytes return to the budget but those of its buffers. Each of those returns its own,
/// once it has been dropped and its work has ended.
///
/// To have it stand for memory that other code allocates, give a clone to
/// [`Submission::keep`](crate::Submission::keep). The same goes for a buffer that is given to cudarc,
/// which stops being charged.
#[derive(Clone)]
#[must_use = "dropping a grant returns its bytes"]
pub struct Grant(Arc<OpenAccount>);

struct OpenAccount(Arc<Account>);

impl Drop for OpenAccount {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl Grant {
    pub(crate) fn account(&self) -> &Arc<Account> {
        &self.0.0
    }

    /// Returns the bytes that were reserved.
    pub fn bytes(&self) -> usize {
        self.account().size()
    }
}

impl fmt::Debug for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Grant")
            .field("bytes", &self.bytes())
            .field("left", &self.account().left())
            .finish()
    }
}
