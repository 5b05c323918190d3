//! Checks what an engine needs of memory: that parts are ordered apart, that scratch is reused,
//! that dropped memory returns to the system, and that pinning stalls nobody.
//!
//! It needs a GPU with 10 GiB free that nothing else is using, and takes under a minute.

mod cache;
mod pinned;
mod ragged;
mod rig;
mod scratch;
mod steps;

use std::time::Duration;

use anyhow::Result;
use benches::figures::{self, Case};

use crate::rig::Rig;

const CASES: [Case<Rig>; 9] = [
    Case("step-parts", |rig| Box::pin(steps::parts(rig))),
    Case("step-unordered", |rig| Box::pin(steps::unordered(rig))),
    Case("scratch-closure", |rig| Box::pin(scratch::closure(rig))),
    Case("scratch-queue", |rig| Box::pin(scratch::busy_queue(rig))),
    Case("cache-idle", |rig| Box::pin(cache::idle(rig))),
    Case("cache-serving", |rig| Box::pin(cache::serving(rig))),
    Case("cache-steady", |rig| Box::pin(cache::steady(rig))),
    Case("ragged", |rig| Box::pin(ragged::million(rig))),
    Case("pinned", |rig| Box::pin(pinned::churn(rig))),
];

#[tokio::main(worker_threads = 4)]
async fn main() -> Result<()> {
    // Each case has a `Gpu` of its own, and so finds the pools empty.
    figures::run(&CASES, async |case| {
        let rig = Rig::new().await?;
        let figures = case.1(&rig).await;
        rig.gpu.shutdown(Duration::from_secs(1)).await;
        figures
    })
    .await
}
