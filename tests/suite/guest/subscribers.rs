//! A `tracing` subscriber is a user's code, and its panics change nothing.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use cuda_await::{Gpu, Owned, Result};
use tracing::span::{Attributes, Id, Record};
use tracing::subscriber::Interest;
use tracing::{Event, Metadata, Subscriber};

use crate::rig::*;

/// The method of the subscriber that panics.
static BROKEN: Mutex<&str> = Mutex::new("");
static PANICS: AtomicUsize = AtomicUsize::new(0);

fn called(method: &str) {
    if *BROKEN.lock().unwrap() == method {
        PANICS.fetch_add(1, SeqCst);
        // Unlike `panic!`, this prints nothing.
        std::panic::resume_unwind(Box::new("on purpose"));
    }
}

struct Panicking;

impl Subscriber for Panicking {
    fn register_callsite(&self, _: &Metadata<'_>) -> Interest {
        Interest::sometimes()
    }

    fn enabled(&self, _: &Metadata<'_>) -> bool {
        called("enabled");
        true
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        called("new_span");
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {
        called("record");
    }

    fn event(&self, _: &Event<'_>) {
        called("event");
    }

    fn try_close(&self, _: Id) -> bool {
        called("try_close");
        true
    }

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}

/// Takes each way through which a submission's span opens and closes.
async fn tour(rig: &Rig) -> Result<()> {
    let drops = Drops::default();
    let stream = rig.stream();
    let queue = rig.queue_with_room(1).await;
    let panics = PANICS.load(SeqCst);
    let holds = (stream.hold(), rig.hold(&queue).await);
    let awaited = stream.when(&rig.gpu, Owned::new(7));
    drop(stream.when(&rig.gpu, Owned::new(drops.token())));
    drop(queue.try_submit(|_| Ok(Owned::new(drops.token())))?);
    assert_pending(&mut queue.run(|_| Ok(())));
    // The only event so far is the warning about the held work.
    eventually(true, || PANICS.load(SeqCst) > panics).await;
    rig.settle().await;
    assert_eq!(drops.count(), 0);
    drop(holds);
    assert_eq!(awaited.await?, 7);
    eventually(2, || drops.count()).await;

    let mut x = queue.upload(&[1]).await?;
    let graph = queue.capture(|s| rig.kernels.add(s, &mut x, 1, 1)).await?;
    queue.run(|s| s.replay(&graph)).await?;
    queue.offload(move |s| s.replay(&graph)).await?;
    assert_eq!(queue.download(&x).await?, [3]);
    queue.run(stall).await?;
    let refused = queue.capture(|s| s.slot::<u8>().map(drop));
    assert!(refused.await.is_err());
    rig.gpu.check_health().await
}

#[tokio::test]
async fn every_call_goes_on_whichever_method_panics() -> Result<()> {
    // The crate logs from its own threads, so the subscriber is global, in a process of its own.
    if child_role().is_none() {
        run_child(|| (), "panicking-subscriber");
        return Ok(());
    }
    tracing::subscriber::set_global_default(Panicking).unwrap();
    let rig = Rig::with(Gpu::builder().warn_after(Duration::from_millis(1))).await;
    for method in ["new_span", "enabled", "record", "try_close", "event"] {
        eprintln!("`{method}` panics");
        *BROKEN.lock().unwrap() = method;
        promptly(tour(&rig)).await?;
        eventually(0, || rig.gpu.stats().in_flight).await;
        let stats = rig.gpu.stats();
        assert_eq!((stats.leaked_values, stats.leaked_bytes), (0, 0));
        assert!(rig.errors().is_empty(), "{:?}", rig.errors());
    }
    Ok(())
}
