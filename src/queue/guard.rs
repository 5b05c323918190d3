//! Our buffers and streams, as cudarc's launch builder and libraries accept them.

use std::cell::RefCell;
use std::fmt;
use std::marker::PhantomData;
use std::rc::Rc;
use std::sync::Arc;

use cudarc::driver::{
    CudaEvent, CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, LaunchArgs, PushKernelArg,
    SyncOnDrop,
};

use super::Submission;
use crate::driver::{Address, Event, Signal};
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
        let stream = self.work.lane().shared_stream().cudarc.as_ref();
        stream.ok_or_else(|| {
            let message = "the simulator has no cudarc stream; this needs a real GPU";
            Error::new(ErrorKind::Unavailable, message)
        })
    }

    /// Lends a buffer to cudarc for reading, and holds it until the work is done.
    ///
    /// A safe cudarc or cuBLAS call on another stream is ordered with this work, before and after.
    /// The launch builder does not say which stream it uses, so launch on [`stream`](Self::stream).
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
        if stream.cu_stream() == self.stream.cu_stream()
            && stream.context() == self.stream.context()
        {
            return (self.address, SyncOnDrop::Record(None));
        }
        let excursion = excursions.start(work, stream);
        let end = excursion.map(|excursion| (&excursion.end, &*excursion.stream));
        (self.address, SyncOnDrop::Record(end))
    }
}

/// Uses of guards on other streams, which the work must cover.
#[derive(Default)]
pub(super) struct Excursions {
    /// Only ever added to.
    started: RefCell<Vec<Rc<Excursion>>>,
    failure: RefCell<Option<Error>>,
}

/// cudarc records `end` on `stream` once it has enqueued its call. Both are of a context view that
/// always tracks events, whatever the program's own setting is.
struct Excursion {
    stream: Arc<CudaStream>,
    end: CudaEvent,
}

impl Excursions {
    /// cudarc's trait cannot fail, so a failure is kept for the end of the closure.
    fn start(&self, work: &Work, stream: &CudaStream) -> Option<&Excursion> {
        let start = || -> Result<Rc<Excursion>> {
            let driver = work.engine().driver();
            let raw = stream.describe().stream_in(driver)?;
            let context = driver.real()?.tracking_context();
            // SAFETY: the stream is of this context. Its view is used only while it is borrowed.
            let stream = unsafe {
                work.fork(raw)?;
                context.wrap_borrowed_stream(stream.cu_stream())
            };
            let end = context.new_event(None)?;
            Ok(Rc::new(Excursion { stream, end }))
        };
        let started = start().map_err(|error| self.failure.replace(Some(error)));
        let excursion = Rc::as_ptr(self.started.borrow_mut().push_mut(started.ok()?));
        // SAFETY: the list keeps it for as long as `self` lives.
        Some(unsafe { &*excursion })
    }

    /// Makes `work` wait for them all. If that cannot be done, its memory is leaked.
    pub(super) fn join(&self, work: &Work) -> Result<()> {
        let mut result = self.failure.take().map_or(Ok(()), Err);
        for Excursion { end, .. } in self.started.borrow().iter().map(Rc::as_ref) {
            let recorded = end.context().check_err().map_err(Error::from);
            let event = Event(end.cu_event() as usize);
            // SAFETY: we own the event.
            let waited = work.call(|driver, stream| unsafe { driver.wait(stream, event) });
            result = result.and(recorded).and(waited);
        }
        result
            .map_err(|error| error.during("lending a buffer to another stream"))
            .inspect_err(|cause| work.leak_held(cause))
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
                self.arg(&guard.0.address)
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
        self.arg(&guard.0.address)
    }
}
