//! Counting an encoder's commands, and getting them to the stream.
//!
//! A command goes one of two ways. [`Encoder::issue`] adds it to the timeline's record if it can,
//! so that it goes out later in a chain. [`Encoder::enqueue`] gives it to the driver at once. To
//! keep the order, anything that touches the stream directly first *flushes* the record.
//!
//! Commands are counted twice over. `foresee` adds what a command would cost by itself, and
//! enforces the closure's limit. `charge` adds the places that were really taken, which for a chain
//! are far fewer.

use super::cost::Cost;
use super::encoder::{Encoder, Mode};
use crate::Result;
use crate::driver::{Address, Command, Driver, StreamRef};
use crate::sync::{MICROSECOND, MILLISECOND, Nanos};
use crate::timeline::{Note, Refusal};

/// A closure counts as short if its commands have lately taken no longer than this on average.
const SHORT_COMMAND: Nanos = 10 * MICROSECOND;
/// A closure that has lately taken longer than this in all is never short.
const SHORT_CLOSURE: Nanos = 2 * MILLISECOND;

impl Encoder {
    /// Counts a command against the closure's limit, as if it went to the driver by itself.
    pub(crate) fn foresee(&self, command: Cost) -> Result<()> {
        self.set_cost(self.cost.get().plus(command))
    }

    /// Sets the submission's total cost. For a live encoder, it fails if the closure would go over
    /// its limit, or if other code is capturing the stream. An offloaded closure may block, and so
    /// has no limit.
    fn set_cost(&self, total: Cost) -> Result<()> {
        if let Mode::Live(turn) = &self.mode {
            if !turn.is_offloaded() {
                total.require_fit(self.timeline.room().limit(), turn.requested_room)?;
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

    /// Charges a place for an allocation that went to the driver, and was not served from the
    /// cache.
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

    /// Runs other code's `call`, and counts it as one command, however many buffers it takes guards
    /// for.
    pub(crate) fn as_one_command(&self, call: impl FnOnce() -> Result<()>) -> Result<()> {
        self.count(Cost::plain(0))?;
        let before = self.in_foreign_call.replace(true);
        let called = call();
        self.in_foreign_call.set(before);
        called
    }

    /// Counts the call by other code for which a guard on a buffer of so many `bytes` was taken.
    /// Inside `as_one_command`, the call has its place already, and only the kind changes.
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

    /// Whether the next command may wait in the record.
    ///
    /// It may not in an offloaded closure, which could block while its earlier commands have yet to
    /// start. Nor may it once there are side streams, which must be joined before each command.
    pub(super) fn is_recording(&self) -> bool {
        matches!(&self.mode, Mode::Live(turn) if !turn.is_offloaded())
            && self.timeline.can_record()
            && !self.has_side_streams.get()
    }

    /// Counts a command whose operands have been claimed, and records it, or else enqueues it at
    /// once.
    ///
    /// `name` is the kernel's name, if the command is a launch. `target` is the start of the range
    /// that a copy or a fill writes, by which the initialisation of a new buffer is recognised.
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

    /// Counts a command whose operands have been claimed, and has `call` give it to the driver at
    /// once.
    pub(crate) fn enqueue<T>(
        &self,
        cost: Cost,
        call: impl FnOnce(&dyn Driver, StreamRef<'_>) -> Result<T>,
    ) -> Result<T> {
        let enqueued = self.enqueue_part(cost, call);
        self.timeline.progress().open.end_command();
        enqueued
    }

    /// Enqueues a step that prepares the current command, such as zeroing its memory. Unlike
    /// `enqueue`, it does not end the command, so other threads keep waiting for the command's
    /// resources.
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

    /// Flushes at the closure's end, where the record may be cut into several chains.
    ///
    /// Cutting lets the device start sooner. But a second chain blocks a hardware queue while the
    /// first runs, and takes the driver's lock again. So the record is cut only if its commands are
    /// short, and the device is waiting for them.
    pub(super) fn flush_last(&self) -> Result<()> {
        self.flush_with(|commands| {
            let longest = (commands as Nanos * SHORT_COMMAND).min(SHORT_CLOSURE);
            let usual = || self.timeline.usual_duration(self.cost.get().kind);
            self.engine().health.in_flight() <= 2
                && self.timeline.is_idle()
                && usual().is_some_and(|usual| usual <= longest)
        })
    }

    /// Flushes, and charges the places that were taken. `may_cut` is as for `Timeline::flush`.
    fn flush_with(&self, may_cut: impl FnOnce(usize) -> bool) -> Result<()> {
        if !self.has_recorded.take() {
            return Ok(());
        }
        let driver = self.engine().driver();
        // The closure may have made another context current. If ours cannot be restored, the
        // commands fail too, and report it.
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
            self.fail_and_leak(error.clone());
        }
        Err(error)
    }

    /// Fails, and leaks the submission's resources, if other code has begun to capture the stream.
    /// That code's graph may then contain a command of ours, and could run it at any time.
    pub(super) fn require_running(&self) -> Result<()> {
        match self.mode {
            Mode::Live(_) => self.refuse_captured(),
            _ => Ok(()),
        }
        .inspect_err(|error| self.fail_and_leak(error.clone()))
    }

    /// Makes a driver call about the stream, once all commands so far are on it.
    pub(crate) fn call<T>(
        &self,
        call: impl FnOnce(&dyn Driver, StreamRef<'_>) -> Result<T>,
    ) -> Result<T> {
        self.flush()?;
        self.call_ahead(call)
    }

    /// Makes a driver call about the stream, without flushing the record first.
    ///
    /// Our context is made current again before the call. cudarc's calls leave their own context
    /// current, and the handle of a default stream refers to whichever context that is.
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

    /// Fails if other code is capturing the stream. The driver is asked only if other code has had
    /// the stream.
    pub(super) fn refuse_captured(&self) -> Result<()> {
        if self.timeline.is_exposed() {
            self.call_ahead(|driver, stream| driver.refuse_capturing(stream))
        } else {
            Ok(())
        }
    }
}
