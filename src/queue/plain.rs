//! Uploading and downloading small slices and `Vec`s inside a closure.
//!
//! The device cannot copy ordinary memory without blocking the host, so the data goes through
//! pinned memory from the inline pool. A closure cannot wait for that pool, so each copy is limited
//! to 1 MiB and counts against the queue's room.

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
/// Data that [`Submission::upload`] can copy to the device: a slice, an array, a `Vec`, or any
/// [`Source`].
///
/// This trait is sealed. See [`Submission::upload`] for an example.
pub trait Upload {
    /// The type of its elements.
    type Element: Pod;

    #[doc(hidden)]
    fn upload(&self, submission: &Submission) -> Result<DeviceBuffer<Self::Element>>;
}

impl<S: Source> Upload for S {
    type Element = S::Element;

    fn upload(&self, submission: &Submission) -> Result<DeviceBuffer<S::Element>> {
        let mut buffer = submission.allocate(self.operand().len, IfShort::AcceptLarger)?;
        submission.copy(self, &mut buffer).map(|()| buffer)
    }
}

impl<T: Pod> Upload for [T] {
    type Element = T;

    fn upload(&self, submission: &Submission) -> Result<DeviceBuffer<T>> {
        submission.upload_slice(self, IfShort::AcceptLarger)
    }
}

impl<T: Pod, const N: usize> Upload for [T; N] {
    type Element = T;

    fn upload(&self, submission: &Submission) -> Result<DeviceBuffer<T>> {
        submission.upload_slice(self, IfShort::AcceptLarger)
    }
}

impl<T: Pod> Upload for Vec<T> {
    type Element = T;

    fn upload(&self, submission: &Submission) -> Result<DeviceBuffer<T>> {
        submission.upload_slice(self, IfShort::AcceptLarger)
    }
}

/// A payload that delivers downloaded elements as a new `Vec`.
///
/// Return it from the closure, and `.await` gives the `Vec`. See [`Submission::download_vec`],
/// which makes it, for an example.
#[must_use = "return it from the closure to get the elements"]
pub struct DownloadVec<T> {
    downloaded: Arc<Downloaded>,
    len: usize,
    element: PhantomData<T>,
}

/// The bytes of a download, shared by the payload and the submission that copies them.
struct Downloaded {
    pool: Arc<InlinePool>,
    bytes: Mutex<Bytes>,
    /// Says which work the payload must wait for, and whose failure fails it. The region's own
    /// marks cannot serve, as the bytes may move out of the region.
    marks: Marks,
}

/// Where a download's bytes are.
enum Bytes {
    /// In the pinned memory that the device copies to.
    Pinned(Arc<Region>),
    /// On the heap. They were moved there after the copy, to free the pinned memory.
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

impl Tracked for Downloaded {
    fn marks(&self) -> &Marks {
        &self.marks
    }
}

impl Resource for Downloaded {
    fn depend_on(&self, sources: &[Point], _: Access) {
        self.marks.add_sources(sources);
    }

    fn leak(&self, _: &Engine, cause: &Error, access: Access) {
        self.marks.set_leaked(cause, access);
    }

    /// Moves the bytes to the heap when the submission ends, if the inline pool is short of memory.
    ///
    /// From here on the queue's room no longer limits this pinned memory, and the future may not be
    /// polled for a long time. If the payload is already gone, there is nothing to move.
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
        visit.marks(&self.downloaded.marks);
    }

    fn deliver(self, _: &Done) -> Result<Vec<T>> {
        let bytes = self.downloaded.bytes.lock();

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
    /// Copies a buffer or view of up to 1 MiB to the host, as a new `Vec`.
    ///
    /// Return the [`DownloadVec`] from the closure, and `.await` gives the `Vec`. The elements go
    /// through pinned memory, each 256 KiB of which counts as a command against the queue's
    /// [room](crate::QueueBuilder::room). For more data, use [`download`](Self::download) or
    /// [`Queue::download`](crate::Queue::download).
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if `from` is larger than 1 MiB,
    /// or inside a [capture](crate::Queue::capture). The [errors of any command](Self#errors) also
    /// apply.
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

    /// Does the work of `download_vec`. The caller makes sure that the operand's elements are `T`s.
    pub(super) fn download_operand<T: Pod>(&self, from: Operand<'_>) -> Result<DownloadVec<T>> {
        let instead = "`Submission::download` into a `HostBuffer`, or `Queue::download`";
        let staged = Arc::new(self.inline_memory(from.bytes, instead)?);
        self.copy_operand(from, Operand::whole(&staged, from.len))?;
        let downloaded = Arc::new(Downloaded {
            pool: Arc::clone(&self.queue.0.pools.inline),
            bytes: Mutex::new(Bytes::Pinned(staged)),
            marks: Marks::new(),
        });
        self.encoder.hold_and_mark(Arc::clone(&downloaded) as _);
        Ok(DownloadVec {
            downloaded,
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

    /// Takes pinned memory for a plain slice. If the slice is too large, the error suggests
    /// `instead`.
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
