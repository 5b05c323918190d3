//! The crate's buffers and streams, in the forms that cudarc's launch builder and libraries accept.
//!
//! Making a guard claims its buffer: the submission holds the buffer, and the queue's stream waits
//! for conflicting work. A cudarc call on the queue's own stream needs nothing more.
//!
//! A call on another stream, a *side stream*, must be ordered both ways. cudarc asks a guard for
//! its pointer just before the call, and names the stream. The guard then makes that stream wait
//! for the submission's work so far, and hands cudarc an event to record after the call. The
//! submission waits for that event before it goes on, or ends.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use cudarc::driver::{
    CudaEvent, CudaStream, DevicePtr, DevicePtrMut, DeviceRepr, DeviceSlice, LaunchArgs,
    PushKernelArg, SyncOnDrop, ValidAsZeroBits, result,
};

use super::signals::event_ref;
use crate::driver::{Address, EventRef, StreamRef};
use crate::encode::{Encoder, Operand};
use crate::timeline::SideStream;
use crate::track::{Use, cast_len};
use crate::{Error, ErrorKind, Result, Signal, Source, Submission, Target};

/// A buffer that cudarc may read, from [`Submission::device_ref`].
///
/// It implements cudarc's `DevicePtr`, and cudarc's launch builder accepts `&guard`. It cannot
/// leave the closure that made it.
///
/// # Examples
///
/// [`Submission::call`] makes the guards itself, in a way that also runs on the simulator:
///
/// ```
/// use cuda_await::{DeviceMut, DeviceRef, Result, Submission};
///
/// fn copy(s: &Submission, from: DeviceRef<'_, u8>, mut to: DeviceMut<'_, u8>) -> Result<()> {
///     Ok(s.stream()?.memcpy_dtod(&from, &mut to)?)
/// }
///
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// # let simulator = cuda_await::sim::Simulator::new();
/// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
/// # let queue = gpu.queue().await?;
/// # simulator.kernel("copy", |launch| Ok(launch.slice_mut::<u8>(1)?.copy_from_slice(launch.slice(0)?)));
/// let (x, mut y) = (queue.upload(&[1_u8, 2]).await?, queue.alloc_zeroed::<u8>(2).await?);
/// // SAFETY: the copy reads `x`, and writes `y`.
/// queue.run(|s| unsafe { s.call("copy", (&x, &mut y), |(x, y)| copy(s, x, y)) }).await?;
/// assert_eq!(queue.download(&y).await?, [1, 2]);
/// # Ok(()) }
/// ```
pub struct DeviceRef<'a, T>(Guard<'a>, PhantomData<&'a [T]>);

/// A buffer that cudarc may read and write, from [`Submission::device_mut`].
///
/// It implements cudarc's `DevicePtrMut`, and cudarc's launch builder accepts `&mut guard`. It
/// cannot leave the closure that made it.
///
/// # Examples
///
/// [`Submission::call`] makes the guard itself, in a way that also runs on the simulator:
///
/// ```
/// use cuda_await::{DeviceMut, Result, Submission};
///
/// fn clear(s: &Submission, mut x: DeviceMut<'_, u8>) -> Result<()> {
///     Ok(s.stream()?.memset_zeros(&mut x)?)
/// }
///
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// # let simulator = cuda_await::sim::Simulator::new();
/// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
/// # let queue = gpu.queue().await?;
/// # simulator.kernel("clear", |launch| Ok(launch.slice_mut::<u8>(0)?.fill(0)));
/// let mut x = queue.upload(&[1_u8, 2]).await?;
/// // SAFETY: the memset keeps to `x`.
/// queue.run(|s| unsafe { s.call("clear", (&mut x,), |(x,)| clear(s, x)) }).await?;
/// assert_eq!(queue.download(&x).await?, [0, 0]);
/// # Ok(()) }
/// ```
pub struct DeviceMut<'a, T>(Guard<'a>, PhantomData<&'a mut [T]>);

/// The part of [`DeviceRef`] and [`DeviceMut`] that does not depend on the element type.
struct Guard<'a> {
    encoder: &'a Encoder,
    stream: &'a Arc<CudaStream>,
    address: Address,
    len: usize,
}

