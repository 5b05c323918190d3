//! The trait of resources whose uses are ordered.

use std::sync::Arc;

use super::marks::Marks;
use super::region::Region;
use crate::runtime::Engine;
use crate::timeline::Resource;

/// A resource with [`Marks`], through which its uses on different timelines are ordered.
pub(crate) trait Tracked: Resource {
    fn marks(&self) -> &Marks;

    /// The resource as a region of memory, if it is one.
    fn as_region(&self) -> Option<&Region> {
        None
    }

    /// Called when a submission or a capture on `engine` has taken the resource.
    fn held_by(&self, _engine: &Arc<Engine>) {}
}
