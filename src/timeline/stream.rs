//! A timeline's stream: keeping it alive, and ordering it with other streams.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::green::SharedGreen;
use super::spare::SpareStreams;
use super::state::{State, Timeline};
use crate::driver::{Bound, EventRef, Stream, StreamRef};
use crate::runtime::{Engine, Role};
use crate::{Error, Result};

/// A stream that is destroyed or let go of, on one of our threads, when its last holder drops it.
pub(crate) struct SharedStream {
    engine: Arc<Engine>,
    /// Taken only by `drop`.
    stream: Option<Stream>,
    origin: Origin,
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

impl Timeline {
    pub(crate) fn stream(&self) -> StreamRef<'_> {
        self.stream.get().borrow()
    }

    pub(crate) fn shared_stream(&self) -> &Arc<SharedStream> {
        &self.stream
    }

    pub(crate) fn green(&self) -> Option<&Arc<SharedGreen>> {
        match &self.stream.origin {
            Origin::Green(green) => Some(green),
            _ => None,
        }
    }

    /// How many its kernels may run on.
    pub(crate) fn multiprocessors(&self) -> u32 {
        match self.green() {
            Some(green) => green.get().multiprocessors,
            None => self.engine.driver().capabilities().multiprocessors,
        }
    }

    /// Notes that other code has the stream.
    pub(crate) fn expose(&self) {
        self.exposed.store(true, Relaxed);
    }

    pub(crate) fn is_exposed(&self) -> bool {
        self.exposed.load(Relaxed)
    }

    /// Whether the device has finished all that is on the stream. After an error it never will do more.
    pub(super) fn is_stream_idle(&self) -> bool {
        let driver = self.engine.driver();
        // The lock keeps a capture of ours from starting, which a query would break.
        let _state = self.state.lock();
        let is_idle = || {
            Ok::<_, Error>(
                driver.is_capturing(self.stream())? || driver.query_stream(self.stream())?,
            )
        };
        driver.in_background(is_idle).unwrap_or(true)
    }

    /// The context is bound. The lock keeps the poller from recording into the capture.
    pub(crate) fn begin_capture(&self) -> Result<()> {
        let _state = self.state.lock();
        self.engine.driver().begin_capture(self.stream())
    }

    pub(crate) fn side_streams<T>(
        &self,
        edit: impl FnOnce(&mut Vec<Arc<dyn SideStream>>) -> T,
    ) -> T {
        edit(&mut self.state.lock().side_streams)
    }

    /// Makes the stream wait for the open submission's side streams. The context is bound.
    pub(crate) fn join_side_streams(&self) -> Result<()> {
        self.wait_for_side_streams(&self.state.lock())
    }

    fn wait_for_side_streams(&self, state: &State) -> Result<()> {
        let driver = self.engine.driver();
        let mut sides = state.side_streams.iter();
        sides.try_for_each(|side| driver.wait(self.stream(), side.end()))
    }

    /// See `Point::order_before`.
    pub(super) fn order_before(
        &self,
        position: u64,
        waiter: StreamRef<'_>,
        its_engine: &Arc<Engine>,
    ) -> Result<bool> {
        let driver = self.engine.driver();
        if self.recorder.is_some() && self.progress.open.position() == position {
            let _bound = Bound::new(&**driver).map_err(|error| self.engine.observe(error))?;
            self.flush_for_others();
        }
        let mut state = self.state.lock();
        if position < state.first() {
            // It is being settled, or was given up.
            return self.engine.health.failure().cloned().map_or(Ok(true), Err);
        }
        if let Some(submission) = state.at(position).filter(|it| it.recorded) {
            // Our share keeps the event from being recorded again.
            let event = Arc::clone(&submission.event);
            drop(state);
            let waited = its_engine.driver().wait(waiter, event.borrow());
            return waited
                .map(|()| true)
                .map_err(|error| its_engine.observe(error));
        }
        // An event that was never recorded reads as complete, so mark the stream as it is now. The
        // lock keeps a later capture of ours from starting meanwhile.
        let ordered = Bound::new(&**driver).and_then(|_bound| {
            driver.refuse_capturing(self.stream())?;
            self.wait_for_side_streams(&state)?;
            driver.order(self.stream(), waiter)
        });
        ordered
            .map(|()| false)
            .map_err(|error| self.engine.observe(error))
    }
}
