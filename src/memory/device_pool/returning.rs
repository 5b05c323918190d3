//! Tracks device memory that is sure to come back: dropped buffers that work is still using.
//!
//! An allocation that runs short consults this list to decide whether waiting can help, and which
//! work to wait for.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use smallvec::SmallVec;

use super::cache::Payer;
use crate::driver::Address;
use crate::timeline::{Access, Point, Timeline};
use crate::track::{Region, Tracked, Use};

/// The dropped buffers. Entries whose memory has come back are pruned lazily.
#[derive(Clone, Default)]
pub(super) struct Returning(Vec<Dropped>);

/// One dropped buffer. For a part of a split buffer, the address, size and payer are those of the
/// whole allocation, since only the whole can be freed.
#[derive(Clone)]
pub(super) struct Dropped {
    region: Weak<Region>,
    address: Address,
    bytes: usize,
    payer: Payer,
    /// The submissions that were using the buffer when it was dropped, as timelines and positions.
    /// They stand in once the region has gone, because its memory is back only a moment later, when
    /// they are marked as done.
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

    /// Returns the unfinished work that keeps this memory from coming back.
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

/// Returns the unfinished work that uses `region`. It is empty if waiting would not free the
/// memory, because a graph holds it, or it was leaked or given away.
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
            // Leave as much free capacity as there are entries, which amortises the pruning.
            self.0.reserve(self.0.len());
        }
        self.0.push(dropped);
    }

    /// Returns the most bytes that may come back, and the work to wait for. With a `payer`, only
    /// that payer's buffers count.
    pub(super) fn list(self, payer: Option<Payer>) -> (usize, Vec<Point>) {
        // Keyed by address, so that the parts of one allocation count once.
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
