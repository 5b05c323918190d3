//! Runs a test on the simulator, or on the GPU if `CUDA_AWAIT_TEST_GPU=1`.

pub mod device;
#[cfg(target_os = "linux")]
pub mod direct;
pub mod kernels;
mod probes;
mod process;
pub mod running;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use cuda_await::sim::{self, Simulator};
use cuda_await::{Deliver, Error, Fence, Gpu, GpuBuilder, GpuFuture, Priority, Queue};
use cudarc::driver::{CudaEvent, CudaStream, sys};
use tokio::sync::MutexGuard;

use device::DEVICE;
use kernels::{Kernels, PTX};
pub use probes::*;
pub use process::*;

pub const UNKNOWN_ERROR: u32 = 999;

/// Loading and freeing wait for the whole device, so tests take turns on it.
pub static TURN: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

pub fn on_gpu() -> bool {
    std::env::var_os("CUDA_AWAIT_TEST_GPU").is_some_and(|value| value == "1")
}

pub struct Rig {
    pub gpu: Gpu,
    pub queue: Queue,
    pub kernels: Kernels,
    /// What the handler has been given.
    errors: Arc<Mutex<Vec<Error>>>,
    pub simulator: Option<Simulator>,
    /// A stream of other code's, on a GPU.
    aside: Option<Arc<CudaStream>>,
    turn: Option<MutexGuard<'static, ()>>,
}

/// Work cannot finish until this is dropped.
pub type Hold = Box<dyn Send + Sync>;

/// A hold with one submission behind it, from [`Rig::hold_watched`].
pub struct Watched {
    _hold: Hold,
    behind: Fence,
}

impl Rig {
    pub async fn new() -> Self {
        Self::with(Gpu::builder()).await
    }

    pub async fn with(builder: GpuBuilder) -> Self {
        Self::open(builder, on_gpu()).await
    }

    /// For what only the simulator can stage.
    pub async fn simulated(builder: GpuBuilder) -> Self {
        Self::open(builder, false).await
    }

    /// For what only a GPU can do. Such tests are `#[ignore]`d.
    pub async fn real() -> Self {
        Self::open(Gpu::builder(), true).await
    }

    async fn open(builder: GpuBuilder, real: bool) -> Self {
        let errors = Arc::<Mutex<Vec<Error>>>::default();
        let log = Arc::clone(&errors);
        let builder = builder.on_error(move |error| log.lock().unwrap().push(error));
        let (gpu, simulator, turn) = if real {
            let turn = TURN.lock().await;
            (
                builder.adopt(DEVICE.context.clone()).await,
                None,
                Some(turn),
            )
        } else {
            let simulator = kernels::simulator();
            (builder.simulated(&simulator).await, Some(simulator), None)
        };
        let gpu = gpu.unwrap();
        if real {
            // Grows the driver's pool, so that a test can make streams while work is held.
            drop([(); 32].map(|()| DEVICE.context.new_stream().unwrap()));
        }
        Self {
            kernels: Kernels::of(gpu.load(PTX).await.unwrap()).unwrap(),
            queue: gpu.queue().await.unwrap(),
            aside: real.then(|| DEVICE.context.new_stream().unwrap()),
            gpu,
            errors,
            simulator,
            turn,
        }
    }

    pub fn sim(&self) -> &Simulator {
        self.simulator.as_ref().unwrap()
    }

    /// Fails the next `times` calls of this name with `code`.
    pub fn keep_failing(&self, call: &str, times: u64, code: u32) {
        (0..times).for_each(|skip| self.sim().fail_call(call, skip, code));
    }

