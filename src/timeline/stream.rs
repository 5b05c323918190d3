//! Owning a timeline's stream, and the foreign streams that take part in a submission.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::green::SharedGreen;
use super::spare::SpareStreams;
use crate::Result;
use crate::driver::{EventRef, Stream, StreamRef};
use crate::runtime::{Engine, Role};

/// A stream with shared ownership. When the last holder drops it, one of our threads disposes of
/// the stream as its [`Origin`] requires.
pub(crate) struct SharedStream {
    engine: Arc<Engine>,
    /// Taken only by `drop`.
    stream: Option<Stream>,
    pub(super) origin: Origin,
}

/// Where a stream came from, which decides how it is disposed of.
#[derive(Clone)]
pub(super) enum Origin {
    /// Other code made the stream, so only our handle to it is released.
    Foreign,
    /// We made the stream in the `Gpu`'s context. It may become a spare.
    Context(Arc<SpareStreams>),
    /// We made the stream in a partition's green context, which must outlive it.
    Green(Arc<SharedGreen>),
}

impl SharedStream {
    pub(super) fn new(engine: &Arc<Engine>, stream: Stream, origin: Origin) -> Arc<Self> {
        Arc::new(Self {
            engine: Arc::clone(engine),
            stream: Some(stream),
            origin,
        })
    }

    pub(crate) fn get(&self) -> &Stream {
        self.stream.as_ref().expect("it is not dropped")
    }
}

impl Drop for SharedStream {
    fn drop(&mut self) {
        let Some(stream) = self.stream.take() else {
            return;
        };
        match std::mem::replace(&mut self.origin, Origin::Foreign) {
            Origin::Foreign => self.engine.defer(Role::Cleanup, |engine| {
                let leaked = usize::from(!stream.release());
                engine.counters.leaked_values.fetch_add(leaked, Relaxed);
                Ok(())
            }),
            Origin::Context(spares) => self
                .engine
                .defer(Role::Memory, move |_| spares.take_back(stream)),
            Origin::Green(green) => self.engine.defer(Role::Memory, |engine| {
                let _outlives_the_stream = green;
                engine.driver().destroy_stream(stream)
            }),
        }
    }
}

/// A foreign stream on which other code runs a part of the open submission.
///
/// That code records an event after each of its calls, at a time when it has already returned from
/// ours. So the timeline cannot wait for the event at once. It does so before its next command, and
/// when the closure ends.
pub(crate) trait SideStream: Any + Send + Sync {
    /// Whether this side stream is `stream`.
    fn is(&self, stream: StreamRef<'_>) -> bool;
    /// The event that the other code records after each call.
    fn end(&self) -> EventRef<'_>;
    /// Called when the closure is over. Fails if the event cannot be recorded, or an earlier record
    /// failed.
    fn finish(&self) -> Result<()>;
}
