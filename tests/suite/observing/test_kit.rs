//! The simulator, as users' tests meet it.

use std::time::Duration;

use cuda_await::ErrorKind::{Faulted, InvalidInput};
use cuda_await::sim::{Launch, Simulator};
use cuda_await::{Gpu, LaunchConfig, Owned, Result, WaitPolicy};
use tokio::time::{Instant, timeout};

use crate::rig::kernels::{PTX, one};
use crate::rig::*;

const SECOND: Duration = Duration::from_secs(1);

#[tokio::test(start_paused = true)]
async fn a_ten_second_kernel_loses_to_five_and_beats_fifteen_every_time() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    rig.sim().set_duration("store", 10 * SECOND);
    let work = || rig.queue.run(|s| rig.kernels.echo(s, 1));
    for _ in 0..1000 {
        let start = Instant::now();
        assert!(timeout(5 * SECOND, work()).await.is_err());
        rig.queue.fence().await?;
        assert_eq!(
            timeout(15 * SECOND, work()).await.expect("it timed out")?,
            1
        );
        assert_eq!(start.elapsed(), 20 * SECOND);
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_paused_clock_waits_for_all_of_the_crates_threads() {
    for policy in [
        WaitPolicy::Adaptive,
        WaitPolicy::Spin,
        WaitPolicy::Sleep,
        WaitPolicy::Reactor,
    ]
    .repeat(10)
    {
        let all = async {
            let rig = Rig::simulated(Gpu::builder().wait_policy(policy).room(2)).await;
            rig.sim().set_duration("empty", SECOND);
            let x = rig.queue.upload(&vec![1_u8; 3 << 20]).await?;
            rig.gpu.host_buffer::<u8>(2 << 20).await?;
            rig.queue.offload(|_| Ok(Owned::new(x))).await?;
            let a = rig.gpu.run(|s| rig.kernels.empty(s));
            let b = rig.gpu.run(|s| rig.kernels.empty(s));
            futures::try_join!(a, b)?;
            let timed = rig
                .queue
                .run(|s| Ok((s.time()?, rig.kernels.empty(s)?, rig.kernels.empty(s)?)));
            assert_eq!(timed.await?.0, 2 * SECOND);
            assert_eq!(rig.gpu.shutdown(Duration::MAX).await.unfinished, 0);
            Ok::<_, cuda_await::Error>(())
        };
        let start = Instant::now();
        timeout(60 * SECOND, all).await.unwrap().unwrap();
        assert_eq!(start.elapsed(), 3 * SECOND);
    }
}

#[tokio::test(start_paused = true)]
async fn held_work_loses_to_any_timeout_on_a_paused_clock() {
    let rig = Rig::simulated(Gpu::builder()).await;
    let _hold = rig.sim().hold(&rig.queue);
    assert!(
        timeout(3600 * SECOND, rig.queue.run(|_| Ok(())))
            .await
            .is_err()
    );
}

#[tokio::test]
async fn a_duration_passes_in_real_time_on_a_running_clock() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    rig.sim().set_duration("empty", SECOND / 100);
    let (took, ()) = rig
        .queue
        .run(|s| Ok((s.time()?, rig.kernels.empty(s)?)))
        .await?;
    assert!(took >= SECOND / 100);
    Ok(())
}

#[tokio::test]
async fn a_step_lets_one_submission_through() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let other = rig.another_queue().await;
    let hold = rig.sim().hold_all();
    let work = [&rig.queue, &other, &rig.queue].map(|queue| {
        let twice = queue.try_submit(|s| Ok((s.alloc_zeroed::<u8>(1)?, rig.kernels.empty(s)?)));
        twice.unwrap()
    });
    for steps in 0..=3 {
        rig.sim().settled().await;
        let done = work.each_ref().map(|work| work.fence().is_done().unwrap());
        assert_eq!(done, [steps > 0, steps > 1, steps > 2]);
        hold.step();
    }
    Ok(())
}

#[tokio::test]
async fn launches_are_listed_and_can_be_waited_for() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let kernels = rig.kernels.clone();
    let _hold = rig.sim().hold_all();
    let mut arrived = Box::pin(rig.sim().launched(2));
    assert_pending(&mut arrived);
    tokio::spawn(rig.queue.run(move |s| {
        kernels
            .empty(s)
            .and(kernels.add(s, &mut s.alloc_zeroed(300)?, 300, 1))
    }));
    promptly(arrived).await;
    let launches = rig
        .sim()
        .launches()
        .into_iter()
        .map(|launch| (launch.kernel, launch.config));
    assert!(launches.eq([
        ("empty".into(), one()),
        ("add".into(), LaunchConfig::new(2, 256))
    ]));
    Ok(())
}

#[tokio::test]
async fn a_missing_or_mistaken_twin_gets_a_clear_error() -> Result<()> {
    type Twin = fn(&Launch<'_>) -> Result<()>;
    let twins: [(Twin, &str); 7] = [
        (
            |launch| launch.slice::<f32>(0).map(drop),
            "\"sum\": argument 0 is a buffer of u32, not a buffer of f32",
        ),
        (
            |launch| launch.value::<i32>(1).map(drop),
            "a value of u32, not a value of i32",
        ),
        (
            |launch| launch.slice::<u32>(1).map(drop),
            "a value of u32, not a buffer of u32",
        ),
        (
            |launch| launch.slice_mut::<u32>(0).map(drop),
            "passed as `&`",
        ),
        (
            |launch| {
                launch
                    .slice::<u32>(2)
                    .and(launch.slice_mut::<u32>(2).map(drop))
            },
            "already borrowed",
        ),
        (|launch| launch.value::<u32>(3).map(drop), "no argument 3"),
        (|_| panic!("on purpose"), "panicked"),
    ];
    for (twin, words) in twins {
        let simulator = Simulator::new();
        let gpu = Gpu::simulated(&simulator).await?;
        let kernels = kernels::Kernels::of(gpu.load(PTX).await?)?;
        let sum = || gpu.run(|s| kernels.sum(s, &s.alloc_zeroed(1)?, 1));
        assert_error(sum().await, InvalidInput, "no host twin of \"sum\"");
        simulator.kernel("sum", twin);
        assert_error(sum().await, Faulted, words);
    }
    Ok(())
}

#[tokio::test]
async fn simulators_share_nothing() -> Result<()> {
    let first = Rig::simulated(Gpu::builder()).await;
    let second = Rig::simulated(Gpu::builder()).await;
    let _hold = first.sim().hold_all();
    first.sim().fault();
    assert_eq!(second.queue.run(|s| second.kernels.echo(s, 1)).await?, 1);
    assert!(first.sim().launches().is_empty());
    Ok(())
}

#[tokio::test]
#[should_panic(expected = "the simulator found an event of another context")]
async fn a_violation_fails_the_test() {
    let rig = Rig::simulated(Gpu::builder()).await;
    let far = rig.sim().stream(&rig.another_gpu().await).unwrap();
    let event = rig.sim().stream(&rig.gpu).unwrap().record_event().unwrap();
    assert!(event.record(&far).is_err());
}

#[test]
#[should_panic(expected = "code 0")]
fn a_call_cannot_fail_with_the_code_of_success() {
    Simulator::new().fail_call("cuEventQuery", 0, 0);
}
