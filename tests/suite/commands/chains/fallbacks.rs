//! What ends a chain, or keeps commands out of one.

use std::sync::mpsc;

use cuda_await::ErrorKind::{Driver, InvalidInput};
use cuda_await::{Error, Gpu, LaunchConfig, Result, Submission};
use cudarc::driver::{self, PushKernelArg};

use super::*;
use crate::rig::kernels::{PTX, one};

/// How many commands went as chains once `work` had run often.
async fn chained_when_warm(rig: &Rig, work: impl Fn(&Submission) -> Result<()>) -> Result<u64> {
    let mut chained = 0;
    for _ in 0..8 {
        let before = rig.queue.stats().chained;
        rig.queue.run(&work).await?;
        chained = rig.queue.stats().chained - before;
        rig.settle().await;
    }
    Ok(chained)
}

#[tokio::test]
async fn a_lone_kernel_and_copies_alone_go_by_themselves() -> Result<()> {
    let rig = &Rig::new().await;
    assert_eq!(chained_when_warm(rig, |s| rig.kernels.empty(s)).await?, 0);
    let copies = |s: &Submission| s.download_vec(&s.upload(&[1_u8])?).map(drop);
    assert_eq!(chained_when_warm(rig, copies).await?, 0);
    assert_eq!(rig.gpu.stats().chain_bytes, 0);
    Ok(())
}

#[tokio::test]
async fn a_wait_a_timing_a_replay_or_a_special_launch_ends_a_chain_and_another_follows()
-> Result<()> {
    let rig = &Rig::new().await;
    let graph = rig.queue.capture(|s| rig.kernels.empty(s)).await?;
    let other = rig.another_queue().await;
    // SAFETY: it takes no arguments.
    let special =
        |config| move |s: &Submission| unsafe { s.launch(&rig.kernels.empty, config, ()) };
    type Command<'a> = &'a dyn Fn(&Submission) -> Result<()>;
    let between: [Command; 6] = [
        &|s| s.after(&other.try_submit(|s| rig.kernels.empty(s))?.fence()),
        &|s| s.time().map(drop),
        &|s| s.replay(&graph),
        &special(one().cooperative()),
        &special(one().with_cluster(1)),
        &special(one().programmatic()),
    ];
    for (index, between) in between.into_iter().enumerate() {
        let work = |s: &Submission| {
            let mut x = s.alloc_zeroed::<u32>(1)?;
            rig.kernels.add(s, &mut x, 1, 1)?;
            between(s)?;
            rig.kernels.add(s, &mut x, 1, 2)?;
            rig.kernels.sum(s, &x, 1)
        };
        assert_eq!(
            chained_when_warm(rig, |s| work(s).map(drop)).await?,
            4,
            "{index}"
        );
        assert_eq!(rig.queue.run(work).await?, 3);
    }
    Ok(())
}

#[tokio::test]
async fn a_queue_whose_stream_other_code_has_issues_each_command_at_once() -> Result<()> {
    let rig = &Rig::simulated(Gpu::builder()).await;
    let is_immediate = |s: &Submission| {
        let before = rig.sim().launches().len();
        rig.kernels.empty(s)?;
        Ok(cuda_await::Owned::new(rig.sim().launches().len() > before))
    };
    assert!(!rig.queue.run(is_immediate).await?);
    assert!(rig.stream().adopt(&rig.gpu)?.run(is_immediate).await?);

    let lend = rig.queue.run(|s| {
        let before = rig.sim().launches().len();
        empties(rig, s, 2)?;
        _ = s.stream();
        assert_eq!(rig.sim().launches().len(), before + 2);
        Ok(())
    });
    lend.await?;
    assert!(rig.queue.run(is_immediate).await?);
    assert_eq!(chained_when_warm(rig, |s| empties(rig, s, 5)).await?, 0);
    Ok(())
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn what_cudarc_launches_on_the_stream_comes_after_what_was_recorded() -> Result<()> {
    let rig = &Rig::real().await;
    let store = rig
        .gpu
        .context()?
        .load_module(PTX.into())?
        .load_function("store")?;
    warm(rig, &rig.queue, 3).await?;
    let result = rig.queue.run(|s| {
        let mut x = s.alloc_zeroed::<u32>(1)?;
        (0..4).try_for_each(|_| rig.kernels.add(s, &mut x, 1, 1))?;
        let config = driver::LaunchConfig::for_num_elems(1);
        // SAFETY: it writes one `u32`.
        unsafe {
            s.stream()?
                .launch_builder(&store)
                .arg(&mut s.device_mut(&mut x)?)
                .arg(&100_u32)
                .launch(config)
        }?;
        rig.kernels.add(s, &mut x, 1, 1)?;
        s.download_vec(&x)
    });
    assert_eq!(result.await?, [101]);
    Ok(())
}

#[tokio::test]
async fn an_offloaded_closure_may_wait_for_its_own_launches() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let (ran, has_run) = mpsc::channel();
    rig.twin("empty", move |_| ran.send(()).map_err(Error::other));
    let kernels = rig.kernels.clone();
    let waits = rig.queue.offload(move |s| {
        kernels.empty(s)?;
        has_run.recv_timeout(PATIENCE).map_err(Error::other)
    });
    waits.await
}

