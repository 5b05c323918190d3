//! A module's `__device__` and `__constant__` variables, as buffers.

use cuda_await::ErrorKind::InvalidInput;
use cuda_await::{Module, Result, Submission};

use crate::rig::kernels::one;
use crate::rig::*;

const SOURCE: &str = r#"
    __constant__ unsigned weights[3];
    __device__ unsigned total = 100;
    extern "C" __global__ void weigh(unsigned x) {
        total += weights[0] + weights[1] * x + weights[2] * x * x;
    }"#;

async fn compile(rig: &Rig) -> Result<Module> {
    if !on_gpu() {
        rig.sim()
            .variable("weights", &[0_u32; 3])
            .variable("total", &[100_u32]);
    }
    rig.twin("weigh", |launch| {
        let x = launch.value::<u32>(0)?;
        let weights = launch.variable::<u32>("weights")?;
        launch.variable::<u32>("total")?[0] += weights[0] + weights[1] * x + weights[2] * x * x;
        Ok(())
    });
    rig.gpu.compile(SOURCE).await
}

#[tokio::test]
async fn a_kernel_and_copies_see_the_same_variables() -> Result<()> {
    let rig = Rig::new().await;
    let module = compile(&rig).await?;
    let queue = &rig.queue;
    let mut weights = module.variable("weights").await?;
    let weigh = module.kernel("weigh")?;
    let total = module.variable::<u32>("total").await?;
    assert_eq!(
        (weights.len(), queue.download(&total).await?),
        (3, vec![100])
    );

    queue.upload_into(&[1_u32, 2, 3], &mut weights).await?;
    // SAFETY: it uses only its module's variables.
    let weighed = queue.run(|s| unsafe {
        s.launch(&weigh, one(), (10_u32,))?;
        s.fill(&mut weights, 1000)?;
        s.launch(&weigh, one(), (1_u32,))
    });
    weighed.await?;

    // The buffer alone keeps the module loaded.
    drop((module, weigh, weights));
    rig.settle().await;
    assert_eq!(queue.download(&total).await?, [100 + 321 + 3000]);
    assert!(rig.calls("cuModuleUnload").is_none_or(|calls| calls == 0));
    Ok(())
}

#[tokio::test]
async fn two_buffers_of_one_variable_are_ordered() -> Result<()> {
    let rig = Rig::new().await;
    let module = compile(&rig).await?;
    let other = rig.another_queue().await;
    let mut first = module.variable::<u32>("total").await?;
    let second = module.variable::<u32>("total").await?;
    let hold = rig.hold(&rig.queue).await;
    drop(rig.queue.try_submit(|s| s.fill(&mut first, 7))?);
    let read = other.try_submit(|s| rig.kernels.sum(s, &second, 1))?;
    rig.settle().await;
    drop(hold);
    assert_eq!(read.await?, 7);
    Ok(())
}

#[tokio::test]
async fn an_unknown_variable_or_a_wrong_type_is_refused() -> Result<()> {
    let rig = Rig::new().await;
    let module = compile(&rig).await?;
    for name in ["absent", "", "to\0tal"] {
        let words = format!("no variable {name:?}");
        assert_error(module.variable::<u32>(name).await, InvalidInput, &words);
    }
    assert_error(
        module.variable::<u64>("weights").await,
        InvalidInput,
        "\"weights\"",
    );
    rig.assert_usable().await
}

#[tokio::test]
async fn a_variable_is_not_split_as_its_other_buffers_would_miss_the_parts() -> Result<()> {
    let rig = Rig::new().await;
    let mut weights = compile(&rig).await?.variable::<u32>("weights").await?;
    assert_error(weights.split_off(1), InvalidInput, "variable");
    rig.queue
        .upload_into(&[7], &mut weights.slice_mut(2..)?)
        .await?;
    assert_eq!(rig.queue.download(&weights).await?, [0, 0, 7]);
    Ok(())
}

#[tokio::test]
async fn a_variable_is_found_by_its_cpp_name() -> Result<()> {
    let source = "namespace filter { __device__ unsigned gain = 3; }";
    let rig = Rig::new().await;
    if !on_gpu() {
        rig.sim().variable("filter::gain", &[3_u32]);
    }
    for name in ["filter::gain", "&filter::gain"] {
        let module = rig.gpu.compile_kernels(source, &[name], &[]).await?;
        let gain = module.variable::<u32>("filter::gain").await?;
        assert_eq!(rig.queue.download(&gain).await?, [3]);
    }
    Ok(())
}

fn weigh(s: &Submission, module: &Module, x: u32) -> Result<()> {
    // SAFETY: it uses only its module's variables.
    unsafe { s.launch(&module.kernel("weigh")?, one(), (x,)) }
}

#[tokio::test]
async fn copies_of_variables_are_ordered_with_kernels_and_graphs_on_other_queues() -> Result<()> {
    let rig = Rig::new().await;
    let module = compile(&rig).await?;
    let other = rig.another_queue().await;
    let mut weights = module.variable::<u32>("weights").await?;
    let total = module.variable::<u32>("total").await?;
    let graph = rig.queue.capture(|s| weigh(s, &module, 0)).await?;
    for (round, by_graph) in (1..).zip([false, true]) {
        let first = rig.hold(&other).await;
        let second = rig.hold(&rig.queue).await;
        drop(other.try_submit(|s| s.fill(&mut weights, 5))?);
        drop(rig.queue.try_submit(|s| match by_graph {
            true => s.replay(&graph),
            false => weigh(s, &module, 0),
        })?);
        let read = rig.gpu.submit(|s| rig.kernels.sum(s, &total, 1)).await?;
        drop(second);
        rig.settle().await;
        drop(first);
        assert_eq!(read.await?, 100 + 5 * round);
    }
    Ok(())
}

#[tokio::test]
async fn kernels_of_a_module_wait_neither_for_each_other_nor_for_an_unordered_view() -> Result<()> {
    let rig = Rig::new().await;
    let module = compile(&rig).await?;
    let other = rig.another_queue().await;
    let mut weights = module.variable::<u32>("weights").await?;
    other.run(|s| s.fill(&mut weights, 0)).await?;
    let hold = rig.hold_watched(&rig.queue).await;
    let held = rig.queue.try_submit(|s| weigh(s, &module, 0))?;
    promptly(other.run(|s| weigh(s, &module, 0))).await?;
    // SAFETY: the held kernel reads the weights only after this has been awaited.
    promptly(other.run(|s| s.fill(&mut unsafe { weights.unordered() }, 7))).await?;
    rig.release(hold).await;
    held.await?;
    assert_eq!(
        other
            .download(&module.variable::<u32>("total").await?)
            .await?,
        [107]
    );
    Ok(())
}
