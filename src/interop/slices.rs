//! cudarc's slices: using them in the crate's work, and converting them to and from buffers.
//!
//! cudarc can track a slice's uses with events, but the program may have turned that off, and each
//! `CudaContext` value tracks separately. So the crate does not rely on those events, and orders
//! everything through the slice's own stream. Before a use, the queue waits for that stream. After
//! a launch, that stream waits for the queue, so that the slice's next use and its free come later.
//! A slice in an `Arc` is instead kept alive until the work is done.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{
    CudaContext, CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut,
    DeviceSlice, SyncOnDrop,
};

use crate::driver::{Address, Bound, Command, Extent, StreamRef};
use crate::encode::{Encoder, ForeignMemory, Operand};
use crate::kernel::{ArgList, Rest};
use crate::runtime::Engine;
use crate::timeline::Access;
use crate::track::{Kept, Tracked, Use};
use crate::{Arg, DeviceBuffer, Error, ErrorKind, Gpu, Refused, Result, Signal, Source};

/// Runs safe cudarc calls, and returns any error that they store in the context.
///
/// Such calls would first return an error that an earlier `Drop` stored, and skip their own work.
/// So that error is set aside meanwhile, and is put back afterwards.
fn isolated<T>(context: &CudaContext, calls: impl FnOnce() -> T) -> Result<T> {
    let earlier = context.check_err();
    let value = calls();
    let outcome = context.check_err();
    context.record_err(earlier);
    Ok(outcome.map(|()| value)?)
}

/// A slice while a submission uses it.
struct SliceUse<'a> {
    address: Address,
    context: &'a CudaContext,
    stream: StreamRef<'a>,
    /// Dropping it records the use in cudarc's own events, if it tracks them.
    tracking: SyncOnDrop<'a>,
}

type Pointer<'a> = (Address, SyncOnDrop<'a>);

impl<'a> SliceUse<'a> {
    /// Orders the slice's own stream after all earlier uses of the slice. `pointer` asks cudarc for
    /// the slice's address, which is what makes cudarc enqueue those waits. The context must be
    /// bound.
    fn open(
        engine: &Arc<Engine>,
        stream: &'a CudaStream,
        pointer: impl FnOnce() -> Pointer<'a>,
    ) -> Result<Self> {
        let driver = &**engine.driver();
        let context = &**stream.context();
        let stream = stream.describe().stream_in(driver);
        let stream = stream.map_err(|error| error.during("using a cudarc slice"))?;
        let free = driver.refuse_capturing(stream);
        free.map_err(|error| engine.observe(error))?;
        let (address, tracking) = isolated(context, pointer)?;
        Ok(Self {
            address,
            context,
            stream,
            tracking,
        })
    }

    /// Orders the submission after all that the slice has been used for.
    fn join(
        encoder: &Encoder,
        stream: &'a CudaStream,
        pointer: impl FnOnce() -> Pointer<'a>,
    ) -> Result<Self> {
        encoder.refuse_in_graph("a cudarc slice, as it could not keep it alive")?;
        let this = Self::open(encoder.engine(), stream, pointer)?;
        if this.stream.is_per_thread() {
            return Err(Error::invalid(
                "the slice is on the per-thread stream, which is another stream on each thread; \
                 convert it with `Gpu::adopt_slice`, on the thread that last used it",
            ));
        }
        encoder.join(this.stream).map(|()| this)
    }

    /// Ends the use, and lets cudarc record it in the slice's events.
    fn end(self) -> Result<()> {
        isolated(self.context, || drop(self.tracking))
    }
}

macro_rules! slice_args {
    ($($type:ty => $pointer:ident),*) => {$(
        impl<T> Arg for $type {
            fn lend(self, to: &mut ArgList<'_>, rest: impl Rest) -> Result<()> {
                let encoder = to.encoder;
                let stream = DeviceSlice::stream(&*self).clone();
                let slice = SliceUse::join(encoder, &stream, || self.$pointer(&stream))?;
                let launched = slice.address.lend(to, rest);
                // Make the slice's stream wait for the launch, so that the slice's next use, or its
                // free, comes after it.
                launched.and(encoder.fork(slice.stream).and_then(|()| slice.end()))
            }
        }
    )*};
}
slice_args!(
    &CudaSlice<T> => device_ptr,
    &CudaView<'_, T> => device_ptr,
    &mut CudaSlice<T> => device_ptr_mut,
    &mut CudaViewMut<'_, T> => device_ptr_mut
);

impl<T: Pod + Send + Sync> ForeignMemory for Arc<CudaSlice<T>> {
    fn hold(&self, encoder: &Encoder) -> Result<Address> {
        let stream = CudaSlice::stream(self);
        let slice = SliceUse::join(encoder, stream, || self.device_ptr(stream))?;
        encoder.hold_and_mark(Kept::new(Arc::clone(self)).0);
        let address = slice.address;
        slice.end().map(|()| address)
    }
}

impl<T: Pod + Send + Sync> Source for Arc<CudaSlice<T>> {
    type Element = T;

    fn operand(&self) -> Operand<'_> {
        Operand::foreign(self, DeviceSlice::num_bytes(&**self), CudaSlice::len(self))
    }
}

