//! Snapshots of foreign events, which leave their owners free to destroy or record them again.
//!
//! A helper stream waits for the event, and our own event is recorded after that. A helper whose
//! last wait is pending would delay the next, yet a thousand streams would take 600 MiB, and making
//! one can stall every launch until the device is idle. So a busy helper is destroyed and made
//! again: its event stays good, and the driver reuses the stream's place at once.

use std::sync::Arc;

use crate::driver::{Driver, Event, SharedStream};
use crate::poller::{Engine, Point, Thread, Work};
use crate::sync::Mutex;
use crate::{Error, Result};

/// Up to this many pending waits cost no new stream.
const HELPERS: usize = 4;

pub(super) struct Snapshots {
    engine: Arc<Engine>,
    helpers: Mutex<[Helper; HELPERS]>,
}

#[derive(Default)]
struct Helper {
    /// Gone if making it again failed.
    stream: Option<SharedStream>,
    /// The end of its last wait, unless that is unknown.
    idle_after: Option<Point>,
}

impl Snapshots {
    /// Blocks.
    pub(super) fn open(engine: &Arc<Engine>) -> Result<Self> {
        let snapshots = Self {
            engine: Arc::clone(engine),
            helpers: Mutex::new(Default::default()),
        };
        for helper in &mut *snapshots.helpers.lock() {
            helper.stream = Some(engine.driver().create_stream(false)?);
        }
        Ok(snapshots)
    }

    /// Ends `work` where `event` is now.
    ///
    /// # Safety
    ///
    /// The event is live, and nothing else is enqueued for the work.
    pub(super) unsafe fn end_with(&self, work: &Work, event: Event) -> Result<()> {
        let mut helpers = self.helpers.lock();
        let helper = work.call(|driver, _| idle_helper(&mut *helpers, driver))?;
        let stream = helper.stream.as_ref().expect("it is idle").raw;
        helper.idle_after = None;
        // SAFETY: the caller's promise, and the lock keeps the helper for us. Asking a captured
        // event would destroy the capture; waiting for it only draws the helper in.
        unsafe {
            work.call(|driver, _| {
                driver.wait(stream, event)?;
                driver.refuse_capturing(stream)
            })?;
            work.end_on(stream)?;
        }
        helper.idle_after = Some(work.point());
        Ok(())
    }
}

/// The context is bound.
fn idle_helper<'a>(helpers: &'a mut [Helper], driver: &dyn Driver) -> Result<&'a mut Helper> {
    let is_idle = |helper: &Helper| {
        helper
            .idle_after
            .as_ref()
            .is_some_and(|end| end.outcome().is_some())
    };
    if let Some(index) = helpers.iter().position(is_idle) {
        return Ok(&mut helpers[index]);
    }
    // Those of unknown state come first, so that each is put to use.
    helpers.sort_by_key(|helper| helper.idle_after.is_some());
    for helper in helpers {
        // SAFETY: the stream is ours. One that is part of a capture must outlive the capture.
        unsafe {
            match &helper.stream {
                Some(stream) if driver.is_capturing(stream.raw)? => continue,
                _ => helper.idle_after = None,
            }
            helper
                .stream
                .take()
                .map(|busy| driver.destroy_stream(busy))
                .transpose()?;
        }
        helper.stream = Some(driver.create_stream(false)?);
        return Ok(helper);
    }
    Err(Error::invalid(
        "several events that are being captured into a graph were awaited; end the capture first",
    ))
}

impl Drop for Snapshots {
    fn drop(&mut self) {
        let streams = self
            .helpers
            .lock()
            .each_mut()
            .map(|helper| helper.stream.take());
        self.engine.defer(Thread::Memory, |engine| {
            // SAFETY: the streams are ours, and nobody uses them any more.
            let destroy = |stream| unsafe { engine.driver().destroy_stream(stream) };
            streams
                .into_iter()
                .flatten()
                .map(destroy)
                .fold(Ok(()), Result::and)
        });
    }
}
