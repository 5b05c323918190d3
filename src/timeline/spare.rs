//! Streams that are made ahead of time, so that making a queue stalls no other work.
//!
//! The driver allocates memory for streams 32 at a time. To do so it waits for an idle device, and
//! stalls every launch meanwhile. But it reuses the memory of a stream that was destroyed. So a
//! *spare* is destroyed just before a queue's stream is made, and a queue that is dropped leaves
//! its stream as a spare.

use std::sync::Arc;

use crate::Result;
use crate::driver::Stream;
use crate::runtime::{Engine, Role};
use crate::sync::Mutex;

/// How many spares are kept. With the 40 streams that a `Gpu` needs anyway, they fill two of the
/// driver's batches.
const SPARES: usize = 24;

pub(crate) struct SpareStreams {
    engine: Arc<Engine>,
    streams: Mutex<Vec<Stream>>,
}

impl SpareStreams {
    pub(super) fn new(engine: &Arc<Engine>) -> Arc<Self> {
        Arc::new(Self {
            engine: Arc::clone(engine),
            streams: Mutex::new(Vec::new()),
        })
    }

    /// Makes streams until there are enough spares. *Stalls.*
    pub(crate) fn refill(&self) -> Result<()> {
        while self.streams.lock().len() < SPARES {
            let stream = self.engine.driver().create_stream(false)?;
            self.streams.lock().push(stream);
        }
        Ok(())
    }

    /// Destroys a spare, so that the next stream can be made without a stall. Returns whether there
    /// was one. It runs on one of our threads.
    pub(crate) fn make_room(&self) -> Result<bool> {
        let spare = self.streams.lock().pop();
        spare.map_or(Ok(false), |stream| {
            self.engine.driver().destroy_stream(stream).map(|()| true)
        })
    }

    /// Keeps a dropped queue's stream as a spare. The stream is destroyed instead if there are
    /// enough, or if other code still has a view of it. It runs on one of our threads.
    pub(super) fn take_back(&self, stream: Stream) -> Result<()> {
        let mut streams = self.streams.lock();
        if streams.len() < SPARES && !stream.is_lent() {
            streams.push(stream);
            return Ok(());
        }
        drop(streams);
        self.engine.driver().destroy_stream(stream)
    }
}

impl Drop for SpareStreams {
    fn drop(&mut self) {
        let streams = std::mem::take(self.streams.get_mut());
        destroy_streams_soon(&self.engine, streams.into_iter());
    }
}

/// Has the memory thread destroy `streams`.
pub(crate) fn destroy_streams_soon(
    engine: &Arc<Engine>,
    streams: impl Iterator<Item = Stream> + Send + 'static,
) {
    engine.defer(Role::Memory, |engine| {
        let destroy = |stream| engine.driver().destroy_stream(stream);
        streams.map(destroy).fold(Ok(()), Result::and)
    });
}
