//! Timelines whose work cannot end until a call that needs an exclusive section has been made.
//!
//! The drain for that call must leave out such a timeline, and all that wait for it on the device.

use std::sync::Arc;

use super::point::Point;
use super::state::{Dependency, Timeline};

/// Keeps a timeline marked as stuck.
#[cfg(feature = "nccl")]
pub(crate) struct Stuck(Arc<Timeline>);

#[cfg(feature = "nccl")]
impl Drop for Stuck {
    fn drop(&mut self) {
        self.0.state.lock().stuck_marks -= 1;
    }
}

impl Dependency {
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

    /// Notes that the stream now waits for `point`, in place of any earlier one on that timeline.
    pub(crate) fn note_dependency(&self, point: &Point) {
        let timeline = Arc::downgrade(&point.timeline);
        let position = point.position;
        let dependencies = &mut self.state.lock().dependencies;
        match dependencies.get_mut(&timeline.as_ptr().addr()) {
            Some(known) => known.position = known.position.max(position),
            None => {
                if dependencies.len() == dependencies.capacity() {
                    dependencies.retain(|_, known| known.timeline.strong_count() > 0);
                    // So that the next pruning is as far off as this one was long.
                    dependencies.reserve(dependencies.len());
                }
                dependencies.insert(timeline.as_ptr().addr(), Dependency { timeline, position });
            }
        }
    }

    /// Whether it is marked as stuck, or waits for unfinished work of one that is, through any others.
    pub(super) fn is_stuck(self: &Arc<Self>) -> bool {
        let mut reached = vec![Arc::clone(self)];
        let mut next = 0;
        while let Some(timeline) = reached.get(next) {
            let state = timeline.state.lock();
            if state.stuck_marks > 0 {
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
