//! What work holds on to, and the marks that say which work is using it.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{Engine, Lane, Point};
use crate::sync::Mutex;
use crate::{Error, Result};

/// Something that the record of work in flight keeps alive. Its drop never blocks.
pub(crate) trait Resource: Send + Sync {
    fn marks(&self) -> Option<&Marks> {
        None
    }

    /// It has been given to work on `engine`.
    fn held_by(&self, _engine: &Arc<Engine>) {}

    /// The work has finished.
    fn release(self: Arc<Self>) {}

    /// The work cannot be proved to have finished, so its memory must never be used again.
    fn leak(&self, _engine: &Engine, _cause: &Error) {}
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
}

/// The last use of one resource by each lane that may not have finished with it.
pub(crate) struct Marks(Mutex<State>);

#[derive(Default)]
struct State {
    lanes: SmallVec<[Mark; 2]>,
    leaked: Option<Error>,
    given_away: bool,
    graphs: usize,
}

impl State {
    fn is_ours(&self) -> bool {
        self.leaked.is_none() && !self.given_away
    }
}

struct Mark {
    lane: Arc<Lane>,
    used: u64,
    /// Zero, which is always done, if the lane has only read.
    written: u64,
}

impl Mark {
    /// The unfinished work that `access` must come after.
    fn conflict(&self, access: Access) -> Option<Point> {
        let position = if access == Access::Write {
            self.used
        } else {
            self.written
        };
        (!self.lane.is_done(position)).then(|| Point::new(Arc::clone(&self.lane), position))
    }
}

/// Work on other lanes that a use must come after, or why nothing can be ordered after it.
pub(super) type Conflicts = Result<SmallVec<[Point; 2]>>;

pub(super) struct Claim {
    /// The work did not have a mark here yet.
    pub(super) first: bool,
    pub(super) conflicts: Conflicts,
}

impl Marks {
    pub(crate) fn new() -> Self {
        Self(Mutex::new(State::default()))
    }

    /// Marks a use by the work at `position` of `lane`, and returns the conflicts on other lanes.
    pub(super) fn claim(&self, lane: &Arc<Lane>, position: u64, access: Access) -> Claim {
        let mut state = self.0.lock();
        let ours = |mark: &Mark| Arc::ptr_eq(&mark.lane, lane);
        let finished = |mark: &Mark| !ours(mark) && mark.lane.is_done(mark.used);
        // Dropped after the lock: one may be the last hold on its lane.
        let mut stale = SmallVec::<[Mark; 2]>::new();
        while let Some(index) = state.lanes.iter().position(finished) {
            stale.push(state.lanes.swap_remove(index));
        }
        let index = state.lanes.iter().position(ours).unwrap_or_else(|| {
            let lane = Arc::clone(lane);
            state.lanes.push(Mark {
                lane,
                used: 0,
                written: 0,
            });
            state.lanes.len() - 1
        });
        let mark = &mut state.lanes[index];
        let first = std::mem::replace(&mut mark.used, position) != position;
        if access == Access::Write {
            mark.written = position;
        }
        let others = state.lanes.iter().filter(|mark| !ours(mark));
        let conflicts = match &state.leaked {
            Some(cause) => Err(cause.clone()),
            None => Ok(others.filter_map(|mark| mark.conflict(access)).collect()),
        };
        drop(state);
        Claim { first, conflicts }
    }

    /// Work that must finish before the host may have `access`, or why it never may.
    pub(crate) fn blocker(&self, access: Access) -> Result<Option<Point>> {
        let state = self.0.lock();
        match &state.leaked {
            Some(cause) => Err(cause.clone()),
            None => Ok(state.lanes.iter().find_map(|mark| mark.conflict(access))),
        }
    }

    /// All work that has not finished with the resource.
    pub(crate) fn users(&self) -> Vec<Point> {
        self.0
            .lock()
            .lanes
            .iter()
            .filter_map(|mark| mark.conflict(Access::Write))
            .collect()
    }

    /// Forgets all uses, unless the resource is no longer ours. Returns whether it did.
    pub(crate) fn clear(&mut self) -> bool {
        let state = self.0.get_mut();
        let ours = state.is_ours();
        if ours {
            state.lanes.clear();
        }
        ours
    }

    /// Returns `true` the first time.
    pub(crate) fn set_leaked(&self, cause: &Error) -> bool {
        let mut state = self.0.lock();
        let first = state.leaked.is_none();
        state.leaked.get_or_insert_with(|| cause.clone());
        first
    }

    /// Notes that other code will free the resource.
    pub(crate) fn give_away(&self) {
        self.0.lock().given_away = true;
    }

    /// Whether the resource is no longer ours to free.
    pub(crate) fn is_disowned(&self) -> bool {
        !self.0.lock().is_ours()
    }

    pub(super) fn count_graphs(&self, change: isize) {
        let mut state = self.0.lock();
        state.graphs = state.graphs.saturating_add_signed(change);
    }

    pub(crate) fn is_in_a_graph(&self) -> bool {
        self.0.lock().graphs > 0
    }
}