#[tokio::test]
async fn work_that_comes_after_an_open_closure_has_its_record_issued_first() -> Result<()> {
    let rig = &Rig::new().await;
    let other = rig.another_queue().await;
    for round in 0..40 {
        let mut sum = None;
        let outer = rig.queue.run(|s| {
            let mut x = s.alloc_zeroed::<u32>(1)?;
            (0..3).try_for_each(|_| rig.kernels.add(s, &mut x, 1, round))?;
            let inner = || other.try_submit(|s| rig.kernels.sum(s, &x, 1));
            sum = Some(match round % 2 {
                0 => inner()?,
                _ => std::thread::scope(|scope| scope.spawn(inner).join().unwrap())?,
            });
            rig.kernels.add(s, &mut x, 1, 1000)?;
            rig.kernels.sum(s, &x, 1)
        });
        assert_eq!(outer.await?, 3 * round + 1000);
        assert_eq!(sum.unwrap().await?, 3 * round);
    }
    Ok(())
}

#[tokio::test]
async fn an_impossible_launch_is_refused_by_its_own_call_and_what_came_before_runs() -> Result<()> {
    let rig = &Rig::new().await;
    let mut x = rig.queue.upload(&[0_u32]).await?;
    let mut runs = 0;
    let refused = async || {
        let work = rig.queue.run(|s| {
            (0..2).try_for_each(|_| rig.kernels.add(s, &mut x, 1, 1))?;
            // SAFETY: it is refused.
            unsafe { s.launch(&rig.kernels.empty, LaunchConfig::new(1, 2000), ()) }?;
            unreachable!() as Result<()>
        });
        assert_error(work.await, InvalidInput, "the block is 2000");
        runs += 1;
        Ok(())
    };
    assert_eq!(until_chained(&rig.queue, refused).await?, 2);
    assert_eq!(rig.queue.download(&x).await?, [2 * runs]);
    Ok(())
}

#[tokio::test]
async fn what_the_driver_refuses_fails_the_submit_and_later_commands_only_initialise() -> Result<()>
{
    for is_warm in [false, true] {
        let rig = &Rig::simulated(Gpu::builder()).await;
        let mut x = rig.queue.upload(&[0_u32]).await?;
        let mut new = None;
        let mut work = |s: &Submission, x: &mut DeviceBuffer<u32>| {
            s.fill(x, 0)?;
            s.fill(&mut s.alloc_zeroed::<u32>(4)?, u32::MAX)?;
            [1, 10, 100]
                .into_iter()
                .try_for_each(|it| rig.kernels.add(s, x, 1, it))?;
            new = Some(s.alloc_zeroed::<u32>(4)?);
            Ok(())
        };
        if is_warm {
            until_chained(&rig.queue, async || {
                rig.queue.run(|s| work(s, &mut x)).await
            })
            .await?;
        }
        rig.sim().fail_call("cuLaunchKernel", 1, UNKNOWN_ERROR);
        assert_error(
            rig.queue.submit(|s| work(s, &mut x)).await,
            Driver,
            "launching \"add\"",
        );
        assert_eq!(rig.queue.download(&x).await?, [1]);
        assert_eq!(rig.queue.download(&new.unwrap()).await?, [0; 4]);
        assert_eq!(rig.gpu.stats().leaked_bytes, 0);
    }
    Ok(())
}

