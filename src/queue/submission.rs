//! What a closure enqueues work with.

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

/// What a closure enqueues work with. It records all that the device will touch.
///
/// Each call checks its command, and returns at once. Commands may reach the driver together, as a
/// [chain](crate::GpuBuilder::chains), so what only the driver can refuse fails the whole submission.
/// One event covers the whole closure. While the closure runs, the `Gpu`'s context is current on
/// its thread.
///
/// A closure may enqueue 1,000 commands less its queue's [room](crate::QueueBuilder::room), which
/// is 872 by default. Beyond that, ask for [more](crate::Run::room), or use [`Queue::offload`] or a [`Graph`](crate::Graph).
pub struct Submission {
    pub(crate) encoder: Encoder,
    pub(crate) queue: Queue,
    stopwatches: RefCell<SmallVec<[Arc<Stopwatch>; 1]>>,
    pub(super) stopping: Stopping,
}

impl Admitted {
    /// Apart from `run`, so that it is not compiled again for each closure.
    fn open(self) -> Result<Submission> {
        let encoder = Encoder::live(self.queue.timeline(), self.turn, self.trace)?;
        Ok(Submission::new(self.queue, encoder))
    }

    /// Runs a closure and puts its work in flight. If the closure fails or panics, dropping the
    /// encoder does the latter.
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

    /// Launches a kernel with a tuple of [arguments](crate::Arg), which are copied at once.
    ///
    /// # Safety
    ///
    /// The arguments must have the types that the kernel expects. The kernel must stay inside the
    /// memory that it is given, and write only what is passed as `&mut`. Memory that it reaches by
    /// any other pointer must stay valid until the work is done: see [`keep`](Self::keep).
    ///
    /// # Errors
    ///
    /// Refuses an impossible shape, and a kernel or buffer of another `Gpu`. With a driver for CUDA
    /// 12.4 or later, it also refuses the wrong number or size of arguments.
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

    /// Allocates `len` zeroed elements on the device.
    ///
    /// Once the buffer is dropped, later commands on this queue may reuse its memory at once, so a
    /// request that repeats calls the driver for none. Growing device memory takes about a millisecond
    /// a GiB, so for large buffers
    /// use [`Queue::alloc_zeroed`]. One that cannot fit fails at once.
    pub fn alloc_zeroed<T: Pod>(&self, len: usize) -> Result<DeviceBuffer<T>> {
        self.zeroed(self.allocate(len, IfShort::MakeDo)?)
    }

    /// Like [`alloc_zeroed`](Self::alloc_zeroed), with no command that zeroes the elements. It is for an
    /// output that a kernel writes whole.
    ///
    /// # Safety
    ///
    /// The buffer holds whatever an earlier one left, which may be another request's data. Each
    /// element must be written before anything reads it. That also goes for a closure that fails, and
    /// for work that is stopped.
    ///
    /// # Errors
    ///
    /// Fails with [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if the device or the queue's
    /// [grant](Queue::charged_to) has too little left.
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
        self.allocate(len, IfShort::MakeDo)
    }

    /// The caller writes the elements before a user sees them.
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

    /// Returns a zeroed [`Slot`] for a result of at most 4 KiB.
    ///
    /// # Errors
    ///
    /// Fails with [`Full`](crate::ErrorKind::Full) once live slots take 4 MiB, at 64 bytes or more
    /// each.
    pub fn slot<T: Pod>(&self) -> Result<Slot<T>> {
        Slot::new(&self.queue.0.pools, &self.encoder)
    }

    /// Holds `value` until the work is done, and then drops it off the workers.
    ///
    /// Call it before the launch that uses the value, so that a later `?` frees nothing early.
    #[allow(clippy::mut_from_ref, reason = "each call lends another value")]
    pub fn keep<T: Send + 'static>(&self, value: T) -> &mut T {
        let (kept, mut address) = Kept::new(value);
        self.encoder.hold_and_mark(kept);
        // SAFETY: the work outlives `self`, and nothing else reaches the value until it drops it.
        unsafe { address.as_mut() }
    }

    /// Like [`keep`](Self::keep), but also returns a payload that hands the value back.
    ///
    /// A graph could use the value for good, so it is delivered only once that is gone.
    #[allow(clippy::mut_from_ref, reason = "each call lends another value")]
    pub fn own<T: Send + 'static>(&self, value: T) -> (&mut T, Owned<T>) {
        let owned = Owned::new(value);
        self.encoder.hold_and_mark(Arc::clone(&owned.kept) as _);
        // SAFETY: the work outlives `self`, and the payload is not delivered before the work ends.
        (unsafe { { owned.value }.as_mut() }, owned)
    }

    /// Gives access to a payload's value, so that this work can use it too.
    ///
    /// This work waits on the device for all that the payload was given to, and holds it.
    ///
    /// # Safety
    ///
    /// Earlier work may still be running, so the host must not read, write or free memory that it
    /// uses. No reference from [`own`](Self::own) to the same value may be in use.
    pub unsafe fn get_mut<'a, T>(&self, owned: &'a mut Owned<T>) -> Result<&'a mut T> {
        self.encoder.refuse_in_graph("a payload")?;
        self.encoder
            .track(Arc::clone(&owned.kept) as _, Use::Update)?;
        // SAFETY: the payload keeps the value alive. The rest is the caller's promise.
        Ok(unsafe { owned.value.as_mut() })
    }

    /// Makes what follows wait, on the device, for a fence of any queue or `Gpu`.
    pub fn after(&self, fence: &Fence) -> Result<()> {
        let mut points = fence.completion()?.points();
        points.try_for_each(|point| self.encoder.after(point))
    }

    /// Makes what follows wait, on the device, for `future`'s work, and takes over its payload.
    ///
    /// Stopping this work also stops that. If only that is stopped, this still runs, and then fails
    /// with [`Stopped`](crate::ErrorKind::Stopped).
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

    /// Makes what follows, and so this work's end, wait for all that is now on `stream`.
    ///
    /// Call it after foreign code has launched there, and before any `?`. If the stream cannot be
    /// waited for, nothing can prove the end of that work, so all that this closure holds is
    /// leaked, and its future fails even if the closure ignores the error.
    pub fn join(&self, stream: &impl ForeignStream) -> Result<()> {
        let stream = stream
            .describe()
            .stream_in(&**self.encoder.engine().driver());
        let joined = stream.and_then(|stream| self.encoder.join(stream));
        joined.inspect_err(|error| self.encoder.uncover(error.clone()))
    }

    /// Starts timing, on the device, what this closure enqueues from here on.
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
