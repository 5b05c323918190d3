//! The driver's calls for events.

use std::time::Duration;

use crate::driver::handles::EventOwner;
use crate::driver::{Event, EventRef, StreamRef};
use crate::error::code::NOT_READY;
use crate::{Error, Result};

/// Creates, records and queries events. An event is how the crate learns that work has ended, and
/// how it orders one stream after another.
pub(crate) trait EventCalls {
    /// Creates an event. Only a `timed` one can be given to `elapsed`.
    fn create_event(&self, timed: bool) -> Result<Event>;

    /// Destroys an event. An event that other code owns is only let go.
    fn destroy_event(&self, event: Event) -> Result<()>;

    /// Makes `event` stand for all the work that is now on `stream`.
    fn record(&self, event: &Event, stream: StreamRef<'_>) -> Result<()>;

    /// Makes later commands of `stream` wait for `event`. The host does not wait.
    fn wait(&self, stream: StreamRef<'_>, event: EventRef<'_>) -> Result<()>;

    /// Returns whether the event's work has ended. It fails once the context has faulted.
    fn query(&self, event: &Event) -> Result<bool>;

    /// Returns whether the work of an event that other code owns has ended. The event must not be
    /// part of a capture, which a query would break.
    fn query_foreign(&self, event: EventRef<'_>) -> Result<bool> {
        self.query(&Event(event.0, EventOwner::Ours))
    }

    /// Returns the time between two timed events, both of which have happened.
    fn elapsed(&self, start: &Event, end: &Event) -> Result<Duration>;
}

/// Turns the status code of a query into "done" or "pending". Any code but success and "not ready"
/// is an error.
pub(in crate::driver) fn query_outcome(call: &str, code: u32) -> Result<bool> {
    match code {
        0 => Ok(true),
        NOT_READY => Ok(false),
        _ => Err(Error::driver(call, code)),
    }
}
