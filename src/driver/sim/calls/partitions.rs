//! [`PartitionCalls`] on the simulated device.

use crate::Result;
use crate::driver::sim::context::Simulated;
use crate::driver::{GreenContext, PartitionCalls};

impl PartitionCalls for Simulated {
    fn split_sizes(&self, whole: Option<&GreenContext>) -> Result<Vec<u32>> {
        self.call("cuDevSmResourceSplitByCount", |state| {
            Ok(state.split_sizes(whole))
        })
    }

    fn split(&self, whole: Option<&GreenContext>, size: u32) -> Result<[GreenContext; 2]> {
        self.call("cuGreenCtxCreate", |_| Ok(()))?;
        self.device.0.wait_for_work(self.id());
        Ok(self.device.0.lock().split(whole, size))
    }

    fn destroy_green(&self, green: GreenContext) -> Result<()> {
        self.call("cuGreenCtxDestroy", |state| state.destroy_green(green))
    }
}
