//! Counting an encoder's commands, and getting them to the stream: at once, or through the record.

use super::cost::Cost;
use super::encoder::{Encoder, Mode};
use crate::Result;
use crate::driver::{Address, Command, Driver, StreamRef};
use crate::sync::{MICROSECOND, MILLISECOND, Nanos};
use crate::timeline::{Note, Refusal};

/// A closure's commands are short if they have lately taken no longer than this, each and all together.
const SHORT_COMMAND: Nanos = 10 * MICROSECOND;
const SHORT_CLOSURE: Nanos = 2 * MILLISECOND;

impl Encoder {
    /// Counts a command against the closure's limit, as if it went to the driver by itself.
    pub(crate) fn foresee(&self, command: Cost) -> Result<()> {
        self.set_cost(self.cost.get().plus(command))
    }

    fn set_cost(&self, total: Cost) -> Result<()> {
        if let Mode::Live(turn) = &self.mode {
            if !turn.is_offloaded() {
                total.require_fit(self.timeline.room().limit(), turn.asked)?;
            }
            self.refuse_captured()?;
        }
        self.cost.set(total);
        Ok(())
    }

    /// Counts a command that is about to be enqueued by itself, by us or by other code.
    pub(crate) fn count(&self, command: Cost) -> Result<()> {
        self.flush()?;
        self.foresee(command)?;
        self.charge(command.places);
        Ok(())
    }

    /// Charges a place for memory that came from the driver, and not from the cache.
    pub(crate) fn charge_allocation(&self) {
        self.charge(1);
    }

    fn charge(&self, places: usize) {
        self.places.set(self.places.get() + places);
    }

    /// Counts pinned memory that the closure takes without waiting.
    pub(crate) fn count_inline_memory(&self, bytes: usize) -> Result<()> {
        let before = self.inline_bytes.get();
        let cost = Cost::inline_memory(before, before + bytes);
        self.set_cost(self.cost.get().plus_places(cost))?;
        self.charge(cost.places);
        self.inline_bytes.set(before + bytes);
        Ok(())
    }

    /// Counts one command for other code's `call`, however many guards that takes.
    pub(crate) fn as_one_command(&self, call: impl FnOnce() -> Result<()>) -> Result<()> {
        self.count(Cost::plain(0))?;
        let before = self.in_foreign_call.replace(true);
        let called = call();
        self.in_foreign_call.set(before);
        called
    }

    /// Counts the foreign call that a guard stands for, unless that has been counted.
    pub(crate) fn count_guard(&self, bytes: usize) -> Result<()> {
        let cost = Cost::moving(bytes);
        self.count(if self.in_foreign_call.get() {
            cost.only_kind()
        } else {
            cost
        })
    }

    /// Notes that the memory at `address` is a new buffer's, which the next command may initialise.
    pub(crate) fn note_new(&self, address: Address) {
        self.new_buffer.set(address);
    }

    /// Notes that other code is about to get the stream. From then on, commands go there at once.
    pub(crate) fn expose(&self) -> Result<()> {
        self.timeline.expose();
        self.flush()
    }

    /// Whether the next command may wait in the record. An offloaded closure may block, and its earlier
    /// commands must not wait for that.
    pub(super) fn is_recording(&self) -> bool {
        matches!(&self.mode, Mode::Live(turn) if !turn.is_offloaded())
            && self.timeline.can_record()
            && !self.has_side_streams.get()
    }

    /// Counts the command that resources were tracked for, and records it or else enqueues it. `name` is
    /// that of its kernel, and `target` what it writes whole.
    ///
    /// # Safety
    ///
    /// The submission holds all memory and code that the command names.
    pub(super) unsafe fn issue(
        &self,
        cost: Cost,
        command: Command<'_>,
        name: &str,
        target: Option<Address>,
    ) -> Result<()> {
        if !self.is_recording() || !command.fits_in_node() {
            // SAFETY: the caller's promise.
            return self.enqueue(cost, |driver, on| unsafe { driver.issue(command, on) });
        }
        let note = Note {
            name,
            places: cost.places,
            initialises: target == Some(self.new_buffer.take()),
        };
        self.has_recorded.set(true);
        // SAFETY: the caller's promise, and `close` flushes.
        let recorded = self
            .foresee(cost)
            .and_then(|()| unsafe { self.timeline.record(command, note) });
        self.timeline.progress().open.end_command();
        recorded
    }