impl Submission {
    /// Returns the queue's stream, for cudarc's launch builder and for library handles.
    ///
    /// What is enqueued on the stream inside the closure is part of this submission, but does not
    /// count against the queue's limit on work in flight. Other code can use the stream at any
    /// time, so from this call on the queue makes no [chains](crate::GpuBuilder::chains).
    ///
    /// # Errors
    ///
    /// Fails with [`Unavailable`](ErrorKind::Unavailable) on the simulator, which has no cudarc
    /// stream. This call also sends the closure's earlier commands to the driver, so it fails if
    /// the driver refuses one of those.
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::open(0).await?;
    /// # let queue = gpu.queue().await?;
    /// let mut x = queue.upload(&[1.0_f32, 2.0]).await?;
    /// queue.run(|s| Ok(s.stream()?.memset_zeros(&mut s.device_mut(&mut x)?)?)).await?;
    /// assert_eq!(queue.download(&x).await?, [0.0, 0.0]);
    /// # Ok(()) }
    /// ```
    pub fn stream(&self) -> Result<&Arc<CudaStream>> {
        self.encoder.expose()?;
        self.queue.0.stream.get().cudarc.as_ref().ok_or_else(|| {
            let message = "the simulator has no cudarc stream; this needs a real GPU";
            Error::new(ErrorKind::Unavailable, message)
        })
    }

    /// Lends a buffer to cudarc for reading, and holds the buffer until the work is done.
    ///
    /// A safe cudarc or cuBLAS call on another stream is ordered with this submission, both before
    /// and after. cudarc's launch builder does not say which stream it uses, so launch on
    /// [`stream`](Self::stream).
    ///
    /// If a use cannot be ordered, as when it is made in another context, the closure fails when it
    /// ends, and all that the submission holds is leaked. Buffers that it only read can still be
    /// read.
    ///
    /// # Errors
    ///
    /// - [`Unavailable`](ErrorKind::Unavailable) on the simulator. [`call`](Self::call) works there
    ///   too.
    /// - [`InvalidInput`](ErrorKind::InvalidInput) if the buffer belongs to another `Gpu`.
    /// - The error of earlier work, if that work failed while it was writing the buffer.
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::open(0).await?;
    /// # let queue = gpu.queue().await?;
    /// let (x, mut y) = (queue.upload(&[1, 2]).await?, queue.alloc_zeroed::<i32>(2).await?);
    /// queue.run(|s| {
    ///     let (from, mut to) = (s.device_ref(&x)?, s.device_mut(&mut y)?);
    ///     Ok(s.stream()?.memcpy_dtod(&from, &mut to)?)
    /// }).await?;
    /// assert_eq!(queue.download(&y).await?, [1, 2]);
    /// # Ok(()) }
    /// ```
    pub fn device_ref<'a, S: Source>(&'a self, source: &'a S) -> Result<DeviceRef<'a, S::Element>> {
        let guard = self.guard(source.operand(), Use::Read)?;
        Ok(DeviceRef(guard, PhantomData))
    }

    /// Lends a buffer to cudarc for reading and writing, and holds the buffer until the work is
    /// done.
    ///
    /// Calls on other streams are ordered as for [`device_ref`](Self::device_ref).
    ///
    /// # Errors
    ///
    /// - [`Unavailable`](ErrorKind::Unavailable) on the simulator. [`call`](Self::call) works there
    ///   too.
    /// - [`InvalidInput`](ErrorKind::InvalidInput) if the buffer belongs to another `Gpu`.
    /// - The error of earlier work, if that work failed while it was using the buffer.
    ///
    /// # Examples
    ///
    /// ```no_run
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::open(0).await?;
    /// # let queue = gpu.queue().await?;
    /// let mut x = queue.upload(&[1, 2]).await?;
    /// queue.run(|s| {
    ///     let mut guard = s.device_mut(&mut x)?;
    ///     Ok(s.stream()?.memset_zeros(&mut guard)?)
    /// }).await?;
    /// assert_eq!(queue.download(&x).await?, [0, 0]);
    /// # Ok(()) }
    /// ```
    pub fn device_mut<'a, S: Target>(
        &'a self,
        target: &'a mut S,
    ) -> Result<DeviceMut<'a, S::Element>> {
        let guard = self.guard(S::operand(target), Use::Update)?;
        Ok(DeviceMut(guard, PhantomData))
    }

    /// Claims an operand for the rest of the closure, as cudarc may use it at any time until then.
    fn guard(&self, operand: Operand<'_>, how: Use) -> Result<Guard<'_>> {
        let stream = self.stream()?;
        let address = self.encoder.claim_until_closed(operand, how)?.start;
        self.encoder.count_guard(operand.bytes)?;
        self.encoder.note_may_fill_device(&self.queue.0.traffic);
        Ok(Guard {
            encoder: &self.encoder,
            stream,
            address,
            len: operand.len,
        })
    }
}

