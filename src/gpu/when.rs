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

/// Waits past the limit that are still tracked, so that their payloads are freed in the end.
const GRACE: usize = 64;

pub(super) struct Lookouts {
    engine: Arc<Engine>,
    /// The most waits that may be pending.
    limit: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    idle: Vec<Arc<Lookout>>,
    /// Their streams were drawn into a capture, and are of no use until it ends.
    captured: VecDeque<Arc<Lookout>>,
}

/// A lane for one wait at a time. The wait's record holds it, and so returns it.
struct Lookout {
    lane: Arc<Lane>,
    home: Weak<Lookouts>,
}

impl Resource for Lookout {
    fn release(self: Arc<Self>) {
        if let Some(home) = self.home.upgrade() {
            home.state.lock().idle.push(self);
        }
    }
}

/// Work on a lookout's lane.
struct Watch {
    work: Work,
    lookout: Arc<Lookout>,
    refusal: Option<Error>,
}

impl Lookouts {
    /// Blocks. All lanes are made now, as making a stream may wait for the device to be idle.
    pub(super) fn open(engine: &Arc<Engine>, limit: usize) -> Result<Arc<Self>> {
        let lookouts = Arc::new(Self {
            engine: Arc::clone(engine),
            limit,
            state: Mutex::new(State::default()),
        });
        for _ in 0..limit + GRACE {
            let lookout = Arc::new(Lookout {
                lane: Lane::create(engine, "foreign".into(), false, 1)?,
                home: Arc::downgrade(&lookouts),
            });
            lookout.release();
        }
        Ok(lookouts)
    }

    fn watch(&self) -> Result<Watch> {
        self.engine.failure().cloned().map_or(Ok(()), Err)?;
        self.recover_one();
        let mut state = self.state.lock();
        let (over_limit, lookout) = (state.idle.len() <= GRACE, state.idle.pop());
        drop(state);
        let too_many = || {
            let message = format!(
                "{} waits for foreign work are pending, which is the limit; \
                 see `Builder::wait_limit`",
                self.limit
            );
            Error::new(ErrorKind::Full, message)
        };
        let refusal = self.engine.admitting().err();
        let refusal = refusal.or_else(|| over_limit.then(too_many));
        let Some(lookout) = lookout else {
            return Err(refusal.unwrap_or_else(too_many));
        };
        match Work::open_unshared(Arc::clone(&lookout.lane)) {
            Ok(work) => Ok(Watch {
                work,
                lookout,
                refusal,
            }),
            Err(error) => {
                lookout.release();
                Err(error)
            }
        }
    }

    /// Puts the lookout that was drawn into a capture longest ago back to use, if that has ended.
    fn recover_one(&self) {
        let Some(lookout) = self.state.lock().captured.pop_front() else {
            return;
        };
        let driver = self.engine.driver();
        // SAFETY: the lane keeps its stream alive.
        let free = |_bound| unsafe { driver.refuse_capturing(lookout.lane.stream()) };
        match Bound::new(driver).and_then(free) {
            Ok(()) => lookout.release(),
            Err(_) => self.state.lock().captured.push_back(lookout),
        }
    }

    /// Opens a watch that ends when all that `signal` now stands for is done.
    fn follow(&self, signal: &impl Signal) -> Result<Watch> {
        let handle = signal.describe().handle_for(self.engine.driver())?;
        let watch = self.watch()?;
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
        self.state.lock().captured.push_back(watch.lookout);
        Err(error)
    }

    /// Puts an empty piece of work in flight, past every queue.
    pub(super) fn probe(&self) -> Result<Point> {
        self.watch()?.commit("health check", true)
    }

    pub(super) fn clear(&self) {
        let idle = std::mem::take(&mut self.state.lock().idle);
        drop(idle);
    }
}

impl Watch {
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
    /// if a stream is of another context, or at the [limit](crate::Builder::wait_limit) of pending
    /// waits. The payload of a refused wait is never freed early: it is freed after the work if
    /// that can be tracked, as it can for 64 waits past the limit, and is otherwise leaked and
    /// [counted](crate::Stats).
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
        let admitted = watch.refusal.clone().map_or(Ok(()), Err);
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
        let watch = match self.0.lookouts.watch() {
            Ok(watch) => watch,
            Err(error) => return Err(Refused::new(error, slice)),
        };
        let adopted = DeviceBuffer::adopt(&self.0.pools.device, &watch.work, slice);
        // If the record fails the poller tries again, and until then the buffer is busy.
        let _ = watch.commit("adopt_slice", false);
        adopted
    }
}
