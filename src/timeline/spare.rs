//! Streams that were made ahead, so that making a queue holds nobody.
//!
//! The driver makes room for streams 32 at a time. For that it waits for the device, and stalls every
//! launch meanwhile. It reuses the room of a stream that was destroyed. So a *spare* is destroyed just
//! before a queue's stream is made, and a queue that is dropped leaves its stream as a spare.

use std::sync::Arc;

use crate::Result;
use crate::driver::Stream;
use crate::runtime::{Engine, Role};
use crate::sync::Mutex;

/// With the 40 streams that a `Gpu` needs anyway, this fills the room that the driver has made.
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

    /// *Stalls.*
    pub(crate) fn refill(&self) -> Result<()> {
        while self.streams.lock().len() < SPARES {
            let stream = self.engine.driver().create_stream(false)?;
            self.streams.lock().push(stream);
        }
        Ok(())
    }

    /// Makes room for one stream, and returns whether it could. It runs on one of our threads.
    pub(crate) fn make_room(&self) -> Result<bool> {
        let spare = self.streams.lock().pop();
        spare.map_or(Ok(false), |stream| {
            self.engine.driver().destroy_stream(stream).map(|()| true)
        })
    }

    /// Keeps a queue's stream, or else destroys it. It runs on one of our threads.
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

pub(crate) fn destroy_streams_soon(
    engine: &Arc<Engine>,
    streams: impl Iterator<Item = Stream> + Send + 'static,
) {
    engine.defer(Role::Memory, |engine| {
        let destroy = |stream| engine.driver().destroy_stream(stream);
        streams.map(destroy).fold(Ok(()), Result::and)
    });
}
