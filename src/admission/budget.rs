//! The books of a budget of device memory.
//!
//! Bytes move from the budget to an [`Account`] all at once, through a line, and from there to a
//! [`Payment`] for each allocation. A payment lasts until the device is done with the memory. Its
//! bytes then go back to the account, or, if that has been closed, straight to the budget.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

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
            first: 0,
            is_watched: false,
            wanted: Arc::default(),
        }
    }

    /// The bytes that must come back before the first waiter can be served.
    fn shortfall(&self) -> usize {
        self.first.saturating_sub(self.limit - self.used)
    }

    /// The same. If it is zero, `wanted` is notified once it is not.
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
        let is_short = self.shortfall() > 0;
        if is_short && std::mem::take(&mut self.is_watched) {
            // On the poller, as no waker may run under the line's lock.
            let wanted = Arc::clone(&self.wanted);
            line.engine().repeat(0, move || {
                contain(|| wanted.notify_waiters());
                None
            });
        }
        !is_short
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
    size: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The bytes of its payments.
    spent: usize,
    is_closed: bool,
}

impl Account {
    /// `size` bytes have just been taken from `budget`.
    pub(crate) fn open(budget: &Arc<Line<Budget>>, size: usize) -> Arc<Self> {
        Arc::new(Self {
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

    pub(crate) fn left(&self) -> usize {
        self.size - self.state.lock().spent
    }

    /// The account is open.
    pub(crate) fn pay(self: &Arc<Self>, bytes: usize) -> Result<Arc<Payment>> {
        let mut state = self.state.lock();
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
        }))
    }

    /// Returns all that is not spent. It is called once.
    pub(crate) fn close(&self) {
        let mut state = self.state.lock();
        state.is_closed = true;
        let left = self.size - state.spent;
        drop(state);
        self.budget.change(|budget| budget.used -= left);
    }
}

/// The bytes of one allocation. All regions that use its memory in turn share it.
pub(crate) struct Payment {
    account: Arc<Account>,
    bytes: AtomicUsize,
}

impl Payment {
    pub(crate) fn account(&self) -> &Arc<Account> {
        &self.account
    }

    /// The memory was leaked, so the budget shrinks. Otherwise some would wait for it for ever.
    pub(crate) fn write_off(&self) {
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
        let mut state = self.account.state.lock();
        state.spent -= bytes;
        if state.is_closed {
            drop(state);
            self.account.budget.change(|budget| budget.used -= bytes);
        }
    }
}
