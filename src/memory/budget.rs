//! Memory budgets, which make requests wait for device memory instead of running out of it.
//!
//! This is the public face of the accounting in `admission`: a [`MemoryBudget`] is a fair line for
//! a [`Budget`]'s bytes, and a [`Grant`] is an open [`Account`].

use std::fmt;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;

use futures::future::select;

use crate::admission::{Account, Budget, Line, Waiter};
use crate::runtime::{Coop, Engine, Phase};
use crate::{Error, ErrorKind, Priority, Result};

/// A limit on device memory, which requests share by waiting their turn.
///
/// Create one with [`Gpu::memory_budget`](crate::Gpu::memory_budget). Each request
/// [reserves](Self::reserve) the bytes that it needs, and allocates through a queue that is
/// [charged to](crate::Queue::charged_to) the resulting [`Grant`].
///
/// A budget works like a semaphore with a permit for each byte, except that permits return only
/// when the device is done with the memory, even if the request was cancelled. Waiters are served
/// in order of arrival, so a large request is not starved, but reservations made through a [`High`
/// queue](crate::Queue::reserve) go first. Cloning is cheap, and clones share the same bytes.
///
/// A budget only counts bytes, and sets no memory aside. It prevents running out of memory as long
/// as all budgets, plus whatever is allocated outside them, fit on the device.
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

/// A snapshot of a budget's counters, from [`MemoryBudget::stats`].
///
/// # Examples
///
/// ```
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
/// let budget = gpu.memory_budget(1000)?;
/// drop(budget.reserve(600).await?);
///
/// let stats = budget.stats();
/// assert_eq!((stats.limit, stats.used, stats.peak), (1000, 0, 600));
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BudgetStats {
    /// The size of the budget in bytes. It shrinks if buffers that were charged to it are leaked.
    pub limit: usize,
    /// The bytes in live grants, and in buffers that have outlived their grant.
    pub used: usize,
    /// The highest value that `used` has had.
    pub peak: usize,
    /// The number of reservations that are waiting.
    pub waiting: usize,
}

impl MemoryBudget {
    pub(crate) fn new(engine: &Arc<Engine>, bytes: usize) -> Self {
        Self(Line::new(engine, Budget::new(bytes)))
    }

