//! The copies and fills that a closure can enqueue.

use std::ops::{Range, RangeBounds};

use bytemuck::Pod;

use super::Submission;
use crate::encode::Operand;
use crate::{DeviceBuffer, Download, Error, HostBuffer, Result, Rows, Source, Target, Upload};

impl Submission {
    /// Copies all elements of `from` into `to`, which must have the same length.
    ///
    /// Each side may be a buffer, a view or a slot, on the device or in pinned host memory.
    /// To copy a plain slice into an existing buffer, write `s.copy(&s.upload(values)?, &mut x)`.
    ///
    /// In a copy between device buffers, either buffer may belong to another `Gpu`. It is kept
    /// alive and ordered with that `Gpu`'s work as usual, and the copy is direct if the two devices
    /// allow it. If work that the copy waits for on the other `Gpu` fails, so does this submission.
    /// So does any work that reads what this submission wrote, until a fill, copy or upload has
    /// overwritten that whole buffer.
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if the lengths differ, if the
    /// two sides overlap, or if a [capture](crate::Queue::capture) uses a buffer of another `Gpu`.
    /// The [errors of any command](Self#errors) also apply.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// # let queue = gpu.queue().await?;
    /// let from = queue.upload(&[1, 2, 3]).await?;
    /// let mut to = queue.alloc_zeroed(2).await?;
    /// queue.run(|s| s.copy(&from.slice(1..)?, &mut to)).await?;
    /// assert_eq!(queue.download(&to).await?, [2, 3]);
    /// # Ok(()) }
    /// ```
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

    /// Copies the range `from` of a buffer or view to the position `to` in the same buffer or view.
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if either range is out of
    /// bounds, or if the two overlap. The [errors of any command](Self#errors) also apply.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// # let queue = gpu.queue().await?;
    /// let mut x = queue.upload(&[1, 2, 0, 0]).await?;
    /// queue.run(|s| s.copy_within(&mut x, ..2, 2)).await?;
    /// assert_eq!(queue.download(&x).await?, [1, 2, 1, 2]);
    /// # Ok(()) }
    /// ```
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

    /// Copies many ranges of `from` into `to` with one command.
    ///
    /// Each item of `ranges` is a range of `from`, and the index in `to` at which its copy starts.
    ///
    /// Blocks of a few KiB move at nearly the speed of one large copy, and fastest if each starts
    /// at a multiple of 16 bytes on both sides. Against the queue's room, the copy counts as one
    /// command for each 10,000 ranges.
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput), and copies nothing, if a range
    /// is out of bounds, two targets overlap, or there are more than 2²⁰ ranges. The [errors of any
    /// command](Self#errors) also apply.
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

    /// Copies many ranges of a buffer or view to other positions in it, with one command.
    ///
    /// `ranges` and the cost are as for [`copy_ranges`](Self::copy_ranges).
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput), and copies nothing, if any
    /// source overlaps any target. Otherwise it fails as [`copy_ranges`](Self::copy_ranges) does.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// # let queue = gpu.queue().await?;
    /// let mut cache = queue.upload(&[1, 2, 3, 0, 0, 0]).await?;
    /// queue.run(|s| s.copy_ranges_within(&mut cache, [(0..2, 4), (2..3, 3)])).await?;
    /// assert_eq!(queue.download(&cache).await?, [1, 2, 3, 3, 1, 2]);
    /// # Ok(()) }
    /// ```
    pub fn copy_ranges_within<T: Pod>(
        &self,
        buffer: &mut impl Target<Element = T>,
        ranges: impl IntoIterator<Item = (Range<usize>, usize)>,
    ) -> Result<()> {
        let pin = |bytes| self.queue.0.pools.inline.take(bytes);
        self.encoder
            .copy_ranges::<T>(None, buffer.operand(), ranges.into_iter(), pin)
    }

    /// Copies rows that lie a fixed distance apart, such as some columns of a matrix, with one
    /// command.
    ///
    /// [`Rows`] gives the shape. On each side the first row starts at the first element, so pass a
    /// view to start elsewhere.
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput), and copies nothing, if a pitch
    /// is less than the width, or if the rows do not fit in either side. The [errors of any
    /// command](Self#errors) also apply.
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

    /// Copies a slice of up to 1 MiB, or a [`Source`] such as a [`HostBuffer`], into a new buffer
    /// on the device.
    ///
    /// A slice, an array or a `Vec` is copied to pinned memory during this call, so it does not
    /// stay borrowed. Each 256 KiB of that memory counts as a command against the queue's
    /// [room](crate::QueueBuilder::room). For a larger slice, use
    /// [`Queue::upload`](crate::Queue::upload).
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) for a slice of over 1 MiB, and
    /// for any slice inside a [capture](crate::Queue::capture). Fails with
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if the device or the queue's
    /// [grant](crate::Queue::charged_to) has too little left. The [errors of any
    /// command](Self#errors) also apply.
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

    /// Copies all of `from` to the start of a host buffer, which may be longer.
    ///
    /// Return the [`Download`] from the closure, and `.await` gives the copied elements as a slice
    /// of `to`, with no further copy. The future then borrows `to`. For a future that borrows
    /// nothing, move the buffer into the closure, [`copy`](Self::copy) into it, and return the
    /// buffer itself.
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if `to` is shorter than `from`.
    /// The [errors of any command](Self#errors) also apply.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// # let queue = gpu.queue().await?;
    /// let x = queue.upload(&[1, 2, 3]).await?;
    /// let mut host = gpu.host_buffer(1024).await?;
    /// let copied = queue.run(|s| s.download(&x, &mut host)).await?;
    /// assert_eq!(copied, [1, 2, 3]);
    /// # Ok(()) }
    /// ```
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

    /// Sets every element of a buffer, view or slot to `value`.
    ///
    /// # Errors
    ///
    /// Fails only with the [errors of any command](Self#errors).
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// # let queue = gpu.queue().await?;
    /// let mut x = queue.alloc_zeroed::<f32>(3).await?;
    /// queue.run(|s| s.fill(&mut x, 1.5)).await?;
    /// assert_eq!(queue.download(&x).await?, [1.5; 3]);
    /// # Ok(()) }
    /// ```
    pub fn fill<T: Pod>(&self, target: &mut impl Target<Element = T>, value: T) -> Result<()> {
        self.encoder
            .fill(target.operand(), bytemuck::bytes_of(&value))
    }
}
