//! A twin's side of a kernel that runs for long: its steps, its stop token and its channels.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use bytemuck::{Pod, pod_read_unaligned};

use super::Launch;
use crate::Result;
use crate::driver::format::{HostWords, RECEIVER_GONE, SenderArg, SenderState, StopArg, StopState};

impl Launch<'_> {
    /// Asks for the twin to be called again for this launch, after it has returned.
    ///
    /// A twin must not loop until it is stopped or has room to send, as all queues share the
    /// simulator's thread. It does one round in each step instead. Other work runs between steps,
    /// and [`Hold::step`](super::Hold::step) lets one pass. Steps that are not held are 100 µs
    /// apart, unless the kernel has a [duration](super::Simulator::set_duration).
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = cuda_await::sim::Simulator::new();
    /// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
    /// # let queue = gpu.queue().await?;
    /// # let rounds = gpu.compile("__global__ void rounds();").await?.kernel("rounds")?;
    /// # let config = cuda_await::LaunchConfig::new(1, 1);
    /// simulator.kernel("rounds", |launch| {
    ///     launch.slice_mut::<u32>(0)?[0] += 1;
    ///     if launch.step() < 2 {
    ///         launch.another_step();
    ///     }
    ///     Ok(())
    /// });
    ///
    /// let mut count = queue.upload(&[0_u32]).await?;
    /// // SAFETY: the kernel keeps to `count`.
    /// queue.run(|s| unsafe { s.launch(&rounds, config, (&mut count,)) }).await?;
    /// assert_eq!(queue.download(&count).await?, [3]);
    /// # Ok(()) }
    /// ```
    pub fn another_step(&self) {
        self.step.another.set(true);
    }

    /// Returns the number of this step of the launch, counted from 0.
    ///
    /// See [`another_step`](Self::another_step) for an example.
    pub fn step(&self) -> u64 {
        self.step.index
    }

    /// Returns whether the [stop token](crate::StopToken) at argument `index` has been raised.
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if there is no such argument, or
    /// it is not a stop token.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = cuda_await::sim::Simulator::new();
    /// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
    /// # let search = gpu.compile("__global__ void search();").await?.kernel("search")?;
    /// # let config = cuda_await::LaunchConfig::new(1, 1);
    /// simulator.kernel("search", |launch| {
    ///     if !launch.should_stop(0)? {
    ///         launch.another_step();
    ///     }
    ///     Ok(())
    /// });
    ///
    /// // SAFETY: the kernel takes a stop token.
    /// let work = gpu.submit(|s| unsafe { s.launch(&search, config, (s.stop_token()?,)) }).await?;
    /// work.stop();
    /// assert_eq!(work.await.unwrap_err().kind(), cuda_await::ErrorKind::Stopped);
    /// # Ok(()) }
    /// ```
    pub fn should_stop(&self, index: usize) -> Result<bool> {
        let token: StopArg = pod_read_unaligned(self.argument::<StopArg>(index, true)?.0);
        // SAFETY: the submission holds the state, and the words that a fill has made it point to.
        let words = unsafe { HostWords::at((token.state as *const StopState).read()[0]) };
        Ok(words.word.load(Relaxed) != 0)
    }

    /// Sends an item through the [`Sender`](crate::Sender) at argument `index`, and returns whether
    /// it was sent.
    ///
    /// It returns `false` if the channel is full or the receiver is gone. As on a GPU, an item of
    /// the wrong size is not sent either, and gives the receiver an error.
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if there is no such argument, or
    /// it is not a sender.
    ///
    /// # Examples
    ///
    /// ```
    /// use futures::TryStreamExt;
    ///
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = cuda_await::sim::Simulator::new();
    /// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
    /// # let answer = gpu.compile("__global__ void answer();").await?.kernel("answer")?;
    /// # let config = cuda_await::LaunchConfig::new(1, 1);
    /// simulator.kernel("answer", |launch| {
    ///     assert!(launch.try_send(0, 42_u32)?);
    ///     Ok(())
    /// });
    ///
    /// let (sender, mut answers) = gpu.channel::<u32>(8).await?;
    /// // SAFETY: the kernel takes a sender.
    /// gpu.run(|s| unsafe { s.launch(&answer, config, (sender,)) }).await?;
    /// assert_eq!(answers.try_next().await?, Some(42));
    /// # Ok(()) }
    /// ```
    pub fn try_send<T: Pod>(&self, index: usize, item: T) -> Result<bool> {
        let (sender, words) = self.sender(index)?;
        if size_of::<T>() != sender.item_size as usize {
            words.report_mismatch(size_of::<T>());
            return Ok(false);
        }
        // SAFETY: the submission holds the state, and only this thread runs twins.
        let [.., tickets] = unsafe { &mut *(sender.state as *mut SenderState) };
        let received = words.word.load(Acquire);
        if received >= RECEIVER_GONE || *tickets >= received + sender.capacity {
            return Ok(false);
        }
        let (cell, lap, arrived) = sender.cell(*tickets);
        *tickets += 1;
        // SAFETY: the submission holds the ring, and the cell's last item has been received.
        unsafe {
            (cell as *mut T).write_unaligned(item);
            (*lap).store(arrived, Release);
        }
        Ok(true)
    }

    /// Returns whether nothing more will be received from the [`Sender`](crate::Sender) at argument
    /// `index`.
    ///
    /// This is so once the receiver has been dropped, or an item of the wrong size was offered. It
    /// tells a twin whether a `false` from [`try_send`](Self::try_send) is worth another try.
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if there is no such argument, or
    /// it is not a sender.
    ///
    /// # Examples
    ///
    /// ```
    /// use futures::TryStreamExt;
    ///
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = cuda_await::sim::Simulator::new();
    /// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
    /// # let count = gpu.compile("__global__ void count();").await?.kernel("count")?;
    /// # let config = cuda_await::LaunchConfig::new(1, 1);
    /// simulator.kernel("count", |launch| {
    ///     if !launch.receiver_is_gone(0)? {
    ///         launch.try_send(0, launch.step())?;
    ///         launch.another_step();
    ///     }
    ///     Ok(())
    /// });
    ///
    /// let (sender, mut numbers) = gpu.channel::<u64>(8).await?;
    /// // SAFETY: the kernel takes a sender.
    /// let work = gpu.submit(|s| unsafe { s.launch(&count, config, (sender,)) }).await?;
    /// assert_eq!(numbers.try_next().await?, Some(0));
    /// drop(numbers);
    /// work.await?;
    /// # Ok(()) }
    /// ```
    pub fn receiver_is_gone(&self, index: usize) -> Result<bool> {
        let (sender, words) = self.sender(index)?;
        Ok(words.word.load(Relaxed) >= RECEIVER_GONE || words.check(sender.item_size).is_err())
    }

    fn sender(&self, index: usize) -> Result<(SenderArg, &HostWords)> {
        let sender: SenderArg = pod_read_unaligned(self.argument::<SenderArg>(index, true)?.0);
        // SAFETY: the submission holds the ring, which starts with the host words.
        Ok((sender, unsafe { HostWords::at(sender.host) }))
    }
}