impl Gpu {
    /// Turns a cudarc slice into a buffer, with no copy and no wait on the host.
    ///
    /// Work that uses the buffer waits on the device for all that the slice was used for.
    /// [`DeviceBuffer::into_cudarc`] converts back. A slice on the per-thread stream must be
    /// adopted on the thread that last used it.
    ///
    /// # Errors
    ///
    /// The [`Refused`] error gives the slice back. Its kind is
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the slice is of another context, if its stream is
    /// being captured, or if this `Gpu` is simulated. It is [`Faulted`](ErrorKind::Faulted) or
    /// [`Shutdown`](ErrorKind::Shutdown) if the `Gpu` has faulted or has been shut down.
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::open(0).await?;
    /// # let queue = gpu.queue().await?;
    /// let slice = gpu.context()?.default_stream().alloc_zeros::<f32>(2)?;
    /// let buffer = gpu.adopt_slice(slice)?;
    /// assert_eq!(queue.download(&buffer).await?, [0.0, 0.0]);
    /// # Ok(()) }
    /// ```
    pub fn adopt_slice<T: Pod>(
        &self,
        slice: CudaSlice<T>,
    ) -> Result<DeviceBuffer<T>, Refused<CudaSlice<T>>> {
        let stream = Arc::clone(slice.stream());
        let mut slice = Some(slice);
        let adopted = Bound::new(&**self.engine().driver()).and_then(|_bound| {
            let borrowed = slice.as_mut().expect("it is there");
            SliceUse::open(self.engine(), &stream, || borrowed.device_ptr_mut(&stream))?.end()?;
            self.0.foreign.follow(&stream, "adopt_slice", |encoder| {
                let slice = slice.take().expect("it is there");
                let len = slice.len();
                let bytes = slice.num_bytes();
                // SAFETY: cudarc allocated the memory, and gives up freeing it.
                let region = unsafe { self.0.pools.device.adopt(slice.leak(), bytes) };
                encoder.hold_and_mark(Arc::clone(&region) as _);
                // Its event is already recorded, so this cannot fail.
                let _ = encoder.commit();
                DeviceBuffer::new(region, len)
            })
        });
        adopted.map_err(|error| Refused::new(error, slice.expect("it was not taken")))
    }
}

impl<T: Pod> DeviceBuffer<T> {
    /// Turns this buffer into a cudarc slice on `stream`, with no copy and no wait on the host.
    ///
    /// `stream` waits on the device for all work that is using the buffer. The per-thread stream
    /// stands for the stream of the calling thread, so use and drop such a slice on this thread.
    /// [`Gpu::adopt_slice`] converts the other way.
    ///
    /// # Errors
    ///
    /// The [`Refused`] error gives the buffer back. Its kind is:
    ///
    /// - [`InvalidInput`](ErrorKind::InvalidInput) if `stream` is of another context or is being
    ///   captured, if a [`Graph`](crate::Graph) still holds the buffer, or if the buffer is a part
    ///   of another or is adopted memory, which cudarc could not free.
    /// - [`Busy`](ErrorKind::Busy) if work is in flight on a buffer that has given out its address
    ///   or an unordered view, or if a pending collective writes the buffer.
    /// - That of earlier work, if the work failed while it was using the buffer.
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::open(0).await?;
    /// # let queue = gpu.queue().await?;
    /// let buffer = queue.upload(&[1.0_f32, 2.0]).await?;
    /// let stream = gpu.context()?.default_stream();
    /// let slice = buffer.into_cudarc(&stream)?;
    /// assert_eq!(slice.len(), 2);
    /// # Ok(()) }
    /// ```
    pub fn into_cudarc(self, stream: &Arc<CudaStream>) -> Result<CudaSlice<T>, Refused<Self>> {
        match self.give_to(stream) {
            Ok(slice) => Ok(slice),
            Err(error) => Err(Refused::new(error, self)),
        }
    }

    /// Makes `stream` wait for the buffer's work, and hands the memory over to a new slice. On
    /// success the buffer no longer frees the memory, and the caller must drop it.
    fn give_to(&self, stream: &Arc<CudaStream>) -> Result<CudaSlice<T>> {
        let region = &self.region;
        let marks = self.region.marks();
        let engine = region.storage().engine();
        let driver = &**region.storage().engine().driver();
        let waiter = stream.describe().stream_in(driver)?;
        if marks.graph_conflicts(Access::Write) {
            return Err(Error::invalid(
                "a graph holds the buffer; drop it and await its replays first",
            ));
        }
        if !region.storage().is_drivers_own() {
            return Err(Error::invalid(
                "the buffer is a part of another, or adopted memory, so cudarc could not free it",
            ));
        }
        if marks.has_escaped() && Arc::strong_count(region) > 1 {
            let message = "work that is not ordered may be using the buffer; await it first";
            return Err(Error::new(ErrorKind::Busy, message));
        }
        let users = marks.conflicts(Use::Update)?;
        let _bound = Bound::new(driver)?;
        driver.refuse_capturing(waiter)?;
        for user in users {
            user.order_before(waiter, engine)?;
        }
        // The crate zeroes a new buffer only when it is first used, which cudarc would not do.
        if marks.is_blank() && region.bytes() > 0 {
            let all = Extent::new(region.address(), region.bytes(), true);
            // SAFETY: only the slice frees the memory, in this stream's order.
            unsafe { driver.issue(Command::fill(all, &[0]), waiter) }?;
        }
        let mut slice = None;
        let converted = isolated(stream.context(), || {
            // SAFETY: the memory holds `len` elements, and from here only the slice frees it.
            let upgrade = || unsafe { stream.upgrade_device_ptr(region.address(), self.len()) };
            // cudarc panics if it cannot create the slice's events.
            slice = catch_unwind(AssertUnwindSafe(upgrade)).ok();
            // Tells cudarc's tracking that other streams must wait for this one.
            slice
                .as_mut()
                .map(|slice| drop(slice.device_ptr_mut(stream)))
        });
        let slice =
            slice.ok_or_else(|| Error::other("cudarc could not create a slice's events"))?;
        if let Err(error) = converted {
            slice.leak();
            return Err(error);
        }
        marks.give_away();
        region.storage().forget(region);
        Ok(slice)
    }
}