impl Guard<'_> {
    /// Returns the address for a cudarc call on `stream`, with what cudarc must record after that
    /// call.
    fn pointer<'a>(&'a self, stream: &'a CudaStream) -> (Address, SyncOnDrop<'a>) {
        let side = self
            .side_stream(stream)
            .inspect_err(|error| self.fail(error));
        let end = side.ok().flatten().map(|side| (&side.end, &*side.stream));
        (self.address, SyncOnDrop::Record(end))
    }

    /// Returns the address for cudarc's launch builder. The launch is taken to be on the queue's
    /// stream, so that stream first waits for any side streams.
    fn argument(&self) -> &Address {
        let joined = self.encoder.join_side_streams();
        joined.unwrap_or_else(|error| self.fail(&error));
        &self.address
    }

    /// Makes the closure fail when it ends, and leak what it holds. cudarc's traits cannot return
    /// an error, so cudarc's call goes ahead without being ordered.
    fn fail(&self, error: &Error) {
        let error = error.clone().during("lending a buffer to another stream");
        self.encoder.fail_and_leak(error);
    }

    /// Orders a call on `stream` after the work so far, and returns what cudarc must then record.
    /// Returns `None` if `stream` is the queue's own.
    fn side_stream(&self, stream: &CudaStream) -> Result<Option<&Side>> {
        let driver = &**self.encoder.engine().driver();
        let other = stream.describe().stream_in(driver)?;
        let context = driver.real()?.tracking_context();
        // For a copy between contexts cudarc names our stream, but uses one of the current context.
        if result::ctx::get_current()? != Some(context.cu_ctx()) {
            return Err(Error::invalid(
                "the call is made in another context; copy through the host",
            ));
        }
        let side = self.encoder.lend_to(other, || {
            Ok(Side {
                end: context.new_event(None)?,
                is_default: other.is_default(),
                // SAFETY: the view is used only while a call of cudarc's borrows the stream, unless
                // that is a default one, which is never destroyed.
                stream: unsafe { context.wrap_borrowed_stream(stream.cu_stream()) },
            })
        })?;
        // SAFETY: the encoder keeps its side streams until it ends, and the guard borrows it.
        Ok(side.map(|side| unsafe { &*Arc::as_ptr(&side) }))
    }
}

/// A side stream, and the event that cudarc records on it after each call.
///
/// Both belong to a view of the context that always tracks events, so cudarc records the event even
/// if the program has turned tracking off.
struct Side {
    stream: Arc<CudaStream>,
    end: CudaEvent,
    is_default: bool,
}

impl SideStream for Side {
    fn is(&self, stream: StreamRef<'_>) -> bool {
        self.stream.cu_stream() as usize == stream.raw()
    }

    fn end(&self) -> EventRef<'_> {
        event_ref(&self.end)
    }

    /// A library may enqueue a call later, as NCCL does at the end of a group. So the event is
    /// recorded once more, where that is safe: any other stream may have been destroyed by now.
    fn finish(&self) -> Result<()> {
        self.end.context().check_err()?;
        if self.is_default {
            self.end.record(&self.stream)?;
        }
        Ok(())
    }
}

