//! Channels and stop tokens, with receivers and futures that are dropped at random.

use anyhow::{Result, ensure};
use cuda_await::sim::Launch;
use cuda_await::{ErrorKind, Gpu, Kernel, LaunchConfig, Queue};
use fastrand::Rng;
use futures::TryStreamExt;

/// Each thread sends its own number and a count. It gives up after 20 s, so that a bug cannot hang.
const SOURCE: &str = r#"
#include <cuda_await.cuh>
struct Item { unsigned thread, index; };
__device__ unsigned long long now() {
    unsigned long long nanos;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanos));
    return nanos;
}
extern "C" __global__ void count(cuda_await::Sender<Item> out, cuda_await::StopToken token,
                                 unsigned each, unsigned *sent) {
    const unsigned long long end = now() + 20000000000ull;
    unsigned index = 0;
    while (index < each && !token.should_stop() && !out.receiver_is_gone() && now() < end) {
        index += out.try_send({threadIdx.x, index});
    }
    atomicAdd(sent, index);
}"#;

pub struct Running(Kernel);

impl Running {
    pub async fn compile(gpu: &Gpu) -> Result<Self> {
        Ok(Self(gpu.compile(SOURCE).await?.kernel("count")?))
    }

    /// Receives some of a kernel's items, and then ends in one of four ways.
    pub async fn operate(&self, gpu: &Gpu, queue: &Queue, mut rng: Rng) -> Result<()> {
        let threads = rng.u32(1..=64);
        let each = rng.u32(1..=4);
        let all = threads * each;
        let capacity = rng.u32(all.div_ceil(4)..=all);
        let (sender, mut receiver) = gpu.channel::<[u32; 2]>(capacity as usize).await?;
        let work = queue.submit(|s| {
            let mut sent = s.alloc_zeroed::<u32>(1)?;
            let args = (sender, s.stop_token()?, each, &mut sent);
            // SAFETY: the kernel takes these, and changes one `u32`.
            unsafe { s.launch(&self.0, LaunchConfig::new(1, threads), args) }?;
            let mut result = s.slot::<u32>()?;
            s.copy(&sent, &mut result).map(|()| result)
        });
        let work = work.await?;

        let mut counts = vec![0; threads as usize];
        let mut receive = async |most: u32| {
            for received in 0..most {
                let Some([thread, index]) = receiver.try_next().await? else {
                    return Ok(received);
                };
                let next = counts.get_mut(thread as usize).filter(|it| **it == index);
                *next.ok_or_else(|| anyhow::anyhow!("a wrong item: {thread}, {index}"))? += 1;
            }
            anyhow::Ok(most)
        };
        let first = rng.u32(..=all);
        ensure!(receive(first).await? == first, "the stream ended early");
        match rng.u32(..4) {
            0 => {
                let received = first + receive(u32::MAX).await?;
                ensure!([received, work.await?] == [all; 2], "items were lost");
            }
            1 => {
                drop(receiver);
                ensure!(work.await? <= first + capacity, "a full ring took items");
            }
            2 => {
                // Only the token can end a kernel whose ring stays full.
                let end = work.fence();
                drop(work);
                end.await?;
                ensure!(
                    receive(u32::MAX).await? <= capacity,
                    "a full ring took items"
                );
            }
            _ => {
                work.stop();
                match work.await {
                    Err(error) if error.kind() == ErrorKind::Stopped => {}
                    sent => ensure!(sent? == all, "stopped work passed for complete"),
                }
            }
        }
        Ok(())
    }
}

/// The twin of `count`. The threads take turns, and a step ends when the ring is full.
pub fn count(launch: &Launch<'_>) -> cuda_await::Result<()> {
    let threads = launch.config().block.x;
    let each = launch.value::<u32>(2)?;
    let sent = &mut launch.slice_mut::<u32>(3)?[0];
    while *sent < threads * each && !launch.should_stop(1)? && !launch.receiver_is_gone(0)? {
        if !launch.try_send(0, [*sent % threads, *sent / threads])? {
            launch.another_step();
            break;
        }
        *sent += 1;
    }
    Ok(())
}
