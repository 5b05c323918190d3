//! What each queue has used.

use std::time::Duration;

use cuda_await::{Gpu, QueueStats, Result};

use crate::rig::*;

const HOUR: Duration = Duration::from_secs(3600);

/// The counts, and the times in whole hours.
fn rounded(stats: QueueStats) -> [u64; 6] {
    let hours = |time: Duration| time.as_secs() / HOUR.as_secs();
    let QueueStats {
        in_flight,
        waiting,
        completed,
        cancelled,
        waited,
        busy,
        ..
    } = stats;
    [
        in_flight as u64,
        waiting as u64,
        completed,
        cancelled,
        hours(waited),
        hours(busy),
    ]
}

#[tokio::test]
async fn a_queue_counts_its_own_work_and_waits_also_while_they_last() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let queue = rig.queue_with_room(2).await;
    let hold = rig.sim().hold(&queue);
    let awaited = queue.submit(|_| Ok(())).await?;
    drop(queue.submit(|_| Ok(())).await?);
    let [mut patient, mut impatient] = [(); 2].map(|()| queue.run(|_| Ok(())));
    assert_pending(&mut patient);
    assert_pending(&mut impatient);
    rig.sim().advance(HOUR).await;
    assert_eq!(rounded(queue.stats()), [2, 2, 0, 1, 2, 1]);

    drop(impatient);
    hold.step();
    awaited.await?;
    let patient = tokio::spawn(patient);
    eventually(0, || queue.stats().waiting).await;
    rig.sim().advance(HOUR).await;
    assert_eq!(rounded(queue.stats()), [2, 0, 1, 1, 2, 2]);

    drop(hold);
    patient.await.unwrap()?;
    rig.sim().advance(HOUR).await;
    assert_eq!(rounded(queue.stats()), [0, 0, 3, 1, 2, 2]);
    assert_eq!(rig.queue.stats(), QueueStats::default());
    Ok(())
}

#[tokio::test]
async fn a_queue_is_no_longer_busy_after_a_fault() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let _hold = rig.sim().hold(&rig.queue);
    let work = rig.queue.submit(|_| Ok(())).await?;
    rig.fault();
    work.await.unwrap_err();
    rig.sim().advance(HOUR).await;
    assert_eq!(rounded(rig.queue.stats()), [0; 6]);
    Ok(())
}

#[cfg(feature = "metrics")]
#[tokio::test]
async fn queues_are_published_by_name_and_their_counters_never_fall() -> Result<()> {
    let rig = Rig::simulated(Gpu::builder()).await;
    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    let scrape = || {
        metrics::with_local_recorder(&recorder, || rig.gpu.publish_metrics());
        let page = recorder.handle().render();
        ["in_flight", "completed_total", "busy_microseconds_total"].map(|name| {
            let start = format!(r#"cuda_await_queue_{name}{{gpu="simulator",queue="search"}} "#);
            let value = page.lines().find_map(|line| line.strip_prefix(&start));
            value.expect(&page).parse::<u128>().unwrap()
        })
    };
    let create = || rig.gpu.queue_builder().name("search").create();
    let [first, second] = [create().await?, create().await?];
    first.run(|_| Ok(())).await?;
    second.run(|_| Ok(())).await?;
    let hold = rig.sim().hold(&first);
    let held = first.submit(|_| Ok(())).await?;
    rig.sim().advance(HOUR).await;
    let [in_flight, completed, busy] = scrape();
    assert_eq!([in_flight, completed, busy / HOUR.as_micros()], [1, 2, 1]);

    drop((hold, held, first));
    rig.settle().await;
    second.run(|_| Ok(())).await?;
    let [in_flight, completed, later] = scrape();
    assert!(in_flight == 0 && completed >= 3 && later >= busy);
    let page = recorder.handle().render();
    assert!(
        page.contains("unnamed") && !page.contains(rig.queue.name()),
        "{page}"
    );
    Ok(())
}
