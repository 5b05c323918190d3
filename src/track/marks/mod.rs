//! The marks that say which submissions are using a resource.
//!
//! A resource has one [`Mark`] for each timeline that may still be using it. Marks are not removed
//! when work ends. A mark only names positions, and the timeline's [`Progress`] says whether those
//! are done. So settling a submission never has to lock the marks of what it used.
//!
//! The rule is that of a read-write lock: a read comes after the last write on every other
//! timeline, and a write comes after the last use. Uses on the same timeline need nothing, as a
//! stream runs in order.
//!
//! This file has the state, and the search for conflicts. All of the state is under one lock, and
//! each other file looks after one aspect of it:
//!
//! - `add.rs` marks a new use, and deals with two threads that want the resource at once.
//! - `contents.rs` tracks whether the contents can be trusted, or must first be zeroed.
//! - `ownership.rs` tracks whether the resource may be freed or reused.
//! - `graphs.rs` counts the graphs that use the resource.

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
    /// The command only reads.
    Read,
    /// The command may read and write, as a kernel may.
    Update,
    /// The command writes a part, and reads nothing.
    Write,
    /// The command writes all of the resource, and reads nothing.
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
    /// A cache that lets a submission repeat a use without the lock. It holds the submission's id,
    /// shifted left by one, with the lowest bit set if the submission may also write. Whoever locks
    /// the state resets it to zero, which is no submission's id.
    ready_for: AtomicU64,
}

#[derive(Clone, Default)]
struct State {
    marks: SmallVec<[Mark; 2]>,
    /// Set if work whose end we cannot observe may still be using the resource: how that work uses
    /// it, and the error to give. The resource is then never freed.
    leaked: Option<(Access, Error)>,
    /// Other code, or a new region, now owns the memory and will free it.
    given_away: bool,
    /// The memory may be used in ways that leave no mark here, as through its raw address.
    escaped: bool,
    /// The user's buffer is gone. A capture that reuses the region clears this, so that nobody else
    /// reuses it too.
    buffer_dropped: bool,
    /// The memory must read as zeros, but has not been zeroed yet.
    blank: bool,
    /// Work can use the resource without a Rust borrow, as a graph's replay does. Two threads may
    /// then want it at the same moment.
    unborrowed: bool,
    /// How many graphs only read the resource, and how many write it. The index is an `Access`.
    graphs: [usize; 2],
    /// How often a graph that uses the resource has been replayed.
    replays: u64,
}

/// One timeline's latest uses of a resource. Position zero is always done, and stands for "none".
#[derive(Clone)]
struct Mark {
    progress: Arc<Progress>,
    /// The last position that read or wrote the resource.
    used: u64,
    /// The last position that wrote the resource.
    written: u64,
    /// A position whose output the contents were made from, so that they are wrong if it fails. It
    /// is a collective's, or on another `Gpu`.
    source: u64,
    /// The thread and the command of the last use, if the resource is `unborrowed`.
    by: Option<(ThreadId, u64)>,
}

impl Mark {
    /// The position of this timeline that a new use must come after. Only a use that reads depends
    /// on the source.
    fn conflict(&self, how: Use) -> u64 {
        match how {
            Use::Read => self.written.max(self.source),
            Use::Update => self.used.max(self.source),
            Use::Write | Use::Overwrite => self.used,
        }
    }
}

/// The timelines of marks that were removed. They are dropped after the lock is released, as one
/// may be the last reference to another `Gpu`.
type Finished = SmallVec<[Arc<Progress>; 2]>;

/// The unfinished submissions that a use must come after, or the error that forbids the use.
pub(crate) type Conflicts = Result<SmallVec<[Point; 2]>>;

impl State {
    /// Fails if the resource was leaked to work that conflicts with `access`. Two reads do not
    /// conflict.
    fn refusal(&self, access: Access) -> Result<()> {
        match &self.leaked {
            Some((theirs, cause)) if access.max(*theirs) == Access::Write => Err(cause.clone()),
            _ => Ok(()),
        }
    }

    /// The marks of all timelines but `ours`.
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

    /// Returns a timeline's mark, and adds one if there is none. Before it adds one, it moves the
    /// marks whose work is done to `finished`, which keeps the list short.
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

    /// Locks the state. The caller may change anything, so this also resets `ready_for`.
    fn state(&self) -> MutexGuard<'_, State> {
        let state = self.state.lock();
        self.ready_for.store(0, Relaxed);
        state
    }

    /// Makes marks for a resource that work can use without borrowing it, such as a module.
    pub(crate) fn unborrowed() -> Self {
        Self::of(State {
            unborrowed: true,
            ..State::default()
        })
    }

    /// The submissions that must finish before the host, or other code, may use the resource.
    pub(crate) fn conflicts(&self, how: Use) -> Conflicts {
        self.state().conflicts(how, None)
    }

    /// Returns any one of the submissions that `conflicts` gives, for the caller to await.
    pub(crate) fn blocker(&self, how: Use) -> Result<Option<Point>> {
        Ok(self.conflicts(how)?.pop())
    }

    /// Makes the marks for one part of a region that is being split. The part starts with all the
    /// uses of the whole.
    pub(in crate::track) fn for_part(&self) -> Self {
        Self::of(self.state().clone())
    }
}
