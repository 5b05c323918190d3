//! Many waits for work that is still running.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use cuda_await::{Fence, ForeignStream, Signal};
use futures::StreamExt;
use futures::future::{join_all, poll_immediate};
use futures::stream::FuturesUnordered;
use tokio::task::coop::unconstrained;

use super::Costs;
use crate::cost::Cost;
use crate::rig::Rig;

/// Long enough to start all the `when`s. If starting them takes longer, its own ratio shows that.
const STALL: Duration = Duration::from_millis(80);

/// How long the poller is watched while the waits are pending.
const WATCH: Duration = Duration::from_millis(20);

/// `size` pending `when`s on one stream. They end in order, so only the oldest needs asking about,
/// and their queries are counted all together.
pub async fn on_stream(rig: Arc<Rig>, size: usize) -> Costs {
    let queries = ("queries, all waits", 1);
    if let Some(simulator) = &rig.simulator {
        let stream = simulator.stream(&rig.gpu)?;
        return whens(&rig, &stream, size, queries, || Ok(&stream)).await;
    }
    let stream = rig.gpu.context()?.new_stream()?;
    whens(&rig, &stream, size, queries, || Ok(&stream)).await
}

/// `size` pending `when`s, each on an event of its own. Nothing tells the crate their order.
pub async fn on_events(rig: Arc<Rig>, size: usize) -> Costs {
    let queries = ("queries, each wait", size);
    if let Some(simulator) = &rig.simulator {
        let stream = simulator.stream(&rig.gpu)?;
        return whens(&rig, &stream, size, queries, || Ok(stream.record_event()?)).await;
    }
    let stream = rig.gpu.context()?.new_stream()?;
    whens(&rig, &stream, size, queries, || {
        Ok(stream.record_event(None)?)
    })
    .await
}

async fn whens<S: Signal>(
    rig: &Rig,
    stream: &impl ForeignStream,
    size: usize,
    (queries_name, queries_shared_by): (&'static str, usize),
    signal: impl Fn() -> Result<S>,
) -> Costs {
    let stall = rig.stall(STALL).await?;
    stall.fence.order_before(stream)?;

    let mut calling = Duration::ZERO;
    let mut waits = Vec::with_capacity(size);
    for _ in 0..size {
        let signal = signal()?;
        let start = Instant::now();
        waits.push(rig.gpu.when(&signal, ()));
        calling += start.elapsed();
    }
    let mut waits = Box::pin(join_all(waits));
    let early = poll_immediate(unconstrained(&mut waits)).await;

    let before = rig.gpu.stats().queries;
    let start = Instant::now();
    tokio::time::sleep(WATCH).await;
    // At least one, so that there is a ratio.
    let queries = (rig.gpu.stats().queries - before).max(1) as f64;
    let queries = Cost {
        operation: queries_name,
        value: queries / start.elapsed().as_secs_f64() / queries_shared_by as f64,
        unit: "/s",
    };

    let start = stall.end();
    let results = match early {
        Some(results) => results,
        None => waits.await,
    };
    let resolve = Cost::since("resolve", start, size);
    results.into_iter().collect::<Result<(), _>>()?;
    Ok(vec![Cost::each("call", calling, size), queries, resolve])
}

/// `size` fences of one piece of work, each with a waker of its own, and as many that give up.
pub async fn fences(rig: Arc<Rig>, size: usize) -> Costs {
    // A fence that is already done is cheap to poll, so the work must outlast the polling.
    let stall = rig
        .stall(Duration::from_micros(30_000 + 2 * size as u64))
        .await?;

    let start = Instant::now();
    let leaving = watch(&stall.fence, size).await?;
    let mut staying = watch(&stall.fence, size).await?;
    let first_poll = Cost::since("clone and poll", start, 2 * size);

    let start = Instant::now();
    drop(leaving);
    let cancel = Cost::since("drop", start, size);
    ensure!(
        !stall.fence.is_done()?,
        "polling and dropping outlasted the work"
    );

    let start = stall.end();
    while staying.next().await.transpose()?.is_some() {}
    Ok(vec![
        first_poll,
        cancel,
        Cost::since("resolve", start, size),
    ])
}

/// Gives `count` clones of `fence` that have each been polled.
async fn watch(fence: &Fence, count: usize) -> Result<FuturesUnordered<Fence>> {
    let mut fences: FuturesUnordered<_> = std::iter::repeat_n(fence, count).cloned().collect();
    // With Tokio's budget, one poll could stop after the first hundred or so.
    poll_immediate(unconstrained(fences.next()))
        .await
        .flatten()
        .transpose()?;
    Ok(fences)
}
