//! Finding the timelines that the abort of an NCCL communicator must not wait for.
//!
//! A collective whose peer has failed runs until its communicator is aborted. The abort needs an
//! exclusive section, and a section first drains the device, which would wait for the collective.
//! So the collective's timeline is marked as *stuck*. The abort's drain leaves it out, together
//! with every timeline that may be waiting for it on the device.
//!
//! Waits for a [`Point`] are known exactly, through `note_dependency`. But if other code has been
//! given a stuck timeline's stream, or a wait for it, then any of its streams may be stuck unseen. In that
//! case every timeline that may be waiting for other code is left out too. Leaving out too many only
//! holds the other queues for longer, whereas waiting for one that is stuck would never end.

use std::sync::Arc;

use super::point::Point;
use super::state::{Dependency, Kind, State, Timeline};
use crate::admission::Survey;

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
    pub(crate) fn note_waits_for_other_code(&self) {
        let mut state = self.state.lock();
        state.last_foreign_wait = state.last + 1;
    }

    /// Notes that a stream of other code's was made to wait for this timeline.
    pub(crate) fn note_awaited_by_other_code(&self) {
        self.state.lock().has_foreign_waiters = true;
    }

    /// Adds this timeline to the lists of a `survey` that leaves out stuck queues.
    pub(super) fn survey_stuck(self: &Arc<Self>, survey: &mut Survey) {
        let may_wait_for_other_code = |timeline: &Self, state: &State| {
            timeline.kind == Kind::Follower
                || timeline.is_exposed()
                || !timeline.progress.is_done(state.last_foreign_wait)
        };
        if self.reaches(|_, state| state.stuck_marks > 0) {
            survey.stuck.push(self.room().id());
            survey.other_code_may_be_stuck |=
                self.is_exposed() || self.state.lock().has_foreign_waiters;
        } else if self.reaches(may_wait_for_other_code) {
            survey.behind_other_code.push(self.room().id());
        }
    }

    /// Whether `is_cause` holds of this timeline, or of one whose unfinished work it waits for, directly
    /// or through others. It holds only one timeline's lock at a time.
    fn reaches(self: &Arc<Self>, is_cause: impl Fn(&Self, &State) -> bool) -> bool {
        let mut reached = vec![Arc::clone(self)];
        let mut next = 0;
        while let Some(timeline) = reached.get(next) {
            let state = timeline.state.lock();
            if is_cause(timeline, &state) {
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
