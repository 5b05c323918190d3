//! `Submission`, the handle through which a closure enqueues work, and running a closure with one.

use std::cell::RefCell;
use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;
use smallvec::SmallVec;

use super::Queue;
use super::admission::Admitted;
use super::stop::Stopping;
use crate::encode::Encoder;
use crate::future::{Stopwatch, Visit};
use crate::memory::IfShort;
use crate::track::{Kept, Use, byte_size};
use crate::{
    Args, Deliver, DeviceBuffer, Fence, ForeignStream, GpuFuture, Kernel, LaunchConfig, Owned,
    Result, Slot, Source, Timing,
};

/// The handle through which a closure enqueues work on a [`Queue`].
///
/// [`Queue::run`] and its relatives pass one to your closure. Each method checks its command,
/// enqueues it and returns at once, and the device runs the commands later, in order. One event
/// marks the end of all of them.
///
/// The submission keeps every buffer and kernel that its commands use alive until the device is
/// done, even if the future is dropped. If another queue is using one of the buffers in a
/// conflicting way, the command waits for that work on the device.
///
/// The `Gpu`'s context is current on the closure's thread while it runs.
///
/// # Errors
///
/// Besides the errors that each method lists, any command can fail with:
///
/// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if the closure has enqueued too many
///   commands. The limit is 1,000 less the queue's [room](crate::QueueBuilder::room), so 872 by
///   default. For more, use [`Run::room`](crate::Run::room), [`Queue::offload`] or a
///   [`Graph`](crate::Graph).
/// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if a buffer belongs to another `Gpu`, except
///   in a [`copy`](Self::copy) between device buffers.
/// - [`Busy`](crate::ErrorKind::Busy) if waiting for a buffer could deadlock with a closure on
///   another thread, or if the buffer is given to a collective that has yet to be issued.
/// - The error of a failed collective, or of failed work on another `Gpu`, whose output it reads.
/// - [`Faulted`](crate::ErrorKind::Faulted) if the context is dead, or the driver's error if the
///   driver refuses the command.
///
/// Commands may reach the driver together after the closure has ended, as a
/// [chain](crate::GpuBuilder::chains). So an error that only the driver can find fails the whole
/// submission, but not always the call that caused it.
///
/// # Examples
///
/// ```
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
/// # let queue = gpu.queue().await?;
/// let result = queue.run(|s| {
///     let input = s.upload(&[1, 2, 3])?;
///     let mut output = s.alloc_zeroed(4)?;
///     s.copy(&input, &mut output.slice_mut(1..)?)?;
///     s.download_vec(&output)
/// });
/// assert_eq!(result.await?, [0, 1, 2, 3]);
/// # Ok(()) }
/// ```
pub struct Submission {
    pub(crate) encoder: Encoder,
    pub(crate) queue: Queue,
    /// The timings that the closure has started. They are stopped when it returns.
    stopwatches: RefCell<SmallVec<[Arc<Stopwatch>; 1]>>,
    pub(super) stopping: Stopping,
}

impl Admitted {
    /// Opens the submission. This is kept out of the generic `run`, so that it is not compiled
    /// again for each closure.
    fn open(self) -> Result<Submission> {
        let encoder = Encoder::live(self.queue.timeline(), self.turn, self.trace)?;
        Ok(Submission::new(self.queue, encoder))
    }

    /// Runs a closure and puts its work in flight.
    ///
    /// If the closure fails or panics, dropping the encoder still puts what was enqueued in flight,
    /// so that its memory is held until the device is done.
    pub(super) fn run<D: Deliver>(
        self,
        closure: impl FnOnce(&Submission) -> Result<D>,
    ) -> Result<GpuFuture<D>> {
        let submission = self.open()?;
        let mut payload = closure(&submission)?;
        let encoder = submission.encoder;
        Visit::attach(&mut payload, &encoder);
        for stopwatch in submission.stopwatches.into_inner() {
            stopwatch.stop(&encoder)?;
        }
        let future = GpuFuture::new(encoder.commit()?, payload);
        Ok(future.with_stops(submission.stopping.stops.into_inner()))
    }
}

impl Submission {
    pub(super) fn new(queue: Queue, encoder: Encoder) -> Self {
        Self {
            encoder,
            queue,
            stopwatches: RefCell::default(),
            stopping: Stopping::default(),
        }
    }

