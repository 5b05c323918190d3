//! Awaiting, and ordering with, the streams and events of other code.

use cuda_await::ErrorKind::InvalidInput;
use cuda_await::{Gpu, Owned, Result};
use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
use futures::future::try_join_all;

use crate::rig::*;

#[tokio::test]
async fn an_event_may_be_destroyed_or_recorded_again_at_once() -> Result<()> {
    let rig = Rig::new().await;
    let slow = rig.stream();
    let idle = rig.stream();
    let hold = slow.hold();
    let event = slow.record();
    let mut first = event.when(&rig.gpu, ());
    event.record_again(&idle);
    let second = event.when(&rig.gpu, ());
    drop(event);
    promptly(second).await?;
    rig.settle().await;
    assert_pending(&mut first);
    drop(hold);
    first.await
}

#[tokio::test]
async fn a_stream_is_awaited_as_it_was_at_the_call() -> Result<()> {
    let rig = Rig::new().await;
    let stream = rig.stream();
    let gate = rig.hold(&rig.queue).await;
    let earlier = stream.when(&rig.gpu, ());
    stream.wait_for(&rig.queue.try_submit(|_| Ok(()))?.fence())?;
    let mut later = stream.when(&rig.gpu, ());
    promptly(earlier).await?;
    rig.settle().await;
    assert_pending(&mut later);
    drop(gate);
    later.await
}

#[tokio::test]
async fn a_thousand_slow_events_delay_no_fast_one() -> Result<()> {
    let rig = Rig::new().await;
    let slow = rig.stream();
    let fast = rig.stream();
    let hold = slow.hold();
    let event = slow.record();
    let mut pending: Vec<_> = (0..1000).map(|_| event.when(&rig.gpu, ())).collect();
    for _ in 0..10 {
        drop(fast.hold());
        promptly(fast.record().when(&rig.gpu, ())).await?;
    }
    pending.iter_mut().for_each(assert_pending);
    drop(hold);
    promptly(try_join_all(pending)).await.map(drop)
}

#[tokio::test]
async fn no_wait_delays_another_with_up_to_28_events_pending() -> Result<()> {
    let rig = Rig::new().await;
    let slow = rig.stream();
    let fast = rig.stream();
    let hold = slow.hold();
    let events: Vec<_> = (0..27).map(|_| slow.record()).collect();
    let mut pending: Vec<_> = events.iter().map(|it| it.when(&rig.gpu, ())).collect();
    for _ in 0..40 {
        drop(fast.hold());
        promptly(fast.record().when(&rig.gpu, ())).await?;
    }
    pending.iter_mut().for_each(assert_pending);
    drop(hold);
    promptly(try_join_all(pending)).await.map(drop)
}

#[tokio::test]
async fn waits_for_more_events_neither_make_nor_destroy_a_stream() -> Result<()> {
    let rig = Rig::new().await;
    let slow = rig.stream();
    let fast = rig.stream();
    let hold = slow.hold();
    let calls = || ["cuStreamCreate", "cuStreamDestroy"].map(|name| rig.calls(name));
    let before = calls();
    let events: Vec<_> = (0..200).map(|_| slow.record()).collect();
    let mut pending: Vec<_> = events.iter().map(|it| it.when(&rig.gpu, ())).collect();
    promptly(fast.when(&rig.gpu, ())).await?;
    assert_eq!(calls(), before);
    pending.iter_mut().for_each(assert_pending);
    drop(hold);
    promptly(try_join_all(pending)).await.map(drop)
}

#[tokio::test]
async fn two_thousand_waits_all_resolve() -> Result<()> {
    let rig = Rig::new().await;
    let stream = rig.stream();
    let hold = stream.hold();
    let event = stream.record();
    let mut waits: Vec<_> = (0..2000).map(|n| stream.when(&rig.gpu, n)).collect();
    waits.extend((2000..2100).map(|n| event.when(&rig.gpu, n)));
    drop(hold);
    assert!(promptly(try_join_all(waits)).await?.into_iter().eq(0..2100));
    Ok(())
}

