//! More streams than the device has hardware queues, each with one closure of long, narrow kernels.

use std::time::Instant;

use anyhow::Result;
use cudarc::driver::result::stream::StreamKind;
use cudarc::driver::{LaunchConfig, PushKernelArg, result, sys};
use futures::future::try_join_all;
use workloads::bridge::Spin;
use workloads::durations::MS;
use workloads::row::{Metric, Metrics};

use super::cudarc::Cudarc;
use super::graph::Graph;
use crate::ways::driver::Driver;
use crate::ways::ours::Ours;

const WIDTH: usize = 24;
const KERNELS: usize = 16;
const NANOS: u64 = 2 * MS;
const WARM_UP_ROUNDS: usize = 3;

/// Each `round` runs one closure on every stream, and waits for all.
fn measure(rounds: usize, mut round: impl FnMut() -> Result<()>) -> Result<Metrics> {
    (0..WARM_UP_ROUNDS).try_for_each(|_| round())?;
    let start = Instant::now();
    (0..rounds).try_for_each(|_| round())?;
    let rate = (rounds * WIDTH) as f64 / start.elapsed().as_secs_f64();
    Ok(Metrics::from([(Metric::OpsPerS, rate)]))
}

pub fn ours(runtime: &tokio::runtime::Runtime, ours: &Ours, rounds: usize) -> Result<Metrics> {
    let queues = runtime.block_on(try_join_all((0..WIDTH).map(|_| ours.gpu.queue())))?;
    let closure = |s: &_| (0..KERNELS).try_for_each(|_| ours.enqueue(s, Spin::lasting(NANOS)));
    measure(rounds, || {
        runtime.block_on(try_join_all(
            queues.iter().map(|queue| queue.run(|s| closure(s))),
        ))?;
        Ok(())
    })
}

pub fn cudarc(cudarc: &Cudarc, rounds: usize) -> Result<Metrics> {
    let streams = (0..WIDTH).map(|_| cudarc.context.new_stream());
    let streams = streams.collect::<Result<Vec<_>, _>>()?;
    let config = LaunchConfig {
        grid_dim: (1, 1, 1),
        block_dim: (1, 1, 1),
        shared_mem_bytes: 0,
    };
    measure(rounds, || {
        for stream in streams.iter().flat_map(|stream| [stream; KERNELS]) {
            // SAFETY: the kernel takes one `u64`, and touches no memory.
            unsafe {
                stream
                    .launch_builder(&cudarc.spin)
                    .arg(&NANOS)
                    .launch(config)
            }?;
        }
        Ok(streams.iter().try_for_each(|stream| stream.synchronize())?)
    })
}

pub fn blocking(driver: &Driver, rounds: usize) -> Result<Metrics> {
    let streams = streams(driver)?;
    measure(rounds, || {
        streams
            .iter()
            .try_for_each(|&stream| enqueue(driver, stream))?;
        synchronize(&streams)
    })
}

pub fn graph(driver: &Driver, rounds: usize) -> Result<Metrics> {
    let streams = streams(driver)?;
    let capture = |&stream| Graph::capture(stream, || enqueue(driver, stream));
    let mut graphs = streams.iter().map(capture).collect::<Result<Vec<_>>>()?;
    measure(rounds, || {
        for (graph, &stream) in graphs.iter_mut().zip(&streams) {
            // SAFETY: its kernels touch no memory.
            unsafe { graph.launch(stream) }?;
        }
        synchronize(&streams)
    })
}

/// They are never destroyed.
fn streams(driver: &Driver) -> Result<Vec<sys::CUstream>> {
    driver.bind()?;
    let streams = (0..WIDTH).map(|_| result::stream::create(StreamKind::NonBlocking));
    Ok(streams.collect::<Result<_, _>>()?)
}

fn enqueue(driver: &Driver, stream: sys::CUstream) -> Result<()> {
    let mut nanos = NANOS;
    let mut arguments = [(&raw mut nanos).cast()];
    for _ in 0..KERNELS {
        // SAFETY: the kernel takes one `u64`, and touches no memory.
        unsafe {
            result::launch_kernel(driver.spin, (1, 1, 1), (1, 1, 1), 0, stream, &mut arguments)
        }?;
    }
    Ok(())
}

fn synchronize(streams: &[sys::CUstream]) -> Result<()> {
    // SAFETY: the streams are never destroyed.
    Ok(streams
        .iter()
        .try_for_each(|&stream| unsafe { result::stream::synchronize(stream) })?)
}
