//! Finding the timelines that the abort of an NCCL communicator must not wait for.
//!
//! A collective whose peer has failed runs until its communicator is aborted. The abort needs an
//! exclusive section, and a section first drains the device, which would wait for the collective.
//! So the collective's timeline is marked as *stuck*. The abort's drain leaves it out, together
//! with every timeline that may be waiting for it on the device.
//!
//! Waits for a [`Point`] are known exactly, through `note_dependency`. But other code's streams can
//! wait for the collective unseen. So a timeline that may be waiting for other code is left out too:
//! leaving out too many only holds the other queues for longer, but waiting for one that is stuck
//! would never end.

use std::sync::Arc;

use super::point::Point;
use super::state::{Dependency, Kind, Timeline};

/// A guard that keeps a timeline marked as stuck.
#[cfg(feature = "nccl")]
pub(crate) struct Stuck(Arc<Timeline>);

#[cfg(feature = "nccl")]
impl Drop for Stuck {
    fn drop(&mut self) {
        self.0.state.lock().stuck_marks -= 1;
    }
}

impl Dependency {
    /// The other timeline, if the position that is waited for is not done yet.
    fn unfinished(&self) -> Option<Arc<Timeline>> {
        let timeline = self.timeline.upgrade()?;
        (!timeline.progress.is_done(self.position)).then_some(timeline)
    }
}

impl Timeline {
    #[cfg(feature = "nccl")]
    pub(crate) fn mark_stuck(self: &Arc<Self>) -> Stuck {
        self.state.lock().stuck_marks += 1;
        Stuck(Arc::clone(self))
    }

    /// Notes that the stream now waits for `point`. Only the latest point of each timeline is kept.
    pub(crate) fn note_dependency(&self, point: &Point) {
        let timeline = Arc::downgrade(&point.timeline);
        let position = point.position;
        let dependencies = &mut self.state.lock().dependencies;
        match dependencies.get_mut(&timeline.as_ptr().addr()) {
            Some(known) => known.position = known.position.max(position),
            None => {
                if dependencies.len() == dependencies.capacity() {
                    dependencies.retain(|_, known| known.timeline.strong_count() > 0);
                    // Leave as much free space as there are live entries, so that pruning takes
                    // amortised constant time.
                    dependencies.reserve(dependencies.len());
                }
                dependencies.insert(timeline.as_ptr().addr(), Dependency { timeline, position });
            }
        }
    }

    /// Notes that the open submission waits for a stream of other code's.
    pub(crate) fn note_foreign_wait(&self) {
        let mut state = self.state.lock();
        state.last_foreign_wait = state.last + 1;
    }

    /// Whether this timeline is marked as stuck or may be waiting for other code, or waits for
    /// unfinished work of such a timeline, directly or through others.
    /// It holds only one timeline's lock at a time.
    pub(super) fn is_stuck(self: &Arc<Self>) -> bool {
        let mut reached = vec![Arc::clone(self)];
        let mut next = 0;
        while let Some(timeline) = reached.get(next) {
            let state = timeline.state.lock();
            let may_wait_for_other_code = timeline.kind == Kind::Follower
                || timeline.is_exposed()
                || !timeline.progress.is_done(state.last_foreign_wait);
            if state.stuck_marks > 0 || may_wait_for_other_code {
                return true;
            }
            let dependencies: Vec<_> = state.dependencies.values().cloned().collect();
            drop(state);
            for other in dependencies.iter().filter_map(Dependency::unfinished) {
                if !reached.iter().any(|known| Arc::ptr_eq(known, &other)) {
                    reached.push(other);
                }
            }
            next += 1;
        }
        false
    }
}
