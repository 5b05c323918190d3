//! cudarc's slices: using them in our work, and converting them.
//!
//! cudarc's event tracking may be off, and is separate for each `CudaContext` value. So all order
//! goes through the slice's own stream.

use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{
    CudaContext, CudaSlice, CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, SyncOnDrop,
};

use super::allocation::Home;
use super::{DeviceBuffer, DevicePool, Kept, Operand, Source};
use crate::driver::{Address, Bound, Signal, Stream};
use crate::poller::Work;
use crate::{Error, Refused, Result};

/// Makes safe cudarc calls. They would first return an error that an earlier `Drop` stored, and
/// skip their own work, so that error is set aside meanwhile.
fn isolated<T>(context: &CudaContext, calls: impl FnOnce() -> T) -> Result<T> {
    let earlier = context.check_err();
    let value = calls();
    let outcome = context.check_err();
    context.record_err(earlier);
    Ok(outcome.map(|()| value)?)
}

/// A slice while work uses it.
pub(crate) struct Loan<'a> {
    pub(crate) address: Address,
    stream: &'a CudaStream,
    raw: Stream,
    /// Dropping it records the use in cudarc's own events, if it tracks them.
    tracking: SyncOnDrop<'a>,
}

impl<'a> Loan<'a> {
    pub(crate) fn shared<T>(
        work: &Work,
        slice: &'a impl DevicePtr<T>,
        stream: &'a CudaStream,
    ) -> Result<Self> {
        Self::open(work, stream, || slice.device_ptr(stream))?.joined(work)
    }

    pub(crate) fn exclusive<T>(
        work: &Work,
        slice: &'a mut impl DevicePtrMut<T>,
        stream: &'a CudaStream,
    ) -> Result<Self> {
        Self::open(work, stream, || slice.device_ptr_mut(stream))?.joined(work)
    }

    /// Orders `work` after all that the slice has been used for.
    fn joined(self, work: &Work) -> Result<Self> {
        if self.raw == Stream::PER_THREAD {
            return Err(Error::invalid(
                "the slice is on the per-thread stream, which is another stream on each thread; \
                 convert it with `Gpu::adopt_slice`, on the thread that last used it",
            ));
        }
        // SAFETY: the stream is borrowed, and of this context.
        if unsafe { work.join(self.raw) }? {
            work.count(0)?;
        }
        Ok(self)
    }

    /// Orders the slice's stream after all that the slice has been used for.
    fn open(
        work: &Work,
        stream: &'a CudaStream,
        pointer: impl FnOnce() -> (Address, SyncOnDrop<'a>),
    ) -> Result<Self> {
        work.refuse_in_graph("a cudarc slice, as it could not keep it alive")?;
        let raw = stream.describe().stream_in(work.engine().driver());
        let raw = raw.map_err(|error| error.during("using a cudarc slice"))?;
        // SAFETY: the stream is borrowed, and of this context.
        work.call(|driver, _| unsafe { driver.refuse_capturing(raw) })?;
        let (address, tracking) = isolated(stream.context(), pointer)?;
        Ok(Self {
            address,
            stream,
            raw,
            tracking,
        })
    }

    /// Orders what the slice is used for next, its free too, after `work` so far.
    pub(crate) fn close(self, work: &Work) -> Result<()> {
        // SAFETY: the stream is borrowed, and of this context.
        unsafe { work.fork(self.raw) }?;
        self.end()
    }

    /// Ends a loan that needs no order, as the work holds the slice.
    fn end(self) -> Result<()> {
        isolated(self.stream.context(), || drop(self.tracking))
    }
}

/// A slice that nobody can write or free while work holds a share of it.
pub(super) trait SharedSlice: Sync {
    fn bind(&self, work: &Work) -> Result<Address>;
}

impl<T: Pod + Send + Sync> SharedSlice for Arc<CudaSlice<T>> {
    fn bind(&self, work: &Work) -> Result<Address> {
        let loan = Loan::shared(work, &**self, CudaSlice::stream(self))?;
        work.hold(Kept::new(Arc::clone(self)).0);
        let address = loan.address;
        loan.end().map(|()| address)
    }
}

impl<T: Pod + Send + Sync> Source for Arc<CudaSlice<T>> {
    type Element = T;

    fn operand(&self) -> Operand<'_> {
        Operand::cudarc(self, DeviceSlice::num_bytes(&**self), CudaSlice::len(self))
    }
}

impl<T: Pod> DeviceBuffer<T> {
    /// Takes over a slice. `work`, which is empty, ends with all that it has been used for.
    pub(crate) fn adopt(
        pool: &Arc<DevicePool>,
        work: &Work,
        mut slice: CudaSlice<T>,
    ) -> Result<Self, Refused<CudaSlice<T>>> {
        let stream = Arc::clone(slice.stream());
        let loan = Loan::open(work, &stream, || slice.device_ptr_mut(&stream));
        // SAFETY: we keep the stream alive.
        let end_with = |loan: Loan<'_>| unsafe { work.end_on(loan.raw) }.and(loan.end());
        if let Err(error) = loan.and_then(end_with) {
            return Err(Refused::new(error, slice));
        }
        let (len, bytes) = (slice.len(), slice.num_bytes());
        let allocation = pool.adopt(slice.leak(), bytes);
        work.hold(Arc::clone(&allocation) as _);
        Ok(Self {
            allocation,
            len,
            element: PhantomData,
        })
    }

    /// Turns this into a cudarc slice on `stream`, with no copy and no wait on the host.
    ///
    /// `stream` waits on the device for all work that is using the buffer. The per-thread stream
    /// stands for that of the calling thread, so use and drop such a slice on this thread.
    ///
    /// # Errors
    ///
    /// Gives the buffer back if `stream` is of another context, or a [`Graph`](crate::Graph) still
    /// holds the buffer.
    pub fn into_cudarc(self, stream: &Arc<CudaStream>) -> Result<CudaSlice<T>, Refused<Self>> {
        match self.give_to(stream) {
            Ok(slice) => Ok(slice),
            Err(error) => Err(Refused::new(error, self)),
        }
    }

    fn give_to(&self, stream: &Arc<CudaStream>) -> Result<CudaSlice<T>> {
        let (allocation, marks) = (&self.allocation, self.allocation.own_marks());
        let (engine, driver) = (allocation.engine(), allocation.engine().driver());
        let raw = stream.describe().stream_in(driver)?;
        if marks.is_in_a_graph() {
            return Err(Error::invalid("a graph holds the buffer; drop it first"));
        }
        marks.blocker(crate::poller::Access::Write)?;
        let _bound = Bound::new(driver)?;
        // SAFETY: the stream is borrowed, and its context is bound.
        unsafe {
            driver.refuse_capturing(raw)?;
            for user in marks.users() {
                user.order_before(raw, engine)?;
            }
        }
        let mut slice = None;
        let converted = isolated(stream.context(), || {
            // SAFETY: the memory holds `len` elements, and from here only the slice frees it.
            let upgrade = || unsafe { stream.upgrade_device_ptr(allocation.address(), self.len) };
            // cudarc unwraps the creation of the slice's events.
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
        if let Home::Device(pool) = allocation.home() {
            pool.forget(allocation.bytes());
        }
        Ok(slice)
    }
}