    /// Gives a kernel its host twin, if this is the simulator.
    pub fn twin(
        &self,
        name: &str,
        twin: impl Fn(&sim::Launch<'_>) -> cuda_await::Result<()> + Send + Sync + 'static,
    ) {
        if let Some(simulator) = &self.simulator {
            simulator.kernel(name, twin);
        }
    }

    /// Fails unless work still runs, and no error went to the handler.
    pub async fn assert_usable(&self) -> cuda_await::Result<()> {
        assert_eq!(self.queue.run(|s| self.kernels.echo(s, 3)).await?, 3);
        eventually(0, || self.gpu.stats().in_flight).await;
        assert!(self.errors().is_empty());
        Ok(())
    }

    pub async fn another_queue(&self) -> Queue {
        self.gpu.queue().await.unwrap()
    }

    pub async fn high_queue(&self) -> Queue {
        let builder = self.gpu.queue_builder().priority(Priority::High);
        builder.create().await.unwrap()
    }

    pub async fn queue_with_room(&self, room: usize) -> Queue {
        self.gpu.queue_builder().room(room).create().await.unwrap()
    }

    /// Another context on the same device.
    pub async fn another_gpu(&self) -> Gpu {
        let opened = match &self.simulator {
            Some(simulator) => Gpu::simulated(simulator).await,
            None => {
                let mut context = std::ptr::null_mut();
                let device = DEVICE.context.cu_device();
                // SAFETY: the context is never destroyed, which would stall the tests that follow.
                let adopted = unsafe {
                    sys::cuCtxCreate_v4(&mut context, std::ptr::null_mut(), 0, device)
                        .result()
                        .unwrap();
                    sys::cuCtxPopCurrent_v2(&mut context).result().unwrap();
                    Gpu::builder().adopt_raw(context)
                };
                adopted.await
            }
        };
        opened.unwrap()
    }

    /// Holds an idle queue.
    pub async fn hold(&self, queue: &Queue) -> Hold {
        match &self.simulator {
            Some(simulator) => Box::new(simulator.hold(queue)),
            None => Box::new(DEVICE.hold(&*stream_of(queue).await)),
        }
    }

    /// Holds an idle queue, for a test that no call waits for the device. It takes one command of
    /// the queue's room. End it with [`release`](Self::release).
    pub async fn hold_watched(&self, queue: &Queue) -> Watched {
        Watched {
            _hold: self.hold(queue).await,
            behind: queue.try_submit(|_| Ok(())).unwrap().fence(),
        }
    }

    /// Fails if the hold has already ended. A GPU's gives up in the end, which is the only way
    /// that a call that waited for it can have returned.
    pub async fn release(&self, watched: Watched) {
        self.settle().await;
        let ended = watched.behind.is_done().unwrap();
        assert!(!ended, "something waited for the held work");
    }

    /// How often the simulator has had a driver call. A GPU does not tell.
    pub fn calls(&self, name: &str) -> Option<u64> {
        let calls = self.simulator.as_ref()?.calls();
        Some(calls.get(name).copied().unwrap_or(0))
    }

    /// A stream of other code's.
    pub fn stream(&self) -> Stream {
        match &self.simulator {
            Some(simulator) => Stream::Simulated(simulator.stream(&self.gpu).unwrap()),
            None => Stream::Real(DEVICE.context.new_stream().unwrap()),
        }
    }

    /// Kills the context from outside the crate.
    pub fn fault(&self) {
        match &self.simulator {
            Some(simulator) => simulator.fault(),
            None => DEVICE.crash(self.aside.as_ref().unwrap()),
        }
    }

    /// Lets all happen that can, before a test asserts that something has not.
    pub async fn settle(&self) {
        match &self.simulator {
            Some(simulator) => simulator.settled().await,
            // A GPU cannot say that it has nothing left to do.
            None => tokio::time::sleep(Duration::from_millis(20)).await,
        }
    }

    /// Fails if the simulator's `Gpu` has any timer, which a step of its clock would make due.
    pub async fn assert_idle(&self) {
        let activity = async || {
            self.sim().advance(Duration::from_secs(3600)).await;
            (self.sim().calls(), self.gpu.stats().wakeups)
        };
        // Timers that are on their way out fire a last time first.
        for _ in 0..3 {
            activity().await;
        }
        assert_eq!(activity().await, activity().await);
    }

    pub fn drop_without_shutdown(mut self) {
        self.turn = None;
    }

    pub fn errors(&self) -> Vec<Error> {
        self.errors.lock().unwrap().clone()
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if self.turn.is_some() {
            let shutdown =
                || futures::executor::block_on(self.gpu.shutdown(Duration::from_secs(5)));
            std::thread::scope(|scope| _ = scope.spawn(shutdown));
        }
    }
}

pub async fn stream_of(queue: &Queue) -> Arc<CudaStream> {
    let mut stream = None;
    let fetch = queue.run(|s| s.stream().map(|its| stream = Some(its.clone())));
    fetch.await.unwrap();
    stream.unwrap()
}

pub enum Stream {
    Simulated(sim::Stream),
    Real(Arc<CudaStream>),
}

pub enum Event {
    Simulated(sim::Event),
    Real(CudaEvent),
}

/// Evaluates an expression for whichever kind of stream or event this is.
macro_rules! either {
    ($type:ident, $value:expr, $inner:ident => $body:expr) => {
        match $value {
            $type::Simulated($inner) => $body,
            $type::Real($inner) => $body,
        }
    };
}

impl Stream {
    pub fn hold(&self) -> Hold {
        match self {
            Self::Simulated(stream) => {
                let hold = stream.hold();
                stream.launch(|| ()).unwrap();
                Box::new(hold)
            }
            Self::Real(stream) => Box::new(DEVICE.hold(stream)),
        }
    }

