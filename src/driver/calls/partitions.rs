//! The driver's calls for green contexts, which partitions are made of.

use crate::Result;
use crate::driver::GreenContext;

/// Divides the device's multiprocessors between green contexts.
///
/// In each call, `whole` is the green context to divide, or `None` for the entire device.
pub(crate) trait PartitionCalls {
    /// Returns the numbers of multiprocessors that can be split off `whole`, in ascending order.
    fn split_sizes(&self, whole: Option<&GreenContext>) -> Result<Vec<u32>>;

    /// Makes one green context of `size` multiprocessors, and another of the rest. `size` must come
    /// from `split_sizes`. *Stalls.*
    fn split(&self, whole: Option<&GreenContext>, size: u32) -> Result<[GreenContext; 2]>;

    /// Destroys a green context, whose streams and graphs must have been destroyed first. *Stalls.*
    fn destroy_green(&self, green: GreenContext) -> Result<()>;
}
