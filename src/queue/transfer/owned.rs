//! Transfers that own their data on the host, so that the copy threads can work on it.
//!
//! Threads cannot safely borrow from a future, which might be forgotten. So the value moves into an
//! `Arc<Lent>`, and each job has a clone. Whoever drops the last clone sends the value back to the
//! future, which therefore returns it only when no thread can touch it. If the future is gone by
//! then, the value is dropped on the cleanup thread.

use std::sync::Arc;

use bytemuck::Pod;
use futures::channel::oneshot;

use super::pieces::Transfer;
use crate::encode::{Operand, require_same_len};
use crate::memory::copy_past_cache;
use crate::runtime::{Engine, Role};
use crate::track::byte_size;
use crate::{DeviceBuffer, Queue, Refused, Result, Source, Target};

/// A user's value that is dropped on the cleanup thread, unless it is taken out first. Its
/// destructor may be slow, as for a large `Vec` or a memory map.
struct DeferredDrop<O: Send + 'static> {
    value: Option<O>,
    engine: Arc<Engine>,
}

impl<O: Send + 'static> Drop for DeferredDrop<O> {
    fn drop(&mut self) {
        if let Some(value) = self.value.take() {
            self.engine.defer(Role::Cleanup, |_| {
                drop(value);
                Ok(())
            });
        }
    }
}

/// A user's value while the copy threads share it. Dropping this sends the value back to the
/// transfer's future.
struct Lent<O: Send + 'static>(Option<(DeferredDrop<O>, oneshot::Sender<DeferredDrop<O>>)>);

impl<O: Send + 'static> Lent<O> {
    /// Runs `transfer` with a share of `value`, and then waits to get the value back.
    async fn during<T, F: Future<Output = Result<T>>>(
        engine: &Arc<Engine>,
        value: O,
        transfer: impl FnOnce(Arc<Self>) -> F,
    ) -> Result<(T, O), Refused<O>> {
        let (back, returned) = oneshot::channel();
        let value = Some(value);
        let engine = Arc::clone(engine);
        let outcome = transfer(Arc::new(Self(Some((DeferredDrop { value, engine }, back))))).await;
        let value = returned.await.ok().and_then(|mut owned| owned.value.take());
        let value = value.expect("the value is sent before its sender is dropped");
        match outcome {
            Ok(made) => Ok((made, value)),
            Err(error) => Err(Refused::new(error, value)),
        }
    }

    fn get(&self) -> &O {
        let value = self.0.as_ref().and_then(|(owned, _)| owned.value.as_ref());
        value.expect("it is not dropped")
    }
}

impl<O: Send + 'static> Drop for Lent<O> {
    fn drop(&mut self) {
        if let Some((value, back)) = self.0.take() {
            _ = back.send(value);
        }
    }
}

impl Transfer<'_> {
    async fn upload_lent<T: Pod, O>(&self, from: Arc<Lent<O>>, to: Operand<'_>) -> Result<()>
    where
        O: AsRef<[T]> + Send + Sync + 'static,
    {
        let read = move |start: usize, piece: &mut [u8]| {
            let all: &[u8] = bytemuck::cast_slice(from.get().as_ref());
            copy_past_cache(piece, &all[start..start + piece.len()]);
            Ok(())
        };
        self.upload_bulk(to, read).await
    }
}

