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
    pub fn kill_rank(&self, rank: &Communicator) {
        self.silence(rank, true);
    }

    /// Stops a rank for good, as `SIGSTOP` would. Nobody is told, so only deadlines end the waiting.
    ///
    /// # Panics
    ///
    /// Panics if the communicator is not of this simulator.
    pub fn stop_rank(&self, rank: &Communicator) {
        self.silence(rank, false);
    }

    fn silence(&self, rank: &Communicator, is_told: bool) {
        self.require_own(rank.queue().engine().driver().family());
        silence(&rank.id().for_nccl(), rank.rank(), is_told);
    }
}
