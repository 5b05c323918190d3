//! [`EventCalls`] on the simulated device.

use std::time::Duration;

use crate::driver::handles::EventOwner;
use crate::driver::sim::command::Command;
use crate::driver::sim::context::Simulated;
use crate::driver::sim::streams::{EventState, Position};
use crate::driver::{Event, EventCalls, EventRef, StreamRef, query_outcome};
use crate::{Error, Result};

impl EventCalls for Simulated {
    fn create_event(&self, timed: bool) -> Result<Event> {
        self.call("cuEventCreate", |state| {
            let event = EventState {
                context: self.id(),
                timed,
                ..EventState::default()
            };
            let handle = state.new_handle();
            state.streams.events.insert(handle, event);
            Ok(Event(handle, EventOwner::Ours))
        })
    }

    fn destroy_event(&self, event: Event) -> Result<()> {
        self.call("cuEventDestroy", |state| {
            state.event(event.0)?;
            state.streams.events.remove(&event.0);
            Ok(())
        })
    }

    fn record(&self, event: &Event, stream: StreamRef<'_>) -> Result<()> {
        self.on_stream("cuEventRecord", stream, |state, index| {
            let &mut EventState { context, timed, .. } = state.event(event.0)?;
            if context != self.id() {
                return Err(state.rules.violation("an event of another context"));
            }
            let at = state.streams.next(index);
            let captured_by = state.streams.all[index].captured_by;
            if captured_by.is_none() {
                let command = if timed {
                    Command::Stamp(event.0)
                } else {
                    Command::Record
                };
                state.enqueue(index, command, usize::from(timed))?;
            }
            let before = state.streams.clock(index);
            let event = state.event(event.0)?;
            event.recorded = captured_by.is_none().then_some(at);
            (event.before, event.captured_by) = (before, captured_by);
            Ok(())
        })
    }

    fn wait(&self, stream: StreamRef<'_>, event: EventRef<'_>) -> Result<()> {
        self.call("cuStreamWaitEvent", |state| {
            let index = state.stream(stream, None)?;
            let event = state.event(event.0)?;
            let recorded = event.recorded;
            let before = event.before.clone();
            // Waiting for a captured event makes the stream part of that capture, as on CUDA.
            if let Some(origin) = event.captured_by {
                state.streams.all[index].captured_by = Some(origin);
            } else if let Some(at) = recorded {
                state.streams.wait(index, at, &before);
                self.device.0.stir(state);
            }
            Ok(())
        })
    }

    fn query(&self, event: &Event) -> Result<bool> {
        let mut state = self.device.0.lock();
        if let Err(error) = state.enter("cuEventQuery", None) {
            // An injected code is read as the real driver's would be.
            let code = error.driver_code();
            return code
                .and_then(|code| query_outcome("cuEventQuery", code).ok())
                .ok_or(error);
        }
        let event = state.event(event.0)?;
        let recorded = event.recorded;
        let before = event.before.clone();
        let captured_by = event.captured_by;
        if let Some(capture) =
            captured_by.and_then(|origin| state.streams.captures.get_mut(&origin))
        {
            capture.broken = true;
            return Err(state
                .rules
                .violation("a query of a captured event, which breaks the capture"));
        }
        let reached = |at: Position| state.streams.all[at.stream].done >= at.count;
        let done = !state.started || recorded.is_none_or(reached);
        // The host now knows that this work has ended, so nothing that follows can race with it.
        if done && recorded.is_some() {
            state.streams.observe(&before);
        }
        Ok(done)
    }

    fn elapsed(&self, start: &Event, end: &Event) -> Result<Duration> {
        self.call("cuEventElapsedTime", |state| {
            let stamps = state.event(start.0)?.stamp.zip(state.event(end.0)?.stamp);
            let (start, end) = stamps.ok_or_else(|| Error::driver("cuEventElapsedTime", 600))?;
            Ok(end.saturating_duration_since(start))
        })
    }
}