impl Queue {
    /// Copies owned data into a new [`DeviceBuffer`] on background threads, and returns the buffer
    /// and the data.
    ///
    /// `from` may be a `Vec`, an `Arc<[T]>`, `Bytes`, a memory map, or anything else that owns a
    /// slice. [Several threads](crate::GpuBuilder::copy_threads) copy it in place of the calling
    /// task, so for large data this is several times as fast as [`upload`](Self::upload).
    ///
    /// # Errors
    ///
    /// Fails with [`OutOfMemory`](crate::ErrorKind::OutOfMemory) if the device or the queue's
    /// [grant](Self::charged_to) has too little left. The [errors of any transfer](Self#transfers)
    /// also apply. Every error gives `from` back, in a [`Refused`].
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped after its first poll, the transfer stops within a few MiB, the new
    /// buffer is freed, and `from` is dropped on a background thread.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// let queue = gpu.queue().await?;
    /// let (weights, mut vec) = queue.upload_owned(vec![0.5_f32; 1000]).await?;
    /// vec.fill(0.0);
    /// let vec = queue.download_owned_into(&weights, vec).await?;
    /// assert_eq!(vec[999], 0.5);
    /// # Ok(()) }
    /// ```
    pub async fn upload_owned<T: Pod, O>(&self, from: O) -> Result<(DeviceBuffer<T>, O), Refused<O>>
    where
        O: AsRef<[T]> + Send + Sync + 'static,
    {
        let len = from.as_ref().len();
        let upload = |from| async move {
            let transfer = Transfer::begin_bulk(self, "upload")?;
            let buffer = transfer.allocate(byte_size::<T>(len)?).await?;
            transfer.upload_lent(from, buffer.operand()).await?;
            Ok(buffer.region)
        };
        let (region, from) = Lent::during(self.engine(), from, upload).await?;
        Ok((DeviceBuffer::new(region, len), from))
    }

    /// Copies owned data into an existing buffer or view of the same length, and returns the data.
    ///
    /// Background threads do the copying, as in [`upload_owned`](Self::upload_owned).
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if the lengths differ, or if
    /// `to` belongs to another `Gpu`. The [errors of any transfer](Self#transfers) also apply.
    /// Every error gives `from` back, in a [`Refused`].
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped after its first poll, the transfer stops within a few MiB, and
    /// `from` is dropped on a background thread. The first part of `to` may be overwritten.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// # let queue = gpu.queue().await?;
    /// let mut weights = queue.alloc_zeroed::<f32>(1000).await?;
    /// let values = queue.upload_owned_into(vec![0.5_f32; 1000], &mut weights).await?;
    /// assert_eq!(queue.download(&weights).await?, values);
    /// # Ok(()) }
    /// ```
    pub async fn upload_owned_into<T: Pod, O>(
        &self,
        from: O,
        to: &mut impl Target<Element = T>,
    ) -> Result<O, Refused<O>>
    where
        O: AsRef<[T]> + Send + Sync + 'static,
    {
        let len = from.as_ref().len();
        let to = to.operand();
        let upload = |from| async move {
            require_same_len(len, to.len)?;
            Transfer::begin_bulk(self, "upload")?
                .upload_lent(from, to)
                .await
        };
        Ok(Lent::during(self.engine(), from, upload).await?.1)
    }

    /// Copies a buffer or view into a `Vec` of the same length on background threads, and returns
    /// the `Vec`.
    ///
    /// [Several threads](crate::GpuBuilder::copy_threads) do the copying in place of the calling
    /// task, as in [`upload_owned`](Self::upload_owned).
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if the lengths differ, or if
    /// `from` belongs to another `Gpu`. The [errors of any transfer](Self#transfers) also apply.
    /// Every error gives `to` back in a [`Refused`], perhaps partly written.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped after its first poll, the transfer stops within a few MiB, and `to`
    /// is dropped on a background thread.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// # let queue = gpu.queue().await?;
    /// let x = queue.upload(&[1, 2, 3]).await?;
    /// assert_eq!(queue.download_owned_into(&x, vec![0; 3]).await?, [1, 2, 3]);
    /// # Ok(()) }
    /// ```
    pub async fn download_owned_into<T: Pod + Send + Sync>(
        &self,
        from: &impl Source<Element = T>,
        mut to: Vec<T>,
    ) -> Result<Vec<T>, Refused<Vec<T>>> {
        let from = from.operand();
        let len = to.len();
        let first = to.as_mut_ptr() as usize;
        let download = |to: Arc<Lent<_>>| async move {
            require_same_len(from.len, len)?;
            let write = move |start: usize, piece: &[u8]| {
                let _keeps_the_vec = &to;
                let start = (first + start) as *mut u8;
                // SAFETY: each piece is a range of the `Vec` that no other is, and nothing else
                // uses the `Vec` while it is lent.
                let part = unsafe { std::slice::from_raw_parts_mut(start, piece.len()) };
                copy_past_cache(part, piece);
                Ok(())
            };
            Transfer::begin_bulk(self, "download")?
                .download_bulk(from, write)
                .await
        };
        Ok(Lent::during(self.engine(), to, download).await?.1)
    }
}
