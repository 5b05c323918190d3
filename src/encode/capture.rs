//! Beginning and ending the capture of an encoder's commands into a graph.

use std::cell::RefCell;
use std::sync::Arc;

use super::captured::Captured;
use super::encoder::{Encoder, Mode};
use crate::Result;
use crate::driver::Capture;
use crate::runtime::{Engine, Role};
use crate::timeline::Access;
use crate::track::{Region, Tracked};

impl Encoder {
    /// Turns a live encoder, which has enqueued nothing yet, into one whose commands go into a
    /// graph.
    pub(crate) fn begin_capture(mut self) -> Result<Self> {
        let begun = self.call(|_, _| self.timeline.begin_capture());
        begun.inspect_err(|_| self.discard("rejected"))?;
        if let Mode::Live(turn) = std::mem::replace(&mut self.mode, Mode::Closed) {
            let mut captured = Box::<RefCell<Captured>>::default();
            captured.get_mut().green = self.timeline.green().cloned();
            self.mode = Mode::Capture(turn, captured);
        }
        Ok(self)
    }

    /// Ends the capture, and returns the driver's capture with the resources that its commands use.
    pub(crate) fn end_capture(mut self) -> Result<(Capture, Captured)> {
        if let Some(failure) = self.failure.get() {
            return Err(failure.clone());
        }
        let (capture, mut captured) = self.stop_capture();
        captured.places = self.cost.get().places;
        self.discard("captured");
        Ok((capture?, captured))
    }

    /// Ends a capture that has failed, and destroys it.
    ///
    /// If other code has used the capture's resources on a side stream, that work is really
    /// running. The encoder then stays open as a live submission, and holds the resources until the
    /// work ends.
    pub(super) fn abandon_capture(&mut self) {
        self.leak_if_uncovered();
        let (capture, captured) = self.stop_capture();
        if let Ok(capture) = capture {
            let destroy = |engine: &Arc<Engine>| engine.driver().destroy_capture(capture);
            self.engine().defer(Role::Loader, destroy);
        }
        if !self.has_side_streams.get() {
            return self.discard("rejected");
        }
        self.cost.take();
        self.places.take();
        for (resource, how) in captured.uses() {
            self.hold_unordered(Arc::clone(resource), how);
        }
        let held = captured
            .held()
            .map(|resource| (Arc::clone(resource), Access::Read));
        self.held.get_mut().extend(held);
    }

    /// Ends the driver's capture, and makes the encoder live again.
    fn stop_capture(&mut self) -> (Result<Capture>, Captured) {
        let capture = self.call(|driver, stream| driver.end_capture(stream));
        let Mode::Capture(turn, captured) = std::mem::replace(&mut self.mode, Mode::Closed) else {
            unreachable!("the encoder is capturing");
        };
        self.mode = Mode::Live(turn);
        (capture, captured.into_inner())
    }

    pub(crate) fn is_capturing(&self) -> bool {
        self.captured().is_some()
    }

    /// Returns memory for a buffer that is allocated during a capture.
    ///
    /// A graph runs in order, so this can reuse the memory of a buffer that the same capture has
    /// made and dropped. Otherwise the memory comes from `allocate`. Each replay writes it, so it
    /// is zeroed only if other work reads it before the first replay.
    pub(crate) fn scratch(
        &self,
        bytes: usize,
        allocate: impl FnOnce() -> Result<Arc<Region>>,
    ) -> Result<Arc<Region>> {
        let captured = self.captured().expect("the encoder is capturing");
        let Captured {
            allocated, tracked, ..
        } = &mut *captured.borrow_mut();
        let earlier = allocated.entry(bytes).or_default();
        // Temporaries are dropped soon after they are made, so only the latest few are searched.
        let mut latest = (0..earlier.len()).rev().take(16);
        let dropped = latest.find(|&index| {
            let in_this_graph = tracked.contains_key(&Arc::as_ptr(&earlier[index]).addr());
            earlier[index].marks().reclaim(in_this_graph.into())
        });
        let region = dropped.map_or_else(allocate, |index| Ok(earlier.remove(index)))?;
        region.marks().set_blank();
        earlier.push(Arc::clone(&region));
        Ok(region)
    }
}
