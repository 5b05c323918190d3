//! The marks that say which submissions are using a resource.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread::{self, ThreadId};

use smallvec::SmallVec;

use super::Region;
use crate::runtime::Engine;
use crate::sync::{Mutex, MutexGuard};
use crate::timeline::{Access, Point, Progress, Resource, Timeline};
use crate::{Error, Result};

/// A resource whose uses are ordered.
pub(crate) trait Tracked: Resource {
    fn marks(&self) -> &Marks;

    fn as_region(&self) -> Option<&Region> {
        None
    }

    /// It has been given to a submission on `engine`, and marked.
    fn held_by(&self, _engine: &Arc<Engine>) {}
}

/// What a command does with a resource's contents.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Use {
    Read,
    /// It may read and write, as a kernel may.
    Update,
    /// It writes a part, and reads nothing.
    Write,
    /// It writes all, and reads nothing.
    Overwrite,
}

impl Use {
    pub(crate) fn access(self) -> Access {
        match self {
            Self::Read => Access::Read,
            _ => Access::Write,
        }
    }
}

/// The last use of one resource by each timeline that may not have finished with it.
pub(crate) struct Marks {
    state: Mutex<State>,
    /// The submission that may use the resource again with no more marking or waiting, shifted left,
    /// with the lowest bit set if it may write too. Whoever locks the state clears it.
    ready_for: AtomicU64,
}

#[derive(Clone, Default)]
struct State {
    marks: SmallVec<[Mark; 2]>,
    /// What work that nothing covers may be doing with it, and why.
    leaked: Option<(Access, Error)>,
    given_away: bool,
    /// It may be used in ways that leave no mark here.
    escaped: bool,
    /// Its buffer is gone. Whoever reuses the memory clears this, so only one can.
    buffer_dropped: bool,
    /// Its memory must read as zeros, and nothing has written those yet.
    blank: bool,
    /// Work can use it without borrowing it, so two threads may want it at the same moment.
    unborrowed: bool,
    /// The graphs that only read it, and those that write it.
    graphs: [usize; 2],
    replays: u64,
}

/// Three positions of one timeline. Zero, which is always done, stands for none.
#[derive(Clone)]
struct Mark {
    progress: Arc<Progress>,
    used: u64,
    written: u64,
    /// The contents were made from this work's, on another `Gpu`, and are wrong if that fails.
    source: u64,
    /// The thread and the command of the last use, if the resource is `unborrowed`.
    by: Option<(ThreadId, u64)>,
}

impl Mark {
    /// The position that a use must come after.
    fn conflict(&self, how: Use) -> u64 {
        match how {
            Use::Read => self.written.max(self.source),
            Use::Update => self.used.max(self.source),
            Use::Write | Use::Overwrite => self.used,
        }
    }
}

/// Marks to drop after the lock, as one may be the last hold on another `Gpu`.
type Finished = SmallVec<[Arc<Progress>; 2]>;

/// A command of an open submission.
#[derive(Clone, Copy)]
pub(crate) struct User<'a> {
    pub(crate) progress: &'a Arc<Progress>,
    pub(crate) position: u64,
    pub(crate) command: u64,
}

/// The unfinished submissions that a use must come after, or why nothing can come after them.
pub(crate) type Conflicts = Result<SmallVec<[Point; 2]>>;

/// What the user of a resource must do, now that it is marked.
pub(crate) struct Marked {
    /// Hold it with this access, which the submission did not have yet.
    pub(crate) hold: Option<Access>,
    /// Wait for these, on other timelines.
    pub(crate) conflicts: Conflicts,
    /// Zero it, and then `renew` it.
    pub(crate) zero: bool,
    _finished: Finished,
}

impl State {
    fn is_ours(&self) -> bool {
        self.leaked.is_none() && !self.given_away
    }

    fn refusal(&self, access: Access) -> Result<()> {
        match &self.leaked {
            Some((theirs, cause)) if access.max(*theirs) == Access::Write => Err(cause.clone()),
            _ => Ok(()),
        }
    }

    fn others(&self, ours: Option<&Arc<Progress>>) -> impl Iterator<Item = &Mark> {
        let is_other = move |mark: &&Mark| !ours.is_some_and(|it| Arc::ptr_eq(it, &mark.progress));
        self.marks.iter().filter(is_other)
    }

    fn conflicts(&self, how: Use, ours: Option<&Arc<Progress>>) -> Conflicts {
        self.refusal(how.access())?;
        let mut points = SmallVec::new();
        for mark in self.others(ours).filter(|mark| mark.conflict(how) > 0) {
            points.extend(mark.progress.unfinished(mark.conflict(how))?);
        }
        Ok(points)
    }

    /// Even a reader writes blank memory first.
    fn with_zeroing(&self, how: Use) -> Use {
        match how {
            Use::Read if self.blank => Use::Update,
            _ => how,
        }
    }

