//! A lane's stream: who owns it, and ordering it with other streams.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use cudarc::driver::CudaStream;

use super::{Lane, State};
use crate::Result;
use crate::driver::{Bound, Event, SharedStream, Stream};
use crate::poller::record::Record;
use crate::poller::{Engine, Thread};

pub(crate) enum LaneStream {
    /// The lane destroys it.
    Own(SharedStream),
    /// With the user's value that keeps it alive, unless cudarc's view of it does.
    Adopted(SharedStream, Option<Box<dyn Send + Sync>>),
    /// That of another lane.
    Shared(Arc<Lane>),
}

impl LaneStream {
    /// Lets go of a stream that is not ours. Returns one that is.
    pub(super) fn release(self, engine: &Arc<Engine>) -> Option<SharedStream> {
        let (view, owner) = match self {
            Self::Own(stream) => return Some(stream),
            Self::Adopted(stream, owner) => (stream.cudarc, owner),
            Self::Shared(_) => return None,
        };
        engine.defer(Thread::Cleanup, move |engine| {
            // A clone of the view would dangle, and nothing tells us when it goes.
            let cloned = view.is_some_and(|view| Arc::into_inner(view).is_none());
            if cloned && owner.is_some() {
                engine.counters.leaked_values.fetch_add(1, Relaxed);
                std::mem::forget(owner);
            }
            Ok(())
        });
        None
    }
}

impl Lane {
    fn shared_stream(&self) -> &SharedStream {
        match &self.stream {
            Some(LaneStream::Own(stream) | LaneStream::Adopted(stream, _)) => stream,
            Some(LaneStream::Shared(lane)) => lane.shared_stream(),
            None => unreachable!("a lane has its stream until it is dropped"),
        }
    }

    pub(crate) fn stream(&self) -> Stream {
        self.shared_stream().raw
    }

    /// Returns the stream for other code to use. The simulator has none.
    pub(crate) fn expose(&self) -> Option<&Arc<CudaStream>> {
        self.exposed.store(true, Relaxed);
        self.shared_stream().cudarc.as_ref()
    }

    /// Fails if other code is capturing the stream. The context is bound.
    pub(in crate::poller) fn refuse_captured(&self) -> Result<()> {
        if !self.exposed.load(Relaxed) {
            return Ok(());
        }
        // SAFETY: the lane keeps its stream alive.
        unsafe { self.engine.driver().refuse_capturing(self.stream()) }
    }

    pub(in crate::poller) fn edit_detours(&self, edit: impl FnOnce(&mut Vec<Event>)) {
        edit(&mut self.state.lock().detours);
    }

    /// Makes the stream wait for the open submission's detours. The context is bound.
    pub(in crate::poller) fn rejoin(&self) -> Result<()> {
        self.wait_for_detours(&self.state.lock())
    }

    fn wait_for_detours(&self, state: &State) -> Result<()> {
        // SAFETY: an event is live while it is listed, and we hold the list's lock.
        let wait = |end: &Event| unsafe { self.engine.driver().wait(self.stream(), *end) };
        state.detours.iter().try_for_each(wait)
    }

    /// Makes `waiter` wait on the device for the submission at `position`.
    ///
    /// # Safety
    ///
    /// `waiter` is live, and its context is bound.
    pub(in crate::poller) unsafe fn order_before(
        &self,
        position: u64,
        waiter: Stream,
        its_engine: &Engine,
    ) -> Result<()> {
        let mut state = self.state.lock();
        if position < state.first() {
            // Its record is gone: it finished, or was given up.
            return self.engine.failure().cloned().map_or(Ok(()), Err);
        }
        if let Some(Record { work, .. }) = state.record(position)
            && work.recorded
        {
            let event = Arc::clone(&work.event);
            drop(state);
            // SAFETY: the caller's promise. Our share keeps the event from being recorded again.
            return unsafe { its_engine.driver().wait(waiter, *event) };
        }
        // Its closure is still running, and an event that was never recorded reads as complete.
        // So mark the stream as it is now. The lock keeps a later capture from starting meanwhile.
        let _bound = Bound::new(self.engine.driver())?;
        self.refuse_captured()?;
        self.wait_for_detours(&state)?;
        // SAFETY: the caller's promise, and the lane keeps its own stream alive.
        unsafe { self.engine.driver().order(self.stream(), waiter) }
    }
}
