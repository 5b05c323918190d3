//! Device memory that is sure to come back: that of dropped buffers which work still uses.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use smallvec::SmallVec;

use super::cache::Payer;
use crate::driver::Address;
use crate::timeline::{Access, Point, Timeline};
use crate::track::{Region, Tracked, Use};

#[derive(Clone, Default)]
pub(super) struct Returning(Vec<Dropped>);

/// The region of a buffer that was dropped. A part counts as its whole.
#[derive(Clone)]
pub(super) struct Dropped {
    region: Weak<Region>,
    address: Address,
    bytes: usize,
    payer: Payer,
    /// The work that had it then. Its memory is back only when that is done, which is a moment after
    /// the region has gone.
    users: SmallVec<[(Weak<Timeline>, u64); 1]>,
}

impl Dropped {
    pub(super) fn new(region: &Arc<Region>) -> Self {
        let whole = region.storage().whole().unwrap_or(region);
        let weak = |user: Point| (Arc::downgrade(&user.timeline), user.position);
        Self {
            region: Arc::downgrade(region),
            address: whole.address(),
            bytes: whole.bytes(),
            payer: Payer::of(whole),
            users: last_users(region).into_iter().map(weak).collect(),
        }
    }

    fn users(&self) -> SmallVec<[Point; 2]> {
        if let Some(region) = self.region.upgrade() {
            return last_users(&region);
        }
        let point = |(timeline, position): &(Weak<Timeline>, u64)| {
            Some(timeline.upgrade()?.point(*position))
        };
        let users = self.users.iter().filter_map(point);
        users.filter(|user| !user.is_done()).collect()
    }
}

/// The work that has a region, unless something else will keep it afterwards.
fn last_users(region: &Region) -> SmallVec<[Point; 2]> {
    let marks = region.marks();
    if marks.is_ours() && !marks.graph_conflicts(Access::Write) {
        marks.conflicts(Use::Write).unwrap_or_default()
    } else {
        SmallVec::new()
    }
}

impl Returning {
    pub(super) fn add(&mut self, dropped: Dropped) {
        if self.0.len() == self.0.capacity() {
            self.0.retain(|earlier| earlier.region.strong_count() > 0);
            // So that the next pruning is as far off as this one was long.
            self.0.reserve(self.0.len());
        }
        self.0.push(dropped);
    }

    /// The most bytes that may come back, to `payer` if there is one, and the work that has them.
    pub(super) fn list(self, payer: Option<Payer>) -> (usize, Vec<Point>) {
        let mut sizes = HashMap::new();
        let mut work = Vec::new();
        for dropped in self
            .0
            .iter()
            .filter(|dropped| payer.is_none_or(|payer| payer == dropped.payer))
        {
            let users = dropped.users();
            if !users.is_empty() {
                sizes.insert(dropped.address, dropped.bytes);
                work.extend(users);
            }
        }
        (sizes.values().sum(), work)
    }
}
