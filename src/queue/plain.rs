//! Small plain slices in a closure, which go through the inline pool.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;

use super::Submission;
use crate::encode::Operand;
use crate::future::{Done, Visit};
use crate::memory::{IfShort, InlinePool};
use crate::runtime::{Coop, Engine, PIECE_BYTES};
use crate::sync::Mutex;
use crate::timeline::{Access, Point, Resource};
use crate::track::{Marks, Region, Tracked};
use crate::{Deliver, DeviceBuffer, Error, Result, Source};

/// What [`Submission::upload`] copies: any [`Source`], and slices, arrays and `Vec`s.
///
/// This trait is sealed.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be uploaded",
    note = "pass a slice as `&values[..]`, or a buffer as `&buffer`"
)]
pub trait Upload {
    /// The type of its elements.
    type Element: Pod;

    #[doc(hidden)]
    fn upload(&self, submission: &Submission) -> Result<DeviceBuffer<Self::Element>>;
}

impl<S: Source> Upload for S {
    type Element = S::Element;

    fn upload(&self, submission: &Submission) -> Result<DeviceBuffer<S::Element>> {
        let mut buffer = submission.allocate(self.operand().len, IfShort::MakeDo)?;
        submission.copy(self, &mut buffer).map(|()| buffer)
    }
}

impl<T: Pod> Upload for [T] {
    type Element = T;

    fn upload(&self, submission: &Submission) -> Result<DeviceBuffer<T>> {
        submission.upload_slice(self, IfShort::MakeDo)
    }
}

impl<T: Pod, const N: usize> Upload for [T; N] {
    type Element = T;

    fn upload(&self, submission: &Submission) -> Result<DeviceBuffer<T>> {
        submission.upload_slice(self, IfShort::MakeDo)
    }
}

impl<T: Pod> Upload for Vec<T> {
    type Element = T;

    fn upload(&self, submission: &Submission) -> Result<DeviceBuffer<T>> {
        submission.upload_slice(self, IfShort::MakeDo)
    }
}

/// A copy into a new `Vec`, from [`Submission::download_vec`].
///
/// Return it from the closure, and `.await` gives the `Vec`.
#[must_use = "return it from the closure to get the elements"]
pub struct DownloadVec<T> {
    arrival: Arc<Arrival>,
    len: usize,
    element: PhantomData<T>,
}

/// The bytes of a download, which its submission holds too.
struct Arrival {
    pool: Arc<InlinePool>,
    bytes: Mutex<Bytes>,
    /// The payload waits for these, and fails with their sources, wherever the bytes are.
    marks: Marks,
}

enum Bytes {
    Pinned(Arc<Region>),
    /// The copy is done, and its pinned memory was needed.
    Moved(Vec<u8>),
}

impl Bytes {
    /// # Safety
    ///
    /// The copy is done.
    unsafe fn get(&self) -> &[u8] {
        match self {
            Self::Pinned(region) if region.bytes() == 0 => &[],
            // SAFETY: the caller's promise, and nothing else ever writes the region.
            Self::Pinned(region) => unsafe {
                std::slice::from_raw_parts(region.address() as *const u8, region.bytes())
            },
            Self::Moved(bytes) => bytes,
        }
    }
}

impl Tracked for Arrival {
    fn marks(&self) -> &Marks {
        &self.marks
    }
}

impl Resource for Arrival {
    fn depend_on(&self, sources: &[Point], _: Access) {
        self.marks.add_sources(sources);
    }

    fn leak(&self, _: &Engine, cause: &Error, access: Access) {
        self.marks.set_leaked(cause, access);
    }
    /// Room no longer bounds the pinned memory from here on, and the future may not be polled for
    /// long. So if the pool is short, the bytes move out of it now.
    fn release(self: Arc<Self>) {
        if !self.pool.has_grown() || Arc::strong_count(&self) == 1 {
            return;
        }
        let mut bytes = self.bytes.lock();
        if let Bytes::Pinned(_) = &*bytes {
            // SAFETY: the submission that made the copy has ended.
            let moved = Bytes::Moved(unsafe { bytes.get() }.to_vec());
            let pinned = std::mem::replace(&mut *bytes, moved);
            drop((bytes, pinned));
        }
    }
}

