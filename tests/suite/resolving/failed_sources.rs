//! Failure travels with the data: what was made from another `Gpu`'s failed work fails too.

use std::time::Duration;

use cuda_await::ErrorKind::Shutdown;
use cuda_await::{DeviceBuffer, Gpu, Kernel, Module, Queue, Result, Submission};
use futures::TryStreamExt;

use crate::rig::kernels::one;
use crate::rig::running::{Batch, Item, Running};
use crate::rig::*;

/// Another `Gpu`, with a buffer that held work is about to write.
struct Doomed {
    gpu: Gpu,
    buffer: DeviceBuffer<u32>,
    hold: Option<Hold>,
    _queue: Queue,
}

impl Doomed {
    async fn new(rig: &Rig, len: usize) -> Result<Self> {
        let gpu = rig.another_gpu().await;
        let queue = gpu.queue().await?;
        let mut buffer = queue.alloc_zeroed(len).await?;
        let hold = rig.hold(&rig.queue).await;
        let gate = rig.queue.try_submit(|_| Ok(()))?.fence();
        drop(queue.try_submit(|s| s.after(&gate).and(s.fill(&mut buffer, 2)))?);
        Ok(Self {
            gpu,
            buffer,
            hold: Some(hold),
            _queue: queue,
        })
    }

    /// The work then runs after all, so every event of the healthy `Gpu` says "done".
    async fn fail(&mut self) {
        promptly(self.gpu.shutdown(Duration::ZERO)).await;
        self.hold = None;
    }
}

#[track_caller]
fn assert_failed<T>(result: Result<T>) {
    assert_error(result, Shutdown, "before this work finished");
}

#[tokio::test]
async fn the_fence_and_all_that_follows_from_a_failed_copy_fail() -> Result<()> {
    let rig = Rig::new().await;
    let queue = rig.another_queue().await;
    let other = rig.another_queue().await;
    let mut to = queue.upload(&[0]).await?;
    let mut onward = queue.upload(&[0]).await?;
    let mut host = rig.gpu.host_buffer(1).await?;
    let mut doomed = Doomed::new(&rig, 1).await?;

    let copy = queue.try_submit(|s| s.copy(&doomed.buffer, &mut to))?;
    let fences = [copy.fence(), queue.fence()];
    let after = other.try_submit(|s| s.after(&fences[0]))?;
    let chained = other.try_submit(|s| s.chain(copy))?;
    let reader = queue.try_submit(|s| s.copy(&to, &mut onward))?;
    drop(other.try_submit(|s| s.copy(&onward, &mut host))?);
    let unrelated = queue.try_submit(|s| rig.kernels.echo(s, 1))?;
    doomed.fail().await;

    assert_eq!(promptly(unrelated).await?, 1);
    for work in [after, chained, reader] {
        assert_failed(promptly(work).await);
    }
    for fence in fences {
        assert_failed(fence.is_done());
        assert_failed(other.run(|s| s.after(&fence)).await);
        assert_failed(fence.await);
    }
    assert_failed(queue.download(&to).await);
    assert_failed(queue.download(&onward).await);
    assert_failed(queue.run(|s| rig.kernels.add(s, &mut to, 1, 1)).await);
    assert_failed(promptly(host.read()).await);
    host.write().await?[0] = 4;
    assert_eq!(host.read().await?, [4]);
    queue.fence().await?;
    rig.gpu.check_health().await
}

#[tokio::test]
async fn a_buffer_stays_failed_until_all_of_it_is_written_anew() -> Result<()> {
    const LEN: usize = 300_000;
    let rig = Rig::new().await;
    let queue = rig.another_queue().await;
    let good = queue.upload(&vec![9_u32; LEN]).await?;
    let mut targets = Vec::new();
    for _ in 0..5 {
        targets.push(queue.alloc_zeroed::<u32>(LEN).await?);
    }
    let refill = queue.capture(|s| s.fill(&mut targets[4], 9)).await?;
    let mut doomed = Doomed::new(&rig, LEN).await?;
    for to in &mut targets {
        drop(queue.try_submit(|s| s.copy(&doomed.buffer, to))?);
    }
    doomed.fail().await;

    for (way, to) in targets.iter_mut().enumerate() {
        queue.run(|s| s.fill(&mut to.slice_mut(1..)?, 9)).await?;
        assert_failed(queue.download(to).await);
        match way {
            0 => queue.run(|s| s.fill(to, 9)).await?,
            1 => queue.run(|s| s.copy(&good, to)).await?,
            2 => queue.upload_into(&vec![9; LEN], to).await?,
            3 => _ = queue.upload_owned_into(vec![9; LEN], to).await?,
            _ => queue.run(|s| s.replay(&refill)).await?,
        }
        assert!(queue.download(to).await? == vec![9; LEN], "{way}");
    }
    Ok(())
}

