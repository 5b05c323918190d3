//! A dead context fails every waiter, shows no output, and is latched.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

use cuda_await::ErrorKind::{Driver, Faulted};
use cuda_await::{Gpu, Owned, Result};
use futures::FutureExt;
use futures::future::join_all;

use crate::rig::*;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn every_waiter_gets_the_error() -> Result<()> {
    if ran_apart(|| ()).await {
        return Ok(());
    }
    let rig = Rig::with(Gpu::builder().pinned_limit(256)).await;
    let queues = join_all((0..4).map(|_| rig.another_queue())).await;
    let mut host = rig.gpu.host_buffer::<u8>(256).await?;
    let _holds = join_all(queues.iter().map(|queue| rig.hold(queue))).await;
    let fence = queues[0].try_submit(|s| s.fill(&mut host, 1))?.fence();

    let mut waiters = vec![async move { host.read().await.map(drop) }.boxed()];
    for number in 1..10_000 {
        let gpu = rig.gpu.clone();
        let queue = queues[number % 4].clone();
        waiters.push(match number % 5 {
            0 => async move { gpu.host_buffer::<u8>(1).await.map(drop) }.boxed(),
            1 => async move { Err(gpu.faulted().await) }.boxed(),
            2 => fence.clone().boxed(),
            _ => queue.run(|_| Ok(())).boxed(),
        });
    }
    let tasks: Vec<_> = waiters
        .into_iter()
        .map(|waiter| tokio::spawn(waiter.map(|result| (result, Instant::now()))))
        .collect();
    eventually(5999 - 511, || rig.gpu.stats().waiting).await;

    rig.fault();
    let mut last = Instant::now();
    let reported = last;
    for task in tasks {
        let (result, at) = promptly(task).await.unwrap();
        assert_error(result, Faulted, "700");
        last = last.max(at);
    }
    eprintln!(
        "10,000 waiters had their error {:?} after the driver reported it",
        last - reported
    );
    Ok(())
}

#[tokio::test]
async fn a_crashed_kernel_shows_no_output() -> Result<()> {
    if ran_apart(|| ()).await {
        return Ok(());
    }
    let rig = Rig::new().await;
    let x = rig.queue.upload(&[1, 2]).await?;
    let mut host = rig.gpu.host_buffer(2).await?;
    let mut untouched = rig.gpu.host_buffer::<u8>(1).await?;
    let hold = rig.hold(&rig.queue).await;
    let crashed = rig.queue.try_submit(|s| {
        let download = s.download(&x, &mut host)?;
        rig.kernels.crash(s).map(|()| download)
    })?;
    drop(hold);
    assert_error(promptly(crashed).await, Faulted, "restart the process");
    assert_error(host.try_read(), Faulted, "");
    eventually(16, || rig.gpu.stats().leaked_bytes).await;
    assert_error(host.write().await, Faulted, "");
    assert_eq!(untouched.try_write()?, [0]);
    rig.settle().await;
    assert!(rig.errors().is_empty());
    Ok(())
}

#[tokio::test]
async fn an_error_that_nobody_awaits_goes_to_the_handler_once() -> Result<()> {
    if ran_apart(|| ()).await {
        return Ok(());
    }
    let rig = Rig::new().await;
    let _hold = rig.hold(&rig.queue).await;
    let [first, second, late] = [(); 3].map(|()| rig.queue.try_submit(|_| Ok(())).unwrap());
    drop((first, second));
    rig.fault();
    eventually(1, || rig.errors().len()).await;
    drop(late);
    rig.settle().await;
    assert_eq!(
        rig.errors()
            .iter()
            .map(|error| error.kind())
            .collect::<Vec<_>>(),
        [Faulted]
    );
    eventually(3, || rig.gpu.stats().failed).await;
    Ok(())
}

#[tokio::test]
async fn a_future_dropped_after_the_fault_reports_it() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let _hold = rig.hold(&rig.queue).await;
    let unpolled = rig.queue.try_submit(|_| Ok(()))?;
    rig.fault();
    rig.settle().await;
    assert!(rig.errors().is_empty());
    drop(unpolled);
    eventually(1, || rig.errors().len()).await;
    Ok(())
}

#[tokio::test]
async fn a_health_check_finds_a_fault_that_nobody_awaited() -> Result<()> {
    if ran_apart(|| ()).await {
        return Ok(());
    }
    let rig = Rig::new().await;
    let gpu = &rig.gpu;
    let hold = rig.hold(&rig.queue).await;
    let held = rig.queue.try_submit(|_| Ok(()))?;
    promptly(gpu.check_health()).await?;
    drop(hold);
    held.await?;

    rig.fault();
    assert_pending(&mut Box::pin(gpu.faulted()));
    for _ in 0..2 {
        assert_error(promptly(gpu.check_health()).await, Faulted, "700");
    }
    assert_eq!(promptly(gpu.faulted()).await.driver_code(), Some(700));
    assert_error(
        rig.queue.try_submit::<_, ()>(|_| unreachable!()),
        Faulted,
        "",
    );
    assert_error(gpu.run::<_, ()>(|_| unreachable!()).await, Faulted, "");
    assert_error(rig.queue.upload(&[1]).await, Faulted, "");
    assert_error(gpu.queue().await, Faulted, "");
    assert_error(gpu.host_buffer::<u8>(1).await, Faulted, "");
    assert_error(gpu.load(kernels::PTX).await, Faulted, "");
    Ok(())
}