    /// Counts and enqueues the command that resources were tracked for, by itself.
    pub(crate) fn enqueue<T>(
        &self,
        cost: Cost,
        call: impl FnOnce(&dyn Driver, StreamRef<'_>) -> Result<T>,
    ) -> Result<T> {
        let enqueued = self.enqueue_part(cost, call);
        self.timeline.progress().open.end_command();
        enqueued
    }

    /// Like `enqueue`, for what must come just before that command.
    pub(super) fn enqueue_part<T>(
        &self,
        cost: Cost,
        call: impl FnOnce(&dyn Driver, StreamRef<'_>) -> Result<T>,
    ) -> Result<T> {
        self.count(cost)?;
        self.join_side_streams()?;
        let value = self.call(call)?;
        self.require_running().map(|()| value)
    }

    /// Puts what is recorded on the stream. If the driver refuses any of it, the submission fails.
    pub(super) fn flush(&self) -> Result<()> {
        self.flush_with(|_| false)
    }

    /// Like `flush`, at the closure's end. Two chains block a hardware queue while the first runs, and
    /// take the driver's lock twice. So commands are cut up only if they are short, and the device is
    /// waiting for them.
    pub(super) fn flush_last(&self) -> Result<()> {
        self.flush_with(|commands| {
            let longest = (commands as Nanos * SHORT_COMMAND).min(SHORT_CLOSURE);
            let usual = || self.timeline.usual_duration(self.cost.get().kind);
            self.engine().health.in_flight() <= 2
                && self.timeline.is_idle()
                && usual().is_some_and(|usual| usual <= longest)
        })
    }

    fn flush_with(&self, may_cut: impl FnOnce(usize) -> bool) -> Result<()> {
        if !self.has_recorded.take() {
            return Ok(());
        }
        let driver = self.engine().driver();
        // If this fails, so does each command.
        _ = driver.swap_context(driver.context());
        let needs_chain = matches!(&self.mode, Mode::Live(turn) if turn.needs_chain);
        if needs_chain {
            self.timeline.make_chain_now();
        }
        let flushed = self
            .timeline
            .flush(|commands| !needs_chain && may_cut(commands));
        self.charge(flushed.places);
        let Some(Refusal {
            error,
            left_uninitialised,
        }) = flushed.refusal
        else {
            return Ok(());
        };
        let error = self.engine().observe(error);
        self.failure.get_or_init(|| error.clone());
        if left_uninitialised {
            self.uncover(error.clone());
        }
        Err(error)
    }

    /// Fails if other code has begun to capture the stream. Its graph may then have a command of
    /// ours, and could run it at any time.
    pub(super) fn require_running(&self) -> Result<()> {
        match self.mode {
            Mode::Live(_) => self.refuse_captured(),
            _ => Ok(()),
        }
        .inspect_err(|error| self.uncover(error.clone()))
    }

    /// Makes a driver call about the stream, once all commands so far are on it.
    pub(crate) fn call<T>(
        &self,
        call: impl FnOnce(&dyn Driver, StreamRef<'_>) -> Result<T>,
    ) -> Result<T> {
        self.flush()?;
        self.call_ahead(call)
    }

    /// Like `call`, for a call that need not come after the commands so far. cudarc's calls leave their
    /// own context current, and a default stream's handle means whichever that is, so ours is made
    /// current again first.
    pub(crate) fn call_ahead<T>(
        &self,
        call: impl FnOnce(&dyn Driver, StreamRef<'_>) -> Result<T>,
    ) -> Result<T> {
        let engine = self.engine();
        let driver = &**self.engine().driver();
        let current = driver.swap_context(driver.context());
        let called = current.and_then(|_| call(driver, self.timeline.stream()));
        called.map_err(|error| engine.observe(error))
    }

    pub(super) fn refuse_captured(&self) -> Result<()> {
        if self.timeline.is_exposed() {
            self.call_ahead(|driver, stream| driver.refuse_capturing(stream))
        } else {
            Ok(())
        }
    }
}
