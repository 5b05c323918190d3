//! The simulator runs no user's constructor, so these give it a handle that reports its own drop.

use std::rc::Rc;
use std::time::Duration;

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::*;
use crate::Gpu;
use crate::sim::Simulator;

/// Not `Send`.
struct Probe {
    made_on: Rc<ThreadId>,
    bystander: Queue,
    /// Whether it was dropped on the thread that made it, and whether other queues were held.
    report: UnboundedSender<(bool, bool)>,
}

impl Drop for Probe {
    fn drop(&mut self) {
        let bystander = self.bystander.clone();
        let is_held = thread::spawn(move || bystander.try_submit(|_| Ok(())).is_err());
        _ = self.report.send((
            *self.made_on == thread::current().id(),
            is_held.join().unwrap(),
        ));
    }
}

struct Rig {
    simulator: Simulator,
    gpu: Gpu,
    queue: Queue,
    drops: UnboundedReceiver<(bool, bool)>,
}

async fn rig() -> Result<(Rig, Library<Probe>)> {
    let simulator = Simulator::new();
    let gpu = Gpu::simulated(&simulator).await?;
    let (queue, bystander) = (gpu.queue().await?, gpu.queue().await?);
    let (report, drops) = unbounded_channel();
    let make = |_: &Submission| {
        let made_on = Rc::new(thread::current().id());
        Ok(Some(Probe {
            made_on,
            bystander,
            report,
        }))
    };
    let library = Library::open(&queue, Threads::OnlyTheQueues, make).await?;
    Ok((
        Rig {
            simulator,
            gpu,
            queue,
            drops,
        },
        library,
    ))
}

#[tokio::test]
async fn a_handle_outlives_its_work_and_is_dropped_on_its_thread_while_queues_are_held()
-> Result<()> {
    let (mut rig, library) = rig().await?;
    let hold = rig.simulator.hold(&rig.queue);
    let (lent, was_lent) = tokio::sync::oneshot::channel();
    let work = rig.queue.offload(move |s| {
        _ = lent.send(*s.library(&library)?.made_on == thread::current().id());
        s.alloc_zeroed::<u8>(1)
    });
    tokio::select! {
        _ = work => panic!("the queue is held"),
        is_on_its_thread = was_lent => assert!(is_on_its_thread.unwrap()),
    }
    rig.simulator.advance(Duration::from_secs(2)).await;
    assert!(rig.drops.try_recv().is_err());
    drop(hold);
    assert_eq!(rig.drops.recv().await, Some((true, true)));
    Ok(())
}

#[tokio::test]
async fn a_graph_keeps_the_handle_that_it_borrowed() -> Result<()> {
    let (rig, _) = rig().await?;
    let (report, mut drops) = unbounded_channel::<()>();
    let library = Library::open(&rig.queue, Threads::Any, |_| Ok(Some(report))).await?;
    let graph = rig.queue.capture(|s| s.library(&library).map(drop)).await?;
    drop(library);
    rig.simulator.advance(Duration::from_secs(2)).await;
    assert!(!drops.is_closed());
    drop(graph);
    assert_eq!(drops.recv().await, None);
    Ok(())
}

#[tokio::test]
async fn a_handle_that_is_dropped_during_a_shutdown_waits_for_the_last_work() -> Result<()> {
    let (mut rig, library) = rig().await?;
    let hold = rig.simulator.hold(&rig.queue);
    let _work = rig.queue.try_submit(|s| s.alloc_zeroed::<u8>(1))?;
    let mut shutdown = Box::pin(rig.gpu.shutdown(Duration::from_secs(60)));
    assert!(futures::poll!(&mut shutdown).is_pending());
    drop(library);
    rig.simulator.settled().await;
    assert!(rig.drops.try_recv().is_err());
    drop(hold);
    shutdown.await;
    assert_eq!(rig.drops.recv().await, Some((true, true)));
    Ok(())
}

#[tokio::test]
async fn a_handle_is_leaked_and_counted_after_a_fault() -> Result<()> {
    let (mut rig, library) = rig().await?;
    rig.simulator.fault();
    assert!(rig.gpu.check_health().await.is_err());
    drop(library);
    rig.simulator.settled().await;
    assert_eq!(rig.gpu.stats().leaked_values, 1);
    assert!(rig.drops.try_recv().is_err());
    Ok(())
}

#[tokio::test]
async fn a_constructor_that_fails_or_panics_gives_its_reason_and_the_queue_goes_on() -> Result<()> {
    let (rig, _) = rig().await?;
    let fails = Library::<u8>::open(&rig.queue, Threads::Any, |_| Err(Error::other("no plan")));
    assert_eq!(fails.await.unwrap_err().to_string(), "making u8: no plan");
    let panics = Library::<u8>::open(&rig.queue, Threads::Any, |_| {
        std::panic::resume_unwind(Box::new("no library"))
    });
    let message = panics.await.unwrap_err().to_string();
    assert_eq!(message, "making u8: its constructor panicked: no library");
    rig.queue.run(|s| s.alloc_zeroed::<u8>(1)).await.map(drop)
}