#[tokio::test]
async fn after_a_fault_every_type_drops_while_unwinding() -> Result<()> {
    if ran_apart(|| ()).await {
        return Ok(());
    }
    let rig = Rig::new().await;
    let queue = rig.another_queue().await;
    let stream = rig.stream();
    let mut x = queue.upload(&[1]).await?;
    let host = rig.gpu.host_buffer::<u8>(1).await?;
    let graph = queue.capture(|s| rig.kernels.add(s, &mut x, 1, 1)).await?;
    let adopted = stream.adopt(&rig.gpu)?;
    let hold = rig.hold(&queue).await;
    let future =
        queue.try_submit(|s| Ok((s.replay(&graph)?, s.time()?, s.slot::<u8>()?, Owned::new(1))))?;
    let fence = future.fence();
    rig.fault();
    promptly(rig.gpu.faulted()).await;
    let unwound = catch_unwind(AssertUnwindSafe(move || {
        let _all = (
            future, fence, graph, x, host, queue, adopted, stream, hold, rig,
        );
        panic!("on purpose");
    }));
    assert_eq!(unwound.unwrap_err().downcast_ref(), Some(&"on purpose"));
    Ok(())
}

#[tokio::test]
async fn only_not_ready_stays_pending() -> Result<()> {
    for code in [
        1, 4, 201, 226, 400, 600, 700, 702, 710, 719, 810, 900, 911, 999, 12_345,
    ] {
        let rig = Rig::simulated(Gpu::builder()).await;
        rig.sim().fail_call("cuEventQuery", 0, code);
        let hold = rig.hold(&rig.queue).await;
        let work = rig.queue.try_submit(|s| rig.kernels.echo(s, 1))?;
        rig.settle().await;
        drop(hold);
        let outcome = promptly(work)
            .await
            .map_err(|error| (error.kind(), error.driver_code()));
        assert_eq!(
            outcome,
            if code == 600 {
                Ok(1)
            } else {
                Err((Faulted, Some(code)))
            }
        );
    }
    Ok(())
}

/// Loads, makes a queue and launches. It asks about no event until its last step.
async fn start_up(rig: &Rig) -> Result<()> {
    rig.gpu.load(kernels::PTX).await?;
    let queue = rig.gpu.queue().await?;
    queue.run(|s| rig.kernels.empty(s)).await
}

const START_UP_CALLS: [&str; 4] = [
    "cuModuleLoadDataEx",
    "cuStreamCreate",
    "cuLaunchKernel",
    "cuEventRecord",
];

#[tokio::test]
async fn a_code_that_means_a_dead_context_is_latched_from_any_call() {
    // Uncorrectable memory, an uncorrectable link, and a destroyed context.
    for code in [214, 220, 709] {
        for call in START_UP_CALLS {
            let rig = Rig::simulated(Gpu::builder()).await;
            rig.sim().fail_call(call, 0, code);
            assert_error(promptly(start_up(&rig)).await, Faulted, call);
            assert_eq!(promptly(rig.gpu.faulted()).await.driver_code(), Some(code));
            assert_error(rig.queue.run(|_| Ok(())).await, Faulted, "");
        }
    }
}

#[tokio::test]
async fn an_unknown_error_is_latched_if_a_query_fails_too() {
    for call in START_UP_CALLS {
        let rig = Rig::simulated(Gpu::builder()).await;
        rig.keep_failing(call, 1000, UNKNOWN_ERROR);
        rig.keep_failing("cuEventQuery", 1000, UNKNOWN_ERROR);
        let error = promptly(start_up(&rig)).await.unwrap_err();
        assert_eq!(error.driver_code(), Some(999), "{call}");
        assert_eq!(promptly(rig.gpu.faulted()).await.kind(), Faulted, "{call}");
        assert_error(rig.queue.run(|_| Ok(())).await, Faulted, "999");
    }
}

#[tokio::test]
async fn an_unknown_error_is_no_fault_if_queries_still_work() -> Result<()> {
    for call in START_UP_CALLS {
        let rig = Rig::simulated(Gpu::builder()).await;
        rig.keep_failing(call, 1, UNKNOWN_ERROR);
        assert_error(promptly(start_up(&rig)).await, Driver, call);
        rig.settle().await;
        promptly(start_up(&rig)).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_record_that_keeps_failing_becomes_a_fault() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let other = rig.another_queue().await;
    let mut host = rig.gpu.host_buffer(1).await?;
    let _hold = rig.hold(&other).await;
    let bystander = other.try_submit(|_| Ok(()))?;
    rig.keep_failing("cuEventRecord", 1000, UNKNOWN_ERROR);
    assert!(rig.queue.try_submit(|s| s.fill(&mut host, 1)).is_err());
    assert_error(promptly(host.read()).await, Faulted, "");
    assert_error(promptly(bystander).await, Faulted, "");
    assert_eq!(promptly(rig.gpu.faulted()).await.driver_code(), Some(999));
    assert!(rig.calls("cuEventRecord") < Some(500));
    Ok(())
}
