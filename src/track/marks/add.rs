//! Marking a new use of a resource by an open submission.
//!
//! Under the lock of the marks, the submission's thread writes its own position, and collects the
//! conflicting positions of other timelines. After unlocking, it makes its stream wait for those.
//! Of two uses, the one that locks later always sees the earlier, so each conflict is ordered in
//! exactly one direction.
//!
//! A conflicting position may belong to a submission that is still open on another thread, and has
//! not enqueued its command yet. No event can stand for that command. Rust's borrows rule this out
//! for most resources. For `unborrowed` ones, which work can use without a borrow, as a graph's
//! replay does, the later thread adds no mark and gets an [`Obstacle`], waits for it with no lock
//! held, and tries again.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, ThreadId};

use super::{Conflicts, Finished, Marks, State, Use};
use crate::Result;
use crate::sync::MutexGuard;
use crate::timeline::{Access, Progress};

/// The command of an open submission that is about to use a resource.
#[derive(Clone, Copy)]
pub(crate) struct User<'a> {
    pub(crate) progress: &'a Arc<Progress>,
    pub(crate) position: u64,
    /// The command's number, as `Open::command` gives it. `u64::MAX` stands for a use that lasts
    /// until the closure ends.
    pub(crate) command: u64,
}

/// What the submission must do, now that its use is marked.
pub(crate) struct Marked {
    /// The access with which it must hold the resource. `None` if it already does.
    pub(crate) hold: Option<Access>,
    /// The points on other timelines that its stream must wait for.
    pub(crate) conflicts: Conflicts,
    /// Whether it must zero the memory, and then call `renew`.
    pub(crate) zero: bool,
    /// Carried along so that it is dropped outside the lock.
    _finished: Finished,
}

/// A use by another thread's open submission.
pub(crate) struct Obstacle {
    progress: Arc<Progress>,
    position: u64,
    command: u64,
    thread: ThreadId,
}

impl Obstacle {
    /// Blocks until the other thread is out of the way. Fails if the two would wait for each other.
    pub(crate) fn wait(self) -> Result<()> {
        self.progress
            .open
            .wait(self.position, self.command, self.thread)
    }
}

/// A resource's marks, locked. A graph's replay locks the marks of several resources, to mark all
/// at once.
pub(crate) struct LockedMarks<'a>(MutexGuard<'a, State>);

impl LockedMarks<'_> {
    /// Returns a conflicting use by another thread's open submission, if there is one. `ours` is
    /// the timeline of the new use.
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

    /// Marks a use, whether or not there is an obstacle.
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

impl State {
    /// Turns a read of memory that has yet to be zeroed into an update, because the reader has to
    /// zero the memory first.
    fn with_zeroing(&self, how: Use) -> Use {
        match how {
            Use::Read if self.blank => Use::Update,
            _ => how,
        }
    }
}

impl Marks {
    /// Whether the open submission with this id is already marked and ordered for such a use. The
    /// id is its encoder's, and not its position. Most uses in a closure are repeats, so this takes
    /// no lock.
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
        let is_unconflicted = marked
            .conflicts
            .as_ref()
            .is_ok_and(|points| points.is_empty());
        if is_unconflicted && !marks.0.unborrowed {
            // An update has every conflict that any other use has, so if an update has none, no use
            // has any. A plain write ignores sources, so it proves as much only if there is no
            // other mark.
            let may_write = how == Use::Update || (how != Use::Read && marks.0.marks.len() == 1);
            self.ready_for
                .store(submission << 1 | u64::from(may_write), Relaxed);
        }
        Ok(marked)
    }

    /// Locks the marks. A thread that locks several must do so in the order of their resources'
    /// addresses.
    pub(crate) fn lock(&self) -> LockedMarks<'_> {
        LockedMarks(self.state())
    }
}
