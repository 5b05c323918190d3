//! What every case starts with: new queues on an idle device, and a way to measure.

use std::cell::Cell;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use benches::bystander::{self, Bystander};
use benches::launch_spin;
use benches::polls::longest_poll;
use cuda_await::{Gpu, Kernel, Queue, Submission};
use tokio::time::sleep;

/// The kernel ends by itself: one that waited to be told would hang a call that waits for it.
const SPIN: Duration = Duration::from_millis(600);

/// Time for another thread, or the device, to pick up what it was just given.
const HEAD_START: Duration = Duration::from_millis(5);

/// What was seen during all of a case's spins.
#[derive(Clone, Copy, Default)]
pub struct Figures {
    /// The caller's longest poll.
    pub caller: Duration,
    /// The bystander's longest poll.
    pub bystander: Duration,
    /// The bystander's launches. They are few if admission was paused, or the driver stalled.
    pub launches: u64,
    /// The growth of `Stats::stalls`, which counts the closures of both tasks.
    pub stalls: u64,
}

pub struct Rig {
    pub gpu: Gpu,
    /// The kernel spins here, so what a case submits stays pending.
    pub queue: Queue,
    bystanders_queue: Queue,
    spin: Kernel,
    figures: Cell<Option<Figures>>,
}

impl Rig {
    /// Waits for the last case's clean-up: `trim` for its memory, and making a queue for its
    /// modules and graphs, which the same thread destroys.
    pub async fn new(gpu: &Gpu, spin: &Kernel) -> Result<Self> {
        sleep(HEAD_START).await;
        gpu.trim().await?;
        Ok(Self {
            queue: gpu.queue().await?,
            bystanders_queue: gpu.queue_builder().room(bystander::ROOM).create().await?,
            gpu: gpu.clone(),
            spin: spin.clone(),
            figures: Cell::default(),
        })
    }

    /// Launches a kernel that returns at once.
    pub fn launch(&self, s: &Submission) -> cuda_await::Result<()> {
        launch_spin(s, &self.spin, Duration::ZERO)
    }

    /// Times the polls of `work` while the kernel spins and the bystander launches. Returns once
    /// both `work` and the kernel have ended.
    pub async fn while_spinning<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        self.while_spinning_for(SPIN, work).await
    }

    /// Like `while_spinning`, for a case that needs several shorter spins.
    pub async fn while_spinning_for<T>(
        &self,
        time: Duration,
        work: impl Future<Output = T>,
    ) -> Result<T> {
        let stalls_before = self.gpu.stats().stalls;
        let spinning = self.queue.submit(|s| launch_spin(s, &self.spin, time));
        let spinning = spinning.await?.into_fence();
        let bystander = Bystander::start(self.bystanders_queue.clone(), self.spin.clone());
        sleep(HEAD_START).await;
        ensure!(!spinning.is_done()?, "the spin ended before the case began");

        let (output, caller) = longest_poll(work).await;
        spinning.await?;
        let (launches, bystander) = bystander.stop().await.context("the bystander")?;

        let earlier = self.figures.get().unwrap_or_default();
        self.figures.set(Some(Figures {
            caller: earlier.caller.max(caller),
            bystander: earlier.bystander.max(bystander),
            launches: earlier.launches + launches,
            stalls: earlier.stalls + self.gpu.stats().stalls - stalls_before,
        }));
        Ok(output)
    }

    /// Waits for any work that the case left behind.
    pub async fn finish(self) -> Result<Figures> {
        self.queue.fence().await?;
        self.figures.get().context("the case measured nothing")
    }
}
