//! [`PartitionCalls`] on CUDA.

use crate::Result;
use crate::driver::cuda::context::Cuda;
use crate::driver::{GreenContext, PartitionCalls};

impl PartitionCalls for Cuda {
    fn split_sizes(&self, whole: Option<&GreenContext>) -> Result<Vec<u32>> {
        self.green()?.split_sizes(whole)
    }

    fn split(&self, whole: Option<&GreenContext>, size: u32) -> Result<[GreenContext; 2]> {
        self.green()?.split(whole, size)
    }

    fn destroy_green(&self, green: GreenContext) -> Result<()> {
        self.reap_streams(None)?;
        // Other code may use a stream that it still holds at any time, so the stream's green
        // context is leaked.
        if self.has_lent_stream(&green) {
            return Ok(());
        }
        self.green()?.destroy(green)
    }
}
