//! Measures whole requests: new input, a chain of small kernels, and a result that is checked.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fastrand::Rng;
use tokio::runtime::Runtime;

use crate::meter::{self, micros};
use crate::row::{Metric, Metrics, delay_metrics};
use crate::workload::{WARM_UP, scaled};

/// The kernels that a request runs in turn. Each takes a target, a source, an `f32` to add, a `u32`
/// count, and the `u64` nanoseconds to spin for.
pub const KERNELS: [&str; 3] = ["add_first", "add_second", "add_third"];

/// The threads in each block of those.
pub const BLOCK: u32 = 256;

/// The most floats in a request.
pub const LONGEST: usize = 8192;

/// `m`, `n` and `k` of a product of `f16` matrices.
pub const PRODUCT: [usize; 3] = [128, 16, 128];

const USUAL_LEN: usize = 4096;
const SHORTEST: usize = 1024;
const SEED: u64 = 0x5EED;

#[derive(Clone, Copy)]
pub struct Requests {
    pub tasks: usize,
    pub streams: usize,
    pub kernels: usize,
    /// For each task.
    pub rounds: usize,
    /// Whether each request has a length of its own.
    pub is_ragged: bool,
    pub form: Form,
    /// How long each kernel spins.
    pub nanos: u64,
    /// Whether two cuBLAS products come before every four kernels.
    pub has_products: bool,
    /// The sleep before each request.
    pub pause: Option<Duration>,
}

/// How a request is written with this crate.
#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    /// One closure, from a host buffer and back into it.
    HostBuffer,
    /// One closure, from a plain slice to a `Vec`, with a second buffer that is zeroed.
    PlainClosure,
    /// `Queue::upload`, a closure, and `Queue::download`.
    ThreeAwaits,
}

/// One kernel of a request. It reads one of the two buffers and writes the other.
#[derive(Clone, Copy)]
pub struct Step {
    /// Its place in [`KERNELS`].
    pub kernel: usize,
    /// Which buffer it reads. The input is in the first.
    pub source: usize,
    pub k: f32,
    pub products_before: usize,
}

impl Requests {
    pub fn steps(&self) -> impl Iterator<Item = Step> + use<> {
        let has_products = self.has_products;
        (0..self.kernels).map(move |index| Step {
            kernel: index % KERNELS.len(),
            source: index % 2,
            k: (index + 1) as f32,
            products_before: if has_products && index % 4 == 0 { 2 } else { 0 },
        })
    }

    /// Which buffer has the result.
    pub fn last(&self) -> usize {
        self.kernels % 2
    }

    fn draw(&self, rng: &mut Rng) -> Request {
        Request {
            len: if self.is_ragged {
                rng.usize(SHORTEST..=LONGEST)
            } else {
                USUAL_LEN
            },
            first: rng.i32(0..1 << 20),
            added: self.steps().map(|step| step.k).sum(),
        }
    }
}

/// Its floats are whole numbers, so that every sum is exact.
#[derive(Clone, Copy)]
pub struct Request {
    pub len: usize,
    first: i32,
    added: f32,
}

impl Request {
    pub fn blocks(&self) -> u32 {
        (self.len as u32).div_ceil(BLOCK)
    }

    pub fn fill(&self, input: &mut [f32]) {
        for (index, value) in input.iter_mut().enumerate() {
            *value = (self.first + index as i32) as f32;
        }
    }

    pub fn check(&self, output: &[f32]) -> Result<()> {
        // With no early exit, the compiler vectorizes it.
        let is_right = output
            .iter()
            .enumerate()
            .fold(true, |all, (index, &value)| {
                all & (value == (self.first + index as i32) as f32 + self.added)
            });
        ensure!(
            is_right && output.len() == self.len,
            "a wrong result arrived"
        );
        Ok(())
    }
}

/// What one task keeps between its requests.
pub trait Client: Send + 'static {
    /// Whether it holds its worker while it waits. It then has one task for each worker.
    const BLOCKS: bool;

    /// Fills the input, runs the steps, and checks the result.
    fn serve(&mut self, request: Request) -> impl Future<Output = Result<()>> + Send;
}

/// `client` is given the stream for a task.
pub fn measure<C: Client>(
    runtime: &Runtime,
    job: Requests,
    scale: f64,
    client: impl Fn(usize) -> Result<C>,
) -> Result<Metrics> {
    let most = if C::BLOCKS {
        runtime.metrics().num_workers()
    } else {
        usize::MAX
    };
    let tasks = job.tasks.min(most);
    let clients = (0..tasks).map(|task| client(task % job.streams));
    let clients = clients.collect::<Result<Vec<C>>>()?;
    let rounds = scaled(job.rounds * job.tasks / tasks, scale);
    let mut rng = Rng::with_seed(SEED);
    let mut plans = |rounds| {
        let mut plan = || (0..rounds).map(|_| job.draw(&mut rng)).collect();
        (0..tasks).map(|_| plan()).collect()
    };

    let warm_up = run_all(clients, plans(scaled(rounds, WARM_UP)), job.pause);
    let (clients, _) = runtime.block_on(warm_up)?;
    let measured = meter::measure(runtime, false, run_all(clients, plans(rounds), job.pause))?;

    let mut metrics = measured.metrics;
    metrics.extend(delay_metrics(measured.output.1));
    if job.tasks > 1 {
        metrics.insert(Metric::OpsPerS, (tasks * rounds) as f64 / measured.seconds);
    }
    Ok(metrics)
}

/// Gives the clients back, with the microseconds that each request took.
async fn run_all<C: Client>(
    clients: Vec<C>,
    plans: Vec<Vec<Request>>,
    pause: Option<Duration>,
) -> Result<(Vec<C>, Vec<f64>)> {
    let spawn = |(client, plan)| tokio::spawn(run(client, plan, pause));
    let tasks: Vec<_> = clients.into_iter().zip(plans).map(spawn).collect();
    let mut all = (Vec::new(), Vec::new());
    for task in tasks {
        let (client, delays) = task.await??;
        all.0.push(client);
        all.1.extend(delays);
    }
    Ok(all)
}

async fn run<C: Client>(
    mut client: C,
    plan: Vec<Request>,
    pause: Option<Duration>,
) -> Result<(C, Vec<f64>)> {
    let mut delays = Vec::with_capacity(plan.len());
    for request in plan {
        if let Some(pause) = pause {
            tokio::time::sleep(pause).await;
        }
        let start = Instant::now();
        client.serve(request).await?;
        delays.push(micros(start.elapsed()));
    }
    Ok((client, delays))
}