#[tokio::test]
async fn a_new_buffer_that_the_driver_would_not_zero_cannot_be_read() -> Result<()> {
    let rig = &Rig::simulated(Gpu::builder()).await;
    rig.keep_failing("cuMemsetAsync", 2, UNKNOWN_ERROR);
    let mut new = None;
    let work = rig
        .queue
        .run(|s| s.alloc_zeroed::<u32>(4).map(|it| new = Some(it)));
    assert_error(work.await, Driver, "");
    assert_error(rig.queue.download(&new.unwrap()).await, Driver, "");
    Ok(())
}

#[tokio::test]
async fn commands_go_one_by_one_if_the_driver_refuses_anything_about_a_chain() -> Result<()> {
    for call in [MAKE, PATCH, LAUNCH, "cuGraphNodeSetEnabled of a chain"] {
        for skip in 0..3 {
            let rig = &Rig::simulated(Gpu::builder()).await;
            let before = rig.calls(call).unwrap();
            rig.sim().fail_call(call, skip, UNKNOWN_ERROR);
            for round in 0..12 {
                request(
                    rig,
                    &rig.queue,
                    9,
                    if round < 4 { 12 } else { 9 + round % 4 },
                    round,
                )
                .await?;
                rig.settle().await;
            }
            assert!(rig.calls(call).unwrap() > before + skip, "{call}");
            rig.assert_usable().await?;
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_kernel_that_gets_an_unloaded_ones_handle_is_not_taken_for_it() -> Result<()> {
    let rig = &Rig::new().await;
    let mut x = rig.queue.upload(&[0_u32]).await?;
    for round in 1..8 {
        let ptx = format!(
            ".version 7.0\n.target sm_60\n.address_size 64\n.visible .entry constant(.param .u64 to) {{\n\
             .reg .u64 a; ld.param.u64 a, [to]; st.u32 [a], {round}; ret; }}"
        );
        rig.twin("constant", move |launch| {
            launch.slice_mut::<u32>(0).map(|it| it[0] = round)
        });
        let kernel = rig.gpu.load(ptx).await?.kernel("constant")?;
        // The shorter closures leave the last nodes, which had the earlier kernel, disabled.
        let launches = 16 - round as usize;
        let mut work = |s: &Submission| {
            // SAFETY: the kernel takes one pointer, and one thread uses its first value.
            (0..launches).try_for_each(|_| unsafe { s.launch(&kernel, one(), (&mut x,)) })
        };
        until_chained(&rig.queue, async || rig.queue.run(&mut work).await).await?;
        assert_eq!(rig.queue.download(&x).await?, [round]);
        drop(kernel);
        rig.settle().await;
        assert!(
            rig.calls("cuModuleUnload")
                .is_none_or(|it| it == u64::from(round))
        );
    }
    Ok(())
}

#[tokio::test]
async fn one_setting_turns_chains_off() -> Result<()> {
    let rig = &Rig::with(Gpu::builder().chains(false)).await;
    assert_eq!(chained_when_warm(rig, |s| empties(rig, s, 5)).await?, 0);
    assert_eq!(rig.gpu.stats().chain_bytes, 0);
    Ok(())
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn a_kernel_whose_code_sets_a_cluster_keeps_it() -> Result<()> {
    const SOURCE: &str = r#"
        extern "C" __global__ void __cluster_dims__(2) rank(unsigned *ranks) {
            asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(ranks[blockIdx.x]));
        }"#;
    let rig = &Rig::real().await;
    let rank = rig.gpu.compile(SOURCE).await?.kernel("rank")?;
    let request = async || {
        let ranks = rig.queue.run(|s| {
            let mut ranks = s.alloc_zeroed::<u32>(4)?;
            rig.kernels.empty(s)?;
            // SAFETY: each block writes one number.
            unsafe { s.launch(&rank, LaunchConfig::new(4, 1), (&mut ranks,)) }?;
            s.download_vec(&ranks)
        });
        assert_eq!(ranks.await?, [0, 1, 0, 1]);
        Ok(())
    };
    until_chained(&rig.queue, request).await.map(drop)
}
