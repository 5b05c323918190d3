//! A future of the crate's own, which goes on whether or not a user polls anything.

use std::sync::Arc;
use std::task::Context;

use futures::future::{BoxFuture, FutureExt};
use futures::task::{ArcWake, waker_ref};

use super::engine::Engine;
use super::pool::Pool;
use crate::Result;
use crate::sync::Mutex;

/// Each poll is a job, so the simulator can tell when the future is at rest.
struct Task {
    engine: Arc<Engine>,
    thread: Pool,
    /// Taken out while it is polled.
    future: Mutex<Option<BoxFuture<'static, ()>>>,
}

impl ArcWake for Task {
    fn wake_by_ref(task: &Arc<Self>) {
        let this = Arc::clone(task);
        _ = task.engine.send(&task.thread, move |_| {
            let Some(mut future) = this.future.lock().take() else {
                return;
            };
            let waker = waker_ref(&this);
            if future
                .poll_unpin(&mut Context::from_waker(&waker))
                .is_pending()
            {
                *this.future.lock() = Some(future);
            }
        });
    }
}

impl Engine {
    /// Runs `future` on a thread of its own, with the context bound. It may block.
    pub(crate) fn spawn(
        self: &Arc<Self>,
        name: &'static str,
        future: impl Future<Output = ()> + Send + 'static,
    ) -> Result<()> {
        ArcWake::wake(Arc::new(Task {
            engine: Arc::clone(self),
            thread: Pool::resident(name, self.driver())?,
            future: Mutex::new(Some(future.boxed())),
        }));
        Ok(())
    }
}