#[tokio::test]
async fn failure_passes_through_parts_graphs_and_channels() -> Result<()> {
    let rig = Rig::new().await;
    let queue = rig.another_queue().await;
    let running = Running::load(&rig).await?;
    let mut input = queue.upload(&[0, 0]).await?;
    let mut output = queue.upload(&[0, 0]).await?;
    let mut split = queue.upload(&[0, 0]).await?;
    let graph = queue
        .capture(|s| s.copy(&s.upload(&input)?, &mut output))
        .await?;
    let (sender, items) = rig.gpu.channel::<Item>(4).await?;
    let mut doomed = Doomed::new(&rig, 2).await?;
    drop(queue.try_submit(|s| {
        s.copy(&doomed.buffer, &mut input)?;
        s.copy(&doomed.buffer, &mut split)?;
        running.send_last(s, sender, Batch::of(1, 1))
    })?);
    let replay = queue.try_submit(|s| s.replay(&graph))?;
    doomed.fail().await;

    assert_failed(promptly(replay).await);
    assert_failed(queue.download(&output).await);
    assert_failed(queue.download(&split.split_off(1)?).await);
    assert_failed(promptly(items.try_collect::<Vec<_>>()).await);
    assert_failed(queue.run(|s| s.replay(&graph)).await);

    queue.upload_into(&[3, 4], &mut input).await?;
    queue.run(|s| s.replay(&graph)).await?;
    assert_eq!(queue.download(&output).await?, [3, 4]);
    Ok(())
}

/// Two variables, and kernels that read both and that write one.
struct Variables {
    module: Module,
    add_up: Kernel,
    save: Kernel,
}

impl Variables {
    /// Neither a kernel nor the host can read it.
    async fn assert_first_is_spoiled(&self, queue: &Queue) -> Result<()> {
        assert_failed(self.sum(queue).await);
        let first = self.module.variable::<u32>("first").await?;
        assert_failed(queue.download(&first).await);
        Ok(())
    }
    async fn new(rig: &Rig) -> Result<Self> {
        const SOURCE: &str = r#"
            __device__ unsigned first, second;
            extern "C" __global__ void add_up(unsigned *sum) { *sum = first + second; }
            extern "C" __global__ void save(const unsigned *value) { first = *value; }"#;
        if let Some(simulator) = &rig.simulator {
            simulator
                .variable("first", &[0_u32])
                .variable("second", &[0_u32]);
        }
        rig.twin("add_up", |launch| {
            let sum = launch.variable::<u32>("first")?[0] + launch.variable::<u32>("second")?[0];
            launch.slice_mut::<u32>(0)?[0] = sum;
            Ok(())
        });
        rig.twin("save", |launch| {
            launch.variable::<u32>("first")?[0] = launch.slice::<u32>(0)?[0];
            Ok(())
        });
        let module = rig.gpu.compile(SOURCE).await?;
        Ok(Self {
            add_up: module.kernel("add_up")?,
            save: module.kernel("save")?,
            module,
        })
    }

    fn save(&self, s: &Submission, value: &DeviceBuffer<u32>) -> Result<()> {
        // SAFETY: it reads one value.
        unsafe { s.launch(&self.save, one(), (value,)) }
    }

    async fn sum(&self, queue: &Queue) -> Result<u32> {
        let sum = queue.run(|s| {
            let mut sum = s.slot::<u32>()?;
            // SAFETY: it writes one value.
            unsafe { s.launch(&self.add_up, one(), (&mut sum,)) }.map(|()| sum)
        });
        promptly(sum).await
    }

    async fn set(&self, queue: &Queue, name: &str, value: u32) -> Result<()> {
        queue
            .upload_into(&[value], &mut self.module.variable(name).await?)
            .await
    }
}

#[tokio::test]
async fn kernels_fail_until_the_very_variable_that_failed_is_written_anew() -> Result<()> {
    let rig = Rig::new().await;
    let queue = rig.another_queue().await;
    let variables = Variables::new(&rig).await?;
    let mut first = variables.module.variable("first").await?;
    let mut doomed = Doomed::new(&rig, 1).await?;
    drop(queue.try_submit(|s| s.copy(&doomed.buffer, &mut first))?);
    drop(first);
    doomed.fail().await;

    variables.set(&queue, "second", 20).await?;
    variables.assert_first_is_spoiled(&queue).await?;
    variables.set(&queue, "first", 1).await?;
    assert_eq!(variables.sum(&queue).await?, 21);
    Ok(())
}

#[tokio::test]
async fn a_kernel_passes_a_failure_on_to_its_modules_variables() -> Result<()> {
    for way in ["alone", "after a fill", "in a graph"] {
        let rig = Rig::new().await;
        let queue = rig.another_queue().await;
        let variables = Variables::new(&rig).await?;
        let mut input = queue.upload(&[0]).await?;
        let mut second = None;
        if way != "alone" {
            second = Some(variables.module.variable("second").await?);
        }
        let mut work = |s: &Submission, input: &DeviceBuffer<u32>| {
            second
                .iter_mut()
                .try_for_each(|second| s.fill(second, 5_u32))?;
            variables.save(s, input)
        };
        let graph = queue.capture(|s| work(s, &input)).await?;
        let mut doomed = Doomed::new(&rig, 1).await?;
        drop(queue.try_submit(|s| s.copy(&doomed.buffer, &mut input))?);
        drop(queue.try_submit(|s| {
            if way == "in a graph" {
                s.replay(&graph)
            } else {
                work(s, &input)
            }
        })?);
        doomed.fail().await;

        variables.assert_first_is_spoiled(&queue).await?;
        variables.set(&queue, "first", 1).await?;
        variables.set(&queue, "second", 2).await?;
        assert_eq!(variables.sum(&queue).await?, 3, "{way}");
    }
    Ok(())
}
