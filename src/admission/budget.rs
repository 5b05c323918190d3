//! The accounting behind a budget of device memory.
//!
//! Bytes move from the [`Budget`] to an [`Account`] all at once, when a waiter in the budget's line
//! is served. From the account they move to one [`Payment`] for each allocation. A payment lasts
//! until the device is done with the memory. Its bytes then go back to the account or, if that has
//! been closed, straight to the budget.
//!
//! The budget is under its line's lock, and each account has a lock of its own. A thread never
//! holds both: it changes the account, unlocks, and then applies the difference to the budget. That
//! second step may wake the line's first waiter.

use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use tokio::sync::Notify;

use super::line::{Line, Supply};
use crate::runtime::{Engine, Recheck, Span, span};
use crate::sync::{Mutex, contain};
use crate::{Error, ErrorKind, Result};

/// The bytes of a budget, as the supply of its line.
pub(crate) struct Budget {
    /// The budget's size. It shrinks when memory is leaked.
    pub(crate) limit: usize,
    /// The bytes in open accounts, and in the remaining payments of closed ones.
    pub(crate) used: usize,
    pub(crate) peak: usize,
    /// The part of `used` that is in dropped buffers, and comes back by itself when their work
    /// ends. Threads may apply their changes out of order, so it can be negative for a moment.
    returning: isize,
    /// The bytes that the first waiter wants, or zero.
    first_want: usize,
    /// Whether `wanted` must be notified when a shortfall arises.
    is_watched: bool,
    /// Wakes the tasks that wait for a shortfall, so that they can give memory up.
    pub(crate) wanted: Arc<Notify>,
}

impl Budget {
    pub(crate) fn new(limit: usize) -> Self {
        Self {
            limit,
            used: 0,
            peak: 0,
            returning: 0,
            first_want: 0,
            is_watched: false,
            wanted: Arc::default(),
        }
    }

    /// The bytes that must be given up before the first waiter can be served.
    fn shortfall(&self) -> usize {
        let lacking = self.first_want.saturating_sub(self.limit - self.used);
        lacking.saturating_sub(self.returning.max(0).unsigned_abs())
    }

    /// Returns the shortfall. If there is none, `wanted` is notified when one arises.
    pub(crate) fn watch_shortfall(&mut self) -> usize {
        self.is_watched |= self.shortfall() == 0;
        self.shortfall()
    }

    pub(crate) fn require_possible(&self, bytes: usize) -> Result<()> {
        if bytes <= self.limit {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "{bytes} bytes can never fit in a memory budget of {}",
            self.limit
        )))
    }
}

impl Supply for Budget {
    type Want = usize;
    /// An error if leaks have made the budget smaller than the request.
    type Grant = Result<()>;

    fn size(bytes: usize) -> usize {
        bytes
    }

    fn span(bytes: usize) -> Span {
        span!("memory", kind = "budget", bytes)
    }

    fn ready(&mut self, bytes: usize, line: &Arc<Line<Self>>) -> bool {
        self.first_want = if bytes <= self.limit { bytes } else { 0 };
        if self.shortfall() > 0 && std::mem::take(&mut self.is_watched) {
            // The poller does the notifying, because no waker may run under the line's lock.
            let wanted = Arc::clone(&self.wanted);
            line.engine().repeat(0, move || {
                contain(|| wanted.notify_waiters());
                None
            });
        }
        self.has_spare(self.first_want)
    }

    fn take(&mut self, bytes: usize, _: &Arc<Line<Self>>) -> Option<Result<()>> {
        if self.has_spare(bytes) {
            self.used += bytes;
            self.peak = self.peak.max(self.used);
            return Some(Ok(()));
        }
        self.require_possible(bytes).err().map(Err)
    }

    fn has_spare(&self, bytes: usize) -> bool {
        bytes <= self.limit - self.used
    }

    fn unwanted(&mut self, _: &Arc<Line<Self>>) -> Option<Arc<dyn Recheck>> {
        self.first_want = 0;
        None
    }
}

/// The bytes that one reservation, the user's *grant*, has taken from a budget to pay for
/// allocations.
pub(crate) struct Account {
    budget: Arc<Line<Budget>>,
    /// The budget's limit when the account was opened.
    budget_size: usize,
    size: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The sum of the account's payments.
    spent: usize,
    /// The part of `spent` that is in dropped buffers.
    returning: usize,
    /// Whether the grant is gone, so that payments return to the budget.
    is_closed: bool,
}

impl Account {
    /// Opens an account for `size` bytes that the caller has just taken from `budget`.
    pub(crate) fn open(budget: &Arc<Line<Budget>>, size: usize) -> Arc<Self> {
        Arc::new(Self {
            budget_size: budget.inspect(|budget| budget.limit),
            budget: Arc::clone(budget),
            size,
            state: Mutex::new(State::default()),
        })
    }

