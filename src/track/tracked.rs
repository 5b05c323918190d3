//! The trait of resources whose uses are ordered.

use std::sync::Arc;

use super::marks::Marks;
use super::region::Region;
use crate::runtime::Engine;
use crate::timeline::Resource;

/// A resource whose uses are ordered.
pub(crate) trait Tracked: Resource {
    fn marks(&self) -> &Marks;

    fn as_region(&self) -> Option<&Region> {
        None
    }

    /// It has been given to a submission on `engine`, and marked.
    fn held_by(&self, _engine: &Arc<Engine>) {}
}
