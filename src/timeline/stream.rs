//! A timeline's stream: keeping it alive, and ordering it with other streams.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::green::SharedGreen;
use super::spare::SpareStreams;
use crate::Result;
use crate::driver::{EventRef, Stream, StreamRef};
use crate::runtime::{Engine, Role};

/// A stream that is destroyed or let go of, on one of our threads, when its last holder drops it.
pub(crate) struct SharedStream {
    engine: Arc<Engine>,
    /// Taken only by `drop`.
    stream: Option<Stream>,
    pub(super) origin: Origin,
}

/// Where a stream came from, and so where it goes.
#[derive(Clone)]
pub(super) enum Origin {
    Foreign,
    Context(Arc<SpareStreams>),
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

/// Another stream on which other code runs part of the open submission. That code records an event
/// after each of its calls, and only once we have returned, so the timeline waits for it later.
pub(crate) trait SideStream: Any + Send + Sync {
    fn is(&self, stream: StreamRef<'_>) -> bool;
    fn end(&self) -> EventRef<'_>;
    /// The closure is over. Fails if recording the event does, or did.
    fn finish(&self) -> Result<()>;
}
