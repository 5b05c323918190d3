//! The copies and fills that a closure can enqueue.

use std::ops::{Range, RangeBounds};

use bytemuck::Pod;

use super::Submission;
use crate::encode::Operand;
use crate::{DeviceBuffer, Download, Error, HostBuffer, Result, Rows, Source, Target, Upload};

impl Submission {
    /// Copies between buffers, views or slots of equal length, in any direction.
    ///
    /// In a copy between device buffers, either may belong to another `Gpu`. It is ordered and kept
    /// alive there as it is here, and the copy is direct if the two devices allow it. If work that
    /// it waits for there fails, so does this submission, and all that reads what it wrote, until a
    /// fill, copy or upload has written all of that buffer anew.
    pub fn copy<T: Pod>(
        &self,
        from: &impl Source<Element = T>,
        to: &mut impl Target<Element = T>,
    ) -> Result<()> {
        self.copy_operand(from.operand(), to.operand())
    }

    pub(super) fn copy_operand(&self, from: Operand<'_>, to: Operand<'_>) -> Result<()> {
        self.encoder.copy(from, to, &self.queue.0.traffic)
    }

    /// Copies a range of a buffer or view to another place in it, which starts at `to`.
    ///
    /// # Errors
    ///
    /// Fails if either range is out of bounds, or the two overlap.
    pub fn copy_within<T: Pod>(
        &self,
        buffer: &mut impl Target<Element = T>,
        from: impl RangeBounds<usize>,
        to: usize,
    ) -> Result<()> {
        let all = buffer.operand();
        let from = all.slice::<T>(from)?;
        self.copy_operand(from, all.slice::<T>(to..to.saturating_add(from.len))?)
    }

    /// Copies any number of ranges of `from`, each to the index of `to` that it comes with.
    ///
    /// It counts as one command for each 10,000 ranges, and moves blocks of a few KiB at nearly the
    /// speed of one large copy. It is fastest if each range starts at a multiple of 16 bytes on
    /// both sides.
    ///
    /// # Errors
    ///
    /// Copies nothing if a range is out of bounds, two targets overlap, or there are more than 2²⁰
    /// ranges.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// let queue = gpu.queue().await?;
    /// let cache = queue.upload(&[0, 1, 2, 3, 4, 5]).await?;
    /// let mut host = gpu.host_buffer(4).await?;
    /// queue.run(|s| s.copy_ranges(&cache, &mut host, [(4..6, 0), (0..2, 2)])).await?;
    /// assert_eq!(host.read().await?, [4, 5, 0, 1]);
    /// # Ok(()) }
    /// ```
    pub fn copy_ranges<T: Pod>(
        &self,
        from: &impl Source<Element = T>,
        to: &mut impl Target<Element = T>,
        ranges: impl IntoIterator<Item = (Range<usize>, usize)>,
    ) -> Result<()> {
        let pin = |bytes| self.queue.0.pools.inline.take(bytes);
        self.encoder
            .copy_ranges::<T>(Some(from.operand()), to.operand(), ranges.into_iter(), pin)
    }

    /// Like [`copy_ranges`](Self::copy_ranges), within one buffer or view. No source may overlap
    /// any target.
    pub fn copy_ranges_within<T: Pod>(
        &self,
        buffer: &mut impl Target<Element = T>,
        ranges: impl IntoIterator<Item = (Range<usize>, usize)>,
    ) -> Result<()> {
        let pin = |bytes| self.queue.0.pools.inline.take(bytes);
        self.encoder
            .copy_ranges::<T>(None, buffer.operand(), ranges.into_iter(), pin)
    }

    /// Copies rows that lie a fixed distance apart, as one command. The first row of each side is
    /// at its start.
    ///
    /// # Errors
    ///
    /// Copies nothing if a pitch is below the width, or the rows do not fit in either side.
    ///
    /// # Examples
    ///
    /// ```
    /// use cuda_await::Rows;
    ///
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// let queue = gpu.queue().await?;
    /// let matrix = queue.upload(&[1, 2, 3, 4, 5, 6]).await?;
    /// let mut host = gpu.host_buffer(4).await?;
    /// let last_two_columns = Rows::new(2, 2).source_pitch(3);
    /// queue.run(|s| s.copy_2d(&matrix.slice(1..)?, &mut host, last_two_columns)).await?;
    /// assert_eq!(host.read().await?, [2, 3, 5, 6]);
    /// # Ok(()) }
    /// ```
    pub fn copy_2d<T: Pod>(
        &self,
        from: &impl Source<Element = T>,
        to: &mut impl Target<Element = T>,
        rows: Rows,
    ) -> Result<()> {
        self.encoder
            .copy_rows::<T>(from.operand(), to.operand(), rows)
    }

    /// Copies a plain slice of up to 1 MiB, or a [`Source`] such as a [`HostBuffer`], into a new buffer
    /// on the device.
    ///
    /// A slice, an array or a `Vec` is read now, so nothing stays borrowed. It goes through pinned
    /// memory that counts against the queue's [room](crate::QueueBuilder::room).
    ///
    /// # Errors
    ///
    /// Refuses a larger slice, for which there is [`Queue::upload`](crate::Queue::upload), and any slice
    /// in a [capture](crate::Queue::capture). Fails as [`alloc_zeroed`](Self::alloc_zeroed) does.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// let input = vec![1, 2, 3];
    /// let last_two = gpu.run(|s| s.download_vec(&s.upload(&input)?.slice(1..)?));
    /// assert_eq!(last_two.await?, [2, 3]);
    /// # Ok(()) }
    /// ```
    pub fn upload<T: Pod>(
        &self,
        from: &(impl Upload<Element = T> + ?Sized),
    ) -> Result<DeviceBuffer<T>> {
        from.upload(self)
    }

    /// Copies all of `from` to the start of `to`, which may be longer.
    ///
    /// Return the [`Download`], and `.await` gives the copied elements as a slice of `to`. For a
    /// future that borrows nothing, [`copy`](Self::copy) instead, and return the buffer itself.
    pub fn download<'a, T: Pod>(
        &self,
        from: &impl Source<Element = T>,
        to: &'a mut HostBuffer<T>,
    ) -> Result<Download<'a, T>> {
        let len = from.operand().len;
        if len > to.len() {
            return Err(Error::invalid(format!(
                "the source has {len} elements, and the host buffer only {}",
                to.len()
            )));
        }
        self.copy(from, &mut to.slice_mut(..len)?)?;
        Ok(Download { host: to, len })
    }

    /// Sets every element to `value`.
    pub fn fill<T: Pod>(&self, target: &mut impl Target<Element = T>, value: T) -> Result<()> {
        self.encoder
            .fill(target.operand(), bytemuck::bytes_of(&value))
    }
}
