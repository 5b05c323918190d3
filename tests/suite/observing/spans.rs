//! Spans, warnings and statistics.

use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, Instant};

use cuda_await::{Error, Gpu, Result};
use tracing::Instrument;
use tracing_subscriber::fmt::format::FmtSpan;

use crate::rig::*;

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl std::io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// The crate logs from its own threads, so the subscriber is global, in a process of its own.
static LOG: LazyLock<Log> = LazyLock::new(|| {
    let log = Log::default();
    let format = tracing_subscriber::fmt();
    let writer = log.clone();
    let format = format
        .with_max_level(tracing::Level::DEBUG)
        .with_span_events(FmtSpan::CLOSE);
    format
        .with_ansi(false)
        .with_writer(move || writer.clone())
        .init();
    log
});

fn lines_with(words: &[&str]) -> usize {
    let log = String::from_utf8(LOG.0.lock().unwrap().clone()).unwrap();
    log.lines()
        .filter(|line| words.iter().all(|word| line.contains(word)))
        .count()
}

/// The number after `name`, in the first line that has it and `label`.
fn field_of(label: &str, name: &str) -> u128 {
    let log = String::from_utf8(LOG.0.lock().unwrap().clone()).unwrap();
    let mut lines = log.lines().filter(|line| line.contains(label));
    let (_, rest) = lines.find_map(|line| line.split_once(name)).unwrap();
    rest.split(' ').next().unwrap().parse().unwrap()
}

