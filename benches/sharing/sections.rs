//! Calls that make the driver wait for the device, beside long work and urgent requests.

use std::time::Instant;

use anyhow::Result;
use benches::figures::Figure;
use benches::launch_spin;
use cuda_await::{Error, Gpu};
use cudarc::cublas::CudaBlas;
use futures::future::try_join_all;
use workloads::bridge::PTX;

use crate::rig::{MS, Rig, Worst};

/// Runs `case` beside a 500 ms kernel and urgent requests, which may wait for `most_ms`.
async fn beside_long_kernel<T>(
    rig: &Rig,
    most_ms: f64,
    case: impl Future<Output = Result<T>>,
) -> Result<Vec<Figure>> {
    let busy = rig.gpu.queue().await?;
    let timed = async {
        let kernel = rig.submit(&busy, 1, 500 * MS).await?;
        let start = Instant::now();
        let kept = case.await?;
        let took = start.elapsed();
        kernel.await?;
        Ok((kept, took))
    };
    let ((_kept, took), worst) = rig.beside_urgent(timed).await?;
    Ok([Figure::millis("it took", took)]
        .into_iter()
        .chain(figures(&worst, most_ms))
        .collect())
}

fn figures(worst: &Worst, most_ms: f64) -> [Figure; 2] {
    [
        Figure::millis("the longest urgent request", worst.delay).at_most(most_ms),
        Figure::millis("its longest poll", worst.poll).at_most(2.0),
    ]
}

pub async fn new_queues(rig: &Rig) -> Result<Vec<Figure>> {
    beside_long_kernel(rig, 10.0, async {
        Ok(try_join_all((0..40).map(|_| rig.gpu.queue())).await?)
    })
    .await
}

pub async fn new_queues_in_a_partition(rig: &Rig) -> Result<Vec<Figure>> {
    let (partition, _) = rig.gpu.partition(8).await?;
    beside_long_kernel(rig, 10.0, async {
        Ok(try_join_all((0..40).map(|_| partition.queue())).await?)
    })
    .await
}

/// Forty graphs of 150 kernels, which is more than there is room for.
pub async fn new_graphs(rig: &Rig) -> Result<Vec<Figure>> {
    let queue = rig.gpu.queue().await?;
    let capture = |_| queue.capture(|s| (0..150).try_for_each(|_| launch_spin(s, &rig.spin, MS)));
    beside_long_kernel(rig, 20.0, async {
        Ok(try_join_all((0..40).map(capture)).await?)
    })
    .await
}

pub async fn load_beside_an_offload(rig: &Rig) -> Result<Vec<Figure>> {
    let spin = rig.spin.clone();
    let offload = rig.gpu.queue().await?.offload(move |s| {
        launch_spin(s, &spin, 2000 * MS)?;
        s.stream()?.synchronize().map_err(Error::other)
    });
    let load = async {
        tokio::time::sleep(10 * MS).await;
        rig.gpu.load(PTX).await
    };
    let (_kept, worst) = rig
        .beside_urgent(async { Ok(tokio::try_join!(offload, load)?) })
        .await?;
    Ok(figures(&worst, 10.0).into())
}

/// Four tasks each make a queue for every request, of 40 ms.
pub async fn load_beside_short_lived_queues(rig: &Rig) -> Result<Vec<Figure>> {
    let serve = async |task: u32| -> Result<()> {
        tokio::time::sleep(10 * task * MS).await;
        loop {
            rig.submit(&rig.gpu.queue().await?, 1, 40 * MS)
                .await?
                .await?;
        }
    };
    let load = async {
        tokio::time::sleep(100 * MS).await;
        let start = Instant::now();
        rig.gpu.load(PTX).await.map(|_| start.elapsed())
    };
    tokio::select! {
        failed = try_join_all((0..4).map(serve)) => failed.map(|_| Vec::new()),
        took = load => Ok(vec![Figure::millis("the load took", took?).at_most(150.0)]),
    }
}

/// Urgent requests wait while it opens, but as futures.
pub async fn second_gpu(rig: &Rig) -> Result<Vec<Figure>> {
    let second = Gpu::open(0).await?;
    let mut figures = beside_long_kernel(rig, 10.0, async { Ok(second.load(PTX).await?) }).await?;
    figures.extend(beside_long_kernel(rig, 200.0, async { Ok(Gpu::open(0).await?) }).await?);
    Ok(figures)
}

pub async fn library_handle(rig: &Rig) -> Result<Vec<Figure>> {
    let stream = rig.gpu.context()?.new_stream()?;
    // The first handle also reads the library from disk.
    drop(CudaBlas::new(stream.clone())?);
    let make_and_drop = rig.gpu.exclusive(|| CudaBlas::new(stream).map(drop));
    beside_long_kernel(rig, 100.0, async { Ok(make_and_drop.await??) }).await
}
