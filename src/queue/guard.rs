//! Our buffers and streams, as cudarc's launch builder and libraries accept them.

use std::cell::RefCell;
use std::fmt;
use std::marker::PhantomData;
use std::rc::Rc;
use std::sync::Arc;

use cudarc::driver::{
    CudaEvent, CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, LaunchArgs, PushKernelArg,
    SyncOnDrop, result,
};

use super::Submission;
use crate::driver::{Address, Event, Signal, Stream};
use crate::memory::Operand;
use crate::poller::{Access, Work};
use crate::{Error, ErrorKind, Result, Source, Target};

/// A buffer that cudarc may read, from [`Submission::device_ref`].
///
/// It implements cudarc's `DevicePtr`, and its launch builder accepts `&guard`.
pub struct DeviceRef<'a, T>(Guard<'a>, PhantomData<&'a [T]>);

/// A buffer that cudarc may read and write, from [`Submission::device_mut`].
///
/// It implements cudarc's `DevicePtrMut`, and its launch builder accepts `&mut guard`.
pub struct DeviceMut<'a, T>(Guard<'a>, PhantomData<&'a mut [T]>);

struct Guard<'a> {
    submission: &'a Submission,
    stream: &'a Arc<CudaStream>,
    address: Address,
    len: usize,
}

impl Submission {
    /// Returns the queue's stream, for cudarc's launch builder and for library handles.
    ///
    /// What is enqueued on it inside the closure is part of this work, but does not count against
    /// the queue's room. On the simulator this fails with [`Unavailable`](ErrorKind::Unavailable).
    pub fn stream(&self) -> Result<&Arc<CudaStream>> {
        self.work.lane().expose().ok_or_else(|| {
            let message = "the simulator has no cudarc stream; this needs a real GPU";
            Error::new(ErrorKind::Unavailable, message)
        })
    }

    /// Lends a buffer to cudarc for reading, and holds it until the work is done.
    ///
    /// A safe cudarc or cuBLAS call on another stream is ordered with this work, before and after.
    /// The launch builder does not say which stream it uses, so launch on [`stream`](Self::stream).
    /// A use that cannot be ordered, as in another context, fails the closure and leaks all that
    /// it holds.
    pub fn device_ref<'a, S: Source>(&'a self, source: &'a S) -> Result<DeviceRef<'a, S::Element>> {
        let guard = self.guard(source.operand(), Access::Read)?;
        Ok(DeviceRef(guard, PhantomData))
    }

    /// Like [`device_ref`](Self::device_ref), for writing too.
    pub fn device_mut<'a, S: Target>(
        &'a self,
        target: &'a mut S,
    ) -> Result<DeviceMut<'a, S::Element>> {
        let guard = self.guard(S::operand(target), Access::Write)?;
        Ok(DeviceMut(guard, PhantomData))
    }

    fn guard(&self, operand: Operand<'_>, access: Access) -> Result<Guard<'_>> {
        let stream = self.stream()?;
        let address = operand.bind(&self.work, access)?;
        // It stands for the foreign call that is about to be made.
        self.work.count(operand.bytes as u64)?;
        Ok(Guard {
            submission: self,
            stream,
            address,
            len: operand.len,
        })
    }
}

impl Guard<'_> {
    fn pointer<'a>(&'a self, stream: &'a CudaStream) -> (Address, SyncOnDrop<'a>) {
        let Submission {
            work, excursions, ..
        } = self.submission;
        let end = excursions.start(work, stream).unwrap_or_else(|error| {
            Excursions::fail(work, error);
            None
        });
        (self.address, SyncOnDrop::Record(end))
    }

    fn argument(&self) -> &Address {
        let work = &self.submission.work;
        work.rejoin()
            .unwrap_or_else(|error| Excursions::fail(work, error));
        &self.address
    }
}

/// Uses of guards on other streams, which the work must cover.
#[derive(Default)]
pub(super) struct Excursions {
    /// One for each stream. Only ever added to.
    started: RefCell<Vec<Rc<Excursion>>>,
}

/// cudarc records `end` on `stream` each time it has enqueued a call. Both are of a context view
/// that always tracks events, whatever the program's own setting is.
struct Excursion {
    stream: Arc<CudaStream>,
    end: CudaEvent,
}

impl Excursions {
    /// Orders a call on `stream` after the work so far, and returns what cudarc must then record.
    fn start(&self, work: &Work, stream: &CudaStream) -> Result<Option<(&CudaEvent, &CudaStream)>> {
        let driver = work.engine().driver();
        let raw = stream.describe().stream_in(driver)?;
        let context = driver.real()?.tracking_context();
        // For a copy between contexts cudarc names our stream, but uses one of the current context.
        if result::ctx::get_current()? != Some(context.cu_ctx()) {
            return Err(Error::invalid(
                "the call is made in another context; copy through the host",
            ));
        }
        // SAFETY: the stream is borrowed, and of this context.
        unsafe { work.fork(raw) }?;
        if raw == work.lane().stream() {
            return Ok(None);
        }
        let mut started = self.started.borrow_mut();
        let is_this = |other: &&Rc<Excursion>| Stream(other.stream.cu_stream() as usize) == raw;
        let excursion = match started.iter().find(is_this) {
            Some(known) => Rc::as_ptr(known),
            None => {
                let end = context.new_event(None)?;
                // SAFETY: the event lives until `end`. The view is used only while the stream is
                // borrowed.
                let stream = unsafe {
                    work.add_detour(Event(end.cu_event() as usize));
                    context.wrap_borrowed_stream(stream.cu_stream())
                };
                Rc::as_ptr(started.push_mut(Rc::new(Excursion { stream, end })))
            }
        };
        // SAFETY: the list keeps it for as long as `self` lives.
        let Excursion { stream, end } = unsafe { &*excursion };
        Ok(Some((end, stream)))
    }

    /// cudarc's traits cannot fail, so its call goes ahead, and the closure fails when it ends.
    fn fail(work: &Work, error: Error) {
        work.uncover(error.during("lending a buffer to another stream"));
    }

    /// Makes `work` wait for them all. Dropping an event binds its context, so `work` is still open.
    pub(super) fn end(self, work: &Work) -> Result<()> {
        let mut result = work.end_detours();
        if let Some(excursion) = self.started.borrow().first() {
            result = result.and(excursion.end.context().check_err().map_err(Error::from));
        }
        result.unwrap_or_else(|error| Self::fail(work, error));
        work.check_covered()
    }
}

macro_rules! guards {
    ($($name:ident),*) => {$(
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