    /// Launches a kernel with the given shape and arguments.
    ///
    /// `config` gives the grid and the block: see [`LaunchConfig`]. `args` is a tuple with one
    /// [argument](crate::Arg) for each of the kernel's parameters. Write a single argument as
    /// `(x,)`, and none as `()`.
    ///
    /// | The kernel takes | Pass |
    /// |---|---|
    /// | `const T*` | `&buffer` |
    /// | `T*` | `&mut buffer` |
    /// | a number | a number of the same type, such as `2.0_f32` for a `float` |
    /// | a struct | [`ByValue(value)`](crate::ByValue) |
    ///
    /// The arguments are copied at once, so their borrows end with this call. The crate keeps each
    /// buffer alive until the kernel is done, and uses the difference between `&` and `&mut` to
    /// order the kernel with work on other queues.
    ///
    /// # Safety
    ///
    /// Nothing can check what a kernel does, so the caller must make sure that:
    ///
    /// - the arguments have the types that the kernel expects;
    /// - the kernel stays inside the memory that it is given, and writes only what is passed as
    ///   `&mut`; and
    /// - memory that the kernel reaches through any other pointer stays valid until the work is
    ///   done. [`keep`](Self::keep) can hold its owner for that long.
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if:
    ///
    /// - the grid, block, cluster or shared memory is more than the kernel or the device allows, or
    ///   a dimension is zero;
    /// - the kernel or an argument belongs to another `Gpu`; or
    /// - the number or the sizes of the arguments are wrong. This check needs a driver for CUDA
    ///   12.4 or later. The simulator makes it [only for PTX](crate::sim#what-it-cannot-check).
    ///
    /// Fails with [`Unavailable`](crate::ErrorKind::Unavailable) if `config` asks for a cluster,
    /// cooperative or programmatic launch that the device does not support. The [errors of any
    /// command](Self#errors) also apply.
    ///
    /// # Examples
    ///
    /// ```
    /// use cuda_await::LaunchConfig;
    ///
    /// const SOURCE: &str = r#"
    ///     extern "C" __global__ void saxpy(float a, const float *x, float *y, size_t len) {
    ///         size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
    ///         if (i < len) y[i] += a * x[i];
    ///     }"#;
    ///
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = cuda_await::sim::Simulator::new();
    /// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
    /// # let queue = gpu.queue().await?;
    /// # simulator.kernel("saxpy", |launch| {
    /// #     let (a, x) = (launch.value::<f32>(0)?, launch.slice::<f32>(1)?);
    /// #     launch.slice_mut::<f32>(2)?.iter_mut().zip(x).for_each(|(y, x)| *y += a * x);
    /// #     Ok(())
    /// # });
    /// let saxpy = gpu.compile(SOURCE).await?.kernel("saxpy")?;
    ///
    /// let result = queue.run(|s| {
    ///     let x = s.upload(&[1.0_f32, 2.0, 3.0])?;
    ///     let mut y = s.upload(&[10.0_f32, 20.0, 30.0])?;
    ///     let len = y.len();
    ///     let config = LaunchConfig::for_elements(len);
    ///     // SAFETY: the arguments have the kernel's types, both buffers have `len`
    ///     // elements, and the kernel writes only `y`.
    ///     unsafe { s.launch(&saxpy, config, (2.0_f32, &x, &mut y, len)) }?;
    ///     s.download_vec(&y)
    /// });
    /// assert_eq!(result.await?, [12.0, 24.0, 36.0]);
    /// # Ok(()) }
    /// ```
    pub unsafe fn launch(
        &self,
        kernel: &Kernel,
        config: impl Into<LaunchConfig>,
        args: impl Args,
    ) -> Result<()> {
        let traffic = &self.queue.0.traffic;
        let has_token = self.stopping.state.get().is_some();
        // SAFETY: the caller's promise.
        unsafe { kernel.launch(&self.encoder, &config.into(), args, traffic, has_token) }
    }