    /// Waits until `bytes` of the budget are free, and takes them all at once.
    ///
    /// Reserve everything that a request needs in one call. Two requests that each hold a grant
    /// while they wait for another can deadlock.
    ///
    /// # Errors
    ///
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput), without waiting, if `bytes` is more than
    ///   the whole budget.
    /// - [`Faulted`](crate::ErrorKind::Faulted) or [`Shutdown`](crate::ErrorKind::Shutdown) if the
    ///   `Gpu` faults or shuts down, before or during the wait.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, nothing has been taken, and the next waiter moves up.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// # let queue = gpu.queue().await?;
    /// let budget = gpu.memory_budget(1 << 20)?;
    ///
    /// let grant = budget.reserve(1024 * size_of::<f32>()).await?;
    /// let scores = queue.charged_to(&grant).alloc_zeroed::<f32>(1024).await?;
    /// assert_eq!(budget.stats().used, 4096);
    /// # Ok(()) }
    /// ```
    pub async fn reserve(&self, bytes: usize) -> Result<Grant> {
        self.reserve_at(Priority::Normal, bytes).await
    }

    /// Reserves `bytes`, waiting in line with the given `priority`.
    pub(crate) async fn reserve_at(&self, priority: Priority, bytes: usize) -> Result<Grant> {
        Coop::proceed().await;
        if let Some(grant) = self.grant_at_once(bytes)? {
            return Ok(grant);
        }
        let mut waiter = Waiter::until(Phase::Draining).with_priority(priority);
        poll_fn(|cx| self.0.poll_take(&mut waiter, bytes, cx)).await??;
        Ok(self.grant(bytes))
    }

    /// Takes `bytes` of the budget if that is possible without waiting.
    ///
    /// Use it to shed load instead of queueing requests.
    ///
    /// # Errors
    ///
    /// - [`Full`](crate::ErrorKind::Full) if too few bytes are free, or if other reservations are
    ///   waiting ahead of this one.
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if `bytes` is more than the whole budget.
    /// - [`Faulted`](crate::ErrorKind::Faulted) or [`Shutdown`](crate::ErrorKind::Shutdown) if the
    ///   `Gpu` has faulted or is shutting down.
    ///
    /// # Examples
    ///
    /// ```
    /// use cuda_await::ErrorKind;
    ///
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// let budget = gpu.memory_budget(1000)?;
    /// let first = budget.try_reserve(600)?;
    /// assert_eq!(budget.try_reserve(600).unwrap_err().kind(), ErrorKind::Full);
    ///
    /// drop(first);
    /// assert!(budget.try_reserve(600).is_ok());
    /// # Ok(()) }
    /// ```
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

    /// Takes `bytes` without waiting. Returns `None` if the caller would have to wait, and an error
    /// if waiting could never succeed.
    fn grant_at_once(&self, bytes: usize) -> Result<Option<Grant>> {
        if self.0.try_take(bytes)?.transpose()?.is_some() || bytes == 0 {
            return Ok(Some(self.grant(bytes)));
        }
        self.0.inspect(|budget| budget.require_possible(bytes))?;
        Ok(None)
    }

    /// Makes the grant for `bytes` that have just been taken from the budget.
    fn grant(&self, bytes: usize) -> Grant {
        Grant(Arc::new(OpenAccount(Account::open(&self.0, bytes))))
    }

    /// Waits until a reservation is blocked, and returns how many bytes the first one in line
    /// lacks.
    ///
    /// This tells a cache of buffers when to evict, and how much. The result leaves out dropped
    /// buffers that work is still using, because their bytes are already on their way back. The
    /// future resolves at once for as long as bytes are lacking, so to avoid a busy loop, await it
    /// only while there is something to evict.
    ///
    /// # Errors
    ///
    /// Fails with [`Faulted`](crate::ErrorKind::Faulted) or
    /// [`Shutdown`](crate::ErrorKind::Shutdown) if the `Gpu` faults or shuts down.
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
            // Created before the check, so that a shortfall just after the check is not missed.
            let notified = pin!(wanted.notified());
            health.admitting()?;
            match self.0.change(Budget::watch_shortfall) {
                0 => _ = select(notified, pin!(health.until(|| health.admitting().err()))).await,
                lacking => return Ok(lacking),
            }
        }
    }

    /// Returns a snapshot of the budget's counters. See [`BudgetStats`] for an example.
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

/// Bytes of a [`MemoryBudget`] that were [reserved](MemoryBudget::reserve) for one request.
///
/// A grant pays for everything that is allocated through a queue that is [charged to
/// it](crate::Queue::charged_to). When all clones of the grant and all such queues have been
/// dropped, its unspent bytes return to the budget. The bytes of each buffer follow once that
/// buffer has been dropped and the work that uses it has ended.
///
/// A grant can also stand for memory that other code allocates: give a clone to
/// [`Submission::keep`](crate::Submission::keep), and the bytes stay reserved until that work ends.
/// Do this too when you give a buffer to cudarc, because the buffer then stops being charged.
///
/// # Examples
///
/// ```
/// use cuda_await::ErrorKind;
///
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
/// # let queue = gpu.queue().await?;
/// # let budget = gpu.memory_budget(1 << 20)?;
/// let grant = budget.reserve(1000).await?;
/// assert_eq!(grant.bytes(), 1000);
///
/// let charged = queue.charged_to(&grant);
/// let first = charged.alloc_zeroed::<u8>(800).await?;
/// // Only 200 bytes of the grant are left.
/// let second = charged.alloc_zeroed::<u8>(800).await;
/// assert_eq!(second.unwrap_err().kind(), ErrorKind::OutOfMemory);
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[must_use = "dropping a grant returns its bytes"]
pub struct Grant(Arc<OpenAccount>);

/// Closes the account when the last clone of its grant is dropped. The `Account` itself lives on
/// for as long as buffers are charged to it.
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

    /// Returns the number of bytes that were reserved, however many have been spent since.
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
