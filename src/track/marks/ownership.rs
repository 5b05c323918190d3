//! Whether a resource is still ours to free, and whether its memory may be reused early.
//!
//! A resource stops being ours when it is *leaked*, because work may use it for ever, or when it is
//! *given away* to other code or a new region, which will free it. Memory that is ours can be
//! reused while work on it is still in flight, if its buffer is gone and the new user is ordered
//! after that work.

use std::sync::Arc;

use super::{Mark, Marks, State, Use};
use crate::timeline::{Access, Progress, Timeline};
use crate::{Error, Result};

impl State {
    fn is_ours(&self) -> bool {
        self.leaked.is_none() && !self.given_away
    }

    /// Whether the buffer is gone, and nothing can start a new use of the memory, apart from the
    /// caller's `own_graphs`.
    fn is_reusable(&self, own_graphs: usize) -> bool {
        let unreachable = !self.escaped && self.graphs.iter().sum::<usize>() == own_graphs;
        self.is_ours() && self.buffer_dropped && unreachable
    }
}

impl Marks {
    /// Whether the resource is still ours to free.
    pub(crate) fn is_ours(&self) -> bool {
        self.state().is_ours()
    }

    /// Forgets all uses, so that the region can serve a new buffer. Does nothing, and returns
    /// `false`, if the resource is no longer ours.
    pub(crate) fn clear(&mut self) -> bool {
        let state = self.state.get_mut();
        let ours = state.is_ours();
        if ours {
            state.marks.clear();
        }
        ours
    }

    /// Notes that work with this `access` may use the resource for ever. Returns whether the
    /// resource was ours until now, so that the caller counts each leak once.
    pub(crate) fn set_leaked(&self, cause: &Error, access: Access) -> bool {
        let mut state = self.state();
        let first = state.is_ours();
        let leaked = state.leaked.get_or_insert_with(|| (access, cause.clone()));
        leaked.0 = leaked.0.max(access);
        first
    }

    /// Fails with the cause of the leak, if the resource was leaked to work that conflicts with
    /// `access`.
    pub(in crate::track) fn refusal(&self, access: Access) -> Result<()> {
        self.state().refusal(access)
    }

    /// Notes that something else will free the resource.
    pub(crate) fn give_away(&self) {
        self.state().given_away = true;
    }

    /// Notes that the memory may be used in ways that leave no mark here. It is then never reused
    /// early.
    pub(crate) fn set_escaped(&self) {
        self.state().escaped = true;
    }

    pub(crate) fn has_escaped(&self) -> bool {
        self.state().escaped
    }

    pub(in crate::track) fn set_buffer_dropped(&self) {
        self.state().buffer_dropped = true;
    }

    /// Claims the region for a new buffer in a capture, and returns whether it could. That needs
    /// the old buffer to be gone, and no graph but the caller's `own_graphs` to use the region.
    pub(crate) fn reclaim(&self, own_graphs: usize) -> bool {
        let mut state = self.state();
        state.is_reusable(own_graphs) && std::mem::take(&mut state.buffer_dropped)
    }

    /// Gives the memory away to a new region that will be used on the timeline `ours`, and returns
    /// whether it could. Unfinished work on that timeline does not matter, as the stream runs it
    /// first.
    pub(crate) fn give_to(&self, ours: &Arc<Progress>) -> bool {
        let mut state = self.state();
        let is_over = |mark: &Mark| mark.progress.is_done(mark.used);
        let free = state.is_reusable(0) && state.others(Some(ours)).all(is_over);
        state.given_away |= free;
        free
    }

    /// Returns the timeline that is still using a dropped buffer's memory, if there is exactly one
    /// and nothing else could start to.
    pub(crate) fn only_user(&self) -> Option<Arc<Timeline>> {
        let state = self.state();
        let users = state
            .is_reusable(0)
            .then(|| state.conflicts(Use::Write, None));
        drop(state);
        let [user] = &users?.ok()?[..] else {
            return None;
        };
        Some(Arc::clone(&user.timeline))
    }
}
