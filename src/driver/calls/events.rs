//! The driver's calls for events.

use std::time::Duration;

use crate::driver::handles::EventOwner;
use crate::driver::{Event, EventRef, StreamRef};
use crate::error::code::NOT_READY;
use crate::{Error, Result};

pub(crate) trait EventCalls {
    fn create_event(&self, timed: bool) -> Result<Event>;

    fn destroy_event(&self, event: Event) -> Result<()>;

    fn record(&self, event: &Event, stream: StreamRef<'_>) -> Result<()>;

    fn wait(&self, stream: StreamRef<'_>, event: EventRef<'_>) -> Result<()>;

    fn query(&self, event: &Event) -> Result<bool>;

    /// Asks about an event of other code's, which is not part of a capture.
    fn query_foreign(&self, event: EventRef<'_>) -> Result<bool> {
        self.query(&Event(event.0, EventOwner::Ours))
    }

    fn elapsed(&self, start: &Event, end: &Event) -> Result<Duration>;
}

/// Reads the answer to an event query. Only "not ready" means pending.
pub(in crate::driver) fn query_outcome(code: u32) -> Result<bool> {
    match code {
        0 => Ok(true),
        NOT_READY => Ok(false),
        _ => Err(Error::driver("cuEventQuery", code)),
    }
}