    pub(crate) fn engine(&self) -> &Arc<Engine> {
        self.budget.engine()
    }

    pub(crate) fn size(&self) -> usize {
        self.size
    }

    pub(crate) fn budget_size(&self) -> usize {
        self.budget_size
    }

    pub(crate) fn left(&self) -> usize {
        self.size - self.state.lock().spent
    }

    /// Takes `bytes` for an allocation, or fails with `OutOfMemory`. The account must not be
    /// closed.
    pub(crate) fn pay(self: &Arc<Self>, bytes: usize) -> Result<Arc<Payment>> {
        self.pay_under_lock(&mut self.state.lock(), bytes)
    }

    fn pay_under_lock(self: &Arc<Self>, state: &mut State, bytes: usize) -> Result<Arc<Payment>> {
        let left = self.size - state.spent;
        if bytes > left {
            let message = format!(
                "only {left} of the grant's {} bytes are left; reserve more, and count dropped \
                 buffers until their work has ended",
                self.size
            );
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
        state.spent += bytes;
        Ok(Arc::new(Payment {
            account: Arc::clone(self),
            bytes: bytes.into(),
            buffers: 0.into(),
            is_returning: false.into(),
        }))
    }

    /// Returns the unspent bytes to the budget. It must be called only once.
    pub(crate) fn close(&self) {
        let mut state = self.state.lock();
        state.is_closed = true;
        let left = self.size - state.spent;
        let returning = state.returning as isize;
        drop(state);
        self.budget.change(|budget| {
            budget.used -= left;
            budget.returning += returning;
        });
    }
}

/// What one allocation has taken from an account. Dropping it gives the bytes back.
pub(crate) struct Payment {
    account: Arc<Account>,
    /// Zero once the payment has been exchanged or written off.
    bytes: AtomicUsize,
    /// How many buffers have the memory: one, or the parts of one that was split.
    buffers: AtomicUsize,
    /// Whether only work in flight still has the memory. It changes under the account's lock.
    is_returning: AtomicBool,
}

impl Payment {
    pub(crate) fn account(&self) -> &Arc<Account> {
        &self.account
    }

    /// Replaces this payment with one of `bytes`, for a new buffer that reuses the memory. If that
    /// fails, this payment stands. The account must not be closed.
    pub(crate) fn exchange(&self, bytes: usize) -> Result<Arc<Self>> {
        let mut state = self.account.state.lock();
        let earlier = self.bytes.load(Relaxed);
        state.spent -= earlier;
        let paid = self.account.pay_under_lock(&mut state, bytes);
        if paid.is_err() {
            state.spent += earlier;
        } else {
            self.bytes.store(0, Relaxed);
            state.returning -= self.returning(earlier);
        }
        paid
    }

    /// Returns `bytes` if only work in flight still has the memory, and otherwise zero.
    fn returning(&self, bytes: usize) -> usize {
        if self.is_returning.load(Relaxed) {
            bytes
        } else {
            0
        }
    }

    pub(crate) fn add_buffer(&self) {
        if self.buffers.fetch_add(1, AcqRel) == 0 && self.is_returning.load(Relaxed) {
            self.set_returning(false);
        }
    }

    /// Notes that a buffer is gone. If it was the last, and `only_work_has_it`, the bytes count as
    /// returning.
    pub(crate) fn remove_buffer(&self, only_work_has_it: impl FnOnce() -> bool) {
        if self.buffers.fetch_sub(1, AcqRel) == 1 && only_work_has_it() {
            self.set_returning(true);
        }
    }

    fn set_returning(&self, is_returning: bool) {
        let mut state = self.account.state.lock();
        let bytes = self.bytes.load(Relaxed);
        let before = self.returning(bytes);
        self.is_returning.store(is_returning, Relaxed);
        let change = self.returning(bytes) as isize - before as isize;
        state.returning = state.returning.wrapping_add_signed(change);
        if state.is_closed {
            drop(state);
            self.account
                .budget
                .change(|budget| budget.returning += change);
        }
    }

    /// Shrinks the budget by this payment, whose memory was leaked. Otherwise a waiter could wait
    /// for those bytes for ever.
    pub(crate) fn write_off(&self) {
        self.set_returning(false);
        let bytes = self.bytes.swap(0, Relaxed);
        self.account.budget.change(|budget| {
            budget.used -= bytes;
            budget.limit -= bytes;
        });
    }
}

impl Drop for Payment {
    fn drop(&mut self) {
        let bytes = *self.bytes.get_mut();
        let returning = self.returning(bytes);
        let mut state = self.account.state.lock();
        state.spent -= bytes;
        state.returning -= returning;
        if state.is_closed {
            drop(state);
            self.account.budget.change(|budget| {
                budget.used -= bytes;
                budget.returning -= returning as isize;
            });
        }
    }
}
