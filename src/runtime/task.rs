//! Running one of the crate's own futures on one of its own threads, so that the future goes on
//! whether or not a user polls anything.
//!
//! Each wake-up queues one poll, as a job on a pool with a single thread. So polls never overlap,
//! and a wake-up during a poll leads to another poll after it. As polls are jobs, the simulator can
//! also tell when the future is at rest.
//!
//! A poll moves the [`Stage`] from `Waiting` to `Taken`, and back if the future is pending. Any
//! thread may move it to `Cancelled`, which is final. Whichever side then has the future drops it,
//! outside the lock.

use std::sync::Arc;
use std::task::Context;

use futures::future::{BoxFuture, FutureExt};
use futures::task::{ArcWake, waker_ref};

use super::engine::Engine;
use super::pool::Pool;
use crate::Result;
use crate::sync::Mutex;

/// A future, and the thread that polls it. It is also the future's waker.
struct Task {
    engine: Arc<Engine>,
    thread: Arc<Pool>,
    stage: Mutex<Stage>,
}

enum Stage {
    Waiting(BoxFuture<'static, ()>),
    /// The thread has taken the future out to poll it, or it has resolved.
    Taken,
    Cancelled,
}

impl Task {
    fn poll(self: &Arc<Self>) {
        let Stage::Waiting(mut future) = self.replace_unless_cancelled(Stage::Taken) else {
            return;
        };
        let waker = waker_ref(self);
        if future
            .poll_unpin(&mut Context::from_waker(&waker))
            .is_pending()
        {
            self.replace_unless_cancelled(Stage::Waiting(future));
        }
    }

    /// Moves to `next`, unless the task is cancelled. Returns the stage that was not kept, so that
    /// any future in it is dropped after the lock is released.
    fn replace_unless_cancelled(&self, next: Stage) -> Stage {
        match &mut *self.stage.lock() {
            Stage::Cancelled => next,
            stage => std::mem::replace(stage, next),
        }
    }
}

impl ArcWake for Task {
    fn wake_by_ref(task: &Arc<Self>) {
        let this = Arc::clone(task);
        _ = task.engine.send(&task.thread, move |_| this.poll());
    }
}

/// A handle that cancels its task when it is dropped. The future is dropped at once, or else when
/// the poll that is under way returns.
pub(crate) struct CancelOnDrop(Arc<Task>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.replace_unless_cancelled(Stage::Cancelled);
    }
}

impl Engine {
    /// Runs `future` on a new thread, with the context bound. The future may block.
    pub(crate) fn spawn(
        self: &Arc<Self>,
        name: &'static str,
        future: impl Future<Output = ()> + Send + 'static,
    ) -> Result<()> {
        let thread = Arc::new(Pool::resident(name, self.driver())?);
        self.start_task(thread, future.boxed());
        Ok(())
    }

    /// Runs `future` on `thread`, an existing resident pool, until it ends or the handle is
    /// dropped.
    pub(crate) fn spawn_on(
        self: &Arc<Self>,
        thread: Arc<Pool>,
        future: impl Future<Output = ()> + Send + 'static,
    ) -> CancelOnDrop {
        CancelOnDrop(self.start_task(thread, future.boxed()))
    }

    fn start_task(
        self: &Arc<Self>,
        thread: Arc<Pool>,
        future: BoxFuture<'static, ()>,
    ) -> Arc<Task> {
        let task = Arc::new(Task {
            engine: Arc::clone(self),
            thread,
            stage: Mutex::new(Stage::Waiting(future)),
        });
        ArcWake::wake_by_ref(&task);
        task
    }
}
