//! This crate's requests: a task for each, and one `High` queue for all.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use cuda_await::{Priority, Queue};
use tokio::task::JoinSet;
use tokio::time::sleep_until;
use workloads::bridge::Spin;
use workloads::meter::micros;
use workloads::row::Metrics;
use workloads::workload::Batch;

use super::ours_batch;
use super::plan::{
    REQUEST_BYTES, REQUEST_PERIOD, SHIFT, URGENT_MULTIPROCESSORS, WARM_UP_REQUESTS, check, contents,
};
use super::window::Window;
use crate::ways::ours::Ours;

/// Tokio's timer rounds twice, so it may be 2 ms late. A request that starts later than this was
/// waiting for a worker, and the excess is part of its delay.
const TIMER_SLACK: Duration = Duration::from_millis(3);

pub async fn measure(ours: &Arc<Ours>, batch: Batch, requests: usize) -> Result<Metrics> {
    let (urgent, others) = if batch == Batch::Blocks {
        let (small, rest) = ours.gpu.partition(URGENT_MULTIPROCESSORS).await?;
        (small.queue_builder(), rest.queue_builder())
    } else {
        (ours.gpu.queue_builder(), ours.gpu.queue_builder())
    };
    let queue = urgent.priority(Priority::High).create().await?;
    let workers = ours_batch::prepare(ours, batch, others).await?;
    for index in 0..WARM_UP_REQUESTS {
        let request = request(Arc::clone(ours), queue.clone(), index, Instant::now());
        tokio::spawn(request).await??;
    }

    let window = Window::for_batch(batch, requests);
    let workers: JoinSet<_> = workers
        .into_iter()
        .map(|worker| worker.run(Arc::clone(ours), window))
        .collect();
    // The High queue lasts until the batch has ended, as a service's would.
    let requests = start_requests(Arc::clone(ours), queue.clone(), window);
    let requests = tokio::spawn(requests).await?;
    let delays = results(requests).await?;
    let tallies = results(workers).await?;

    drop(queue);
    ours.gpu.trim().await?;
    Ok(window.metrics(delays, tallies))
}

async fn start_requests(ours: Arc<Ours>, queue: Queue, window: Window) -> JoinSet<Result<f64>> {
    let mut requests = JoinSet::new();
    for (index, due) in window.every(REQUEST_PERIOD).enumerate() {
        sleep_until(due.into()).await;
        let started = Instant::now().min(due + TIMER_SLACK);
        requests.spawn(request(Arc::clone(&ours), queue.clone(), index, started));
    }
    requests
}

/// Gives its delay in microseconds.
async fn request(ours: Arc<Ours>, queue: Queue, index: usize, started: Instant) -> Result<f64> {
    let mut host = queue.host_buffer::<u8>(REQUEST_BYTES).await?;
    host.write().await?.copy_from_slice(contents(index));
    let work = queue.run(|s| {
        let device = s.upload(&host)?;
        ours.enqueue(s, Spin::lasting(0))?;
        s.download(&device.slice(SHIFT..)?, &mut host)
    });
    let received = work.await?;
    let delay = micros(started.elapsed());
    check(index, received)?;
    Ok(delay)
}

async fn results<T: 'static>(tasks: JoinSet<Result<T>>) -> Result<Vec<T>> {
    tasks.join_all().await.into_iter().collect()
}
