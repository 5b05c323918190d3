//! Awaiting work that other code launched.
//!
//! Each wait has a lane to itself, so a slow one never delays a fast one. The lane's own event is
//! a snapshot, which leaves the caller free to destroy or record its event again.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use bytemuck::Pod;
use cudarc::driver::CudaSlice;

use super::Gpu;
use crate::driver::{Bound, Handle};
use crate::future::Visit;
use crate::poller::{Engine, Lane, Origin, Point, Resource, Work};
use crate::sync::Mutex;
use crate::{Deliver, DeviceBuffer, Error, ErrorKind, GpuFuture, Refused, Result, Signal};

/// The most waits that may be pending.
const LIMIT: usize = 1024;
/// Waits past the limit that are still tracked, so that their payloads are freed in the end.
const GRACE: usize = 256;

pub(super) struct Lookouts {
    engine: Arc<Engine>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    idle: Vec<Arc<Lookout>>,
    /// Their streams were drawn into a capture, and are of no use until it ends.
    captured: VecDeque<Arc<Lookout>>,
    /// Those that are not in either list.
    busy: usize,
}

/// A lane for one wait at a time. The wait's record holds it, and so returns it.
struct Lookout {
    lane: Arc<Lane>,
    home: Weak<Lookouts>,
}

impl Resource for Lookout {
    fn release(self: Arc<Self>) {
        if let Some(home) = self.home.upgrade() {
            let mut state = home.state.lock();
            state.busy -= 1;
            state.idle.push(self);
        }
    }
}

/// Work on a lookout's lane.
struct Watch {
    work: Work,
    lookout: Arc<Lookout>,
    over_limit: bool,
}

fn too_many() -> Error {
    let message = format!("{LIMIT} waits for foreign work are pending, which is the limit");
    Error::new(ErrorKind::Full, message)
}

impl Lookouts {
    pub(super) fn new(engine: &Arc<Engine>) -> Arc<Self> {
        Arc::new(Self {
            engine: Arc::clone(engine),
            state: Mutex::new(State::default()),
        })
    }

    fn open(self: &Arc<Self>) -> Result<Watch> {
        self.engine.failure().cloned().map_or(Ok(()), Err)?;
        let mut state = self.state.lock();
        if state.busy == LIMIT + GRACE {
            return Err(too_many());
        }
        state.busy += 1;
        let (idle, over_limit) = (state.idle.pop(), state.busy > LIMIT);
        drop(state);
        let lookout = idle.map_or_else(|| self.another(), Ok);
        let lookout = lookout.inspect_err(|_| self.state.lock().busy -= 1)?;
        match Work::open_unshared(Arc::clone(&lookout.lane)) {
            Ok(work) => Ok(Watch {
                work,
                lookout,
                over_limit,
            }),
            Err(error) => {
                lookout.release();
                Err(error)
            }
        }
    }

    fn another(self: &Arc<Self>) -> Result<Arc<Lookout>> {
        let (driver, oldest) = (self.engine.driver(), self.state.lock().captured.pop_front());
        if let Some(lookout) = oldest {
            // SAFETY: the lane keeps its stream alive.
            let free = |_bound| unsafe { driver.refuse_capturing(lookout.lane.stream()) };
            match Bound::new(driver).and_then(free) {
                Ok(()) => return Ok(lookout),
                Err(_) => self.state.lock().captured.push_back(lookout),
            }
        }
        Ok(Arc::new(Lookout {
            lane: Lane::create(&self.engine, "foreign".into(), false, 1)?,
            home: Arc::downgrade(self),
        }))
    }

    /// Opens a watch that ends when all that `signal` now stands for is done.
    fn follow(self: &Arc<Self>, signal: &impl Signal) -> Result<Watch> {
        let handle = signal.describe().handle_for(self.engine.driver())?;
        let watch = self.open()?;
        let work = &watch.work;
        // SAFETY: the signal is borrowed, and nothing else is enqueued for this work.
        let in_capture = work.call(|driver, ours| unsafe {
            match handle {
                Handle::Stream(stream) if driver.is_capturing(stream)? => Ok(true),
                Handle::Stream(stream) => work.end_on(stream).map(|()| false),
                // Asking a captured event would destroy the capture. Waiting for it only joins.
                Handle::Event(event) => driver
                    .wait(ours, event)
                    .and_then(|()| driver.is_capturing(ours)),
            }
        });
        let error = match in_capture {
            Ok(false) => return Ok(watch),
            Ok(true) => Error::invalid(
                "the work is being captured into a graph, so it is not running; \
                 end the capture first",
            ),
            Err(error) => error,
        };
        watch.work.discard();
        let mut state = self.state.lock();
        state.busy -= 1;
        state.captured.push_back(watch.lookout);
        Err(error)
    }