#[tokio::test]
async fn a_health_check_passes_however_many_waits_are_pending() -> Result<()> {
    let rig = Rig::new().await;
    let stream = rig.stream();
    let hold = stream.hold();
    let event = stream.record();
    let mut waits: Vec<_> = (0..1400).map(|_| event.when(&rig.gpu, ())).collect();
    promptly(rig.gpu.check_health()).await?;
    assert_pending(&mut waits[0]);
    drop(hold);
    promptly(try_join_all(waits)).await.map(drop)
}

#[tokio::test]
async fn queries_grow_with_streams_not_with_waits() -> Result<()> {
    let rig = Rig::new().await;
    let stream = rig.stream();
    let hold = stream.hold();
    let waits: Vec<_> = (0..1000).map(|_| stream.when(&rig.gpu, ())).collect();
    let before = rig.gpu.stats();
    eventually(true, || rig.gpu.stats().wakeups > before.wakeups + 50).await;
    let after = rig.gpu.stats();
    let queries = after.queries - before.queries;
    let wakeups = after.wakeups - before.wakeups;
    // One wait takes one query for each wake-up, and one more for a sweep that ran late.
    assert!(queries <= 3 * wakeups, "{queries} in {wakeups} wake-ups");
    drop(hold);
    promptly(try_join_all(waits)).await.map(drop)
}

#[tokio::test]
async fn what_is_being_captured_is_refused_and_the_capture_survives() -> Result<()> {
    let rig = Rig::new().await;
    let drops = Drops::default();
    let stream = rig.stream();
    let idle = rig.stream();
    let adopted = stream.adopt(&rig.gpu)?;
    stream.begin_capture(CU_STREAM_CAPTURE_MODE_GLOBAL);
    let event = stream.record();
    let refused = |result| assert_error(result, InvalidInput, "being captured");
    refused(stream.when(&rig.gpu, ()).await);
    refused(
        event
            .when(&rig.gpu, Owned::new(drops.token()))
            .await
            .map(drop),
    );
    refused(rig.queue.run(|s| stream.join(s)).await);
    refused(adopted.run(|_| Ok(())).await);
    refused(stream.wait_for(&rig.queue.fence()));
    refused(stream.adopt(&rig.gpu).map(drop));
    promptly(idle.record().when(&rig.gpu, ())).await?;
    stream.end_capture_and_replay();

    promptly(try_join_all(
        [(); 4].map(|()| stream.record().when(&rig.gpu, ())),
    ))
    .await?;
    adopted.run(|s| rig.kernels.empty(s)).await?;
    assert_eq!((drops.count(), rig.gpu.stats().leaked_values), (0, 1));
    Ok(())
}

#[tokio::test]
async fn an_adopted_stream_is_shared_with_its_owner_and_survives() -> Result<()> {
    let rig = Rig::new().await;
    let stream = rig.stream();
    let queue = stream.adopt(&rig.gpu)?;
    let hold = stream.hold();
    let mut work = queue.try_submit(|s| rig.kernels.echo(s, 2))?;
    rig.settle().await;
    assert_pending(&mut work);
    drop((hold, queue));
    assert_eq!(work.await?, 2);
    rig.settle().await;
    stream.when(&rig.gpu, ()).await
}

#[tokio::test]
async fn a_joined_stream_is_covered_by_the_work() -> Result<()> {
    let rig = Rig::new().await;
    let drops = Drops::default();
    let stream = rig.stream();
    let mut hold = None;
    drop(rig.queue.try_submit(|s| {
        s.keep(drops.token());
        hold = Some(stream.hold());
        stream.join(s)
    })?);
    rig.settle().await;
    assert_eq!(drops.count(), 0);
    drop(hold);
    eventually(1, || drops.count()).await;
    Ok(())
}

#[tokio::test]
async fn a_steady_loop_of_waits_creates_nothing_new() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let stream = rig.stream();
    stream.when(&rig.gpu, ()).await?;
    let before = rig.sim().live_objects();
    for _ in 0..100 {
        stream.when(&rig.gpu, ()).await?;
    }
    // A second event is made if the poller still has the first in hand.
    assert!(rig.sim().live_objects() <= before + 1);
    Ok(())
}