    /// A timeline's mark. A new one takes the place of those that have `finished`.
    fn mark_of(&mut self, progress: &Arc<Progress>, finished: &mut Finished) -> &mut Mark {
        let is_it = |mark: &Mark| Arc::ptr_eq(&mark.progress, progress);
        if let Some(index) = self.marks.iter().position(is_it) {
            return &mut self.marks[index];
        }
        let is_over = |mark: &Mark| mark.progress.is_done(mark.conflict(Use::Update));
        while let Some(index) = self.marks.iter().position(is_over) {
            finished.push(self.marks.swap_remove(index).progress);
        }
        self.marks.push(Mark {
            progress: Arc::clone(progress),
            used: 0,
            written: 0,
            source: 0,
            by: None,
        });
        self.marks.last_mut().expect("one was just added")
    }

    /// Whether the buffer is gone, and left no way to the memory but the caller's `own_graphs`.
    fn is_reusable(&self, own_graphs: usize) -> bool {
        let unreachable = !self.escaped && self.graphs.iter().sum::<usize>() == own_graphs;
        self.is_ours() && self.buffer_dropped && unreachable
    }
}

/// A use by another thread's open submission.
pub(crate) struct Obstacle {
    progress: Arc<Progress>,
    position: u64,
    command: u64,
    thread: ThreadId,
}

impl Obstacle {
    /// Blocks until it is out of the way.
    pub(crate) fn wait(self) -> Result<()> {
        self.progress
            .open
            .wait(self.position, self.command, self.thread)
    }
}

/// Marks that no other thread can change.
pub(crate) struct LockedMarks<'a>(MutexGuard<'a, State>);

impl LockedMarks<'_> {
    /// Another thread's open submission that is in the way of a use on `ours`.
    pub(crate) fn obstacle(&self, ours: &Arc<Progress>, how: Use) -> Option<Obstacle> {
        let how = self.0.with_zeroing(how);
        self.0.others(Some(ours)).find_map(|mark| {
            let (thread, command) = mark.by.filter(|_| mark.conflict(how) == mark.used)?;
            let is_in_the_way = mark.progress.open.is_in_the_way(mark.used, command)
                && thread != thread::current().id();
            is_in_the_way.then(|| Obstacle {
                progress: Arc::clone(&mark.progress),
                position: mark.used,
                command,
                thread,
            })
        })
    }

    pub(crate) fn add(&mut self, user: User<'_>, how: Use) -> Marked {
        let state = &mut *self.0;
        let how = state.with_zeroing(how);
        let thread = state.unborrowed.then(|| thread::current().id());
        let mut finished = Finished::new();
        let mark = state.mark_of(user.progress, &mut finished);
        let mut is_new = std::mem::replace(&mut mark.used, user.position) != user.position;
        let earlier = mark
            .by
            .filter(|_| !is_new)
            .map_or(0, |(_, command)| command);
        mark.by = thread.map(|thread| (thread, user.command.max(earlier)));
        if how != Use::Read {
            is_new |= std::mem::replace(&mut mark.written, user.position) != user.position;
        }
        Marked {
            hold: is_new.then(|| how.access()),
            conflicts: state.conflicts(how, Some(user.progress)),
            zero: state.blank && how != Use::Overwrite,
            _finished: finished,
        }
    }
}

impl Marks {
    pub(crate) fn new() -> Self {
        Self::of(State::default())
    }

    fn of(state: State) -> Self {
        Self {
            state: Mutex::new(state),
            ready_for: 0.into(),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        let state = self.state.lock();
        self.ready_for.store(0, Relaxed);
        state
    }

    /// Whether a use by the open `submission` needs nothing more. Most uses in a closure are such
    /// repeats, so this takes no lock.
    pub(crate) fn is_ready_for(&self, submission: u64, how: Use) -> bool {
        let ready = self.ready_for.load(Relaxed);
        ready >> 1 == submission && (how == Use::Read || ready & 1 == 1)
    }

    /// Marks a use by the open `submission`, unless another thread is in the way.
    pub(crate) fn try_add(
        &self,
        submission: u64,
        user: User<'_>,
        how: Use,
    ) -> Result<Marked, Obstacle> {
        let mut marks = self.lock();
        marks.obstacle(user.progress, how).map_or(Ok(()), Err)?;
        let marked = marks.add(user, how);
        let is_free = marked.conflicts.as_ref().is_ok_and(|it| it.is_empty());
        if is_free && !marks.0.unborrowed {
            // An update conflicts with all that any other use does.
            let may_write = how == Use::Update || (how != Use::Read && marks.0.marks.len() == 1);
            self.ready_for
                .store(submission << 1 | u64::from(may_write), Relaxed);
        }
        Ok(marked)
    }

    /// Marks for what work can use without borrowing it.
    pub(crate) fn unborrowed() -> Self {
        Self::of(State {
            unborrowed: true,
            ..State::default()
        })
    }

    /// A thread that locks several does so in the order of their resources' addresses.
    pub(crate) fn lock(&self) -> LockedMarks<'_> {
        LockedMarks(self.state())
    }

    /// What must finish before other code may use the resource.
    pub(crate) fn conflicts(&self, how: Use) -> Conflicts {
        self.state().conflicts(how, None)
    }

