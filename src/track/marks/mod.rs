//! The marks that say which submissions are using a resource.

mod add;
mod contents;
mod graphs;
mod ownership;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread::ThreadId;

use smallvec::SmallVec;

pub(crate) use self::add::{Marked, Obstacle, User};
use crate::sync::{Mutex, MutexGuard};
use crate::timeline::{Access, Point, Progress};
use crate::{Error, Result};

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

/// The unfinished submissions that a use must come after, or why nothing can come after them.
pub(crate) type Conflicts = Result<SmallVec<[Point; 2]>>;

impl State {
    fn refusal(&self, access: Access) -> Result<()> {
        match &self.leaked {
            Some((theirs, cause)) if access.max(*theirs) == Access::Write => Err(cause.clone()),
            _ => Ok(()),
        }
    }

    fn others(&self, ours: Option<&Arc<Progress>>) -> impl Iterator<Item = &Mark> {
        let is_other =
            move |mark: &&Mark| !ours.is_some_and(|ours| Arc::ptr_eq(ours, &mark.progress));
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

    /// Marks for what work can use without borrowing it.
    pub(crate) fn unborrowed() -> Self {
        Self::of(State {
            unborrowed: true,
            ..State::default()
        })
    }

    /// What must finish before other code may use the resource.
    pub(crate) fn conflicts(&self, how: Use) -> Conflicts {
        self.state().conflicts(how, None)
    }

    /// One of the `conflicts`, if there is any.
    pub(crate) fn blocker(&self, how: Use) -> Result<Option<Point>> {
        Ok(self.conflicts(how)?.pop())
    }

    /// Marks for a part of the resource, which starts with the uses of the whole.
    pub(in crate::track) fn for_part(&self) -> Self {
        Self::of(self.state().clone())
    }
}
