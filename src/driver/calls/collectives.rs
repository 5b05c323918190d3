//! The driver's calls for joining NCCL communicators.

#[cfg(feature = "nccl")]
use crate::Result;
#[cfg(feature = "nccl")]
use crate::driver::nccl::{IdBytes, Rank};

/// Loads NCCL, and joins communicators. All later calls go through the `Rank` that `join` returns.
///
/// Without the feature `nccl` the trait is empty, because a supertrait cannot be conditional.
pub(crate) trait CollectiveCalls {
    /// Makes the id of a new communicator. *Blocks.*
    #[cfg(feature = "nccl")]
    fn communicator_id(&self) -> Result<IdBytes>;

    /// Opens NCCL's library. *Blocks.*
    #[cfg(feature = "nccl")]
    fn open_nccl(&self) -> Result<()> {
        Ok(())
    }

    /// Has NCCL load its kernels now, as its first join would otherwise do at a bad time. *Stalls.*
    #[cfg(feature = "nccl")]
    fn load_nccl(&self) -> Result<()>;

    /// Starts to join a communicator. The join has succeeded once `Rank::is_ready` returns `true`.
    /// *Blocks.*
    #[cfg(feature = "nccl")]
    fn join(&self, id: &IdBytes, rank: usize, ranks: usize) -> Result<Box<dyn Rank>>;
}
