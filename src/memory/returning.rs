//! Device memory that is sure to come back: that of dropped buffers which work still uses.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use crate::timeline::{Access, Point};
use crate::track::{Region, Tracked, Use};

#[derive(Clone, Default)]
pub(super) struct Returning(Vec<Weak<Region>>);

impl Returning {
    pub(super) fn add(&mut self, region: &Arc<Region>) {
        if self.0.len() == self.0.capacity() {
            self.0.retain(|region| region.strong_count() > 0);
            // So that the next pruning is as far off as this one was long.
            self.0.reserve(self.0.len());
        }
        self.0.push(Arc::downgrade(region));
    }

    /// The most bytes that may come back, and the work that has them. A part counts as its whole.
    pub(super) fn list(self) -> (usize, Vec<Point>) {
        let mut sizes = HashMap::new();
        let mut work = Vec::new();
        for region in self.0.iter().filter_map(Weak::upgrade) {
            let marks = region.marks();
            let users = marks.conflicts(Use::Write).unwrap_or_default();
            if !users.is_empty() && marks.is_ours() && !marks.graph_conflicts(Access::Write) {
                let whole = region.storage().whole().unwrap_or(&region);
                sizes.insert(whole.address(), whole.bytes());
                work.extend(users);
            }
        }
        (sizes.values().sum(), work)
    }
}
