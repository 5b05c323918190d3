//! The books of a budget of device memory.
//!
//! Bytes move from the budget to an [`Account`] all at once, through a line, and from there to a
//! [`Payment`] for each allocation. A payment lasts until the device is done with the memory. Its
//! bytes then go back to the account, or, if that has been closed, straight to the budget.

use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use tokio::sync::Notify;

use super::line::{Line, Supply};
use crate::runtime::{Engine, Recheck, Span, span};
use crate::sync::{Mutex, contain};
use crate::{Error, ErrorKind, Result};

/// The supply of a budget's line.
pub(crate) struct Budget {
    pub(crate) limit: usize,
    pub(crate) used: usize,
    pub(crate) peak: usize,
    /// The part of `used` that is in dropped buffers, and comes back when their work ends. Changes to
    /// it may arrive out of order, so it can be negative for a moment.
    returning: isize,
    /// What the first waiter wants, or zero.
    first: usize,
    /// Someone has seen no shortfall, and waits for `wanted`.
    is_watched: bool,
    pub(crate) wanted: Arc<Notify>,
}

impl Budget {
    pub(crate) fn new(limit: usize) -> Self {
        Self {
            limit,
            used: 0,
            peak: 0,
            returning: 0,
            first: 0,
            is_watched: false,
            wanted: Arc::default(),
        }
    }

    /// The bytes that must be given up before the first waiter can be served.
    fn shortfall(&self) -> usize {
        let lacking = self.first.saturating_sub(self.limit - self.used);
        lacking.saturating_sub(self.returning.max(0).unsigned_abs())
    }

    /// Returns the shortfall. If it is zero, `wanted` is notified once it is not.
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
    /// It is an error if leaks have made the budget too small.
    type Grant = Result<()>;

    fn size(bytes: usize) -> usize {
        bytes
    }

    fn span(bytes: usize) -> Span {
        span!("memory", kind = "budget", bytes)
    }

    fn ready(&mut self, bytes: usize, line: &Arc<Line<Self>>) -> bool {
        self.first = if bytes <= self.limit { bytes } else { 0 };
        if self.shortfall() > 0 && std::mem::take(&mut self.is_watched) {
            // On the poller, as no waker may run under the line's lock.
            let wanted = Arc::clone(&self.wanted);
            line.engine().repeat(0, move || {
                contain(|| wanted.notify_waiters());
                None
            });
        }
        self.has_spare(self.first)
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
        self.first = 0;
        None
    }
}

/// Bytes that were taken from a budget, to pay for allocations.
pub(crate) struct Account {
    budget: Arc<Line<Budget>>,
    budget_size: usize,
    size: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The bytes of its payments.
    spent: usize,
    /// The part of that which is in dropped buffers.
    returning: usize,
    is_closed: bool,
}

impl Account {
    /// `size` bytes have just been taken from `budget`.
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

    /// The account is open.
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

    /// Returns all that is not spent. It is called once.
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

/// The bytes of one allocation. Its fields change under its account's lock.
pub(crate) struct Payment {
    account: Arc<Account>,
    bytes: AtomicUsize,
    /// The buffers that have its memory: one, or the parts of one. It needs no lock.
    buffers: AtomicUsize,
    /// Only work has its memory.
    is_returning: AtomicBool,
}

impl Payment {
    pub(crate) fn account(&self) -> &Arc<Account> {
        &self.account
    }

    /// Replaces this with a payment of `bytes` for the same memory. If that fails, this one stands.
    /// The account is open.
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

    /// How many of its `bytes` count as returning.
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

    /// Once the last buffer has gone, the memory returns by itself if `only_work_has_it`.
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

    /// The memory was leaked, so the budget shrinks. Otherwise some would wait for it for ever.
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
