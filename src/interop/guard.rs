//! Our buffers and streams, as cudarc's launch builder and libraries accept them.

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
/// It implements cudarc's `DevicePtr`, and its launch builder accepts `&guard`.
pub struct DeviceRef<'a, T>(Guard<'a>, PhantomData<&'a [T]>);

/// A buffer that cudarc may read and write, from [`Submission::device_mut`].
///
/// It implements cudarc's `DevicePtrMut`, and its launch builder accepts `&mut guard`.
pub struct DeviceMut<'a, T>(Guard<'a>, PhantomData<&'a mut [T]>);

struct Guard<'a> {
    encoder: &'a Encoder,
    stream: &'a Arc<CudaStream>,
    address: Address,
    len: usize,
}

impl Submission {
    /// Returns the queue's stream, for cudarc's launch builder and for library handles.
    ///
    /// What is enqueued on it inside the closure is part of this work, but does not count against
    /// the queue's room. Other code can use the stream at any time, so from then on the queue makes no
    /// [chains](crate::GpuBuilder::chains).
    ///
    /// On the simulator this fails with [`Unavailable`](ErrorKind::Unavailable).
    pub fn stream(&self) -> Result<&Arc<CudaStream>> {
        self.encoder.expose()?;
        self.queue.0.stream.get().cudarc.as_ref().ok_or_else(|| {
            let message = "the simulator has no cudarc stream; this needs a real GPU";
            Error::new(ErrorKind::Unavailable, message)
        })
    }

    /// Lends a buffer to cudarc for reading, and holds it until the work is done.
    ///
    /// A safe cudarc or cuBLAS call on another stream is ordered with this work, before and after.
    /// The launch builder does not say which stream it uses, so launch on [`stream`](Self::stream).
    /// A use that cannot be ordered, as in another context, fails the closure and leaks all that
    /// it holds. What it only read can still be read.
    pub fn device_ref<'a, S: Source>(&'a self, source: &'a S) -> Result<DeviceRef<'a, S::Element>> {
        let guard = self.guard(source.operand(), Use::Read)?;
        Ok(DeviceRef(guard, PhantomData))
    }

    /// Like [`device_ref`](Self::device_ref), for writing too.
    pub fn device_mut<'a, S: Target>(
        &'a self,
        target: &'a mut S,
    ) -> Result<DeviceMut<'a, S::Element>> {
        let guard = self.guard(S::operand(target), Use::Update)?;
        Ok(DeviceMut(guard, PhantomData))
    }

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
    fn pointer<'a>(&'a self, stream: &'a CudaStream) -> (Address, SyncOnDrop<'a>) {
        let side = self
            .side_stream(stream)
            .inspect_err(|error| self.fail(error));
        let end = side.ok().flatten().map(|side| (&side.end, &*side.stream));
        (self.address, SyncOnDrop::Record(end))
    }

    fn argument(&self) -> &Address {
        let joined = self.encoder.join_side_streams();
        joined.unwrap_or_else(|error| self.fail(&error));
        &self.address
    }

    /// cudarc's traits cannot fail, so its call goes ahead, and the closure fails when it ends.
    fn fail(&self, error: &Error) {
        let error = error.clone().during("lending a buffer to another stream");
        self.encoder.uncover(error);
    }

    /// Orders a call on `stream` after the work so far, and returns what cudarc must then record.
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

/// cudarc records `end` on `stream` each time it has enqueued a call. Both are of a context view
/// that always tracks events, whatever the program's own setting is.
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

/// How many `U`s the memory holds, if whatever it contains can be seen as those.
fn library_len<U>(address: Address, bytes: usize) -> Result<usize> {
    // cudarc's types cannot be required to be `Pod`. But a type has invalid bit patterns just if `Option`
    // can keep its `None` in one.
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
            /// Fails unless the memory is a whole number of `U`s, and is aligned for them. A type that
            /// some bits are not valid for, such as `bool`, is refused.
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