    /// One of the `conflicts`, if there is any.
    pub(crate) fn blocker(&self, how: Use) -> Result<Option<Point>> {
        Ok(self.conflicts(how)?.pop())
    }

    /// Notes that the contents are wrong if any of this work on other `Gpu`s fails.
    pub(crate) fn add_sources(&self, sources: &[Point]) {
        let mut finished = Finished::new();
        let mut state = self.state();
        for point in sources {
            let mark = state.mark_of(point.timeline.progress(), &mut finished);
            mark.source = mark.source.max(point.position);
        }
        drop(state);
    }

    /// Makes the resource's sources those of all the `others` together.
    pub(crate) fn set_sources_from<'a>(&self, others: impl Iterator<Item = &'a Self>) {
        let sources: Vec<_> = others
            .flat_map(|other| other.state().marks.clone())
            .collect();
        let mut finished = Finished::new();
        let mut state = self.state();
        state.marks.iter_mut().for_each(|mark| mark.source = 0);
        for theirs in &sources {
            let mark = state.mark_of(&theirs.progress, &mut finished);
            mark.source = mark.source.max(theirs.source);
        }
        drop(state);
    }

    /// All of the resource has been written anew, so its earlier contents no longer matter.
    pub(crate) fn renew(&self) {
        let mut state = self.state();
        state.blank = false;
        state.marks.iter_mut().for_each(|mark| mark.source = 0);
    }

    pub(super) fn needs_renewal(&self) -> bool {
        let state = self.state();
        state.blank || state.marks.iter().any(|mark| mark.source > 0)
    }

    /// Has the first submission that needs the contents zero them.
    pub(crate) fn set_blank(&self) {
        let mut state = self.state();
        state.blank = true;
        state.unborrowed = true;
    }

    pub(crate) fn is_blank(&self) -> bool {
        self.state().blank
    }

    /// Forgets all uses, unless the resource is no longer ours. Returns whether it did.
    pub(crate) fn clear(&mut self) -> bool {
        let state = self.state.get_mut();
        let ours = state.is_ours();
        if ours {
            state.marks.clear();
        }
        ours
    }

    /// Returns whether the resource was ours until now.
    pub(crate) fn set_leaked(&self, cause: &Error, access: Access) -> bool {
        let mut state = self.state();
        let first = state.is_ours();
        let leaked = state.leaked.get_or_insert_with(|| (access, cause.clone()));
        leaked.0 = leaked.0.max(access);
        first
    }

    /// Notes that something else will free the resource.
    pub(crate) fn give_away(&self) {
        self.state().given_away = true;
    }

    pub(crate) fn set_escaped(&self) {
        self.state().escaped = true;
    }

    pub(crate) fn has_escaped(&self) -> bool {
        self.state().escaped
    }

    pub(super) fn set_buffer_dropped(&self) {
        self.state().buffer_dropped = true;
    }

    /// Lets a capture make a new buffer of the region, if only its `own_graphs` can reach that.
    pub(crate) fn reclaim(&self, own_graphs: usize) -> bool {
        let mut state = self.state();
        state.is_reusable(own_graphs) && std::mem::take(&mut state.buffer_dropped)
    }

    /// Gives the memory to a new region on a timeline, if nothing else is using it or could.
    pub(crate) fn give_to(&self, ours: &Arc<Progress>) -> bool {
        let mut state = self.state();
        let is_over = |mark: &Mark| mark.progress.is_done(mark.used);
        let free = state.is_reusable(0) && state.others(Some(ours)).all(is_over);
        state.given_away |= free;
        free
    }

    /// The one timeline that is using the resource, if it is sure that nothing else is or could.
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

    /// Marks for a part of the resource, which starts with the uses of the whole.
    pub(super) fn for_part(&self) -> Self {
        Self::of(self.state().clone())
    }

    /// Why the resource was leaked, if that forbids `access`.
    pub(super) fn refusal(&self, access: Access) -> Result<()> {
        self.state().refusal(access)
    }

    /// Whether the resource is still ours to free.
    pub(crate) fn is_ours(&self) -> bool {
        self.state().is_ours()
    }

    pub(crate) fn count_graphs(&self, access: Access, change: isize) {
        let mut state = self.state();
        state.unborrowed = true;
        let graphs = &mut state.graphs[access as usize];
        *graphs = graphs.saturating_add_signed(change);
    }

    /// Whether a capture has ever used the resource, if it is a kept value.
    pub(super) fn was_captured(&self) -> bool {
        self.state().unborrowed
    }

    pub(crate) fn count_replay(&self) {
        self.state().replays += 1;
    }

    /// How often a graph that uses the resource has been replayed.
    pub(crate) fn replayed(&self) -> u64 {
        self.state().replays
    }

    /// Whether the replay of some graph would conflict with `access`.
    pub(crate) fn graph_conflicts(&self, access: Access) -> bool {
        let [readers, writers] = self.state().graphs;
        writers > 0 || (readers > 0 && access == Access::Write)
    }
}
