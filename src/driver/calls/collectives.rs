//! The driver's calls for joining NCCL communicators.

#[cfg(feature = "nccl")]
use crate::Result;
#[cfg(feature = "nccl")]
use crate::driver::nccl::{IdBytes, Rank};

pub(crate) trait CollectiveCalls {
    /// Makes the id of a new communicator. *Blocks.*
    #[cfg(feature = "nccl")]
    fn communicator_id(&self) -> Result<IdBytes>;

    /// Opens NCCL's library. *Blocks.*
    #[cfg(feature = "nccl")]
    fn open_nccl(&self) -> Result<()> {
        Ok(())
    }

    /// Has NCCL load its kernels, as its first join otherwise would. *Stalls.*
    #[cfg(feature = "nccl")]
    fn load_nccl(&self) -> Result<()>;

    /// Starts to join a communicator, which has succeeded once the rank is ready. *Blocks.*
    #[cfg(feature = "nccl")]
    fn join(&self, id: &IdBytes, rank: usize, ranks: usize) -> Result<Box<dyn Rank>>;
}
