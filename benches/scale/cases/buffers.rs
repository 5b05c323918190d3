//! Many buffers alive, or used by one closure.

use std::sync::Arc;
use std::time::Instant;

use cuda_await::{DeviceBuffer, HostBuffer, Result, Submission};

use super::Costs;
use crate::cost::Cost;
use crate::rig::Rig;

/// How many operations are timed where their number need not follow the size.
const SAMPLE: usize = 1_000;

/// `size` device buffers alive.
pub async fn on_device(rig: Arc<Rig>, size: usize) -> Costs {
    let start = Instant::now();
    let mut buffers = rig.small_buffers(size).await?;
    let allocate = Cost::since("allocate", start, size);

    let start = Instant::now();
    for buffer in buffers.iter_mut().step_by(size / SAMPLE) {
        rig.queue.run(|s| s.fill(buffer, 1)).await?;
    }
    let fill = Cost::since("fill one", start, SAMPLE);

    let start = Instant::now();
    for len in (1..).step_by(7).take(SAMPLE) {
        rig.queue
            .run(|s| s.alloc_zeroed::<u32>(len).map(drop))
            .await?;
    }
    let request = Cost::since("allocate and drop one", start, SAMPLE);

    let start = Instant::now();
    rig.free(buffers).await?;
    Ok(vec![
        allocate,
        fill,
        request,
        Cost::since("free", start, size),
    ])
}

/// `size` host buffers. Freeing every other one leaves the pool as many holes as it can have.
pub async fn on_host(rig: Arc<Rig>, size: usize) -> Costs {
    let start = Instant::now();
    let mut buffers = take(&rig, size, 256).await?;
    let mut costs = vec![Cost::since("take", start, size)];

    let start = Instant::now();
    let mut keep = [true, false].into_iter().cycle();
    buffers.retain(|_| keep.next() == Some(true));
    costs.push(Cost::since("free half", start, size / 2));

    let start = Instant::now();
    let larger = take(&rig, SAMPLE, 512).await?;
    costs.push(Cost::since("take, no hole fits", start, SAMPLE));

    let start = Instant::now();
    let again = take(&rig, size / 2, 256).await?;
    costs.push(Cost::since("take again", start, size / 2));

    let start = Instant::now();
    drop((buffers, larger, again));
    costs.push(Cost::since("free all", start, size + SAMPLE));
    Ok(costs)
}

async fn take(rig: &Rig, count: usize, bytes: usize) -> Result<Vec<HostBuffer<u8>>> {
    let mut buffers = Vec::with_capacity(count);
    for _ in 0..count {
        buffers.push(rig.gpu.host_buffer(bytes).await?);
    }
    Ok(buffers)
}

/// `size` buffers filled by one `run`.
pub async fn in_closure(rig: Arc<Rig>, size: usize) -> Costs {
    const FILLS: usize = 4_000;

    let mut buffers = rig.small_buffers(size).await?;
    let start = Instant::now();
    for _ in 0..FILLS / size {
        rig.queue.run(|s| fill_all(s, &mut buffers)).await?;
    }
    Ok(vec![Cost::since("fill", start, FILLS)])
}

/// `size` buffers filled by one `offload`, which has no limit on its commands.
pub async fn in_offload(rig: Arc<Rig>, size: usize) -> Costs {
    let mut buffers = rig.small_buffers(size).await?;
    let start = Instant::now();
    let work = rig
        .queue
        .offload(|s| fill_all(s, &mut buffers).map(|()| buffers));
    let buffers = work.await?;
    let fill = Cost::since("fill", start, size);
    rig.free(buffers).await?;
    Ok(vec![fill])
}

pub fn fill_all(s: &Submission, buffers: &mut [DeviceBuffer<u32>]) -> Result<()> {
    buffers.iter_mut().try_for_each(|buffer| s.fill(buffer, 1))
}
