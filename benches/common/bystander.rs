//! A task that keeps launching empty kernels, to show calls that stall other threads.

use std::time::Duration;

use cuda_await::{Kernel, Queue, Result};
use tokio::sync::oneshot::{self, error::TryRecvError};
use tokio::task::JoinHandle;

use crate::launch_spin;
use crate::polls::longest_poll;

/// Tokio rounds this up to about 2 ms, so one spin sees about 300 launches.
const PAUSE: Duration = Duration::from_millis(1);

/// Enough for a whole spin's launches, even if the device runs none of them meanwhile.
pub const ROOM: usize = 512;

/// Dropping it stops the task too.
pub struct Bystander {
    running: oneshot::Sender<()>,
    task: JoinHandle<(Result<u64>, Duration)>,
}

impl Bystander {
    pub fn start(queue: Queue, spin: Kernel) -> Self {
        let (running, mut stopped) = oneshot::channel();
        let task = tokio::spawn(longest_poll(async move {
            let mut launches = 0;
            while stopped.try_recv() == Err(TryRecvError::Empty) {
                // The kernel is not awaited. If this stream shares a hardware queue with a busy
                // one, that would keep the task out of the driver, where the stalls are.
                let launch = queue.submit(|s| launch_spin(s, &spin, Duration::ZERO));
                drop(launch.await?);
                launches += 1;
                tokio::time::sleep(PAUSE).await;
            }
            queue.fence().await?;
            Ok(launches)
        }));
        Self { running, task }
    }

    /// Gives the number of launches and the longest poll.
    pub async fn stop(self) -> anyhow::Result<(u64, Duration)> {
        drop(self.running);
        let (launches, longest) = self.task.await?;
        Ok((launches?, longest))
    }
}