#[tokio::test]
async fn each_submission_has_a_span_and_slow_work_a_warning() -> Result<()> {
    if child_role().is_none() {
        run_child(|| (), "logging");
        return Ok(());
    }
    LazyLock::force(&LOG);
    let rig = Rig::with(Gpu::builder().warn_after(Duration::from_millis(1))).await;
    let queue = rig
        .gpu
        .queue_builder()
        .name("de\ncode")
        .room(1)
        .create()
        .await?;
    let request = queue.run(|_| Ok(())).label("step");
    request.instrument(tracing::info_span!("request")).await?;
    queue
        .run(|_| Err::<(), _>(Error::other("no")))
        .label("bad")
        .await
        .unwrap_err();
    queue.fence().await?;

    let hold = rig.hold(&queue).await;
    drop(queue.submit(|_| Ok(())).label("slow").await?);
    assert_pending(&mut queue.run(|_| Ok(())).label("impatient"));
    let warning = [
        "WARN",
        "still pending",
        r#"queue="de\ncode""#,
        r#"label="slow""#,
    ];
    eventually(1, || lines_with(&warning)).await;
    let mut patient = queue.run(|_| Ok(())).label("patient");
    let start = Instant::now();
    assert_pending(&mut patient);
    let waiting = Instant::now();
    eventually(true, || waiting.elapsed().as_millis() > 1).await;
    let at_least = waiting.elapsed().as_micros();
    drop(hold);
    patient.await?;
    let waited = field_of("\"patient\"", "waiting_us=");
    assert!((at_least..=start.elapsed().as_micros()).contains(&waited));

    let span = r#"request:submission{label="step" queue="de\ncode" waiting_us="#;
    assert_eq!(
        lines_with(&[span, "in_flight_us=", r#"outcome="completed""#]),
        1
    );
    assert_eq!(lines_with(&["\"bad\"", "\"rejected\""]), 1);
    eventually(1, || lines_with(&["\"slow\"", "\"cancelled\""])).await;
    assert_eq!(lines_with(&["\"impatient\"", "\"withdrawn\""]), 1);
    assert_eq!(lines_with(&warning), 1);

    let simulator = cuda_await::sim::Simulator::new();
    let gpu = Gpu::simulated(&simulator).await?;
    let _hold = simulator.hold_all();
    drop(gpu.submit(|_| Ok(())).label("doomed").await?);
    simulator.fault();
    eventually(1, || lines_with(&["ERROR", "nobody awaits", "700"])).await;
    eventually(1, || lines_with(&["\"doomed\"", "\"failed\""])).await;
    Ok(())
}

#[tokio::test]
async fn compiles_loads_pauses_and_waits_for_memory_have_spans() -> Result<()> {
    if child_role().is_none() {
        run_child(|| (), "logging");
        return Ok(());
    }
    LazyLock::force(&LOG);
    let rig = Rig::with(Gpu::builder().pinned_limit(256)).await;
    let pauses = lines_with(&["pause{", "close"]);
    let compile = rig.gpu.compile("__global__ void k() {}");
    compile.instrument(tracing::info_span!("request")).await?;
    assert_eq!(
        lines_with(&["request:compile{source_bytes=22}", "close"]),
        1
    );
    assert_eq!(lines_with(&["request:load:", "close"]), 1);
    assert!(lines_with(&["pause{", "close"]) > pauses);

    let budget = rig.gpu.memory_budget(9)?;
    let held = (
        budget.reserve(9).await?,
        rig.gpu.host_buffer::<u8>(1).await?,
    );
    assert_eq!(lines_with(&["memory{kind=\"budget"]), 0);
    let pinned = lines_with(&[r#"memory{kind="pinned" bytes=256}"#]);
    let release = async move {
        drop(held);
        Ok(())
    };
    let _both = futures::try_join!(budget.reserve(7), rig.gpu.host_buffer::<u8>(1), release)?;
    assert_eq!(lines_with(&[r#"memory{kind="budget" bytes=7}"#]), 1);
    assert_eq!(
        lines_with(&[r#"memory{kind="pinned" bytes=256}"#]),
        pinned + 1
    );

    let note = |_: &_| {
        tracing::info!("inside");
        Ok(())
    };
    rig.queue.run(note).label(format!("user-{}", 7)).await?;
    rig.queue.offload(note).label(format!("user-{}", 8)).await?;
    tracing::info!("outside");
    assert_eq!(lines_with(&[r#"submission{label="user-"#, "inside"]), 2);
    assert_eq!(lines_with(&["submission", "outside"]), 0);
    Ok(())
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn a_refusal_has_the_reason_from_the_drivers_log() -> Result<()> {
    let rig = Rig::real().await;
    let source = "__global__ void __cluster_dims__(2) paired() {}";
    let paired = rig.gpu.compile(source).await?.kernel("paired")?;
    let odd = cuda_await::LaunchConfig::new(3, 1);
    // SAFETY: it takes no arguments.
    let refused = rig
        .queue
        .run(|s| unsafe { s.launch(&paired, odd, ()) })
        .await;
    let message = refused.unwrap_err().to_string();
    let (_, reason) = message.split_once("the driver says: ").expect(&message);
    assert!(reason.to_lowercase().contains("cluster"), "{message}");
    Ok(())
}

#[tokio::test]
async fn a_closure_that_holds_its_worker_is_counted_and_named() -> Result<()> {
    if child_role().is_none() {
        run_child(|| (), "logging");
        return Ok(());
    }
    LazyLock::force(&LOG);
    let rig = Rig::new().await;
    let queue = rig.gpu.queue_builder().name("decode").create().await?;
    let stalls = || rig.gpu.stats().stalls;

    queue.offload(stall).label("offloaded").await?;
    assert_eq!((stalls(), lines_with(&["held its worker"])), (0, 0));
    queue.run(stall).label("slow").await?;
    assert_eq!(stalls(), 1);
    let warning = [
        "WARN",
        "held its worker",
        r#"queue="decode""#,
        r#"label="slow""#,
    ];
    eventually(1, || lines_with(&warning)).await;
    queue.try_submit(stall)?.await?;
    assert_eq!(stalls(), 2);

    // A busy machine may stall a quick closure, but not every one.
    for _ in 0..20 {
        queue.run(|_| Ok(())).await?;
    }
    assert!(stalls() < 22);
    Ok(())
}

#[tokio::test]
async fn a_long_exclusive_closure_gives_a_warning() -> Result<()> {
    if child_role().is_none() {
        run_child(|| (), "logging");
        return Ok(());
    }
    LazyLock::force(&LOG);
    let rig = Rig::simulated(Gpu::builder()).await;
    rig.gpu
        .exclusive(|| std::thread::sleep(Duration::from_millis(100)))
        .await?;
    assert_eq!(
        lines_with(&["WARN", "exclusive closure held every queue"]),
        1
    );
    Ok(())
}

#[tokio::test]
async fn stats_follow_the_work() -> Result<()> {
    let rig = Rig::new().await;
    let host = rig.gpu.host_buffer::<u8>(300).await?;
    let hold = rig.hold(&rig.queue).await;
    let before = rig.gpu.stats();
    assert_eq!(
        (before.in_flight, before.oldest, before.pinned_bytes),
        (0, None, 512)
    );

    let work = rig.queue.try_submit(|s| s.alloc_zeroed::<u32>(10))?;
    drop(rig.queue.try_submit(|_| Ok(()))?);
    let during = rig.gpu.stats();
    assert_eq!(
        (during.in_flight, during.cancelled, during.device_bytes),
        (2, 1, 40)
    );
    eventually(true, || rig.gpu.stats().oldest > during.oldest).await;
    eventually(true, || rig.gpu.stats().queries > before.queries).await;
    drop((hold, host));
    drop(work.await?);
    rig.queue.fence().await?;

    let after = rig.gpu.stats();
    assert_eq!(
        (
            after.in_flight,
            after.oldest,
            after.completed - before.completed
        ),
        (0, None, 2)
    );
    assert_eq!(
        (after.device_bytes, after.pinned_bytes, after.failed),
        (0, 0, 0)
    );
    Ok(())
}

#[cfg(feature = "metrics")]
#[tokio::test]
async fn stats_are_published_as_metrics() -> Result<()> {
    let rig = Rig::with(Gpu::builder().name("left")).await;
    let _buffer = rig.queue.run(|s| s.alloc_zeroed::<u8>(7)).await?;
    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    metrics::with_local_recorder(&recorder, || rig.gpu.publish_metrics());
    let page = recorder.handle().render();
    for line in [
        "device_bytes{gpu=\"left\"} 7",
        "completed_total{gpu=\"left\"} 1",
        "oldest_seconds{gpu=\"left\"} 0",
    ] {
        assert!(page.contains(&format!("cuda_await_{line}\n")), "{page}");
    }
    Ok(())
}

/// The labels of the `Gpu`'s metrics, sorted.
#[cfg(feature = "metrics")]
fn labels_of(gpu: &Gpu) -> Vec<String> {
    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    metrics::with_local_recorder(&recorder, || gpu.publish_metrics());
    let page = recorder.handle().render();
    let mut lists = page
        .lines()
        .filter(|line| !line.contains("_queue_"))
        .filter_map(|line| line.split(['{', '}']).nth(1));
    let first = lists.next().unwrap();
    assert!(lists.all(|list| list == first), "{page}");
    let mut labels: Vec<_> = first.split(',').map(str::to_owned).collect();
    labels.sort();
    labels
}

#[cfg(feature = "metrics")]
#[tokio::test]
#[ignore = "needs a GPU"]
async fn metrics_tell_unnamed_devices_apart_by_their_ordinal() {
    let rig = Rig::real().await;
    let name = format!("gpu={:?}", rig.gpu.name());
    assert_eq!(labels_of(&rig.gpu), ["device=\"0\"", &name]);
}

#[cfg(feature = "metrics")]
#[tokio::test]
async fn metrics_of_a_simulated_device_have_no_ordinal() {
    let rig = Rig::simulated(Gpu::builder()).await;
    assert_eq!(labels_of(&rig.gpu), ["gpu=\"simulator\""]);
}

#[tokio::test]
#[ignore = "needs a GPU"]
async fn the_compilers_warnings_are_logged() -> Result<()> {
    if child_role().is_none() {
        run_child(|| (), "logging");
        return Ok(());
    }
    LazyLock::force(&LOG);
    let source = r#"
        __device__ int sign(int x) { if (x < 0) return -1; }
        __global__ void run(int *x) { *x = sign(*x); }"#;
    Rig::real().await.gpu.compile(source).await?;
    assert_eq!(lines_with(&["WARN", "compiled with warnings"]), 1);
    assert_eq!(lines_with(&["source.cu(2)", "missing return"]), 1);
    Ok(())
}