    /// Allocates a [`DeviceBuffer`] of `len` zeroed elements.
    ///
    /// Later commands on this queue can reuse a dropped buffer's memory at once, so a request that
    /// repeats soon allocates without calling the driver. Growing device memory takes the calling
    /// thread about a millisecond for each GiB, so for large buffers use [`Queue::alloc_zeroed`].
    ///
    /// # Errors
    ///
    /// Fails at once with [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if the device or the
    /// queue's [grant](Queue::charged_to) has too little left. Fails with
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the size in bytes overflows, or `T` is
    /// aligned to more than 256 bytes. The [errors of any command](Self#errors) also apply.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// # let queue = gpu.queue().await?;
    /// let zeros = queue.run(|s| s.alloc_zeroed::<f32>(3)).await?;
    /// assert_eq!(queue.download(&zeros).await?, [0.0; 3]);
    /// # Ok(()) }
    /// ```
    pub fn alloc_zeroed<T: Pod>(&self, len: usize) -> Result<DeviceBuffer<T>> {
        self.zeroed(self.allocate(len, IfShort::AcceptLarger)?)
    }

    /// Allocates a [`DeviceBuffer`] of `len` elements without initialising them.
    ///
    /// This saves the command with which [`alloc_zeroed`](Self::alloc_zeroed) clears the buffer.
    /// Use it for an output that a kernel overwrites completely.
    ///
    /// # Safety
    ///
    /// Each element must be written before anything reads it, even if the closure fails or the work
    /// is stopped. Until then the buffer holds whatever an earlier buffer left there, which may be
    /// another request's data.
    ///
    /// # Errors
    ///
    /// Fails with [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if the device or the queue's
    /// [grant](Queue::charged_to) has too little left, and otherwise as
    /// [`alloc_zeroed`](Self::alloc_zeroed) does.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// let ones = gpu.run(|s| {
    ///     // SAFETY: the fill writes every element.
    ///     let mut ones = unsafe { s.alloc_uninit::<f32>(3) }?;
    ///     s.fill(&mut ones, 1.0)?;
    ///     s.download_vec(&ones)
    /// });
    /// assert_eq!(ones.await?, [1.0; 3]);
    /// # Ok(()) }
    /// ```
    pub unsafe fn alloc_uninit<T: Pod>(&self, len: usize) -> Result<DeviceBuffer<T>> {
        self.allocate(len, IfShort::AcceptLarger)
    }

    /// Allocates uninitialised elements. The caller must write them before a user can read them.
    pub(super) fn allocate<T: Pod>(
        &self,
        len: usize,
        if_short: IfShort,
    ) -> Result<DeviceBuffer<T>> {
        let pool = &self.queue.0.pools.device;
        let region = pool.allocate(
            &self.encoder,
            byte_size::<T>(len)?,
            self.queue.account(),
            if_short,
        )?;
        Ok(DeviceBuffer::new(region, len))
    }

    pub(super) fn zeroed<T: Pod>(&self, new: DeviceBuffer<T>) -> Result<DeviceBuffer<T>> {
        self.encoder.fill(new.operand(), &[0]).map(|()| new)
    }

    /// Returns a zeroed [`Slot`], which brings one small value back from the device.
    ///
    /// Pass the slot to a kernel as `&mut`, or copy into it. Then return it from the closure, and
    /// `.await` gives the value.
    ///
    /// # Errors
    ///
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if `T` takes over 4 KiB or is aligned to
    ///   more than 64 bytes, or inside a [capture](Queue::capture).
    /// - [`Full`](crate::ErrorKind::Full) if live slots already take 4 MiB. Each counts as at least
    ///   64 bytes.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// # let queue = gpu.queue().await?;
    /// let scores = queue.upload(&[0.25_f32, 0.75]).await?;
    /// let last = queue.run(|s| {
    ///     let mut last = s.slot()?;
    ///     s.copy(&scores.slice(1..)?, &mut last)?;
    ///     Ok(last)
    /// });
    /// assert_eq!(last.await?, 0.75);
    /// # Ok(()) }
    /// ```
    pub fn slot<T: Pod>(&self) -> Result<Slot<T>> {
        Slot::new(&self.queue.0.pools, &self.encoder)
    }

