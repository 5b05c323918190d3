//! A `Gpu` with a spinning kernel, and urgent requests that run beside a case.

use std::time::{Duration, Instant};

use anyhow::Result;
use benches::launch_spin;
use benches::polls::longest_poll;
use cuda_await::{Gpu, GpuFuture, Kernel, Priority, Queue};
use futures::future::try_join_all;
use tokio::sync::oneshot::{self, error::TryRecvError};
use workloads::bridge::PTX;

pub const MS: Duration = Duration::from_millis(1);

#[derive(Clone)]
pub struct Rig {
    pub gpu: Gpu,
    pub spin: Kernel,
}

/// The worst that urgent requests met.
pub struct Worst {
    pub delay: Duration,
    pub poll: Duration,
}

impl Rig {
    pub async fn new() -> Result<Self> {
        let gpu = Gpu::open(0).await?;
        let spin = gpu.load(PTX).await?.kernel("spin")?;
        Ok(Self { gpu, spin })
    }

    pub async fn queues(&self, count: usize, priority: Priority) -> Result<Vec<Queue>> {
        let create = |_| self.gpu.queue_builder().priority(priority).create();
        Ok(try_join_all((0..count).map(create)).await?)
    }

    /// Submits one closure of so many `kernels`, each of this length.
    pub async fn submit(
        &self,
        queue: &Queue,
        kernels: usize,
        each: Duration,
    ) -> Result<GpuFuture<()>> {
        let work =
            queue.submit(|s| (0..kernels).try_for_each(|_| launch_spin(s, &self.spin, each)));
        Ok(work.await?)
    }

    /// How long an empty kernel takes.
    pub async fn delay(&self, queue: &Queue) -> Result<Duration> {
        let start = Instant::now();
        self.submit(queue, 1, Duration::ZERO).await?.await?;
        Ok(start.elapsed())
    }

    /// Runs an empty kernel on a `High` queue every 2 ms, while `case` runs.
    pub async fn beside_urgent<T>(
        &self,
        case: impl Future<Output = Result<T>>,
    ) -> Result<(T, Worst)> {
        let high = self.queues(1, Priority::High).await?.remove(0);
        self.delay(&high).await?;
        let (running, mut stopped) = oneshot::channel::<()>();
        let rig = self.clone();
        let requests = tokio::spawn(longest_poll(async move {
            let mut longest = Duration::ZERO;
            while stopped.try_recv() == Err(TryRecvError::Empty) {
                longest = longest.max(rig.delay(&high).await?);
                tokio::time::sleep(MS).await;
            }
            anyhow::Ok(longest)
        }));
        let output = case.await?;
        drop(running);
        let (delay, poll) = requests.await?;
        Ok((
            output,
            Worst {
                delay: delay?,
                poll,
            },
        ))
    }
}
