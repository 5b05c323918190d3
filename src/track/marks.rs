//! The marks that say which submissions are using a resource.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::driver::Address;
use crate::runtime::Engine;
use crate::sync::Mutex;
use crate::timeline::{Access, Point, Progress, Resource, Timeline};
use crate::{Error, Result};

/// A resource whose uses are ordered.
pub(crate) trait Tracked: Resource {
    fn marks(&self) -> &Marks;

    /// Where it is, if it is memory that the host can have a slice of.
    fn on_host(&self) -> Option<Range<Address>> {
        None
    }

    /// It has been given to a submission on `engine`, and marked.
    fn held_by(&self, _engine: &Arc<Engine>) {}
}

/// The last use of one resource by each timeline that may not have finished with it.
pub(crate) struct Marks(Mutex<State>);

#[derive(Clone, Default)]
struct State {
    marks: SmallVec<[Mark; 2]>,
    /// What work that nothing covers may be doing with it, and why.
    leaked: Option<(Access, Error)>,
    given_away: bool,
    /// It may be used in ways that leave no mark here.
    escaped: bool,
    buffer_dropped: bool,
    /// The graphs that only read it, and those that write it.
    graphs: [usize; 2],
    replays: u64,
}

#[derive(Clone)]
struct Mark {
    progress: Arc<Progress>,
    used: u64,
    /// Zero, which is always done, if the timeline has only read.
    written: u64,
}

/// The unfinished submissions that a use must come after, or why nothing can come after them.
pub(crate) type Conflicts = Result<SmallVec<[Point; 2]>>;

impl State {
    fn is_ours(&self) -> bool {
        self.leaked.is_none() && !self.given_away
    }

    fn refusal(&self, access: Access) -> Result<()> {
        let leaked = self
            .leaked
            .as_ref()
            .filter(|it| it.0.max(access) == Access::Write);
        leaked.map_or(Ok(()), |(_, cause)| Err(cause.clone()))
    }

    fn conflicts(&self, access: Access, except: Option<&Arc<Progress>>) -> Conflicts {
        self.refusal(access)?;
        let mut points = SmallVec::new();
        for mark in &self.marks {
            if !except.is_some_and(|ours| Arc::ptr_eq(ours, &mark.progress)) {
                let position = match access {
                    Access::Read => mark.written,
                    Access::Write => mark.used,
                };
                points.extend(mark.progress.unfinished(position)?);
            }
        }
        Ok(points)
    }
}

impl Marks {
    pub(crate) fn new() -> Self {
        Self(Mutex::new(State::default()))
    }

    /// Marks a use by the open submission at `position` of a timeline. Returns whether that is
    /// news, and the conflicts on other timelines.
    pub(crate) fn add(
        &self,
        ours: &Arc<Progress>,
        position: u64,
        access: Access,
    ) -> (bool, Conflicts) {
        let mut state = self.0.lock();
        let is_ours = |mark: &Mark| Arc::ptr_eq(&mark.progress, ours);
        let finished = |mark: &Mark| !is_ours(mark) && mark.progress.is_done(mark.used);
        // Dropped after the lock: one may be the last hold on another `Gpu`.
        let mut stale = SmallVec::<[Mark; 2]>::new();
        while let Some(index) = state.marks.iter().position(finished) {
            stale.push(state.marks.swap_remove(index));
        }
        let index = state.marks.iter().position(is_ours).unwrap_or_else(|| {
            let (progress, used, written) = (Arc::clone(ours), 0, 0);
            state.marks.push(Mark {
                progress,
                used,
                written,
            });
            state.marks.len() - 1
        });
        let mark = &mut state.marks[index];
        let mut news = std::mem::replace(&mut mark.used, position) != position;
        if access == Access::Write {
            news |= std::mem::replace(&mut mark.written, position) != position;
        }
        let conflicts = state.conflicts(access, Some(ours));
        drop(state);
        (news, conflicts)
    }

    /// What must finish before other code may have `access`.
    pub(crate) fn conflicts(&self, access: Access) -> Conflicts {
        self.0.lock().conflicts(access, None)
    }

    /// One of the `conflicts`, if there is any.
    pub(crate) fn blocker(&self, access: Access) -> Result<Option<Point>> {
        Ok(self.conflicts(access)?.pop())
    }

    /// Forgets all uses, unless the resource is no longer ours. Returns whether it did.
    pub(crate) fn clear(&mut self) -> bool {
        let state = self.0.get_mut();
        let ours = state.is_ours();
        if ours {
            state.marks.clear();
        }
        ours
    }

    /// Returns whether the resource was ours until now.
    pub(crate) fn set_leaked(&self, cause: &Error, access: Access) -> bool {
        let mut state = self.0.lock();
        let first = state.is_ours();
        let leaked = state.leaked.get_or_insert_with(|| (access, cause.clone()));
        leaked.0 = leaked.0.max(access);
        first
    }

    /// Notes that something else will free the resource. Returns whether it was ours until now.
    pub(crate) fn give_away(&self) -> bool {
        let mut state = self.0.lock();
        state.is_ours() && !std::mem::replace(&mut state.given_away, true)
    }

    pub(crate) fn set_escaped(&self) {
        self.0.lock().escaped = true;
    }

    pub(crate) fn has_escaped(&self) -> bool {
        self.0.lock().escaped
    }

    pub(super) fn set_buffer_dropped(&self) {
        self.0.lock().buffer_dropped = true;
    }

    /// Whether a new buffer may be made of the resource, as its last is gone and left no way to it
    /// but the caller's `own_graphs`.
    pub(crate) fn reclaim(&self, own_graphs: usize) -> bool {
        let mut state = self.0.lock();
        let unreachable = !state.escaped && state.graphs.iter().sum::<usize>() == own_graphs;
        state.is_ours() && unreachable && std::mem::take(&mut state.buffer_dropped)
    }

    /// The one timeline that is using the resource, if it is sure that nothing else is or could.
    pub(crate) fn only_user(&self) -> Option<Arc<Timeline>> {
        let state = self.0.lock();
        let known = state.is_ours() && !state.escaped && state.graphs == [0, 0];
        let users = known.then(|| state.conflicts(Access::Write, None));
        drop(state);
        let [user] = &users?.ok()?[..] else {
            return None;
        };
        Some(Arc::clone(&user.timeline))
    }

    /// Marks for a part of the resource, which starts with the uses of the whole.
    pub(super) fn for_part(&self) -> Self {
        Self(Mutex::new(self.0.lock().clone()))
    }

    /// Why the resource was leaked, if that forbids `access`.
    pub(super) fn refusal(&self, access: Access) -> Result<()> {
        self.0.lock().refusal(access)
    }

    /// Whether the resource is still ours to free.
    pub(crate) fn is_ours(&self) -> bool {
        self.0.lock().is_ours()
    }

    pub(crate) fn count_graphs(&self, access: Access, change: isize) {
        let graphs = &mut self.0.lock().graphs[access as usize];
        *graphs = graphs.saturating_add_signed(change);
    }

    pub(crate) fn count_replay(&self) {
        self.0.lock().replays += 1;
    }

    /// How often a graph that uses the resource has been replayed.
    pub(crate) fn replayed(&self) -> u64 {
        self.0.lock().replays
    }

    /// Whether the replay of some graph would conflict with `access`.
    pub(crate) fn graph_conflicts(&self, access: Access) -> bool {
        let [readers, writers] = self.0.lock().graphs;
        writers > 0 || (readers > 0 && access == Access::Write)
    }
}