    pub fn record(&self) -> Event {
        match self {
            Self::Simulated(stream) => Event::Simulated(stream.record_event().unwrap()),
            Self::Real(stream) => Event::Real(stream.record_event(None).unwrap()),
        }
    }

    pub fn when<D: Deliver>(&self, gpu: &Gpu, payload: D) -> GpuFuture<D> {
        either!(Self, self, stream => gpu.when(stream, payload))
    }

    pub fn join(&self, s: &cuda_await::Submission) -> cuda_await::Result<()> {
        either!(Self, self, stream => s.join(stream))
    }

    pub fn wait_for(&self, fence: &Fence) -> cuda_await::Result<()> {
        either!(Self, self, stream => fence.order_before(stream))
    }

    pub fn adopt(&self, gpu: &Gpu) -> cuda_await::Result<Queue> {
        either!(Self, self, stream => gpu.adopt_stream(stream.clone()))
    }

    pub fn begin_capture(&self, mode: sys::CUstreamCaptureMode) {
        either!(Self, self, stream => stream.begin_capture(mode).unwrap());
        drop(self.hold());
    }

    pub fn end_capture_and_replay(&self) {
        use sys::CUgraphInstantiate_flags as Flags;
        match self {
            Self::Simulated(stream) => stream.end_capture_and_replay().unwrap(),
            Self::Real(stream) => {
                let graph =
                    stream.end_capture(Flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH);
                let graph = graph.unwrap().unwrap();
                graph.launch().and_then(|()| stream.synchronize()).unwrap();
            }
        }
    }
}

impl Event {
    pub fn when<D: Deliver>(&self, gpu: &Gpu, payload: D) -> GpuFuture<D> {
        either!(Self, self, event => gpu.when(event, payload))
    }

    /// Like `when`, with the event given by value.
    pub fn into_wait(self, gpu: &Gpu) -> GpuFuture<()> {
        either!(Self, self, event => gpu.when(event, ()))
    }

    pub fn record_again(&self, stream: &Stream) {
        match (self, stream) {
            (Self::Simulated(event), Stream::Simulated(stream)) => event.record(stream).unwrap(),
            (Self::Real(event), Stream::Real(stream)) => event.record(stream).unwrap(),
            _ => unreachable!(),
        }
    }
}