impl<T: Pod> Deliver for DownloadVec<T> {
    type Output = Vec<T>;

    fn visit(&mut self, visit: &mut Visit<'_>) {
        visit.marks(&self.arrival.marks);
    }

    fn deliver(self, _: &Done) -> Result<Vec<T>> {
        let bytes = self.arrival.bytes.lock();

        // SAFETY: all work that the payload was given to is done.
        let all = unsafe { bytes.get() };
        Coop::charge(all.len());
        let mut values = Vec::<T>::with_capacity(self.len);
        // SAFETY: the bytes are those of `len` elements, and any bytes are a `T`.
        unsafe {
            values
                .as_mut_ptr()
                .cast::<u8>()
                .copy_from_nonoverlapping(all.as_ptr(), all.len());
            values.set_len(self.len);
        }
        Ok(values)
    }
}

impl<T> fmt::Debug for DownloadVec<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DownloadVec")
            .field("len", &self.len)
            .finish()
    }
}

impl Submission {
    /// Copies a buffer or view of up to 1 MiB to the host.
    ///
    /// Return the [`DownloadVec`], and `.await` gives the elements as a `Vec`. They go through pinned
    /// memory that counts against the queue's [room](crate::QueueBuilder::room).
    ///
    /// # Errors
    ///
    /// Refuses a larger source, for which there are [`download`](Self::download) and
    /// [`Queue::download`](crate::Queue::download), and any in a [capture](crate::Queue::capture).
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// let zeros: Vec<u8> = gpu.run(|s| s.download_vec(&s.alloc_zeroed(2)?)).await?;
    /// assert_eq!(zeros, [0, 0]);
    /// # Ok(()) }
    /// ```
    pub fn download_vec<T: Pod>(&self, from: &impl Source<Element = T>) -> Result<DownloadVec<T>> {
        self.download_operand(from.operand())
    }

    /// The operand's elements are `T`s.
    pub(super) fn download_operand<T: Pod>(&self, from: Operand<'_>) -> Result<DownloadVec<T>> {
        let instead = "`Submission::download` into a `HostBuffer`, or `Queue::download`";
        let staged = Arc::new(self.inline_memory(from.bytes, instead)?);
        self.copy_operand(from, Operand::whole(&staged, from.len))?;
        let arrival = Arc::new(Arrival {
            pool: Arc::clone(&self.queue.0.pools.inline),
            bytes: Mutex::new(Bytes::Pinned(staged)),
            marks: Marks::new(),
        });
        self.encoder.hold_and_mark(Arc::clone(&arrival) as _);
        Ok(DownloadVec {
            arrival,
            len: from.len,
            element: PhantomData,
        })
    }

    pub(super) fn upload_slice<T: Pod>(
        &self,
        from: &[T],
        if_short: IfShort,
    ) -> Result<DeviceBuffer<T>> {
        let bytes: &[u8] = bytemuck::cast_slice(from);
        let instead = "`Queue::upload` before the closure, or a `HostBuffer`";
        let mut staged = self.inline_memory(bytes.len(), instead)?;
        let buffer = self.allocate(from.len(), if_short)?;
        staged.host_bytes()?.copy_from_slice(bytes);
        Coop::charge(bytes.len());
        self.copy_operand(
            Operand::whole(&Arc::new(staged), from.len()),
            buffer.operand(),
        )?;
        Ok(buffer)
    }

    /// Takes pinned memory for a plain slice. If that is refused, the error says what to use `instead`.
    fn inline_memory(&self, bytes: usize, instead: &str) -> Result<Region> {
        if self.encoder.is_capturing() {
            return Err(Error::invalid(
                "a graph cannot capture a copy of a plain slice or a `Vec`; use a `HostBuffer`",
            ));
        }
        if bytes > PIECE_BYTES {
            return Err(Error::invalid(format!(
                "a closure copies at most {PIECE_BYTES} bytes of a plain slice, not {bytes}; use {instead}"
            )));
        }
        self.encoder.count_inline_memory(bytes)?;
        self.queue.0.pools.inline.take(bytes)
    }
}
