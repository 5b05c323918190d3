//! A test's controls of a communicator's ranks.

use super::Simulator;
use crate::driver::sim::nccl::silence;
use crate::nccl::Communicator;

impl Simulator {
    /// Kills a rank, as if its process had died. The collectives of every rank then fail.
    ///
    /// # Panics
    ///
    /// Panics if the communicator is not of this simulator.
    ///
    /// # Examples
    ///
    /// ```
    /// use cuda_await::nccl::{Communicator, Id, Reduce};
    ///
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = cuda_await::sim::Simulator::new();
    /// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
    /// # let (queue, other) = (gpu.queue().await?, cuda_await::Gpu::simulated(&simulator).await?.queue().await?);
    /// # let id = Id::new(&gpu).await?;
    /// # let (world, peer) = futures::try_join!(Communicator::join(&queue, id, 0, 2), Communicator::join(&other, id, 1, 2))?;
    /// simulator.kill_rank(&peer);
    /// let lost = world.all_reduce(&mut queue.upload(&[1]).await?, Reduce::Sum).await;
    /// assert_eq!(lost.unwrap_err().kind(), cuda_await::ErrorKind::Aborted);
    /// # Ok(()) }
    /// ```
    pub fn kill_rank(&self, rank: &Communicator) {
        self.silence(rank, true);
    }

    /// Stops a rank for good, as `SIGSTOP` would.
    ///
    /// Its peers are not told, so their collectives wait until their deadline passes.
    ///
    /// # Panics
    ///
    /// Panics if the communicator is not of this simulator.
    ///
    /// # Examples
    ///
    /// ```
    /// use cuda_await::nccl::{Communicator, Id, Reduce};
    ///
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = cuda_await::sim::Simulator::new();
    /// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
    /// # let (queue, other) = (gpu.queue().await?, cuda_await::Gpu::simulated(&simulator).await?.queue().await?);
    /// # let id = Id::new(&gpu).await?;
    /// # let (world, peer) = futures::try_join!(Communicator::join(&queue, id, 0, 2), Communicator::join(&other, id, 1, 2))?;
    /// simulator.stop_rank(&peer);
    /// world.set_deadline(std::time::Duration::from_millis(50));
    /// let late = world.all_reduce(&mut queue.upload(&[1]).await?, Reduce::Sum).await;
    /// assert_eq!(late.unwrap_err().kind(), cuda_await::ErrorKind::Aborted);
    /// # Ok(()) }
    /// ```
    pub fn stop_rank(&self, rank: &Communicator) {
        self.silence(rank, false);
    }

    fn silence(&self, rank: &Communicator, is_told: bool) {
        self.require_own(rank.queue().engine().driver().family());
        silence(&rank.id().for_nccl(), rank.rank(), is_told);
    }
}