/// Returns how many `U`s the memory holds. It fails unless any contents are valid as `U`s.
fn library_len<U>(address: Address, bytes: usize) -> Result<usize> {
    // cudarc's types do not implement `Pod`, so that bound cannot be required. But if `Option<U>`
    // is no larger than `U`, it keeps its `None` in a bit pattern that is invalid for `U`.
    if size_of::<Option<U>>() == size_of::<U>() {
        let name = std::any::type_name::<U>();
        return Err(Error::invalid(format!(
            "a buffer cannot be seen as {name}, as not all bits are valid for it"
        )));
    }
    cast_len::<U>(address, bytes)
}

macro_rules! guards {
    ($($name:ident),*) => {$(
        impl<'a, T> $name<'a, T> {
            /// Lends the same memory as elements of one of cudarc's types, such as cuFFT's `float2`.
            ///
            /// # Errors
            ///
            /// Fails with [`InvalidInput`](ErrorKind::InvalidInput) unless the memory is a whole
            /// number of `U`s and is aligned for them, or if `U` has invalid bit patterns, as `bool`
            /// does.
            ///
            /// # Examples
            ///
            /// ```
            /// use cuda_await::{DeviceBuffer, Library, Result, Submission};
            /// use cudarc::cufft::{CudaFft, sys::float2};
            ///
            /// /// `spectra` has the real and the imaginary part of each value.
            /// unsafe fn transform(s: &Submission, plan: &Library<CudaFft>, signals: &DeviceBuffer<f32>, spectra: &mut DeviceBuffer<[f32; 2]>) -> Result<()> {
            ///     let plan = s.library(plan)?;
            ///     // SAFETY: the caller has sized both buffers for the plan.
            ///     unsafe {
            ///         s.call("fft", (signals, spectra), |(signals, spectra)| {
            ///             anyhow::Ok(plan.exec_r2c(&signals, &mut spectra.cast::<float2>()?)?)
            ///         })
            ///     }
            /// }
            /// ```
            pub fn cast<U: DeviceRepr + ValidAsZeroBits + Copy>(self) -> Result<$name<'a, U>> {
                let len = library_len::<U>(self.0.address, self.0.len * size_of::<T>())?;
                Ok($name(Guard { len, ..self.0 }, PhantomData))
            }
        }

        impl<T> DeviceSlice<T> for $name<'_, T> {
            fn len(&self) -> usize {
                self.0.len
            }

            fn stream(&self) -> &Arc<CudaStream> {
                self.0.stream
            }
        }

        impl<T> DevicePtr<T> for $name<'_, T> {
            fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (Address, SyncOnDrop<'a>) {
                self.0.pointer(stream)
            }
        }

        // SAFETY: it pushes a device pointer that outlives the builder.
        unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b $name<'_, T>> for LaunchArgs<'a> {
            fn arg(&mut self, guard: &'b $name<'_, T>) -> &mut Self {
                self.arg(guard.0.argument())
            }
        }

        impl<T> fmt::Debug for $name<'_, T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($name)).field("len", &self.0.len).finish()
            }
        }
    )*};
}
guards!(DeviceRef, DeviceMut);

impl<T> DevicePtrMut<T> for DeviceMut<'_, T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (Address, SyncOnDrop<'a>) {
        self.0.pointer(stream)
    }
}

// SAFETY: it pushes a device pointer that outlives the builder.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b mut DeviceMut<'_, T>> for LaunchArgs<'a> {
    fn arg(&mut self, guard: &'b mut DeviceMut<'_, T>) -> &mut Self {
        self.arg(guard.0.argument())
    }
}

#[cfg(test)]
mod tests {
    use cudarc::cufft::sys::{double2, float2};

    use super::*;

    #[test]
    fn a_cast_needs_whole_aligned_elements_that_any_bits_are_valid_for() {
        assert_eq!(library_len::<float2>(256, 24).unwrap(), 3);
        let refusal = |cast: Result<usize>| cast.unwrap_err().to_string();
        assert!(refusal(library_len::<double2>(256, 24)).contains("not a whole number"));
        assert!(refusal(library_len::<float2>(260, 24)).contains("not aligned"));
        assert!(refusal(library_len::<bool>(256, 24)).contains("not all bits"));
        assert!(refusal(library_len::<(u8, bool)>(256, 24)).contains("not all bits"));
    }
}