    /// Puts an empty piece of work in flight, past every queue and limit.
    pub(super) fn probe(self: &Arc<Self>) -> Result<Point> {
        self.open()?.commit("health check", true)
    }

    pub(super) fn clear(&self) {
        let idle = std::mem::take(&mut self.state.lock().idle);
        drop(idle);
    }
}

impl Watch {
    fn refusal(&self) -> Result<()> {
        self.work.engine().admitting()?;
        if self.over_limit {
            return Err(too_many());
        }
        Ok(())
    }

    fn commit(self, label: &'static str, wanted: bool) -> Result<Point> {
        let origin = Origin::new(self.work.lane(), label);
        self.work.hold(self.lookout);
        self.work.commit(origin, wanted)
    }
}

impl Gpu {
    /// Returns a future for all the work that an event or a stream stands for right now.
    ///
    /// It takes the place of `synchronize`. The event may be destroyed or recorded again as soon as
    /// this returns. A per-thread stream means this thread's, so put no `.await` between the launch
    /// and this call. Any [payload](Deliver) may be given.
    ///
    /// # Errors
    ///
    /// The future carries any error. It is refused if the source is being captured into a graph,
    /// if a stream is of another context, or if 1,024 waits are pending. The payload of a refused
    /// wait is never freed early: it is freed after the work if that can be tracked, as it can for
    /// 256 waits past the limit, and is otherwise leaked and [counted](crate::Stats).
    ///
    /// # Cancel safety
    ///
    /// See [`GpuFuture`].
    ///
    /// # Examples
    ///
    /// ```no_run
    /// use cuda_await::{Gpu, Owned};
    ///
    /// # async fn example() -> cuda_await::Result<()> {
    /// let context = cuda_await::cudarc::driver::CudaContext::new(0)?;
    /// let stream = context.default_stream();
    /// let gpu = Gpu::adopt(context).await?;
    ///
    /// let zeros = stream.alloc_zeros::<f32>(1 << 20)?;
    /// let zeros = gpu.when(&stream, Owned::new(zeros)).await?;
    /// # Ok(()) }
    /// ```
    pub fn when<D: Deliver>(&self, signal: &impl Signal, mut payload: D) -> GpuFuture<D> {
        let engine = self.engine();
        let watch = match self.0.lookouts.follow(signal) {
            Ok(watch) => watch,
            Err(error) => {
                Visit::leak(payload, engine, &error);
                return GpuFuture::refused(error, engine);
            }
        };
        Visit::attach(&mut payload, &watch.work);
        let admitted = watch.refusal();
        let point = watch.commit("when", admitted.is_ok());
        match admitted.and(point) {
            Ok(point) => GpuFuture::new(point, payload),
            Err(error) => GpuFuture::refused(error, engine),
        }
    }

    /// Turns a cudarc slice into a buffer, with no copy and no wait on the host.
    ///
    /// Work that uses the buffer waits on the device for all that the slice was used for.
    /// [`DeviceBuffer::into_cudarc`] converts back.
    ///
    /// # Errors
    ///
    /// Gives the slice back if it is of another context, or its stream is being captured.
    pub fn adopt_slice<T: Pod>(
        &self,
        slice: CudaSlice<T>,
    ) -> Result<DeviceBuffer<T>, Refused<CudaSlice<T>>> {
        let watch = match self.0.lookouts.open() {
            Ok(watch) => watch,
            Err(error) => return Err(Refused::new(error, slice)),
        };
        let adopted = DeviceBuffer::adopt(&self.0.pools.device, &watch.work, slice);
        // If the record fails the poller tries again, and until then the buffer is busy.
        let _ = watch.commit("adopt_slice", false);
        adopted
    }
}
