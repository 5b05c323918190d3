//! Transfers that own their side on the host, so that other threads can copy it.

use std::sync::Arc;

use bytemuck::Pod;
use futures::channel::oneshot;

use super::pieces::Transfer;
use crate::encode::{Operand, require_same_len};
use crate::memory::copy_past_cache;
use crate::runtime::{Engine, Role};
use crate::track::byte_size;
use crate::{DeviceBuffer, Queue, Refused, Result, Source, Target};

/// A user's value, which is dropped off the workers unless it is taken out.
struct Owned<O: Send + 'static> {
    value: Option<O>,
    engine: Arc<Engine>,
}

impl<O: Send + 'static> Drop for Owned<O> {
    fn drop(&mut self) {
        if let Some(value) = self.value.take() {
            self.engine.defer(Role::Cleanup, |_| {
                drop(value);
                Ok(())
            });
        }
    }
}

/// A user's value while threads have it. The last to let go sends it back to the transfer.
struct Lent<O: Send + 'static>(Option<(Owned<O>, oneshot::Sender<Owned<O>>)>);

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
        let outcome = transfer(Arc::new(Self(Some((Owned { value, engine }, back))))).await;
        let value = returned.await.ok().and_then(|mut it| it.value.take());
        let value = value.expect("the value is sent before its sender is dropped");
        match outcome {
            Ok(made) => Ok((made, value)),
            Err(error) => Err(Refused::new(error, value)),
        }
    }

    fn get(&self) -> &O {
        let value = self.0.as_ref().and_then(|(it, _)| it.value.as_ref());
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
    /// Copies anything that owns its elements into a new buffer on the device, and gives it back.
    ///
    /// It takes a `Vec`, an `Arc<[T]>`, `Bytes` or a memory map. Unlike [`upload`](Self::upload) it
    /// copies on [several threads](crate::GpuBuilder::copy_threads) and on no worker, so it is
    /// several times as fast for large data.
    ///
    /// # Errors
    ///
    /// Every error gives `from` back.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped after its first poll, the transfer stops within a few pieces, the
    /// new buffer is freed, and `from` is dropped off the workers.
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

    /// Like [`upload_owned`](Self::upload_owned), into a buffer or view of the same length.
    ///
    /// # Cancel safety
    ///
    /// As for `upload_owned`. The first part of `to` may still be written.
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

    /// Copies a buffer or view into a `Vec` of the same length, and gives that back.
    ///
    /// Like [`upload_owned`](Self::upload_owned), it copies on several threads and on no worker.
    ///
    /// # Errors
    ///
    /// Every error gives `to` back, perhaps partly written.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped after its first poll, the transfer stops within a few pieces, and
    /// `to` is dropped off the workers.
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