#[tokio::test]
async fn a_refused_join_leaks_what_it_could_not_cover() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let drops = Drops::default();
    let elsewhere = rig.sim().stream(&rig.another_gpu().await)?;
    let mut x = rig.queue.upload(&[1_u8]).await?;
    let joined = rig.queue.run(|s| {
        s.keep(drops.token());
        s.fill(&mut x, 2)?;
        s.join(&elsewhere)
    });
    assert_error(joined.await, InvalidInput, "another context");
    assert_error(
        rig.queue.download(&x).await,
        InvalidInput,
        "another context",
    );

    let stream = rig.stream();
    let captured = rig.queue.capture(|s| {
        s.keep(drops.token());
        stream.join(s)
    });
    assert_error(captured.await, InvalidInput, "another stream");
    rig.settle().await;
    let stats = rig.gpu.stats();
    assert_eq!(
        (drops.count(), stats.leaked_values, stats.leaked_bytes),
        (0, 2, 1)
    );
    Ok(())
}

#[tokio::test]
async fn an_ignored_refusal_still_fails_the_work_and_leaks_its_payload() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let drops = Drops::default();
    let elsewhere = rig.sim().stream(&rig.another_gpu().await)?;
    let joined = rig.queue.run(|s| {
        let _ = s.join(&elsewhere);
        Ok(Owned::new(drops.token()))
    });
    assert_error(joined.await, InvalidInput, "another context");
    rig.settle().await;
    assert_eq!((drops.count(), rig.gpu.stats().leaked_values), (0, 1));
    Ok(())
}

#[tokio::test]
async fn a_leaked_slot_is_never_used_again() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let elsewhere = rig.sim().stream(&rig.another_gpu().await)?;
    let joined = rig.queue.run(|s| {
        rig.kernels.echo(s, 1)?;
        s.join(&elsewhere)
    });
    assert_error(joined.await, InvalidInput, "another context");
    rig.queue.fence().await?;
    assert_eq!(rig.gpu.stats().leaked_bytes, 4);
    assert_eq!(rig.queue.run(|s| rig.kernels.echo(s, 2)).await?, 2);
    Ok(())
}

#[tokio::test]
async fn a_leaked_host_buffer_does_not_use_up_the_pinned_limit() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder().pinned_limit(1024)).await;
    let elsewhere = rig.sim().stream(&rig.another_gpu().await)?;
    let mut leaked = rig.gpu.host_buffer::<u8>(1000).await?;
    let address = leaked.read().await?.as_ptr();
    let joined = rig.queue.run(|s| {
        s.fill(&mut leaked, 1)?;
        s.join(&elsewhere)
    });
    assert_error(joined.await, InvalidInput, "another context");
    drop(leaked);

    let next = promptly(rig.gpu.host_buffer::<u8>(1024)).await?;
    assert_ne!(next.read().await?.as_ptr(), address);
    assert_pending(&mut Box::pin(rig.gpu.host_buffer::<u8>(1)));
    Ok(())
}

#[tokio::test]
async fn an_event_that_has_happened_or_is_given_by_value_waits_for_no_other() -> Result<()> {
    let rig = Rig::new().await;
    let [stuck, quick] = [(); 2].map(|()| rig.stream());
    let happened = quick.record();
    quick.when(&rig.gpu, ()).await?;
    let (hold, brief_hold) = (stuck.hold(), quick.hold());
    let events: Vec<_> = (0..40).map(|_| stuck.record()).collect();
    let mut pending: Vec<_> = events
        .iter()
        .map(|event| event.when(&rig.gpu, ()))
        .collect();
    pending.extend((0..100).map(|_| stuck.record().into_wait(&rig.gpu)));

    promptly(happened.when(&rig.gpu, ())).await?;
    let mut given = quick.record().into_wait(&rig.gpu);
    rig.settle().await;
    assert_pending(&mut given);
    drop(brief_hold);
    promptly(given).await?;
    pending.iter_mut().for_each(assert_pending);
    drop(hold);
    promptly(try_join_all(pending)).await?;
    rig.assert_usable().await
}

#[tokio::test]
async fn a_captured_event_that_is_given_by_value_is_refused_and_breaks_no_capture() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let stream = rig.stream();
    stream.begin_capture(CU_STREAM_CAPTURE_MODE_GLOBAL);
    for _ in 0..2 {
        assert_error(
            stream.record().into_wait(&rig.gpu).await,
            InvalidInput,
            "captured",
        );
    }
    stream.end_capture_and_replay();
    promptly(stream.record().into_wait(&rig.gpu)).await
}
