//! A future of the crate's own, which goes on whether or not a user polls anything.

use std::sync::Arc;
use std::task::Context;

use futures::future::{BoxFuture, FutureExt};
use futures::task::{ArcWake, waker_ref};

use super::engine::Engine;
use super::pool::Pool;
use crate::Result;
use crate::sync::Mutex;

/// Each poll is a job, so the simulator can tell when the future is at rest. One thread runs all of them,
/// so a wake-up during a poll leads to another poll after it.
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

    /// Returns whichever stage is left over, so that a future is dropped after the lock.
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

/// Dropping it drops the task's future: at once, or else when the poll that is under way returns.
pub(crate) struct CancelOnDrop(Arc<Task>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.replace_unless_cancelled(Stage::Cancelled);
    }
}

impl Engine {
    /// Runs `future` on a thread of its own, with the context bound. It may block.
    pub(crate) fn spawn(
        self: &Arc<Self>,
        name: &'static str,
        future: impl Future<Output = ()> + Send + 'static,
    ) -> Result<()> {
        let thread = Arc::new(Pool::resident(name, self.driver())?);
        self.start_task(thread, future.boxed());
        Ok(())
    }

    /// Like `spawn`, on a resident `thread` that exists already.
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
