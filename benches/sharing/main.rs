//! Checks that what one user of a GPU does makes nobody else wait. It needs a GPU that nothing else
//! is using, and takes about twenty seconds.

mod queues;
mod rig;
mod sections;

use std::time::Duration;

use anyhow::Result;
use benches::figures::{self, Case};

use crate::rig::Rig;

const CASES: [Case<Rig>; 12] = [
    Case("idle-high", |rig| Box::pin(queues::beside_full_queues(rig))),
    Case("idle-highs", |rig| Box::pin(queues::throughput(rig))),
    Case("high-upload", |rig| {
        Box::pin(queues::upload_beside_long_blocks(rig))
    }),
    Case("long-closures", |rig| {
        Box::pin(queues::beside_long_closures(rig))
    }),
    Case("two-highs", |rig| {
        Box::pin(queues::beside_another_high_queue(rig))
    }),
    Case("new-queues", |rig| Box::pin(sections::new_queues(rig))),
    Case("green-queues", |rig| {
        Box::pin(sections::new_queues_in_a_partition(rig))
    }),
    Case("new-graphs", |rig| Box::pin(sections::new_graphs(rig))),
    Case("load-offload", |rig| {
        Box::pin(sections::load_beside_an_offload(rig))
    }),
    Case("load-own-queues", |rig| {
        Box::pin(sections::load_beside_short_lived_queues(rig))
    }),
    Case("second-gpu", |rig| Box::pin(sections::second_gpu(rig))),
    Case("library", |rig| Box::pin(sections::library_handle(rig))),
];

#[tokio::main(worker_threads = 4)]
async fn main() -> Result<()> {
    figures::run(&CASES, async |case| {
        let rig = Rig::new().await?;
        let figures = case.1(&rig).await;
        rig.gpu.shutdown(Duration::from_secs(5)).await;
        figures
    })
    .await
}
