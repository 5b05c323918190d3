//! The driver's calls for green contexts, which partitions are made of.

use crate::Result;
use crate::driver::GreenContext;

pub(crate) trait PartitionCalls {
    /// How many multiprocessors can be split off `whole`, or off the device, in ascending order.
    fn split_sizes(&self, whole: Option<&GreenContext>) -> Result<Vec<u32>>;

    /// Gives one of those sizes, and the rest. *Stalls.*
    fn split(&self, whole: Option<&GreenContext>, size: u32) -> Result<[GreenContext; 2]>;

    /// Its streams and graphs have been destroyed. *Stalls.*
    fn destroy_green(&self, green: GreenContext) -> Result<()>;
}
