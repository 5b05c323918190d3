//! [`CollectiveCalls`] on CUDA.

#[cfg(feature = "nccl")]
use crate::Result;
use crate::driver::CollectiveCalls;
use crate::driver::cuda::context::Cuda;
#[cfg(feature = "nccl")]
use crate::driver::cuda::nccl;
#[cfg(feature = "nccl")]
use crate::driver::nccl::{IdBytes, Rank};

impl CollectiveCalls for Cuda {
    #[cfg(feature = "nccl")]
    fn communicator_id(&self) -> Result<IdBytes> {
        nccl::new_id()
    }

    #[cfg(feature = "nccl")]
    fn open_nccl(&self) -> Result<()> {
        nccl::open()
    }

    #[cfg(feature = "nccl")]
    fn load_nccl(&self) -> Result<()> {
        nccl::load_kernels()
    }

    #[cfg(feature = "nccl")]
    fn join(&self, id: &IdBytes, rank: usize, ranks: usize) -> Result<Box<dyn Rank>> {
        nccl::join(id, rank, ranks)
    }
}
