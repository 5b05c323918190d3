//! [`CollectiveCalls`] on the simulated device.

#[cfg(feature = "nccl")]
use crate::Result;
use crate::driver::CollectiveCalls;
#[cfg(feature = "nccl")]
use crate::driver::nccl::{IdBytes, Rank};
use crate::driver::sim::context::Simulated;
#[cfg(feature = "nccl")]
use crate::driver::sim::nccl;

impl CollectiveCalls for Simulated {
    #[cfg(feature = "nccl")]
    fn communicator_id(&self) -> Result<IdBytes> {
        self.call("ncclGetUniqueId", |_| Ok(nccl::new_id()))
    }

    #[cfg(feature = "nccl")]
    fn load_nccl(&self) -> Result<()> {
        self.call("ncclCommInitRankConfig", |_| Ok(()))?;
        self.device.0.wait_for_work(self.id());
        self.device.0.lock().code.has_nccl.insert(self.id());
        Ok(())
    }

    #[cfg(feature = "nccl")]
    fn join(&self, id: &IdBytes, rank: usize, ranks: usize) -> Result<Box<dyn Rank>> {
        self.call("ncclCommInitRankConfig", |state| {
            let is_first = state.code.has_nccl.insert(self.id());
            state.refuse_stall(is_first, self.id(), "NCCL's first join")
        })?;
        nccl::join(&self.device, self.id(), id, rank, ranks)
    }
}
