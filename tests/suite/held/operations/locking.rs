//! Calls that make the driver take its lock. They may stay pending until the release.

use std::time::Duration;

use anyhow::{Result, ensure};
use cuda_await::Module;

use super::launches::try_relay;
use super::memory::write_and_read;
use crate::held::step::{Skipped, Step};
use crate::held::stock::{Device, Host, Known, expect_all};
use crate::held::world::Relay;
use crate::rig::kernels::{PTX, one};

const STORE: &str =
    r#"extern "C" __global__ void store(unsigned *target, unsigned value) { *target = value; }"#;

/// Launches the module's `store`, and drops the module while that is pending.
async fn try_out(step: &Step, module: Module) -> Result<()> {
    let store = module.kernel("store")?;
    let value = step.value();
    let stored = step.submit(|s| {
        let mut slot = s.slot::<u32>()?;
        // SAFETY: it writes one `u32`.
        unsafe { s.launch(&store, one(), (&mut slot, value)) }.map(|()| slot)
    });
    step.expect(stored.await?, value);
    Ok(())
}

pub async fn load(step: Step) -> Result<()> {
    try_out(&step, step.gpu.load(PTX).await?).await
}

pub async fn compile(step: Step) -> Result<()> {
    let module = match step.below(3) {
        0 => step.gpu.compile(STORE).await?,
        1 => step.gpu.compile_with(STORE, &["-DUNUSED"]).await?,
        _ => step.gpu.compile_kernels(STORE, &["store"], &[]).await?,
    };
    try_out(&step, module).await
}

pub async fn exclusive(step: Step) -> Result<()> {
    let value = step.value();
    ensure!(step.gpu.exclusive(move || value).await? == value);
    Ok(())
}

pub async fn exclusive_on_queue(step: Step) -> Result<()> {
    let (kernels, value) = (step.kernels.clone(), step.value());
    ensure!(
        step.queue
            .exclusive(move |s| kernels.echo(s, value))
            .await?
            == value
    );
    Ok(())
}

/// Makes a handle, lends it to work, and drops it while that is pending.
pub async fn library(step: Step) -> Result<()> {
    let (kernels, value) = (step.kernels.clone(), step.value());
    let library = step
        .queue
        .local_library(|_| anyhow::Ok(std::rc::Rc::new(())))
        .await?;
    let work = step
        .queue
        .offload(move |s| s.library(&library).and_then(|_| kernels.echo(s, value)));
    step.expect(work, value);
    Ok(())
}

pub async fn drop_last_module(step: Step) -> Result<()> {
    let module = step.spare_module.take().ok_or(Skipped)?;
    if step.one_in(3) {
        try_out(&step, module).await?;
    }
    Ok(())
}

pub async fn adopt_function(step: Step) -> Result<()> {
    let add = step.foreign_add.clone().ok_or(Skipped)?;
    step.gpu.adopt_function(add).await?;
    Ok(())
}

/// The queue gets no work, which would add to the busy streams.
pub async fn create_queue(step: Step) -> Result<()> {
    Ok(step.gpu.queue().await?.fence().await?)
}

pub async fn partition(step: Step) -> Result<()> {
    let (small, _rest) = step.gpu.partition(8).await?;
    let value = step.value();
    let queue = small.queue().await?;
    step.expect(queue.submit(|s| step.kernels.echo(s, value)).await?, value);
    Ok(())
}

pub async fn capture(step: Step) -> Result<()> {
    let nodes = step.size(step.load.at_most(200), 4.0);
    let Known { mut buffer, value } = step.take::<Device>()?;
    let add = |s: &_| (0..nodes).try_for_each(|_| step.kernels.add(s, &mut buffer, step.len, 1));
    let graph = step.queue.capture(add).await?;
    step.expect(step.submit(|s| s.replay(&graph)).await?, ());
    step.put(buffer, value + nodes as u32);
    Ok(())
}

pub async fn capture_with_memory(step: Step) -> Result<()> {
    let buffers = (step.take::<Host>()?.buffer, step.take::<Host>()?.buffer);
    let mut relay = Relay::capture(&step.queue, &step.kernels, buffers).await?;
    try_relay(&step, &mut relay).await
}

pub async fn find_variable(step: Step) -> Result<()> {
    let mut setting = step.demanding.module.variable("late_setting").await?;
    write_and_read(&step, &mut setting).await
}

pub async fn trim(step: Step) -> Result<()> {
    Ok(step.gpu.trim().await?)
}

pub async fn grow_pinned_pool(step: Step) -> Result<()> {
    // 12 MiB, which is more than any of the pool's blocks so far.
    let buffer = step.gpu.host_buffer(3 << 20).await?;
    expect_all(buffer.try_read()?, 0)
}

pub async fn shutdown(step: Step) -> Result<()> {
    step.shut_down.set(true);
    let report = step.gpu.shutdown(Duration::from_secs(60)).await;
    ensure!(report.unfinished == 0, "{report:?}");
    Ok(())
}