    /// Keeps `value` alive until the work is done, and returns a reference to it for use in the
    /// closure.
    ///
    /// Use it for something that the device needs but the crate cannot see, such as the owner of
    /// memory that a kernel reaches through a raw pointer. The value is dropped afterwards on a
    /// background thread. To get it back instead, use [`own`](Self::own).
    ///
    /// Call this before the launch that uses the value. Otherwise a `?` in between could drop the
    /// value while the kernel runs.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// # let queue = gpu.queue().await?;
    /// let budget = gpu.memory_budget(1 << 20)?;
    /// let grant = budget.reserve(4096).await?;
    /// let work = queue.run(|s| {
    ///     // The bytes stay reserved until the device is done, even if `work` is dropped.
    ///     let grant = s.keep(grant);
    ///     Ok(grant.bytes())
    /// });
    /// assert_eq!(work.await?, 4096);
    /// # Ok(()) }
    /// ```
    #[allow(clippy::mut_from_ref, reason = "each call lends another value")]
    pub fn keep<T: Send + 'static>(&self, value: T) -> &mut T {
        let (kept, mut address) = Kept::new(value);
        self.encoder.hold_and_mark(kept);
        // SAFETY: the work outlives `self`, and nothing else reaches the value until it drops it.
        unsafe { address.as_mut() }
    }

    /// Keeps `value` alive until the work is done, and returns a reference to it and a payload that
    /// gives it back.
    ///
    /// Use the reference in the closure, as with [`keep`](Self::keep). Return the [`Owned`] from
    /// the closure, and `.await` gives the value.
    ///
    /// Inside a [capture](Queue::capture), the graph holds the value for all of its replays. The
    /// payload can then be delivered only after the graph has been dropped.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// # let queue = gpu.queue().await?;
    /// let work = queue.run(|s| {
    ///     let (batch, payload) = s.own(vec![1, 2]);
    ///     batch.push(3);
    ///     Ok(payload)
    /// });
    /// assert_eq!(work.await?, [1, 2, 3]);
    /// # Ok(()) }
    /// ```
    #[allow(clippy::mut_from_ref, reason = "each call lends another value")]
    pub fn own<T: Send + 'static>(&self, value: T) -> (&mut T, Owned<T>) {
        let owned = Owned::new(value);
        self.encoder.hold_and_mark(Arc::clone(&owned.kept) as _);
        // SAFETY: the work outlives `self`, and the payload is not delivered before the work ends.
        (unsafe { { owned.value }.as_mut() }, owned)
    }

    /// Returns a reference to the value in an [`Owned`] payload, so that this work can use it too.
    ///
    /// The following commands wait, on the device, for all earlier work that was given the payload.
    /// This submission also keeps the value alive until it is done.
    ///
    /// # Safety
    ///
    /// The earlier work may still be running, so the host must not read, write or free any memory
    /// that it uses. No reference to the same value from [`own`](Self::own) may be in use.
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) inside a
    /// [capture](Queue::capture), and with the earlier work's error if that is known to have
    /// failed.
    ///
    /// # Examples
    ///
    /// ```
    /// use cuda_await::Owned;
    ///
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// # let queue = gpu.queue().await?;
    /// let first = queue.submit(|_| Ok(Owned::new(vec!["encode"]))).await?;
    /// let second = queue.run(|s| {
    ///     let mut steps = s.chain(first)?;
    ///     // SAFETY: no work on the device uses the vector's memory.
    ///     unsafe { s.get_mut(&mut steps) }?.push("decode");
    ///     Ok(steps)
    /// });
    /// assert_eq!(second.await?, ["encode", "decode"]);
    /// # Ok(()) }
    /// ```
    pub unsafe fn get_mut<'a, T>(&self, owned: &'a mut Owned<T>) -> Result<&'a mut T> {
        self.encoder.refuse_in_graph("a payload")?;
        self.encoder
            .track(Arc::clone(&owned.kept) as _, Use::Update)?;
        // SAFETY: the payload keeps the value alive. The rest is the caller's promise.
        Ok(unsafe { owned.value.as_mut() })
    }

    /// Makes the commands that follow wait, on the device, for a [`Fence`] of any queue or `Gpu`.
    ///
    /// The host does not wait. Work that shares a buffer is ordered without this, so use it for
    /// dependencies that the crate cannot see.
    ///
    /// # Errors
    ///
    /// Fails with the error of the fence's work, if that is known to have failed, and with
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) inside a [capture](Queue::capture).
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// let (first, second) = (gpu.queue().await?, gpu.queue().await?);
    /// let mut x = first.alloc_zeroed::<u8>(4).await?;
    /// let filled = first.submit(|s| s.fill(&mut x, 1)).await?.into_fence();
    /// let later = second.run(|s| {
    ///     s.after(&filled)?;
    ///     s.alloc_zeroed::<u8>(4) // This starts only after the fill.
    /// });
    /// assert_eq!(later.await?.len(), 4);
    /// # Ok(()) }
    /// ```
    pub fn after(&self, fence: &Fence) -> Result<()> {
        let mut points = fence.completion()?.points();
        points.try_for_each(|point| self.encoder.after(point))
    }

    /// Makes the commands that follow wait, on the device, for `future`'s work, and returns its
    /// payload at once.
    ///
    /// This passes a result from one submission to the next with no round trip through the host.
    ///
    /// Stopping this work also stops the earlier work. If only the earlier work is stopped, this
    /// work still runs, and its future then fails with [`Stopped`](crate::ErrorKind::Stopped).
    ///
    /// # Errors
    ///
    /// Fails with the error of the earlier work, if that is known to have failed. Fails with
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if `future` has already resolved, or inside
    /// a [capture](Queue::capture).
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// let first = gpu.queue().await?;
    /// let second = gpu.queue().await?;
    /// let zeros = first.submit(|s| s.alloc_zeroed::<u8>(3)).await?;
    /// let sevens = second.run(|s| {
    ///     let mut buffer = s.chain(zeros)?;
    ///     s.fill(&mut buffer, 7)?;
    ///     Ok(buffer)
    /// });
    /// assert_eq!(first.download(&sevens.await?).await?, [7, 7, 7]);
    /// # Ok(()) }
    /// ```
    pub fn chain<D>(&self, future: GpuFuture<D>) -> Result<D> {
        future.chain(&self.encoder, |stops| self.stopping.take_over(stops))
    }

    /// Makes the commands that follow wait, on the device, for all that is now on another stream.
    ///
    /// The end of this submission then covers that work too. Call it right after other code has
    /// launched on `stream`, before any `?` can leave the closure.
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if the stream belongs to another
    /// context or is being captured, or if this closure is a [capture](Queue::capture) and the
    /// stream is not the queue's own.
    ///
    /// After an error, nothing can show when the other stream's work ends. So everything that this
    /// closure holds is leaked, and its future fails even if the closure ignores the error.
    ///
    /// # Examples
    ///
    /// ```
    /// use std::sync::mpsc;
    ///
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = cuda_await::sim::Simulator::new();
    /// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
    /// # let queue = gpu.queue().await?;
    /// let stream = simulator.stream(&gpu)?; // On a GPU, one of cudarc's streams.
    /// let (sender, ran) = mpsc::channel();
    /// let work = queue.run(|s| {
    ///     let launched = stream.launch(move || sender.send(()).unwrap());
    ///     s.join(&stream)?;
    ///     launched
    /// });
    /// work.await?;
    /// assert!(ran.try_recv().is_ok());
    /// # Ok(()) }
    /// ```
    pub fn join(&self, stream: &impl ForeignStream) -> Result<()> {
        let stream = stream
            .describe()
            .stream_in(&**self.encoder.engine().driver());
        let joined = stream.and_then(|stream| self.encoder.join(stream));
        joined.inspect_err(|error| self.encoder.fail_and_leak(error.clone()))
    }

    /// Starts timing, on the device, the commands that this closure enqueues from here on.
    ///
    /// Return the [`Timing`] from the closure, and `.await` gives a `Duration`. A timing counts as
    /// two commands.
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) inside a
    /// [capture](Queue::capture). The [errors of any command](Self#errors) also apply.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// let timed = gpu.run(|s| Ok((s.time()?, s.alloc_zeroed::<f32>(1 << 20)?)));
    /// let (took, zeros) = timed.await?;
    /// println!("zeroed {} floats in {took:?}", zeros.len());
    /// # Ok(()) }
    /// ```
    pub fn time(&self) -> Result<Timing> {
        let stopwatch = Stopwatch::start(&self.encoder)?;
        self.stopwatches.borrow_mut().push(Arc::clone(&stopwatch));
        Ok(Timing(stopwatch))
    }
}

impl fmt::Debug for Submission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Submission")
            .field("queue", &self.queue.name())
            .finish_non_exhaustive()
    }
}
