//! The kernels' twins, and a test that holds the batch still.

use std::time::Duration;

use cuda_await::sim::Simulator;

pub fn simulator() -> Simulator {
    let simulator = Simulator::new();
    simulator.set_memory(32 << 20);
    simulator
        .kernel("crunch", |_| Ok(()))
        .set_duration("crunch", Duration::from_millis(20));
    simulator.kernel("twice", |launch| {
        launch.slice_mut::<u32>(0)?.iter_mut().for_each(|x| *x *= 2);
        Ok(())
    });
    simulator
}

#[tokio::test]
async fn queries_pass_a_stuck_batch_whose_requests_fail_only_without_budgets() -> anyhow::Result<()>
{
    use super::*;

    for sharing in [Sharing::AndPartition, Sharing::AndBudgets] {
        let simulator = simulator();
        let service = Service::new(&Gpu::simulated(&simulator).await?, sharing).await?;
        let [flood, copies, _, memory] = &service.batch.queues[..] else {
            unreachable!()
        };
        let holds = [
            simulator.hold(flood),
            simulator.hold_copy(copies),
            simulator.hold(memory),
        ];
        let batch = tokio::spawn(Arc::clone(&service).run_batch());
        let failures = || service.batch.failures.load(Relaxed);
        let waiting = || {
            service
                .batch
                .budget
                .as_ref()
                .map_or(0, |it| it.stats().waiting)
        };
        while failures() == 0 && waiting() < 3 {
            simulator.settled().await;
        }
        for number in 0..20 {
            tokio::time::timeout(
                Duration::from_secs(60),
                Arc::clone(&service).query(number, Instant::now()),
            )
            .await??;
        }
        assert_eq!(flood.stats().completed + copies.stats().completed, 0);
        service.is_over.store(true, Relaxed);
        drop(holds);
        batch.await??;
        assert_eq!(failures() == 0, sharing == Sharing::AndBudgets);
        assert_eq!(service.interactive.failures.load(Relaxed), 0);
    }
    Ok(())
}
