//! The pipeline of examples/libraries, beside the same on cudarc in `spawn_blocking`.
//!
//! It needs a GPU that nothing else is using, with cuBLAS, cuFFT and cuRAND.

#[path = "../../examples/libraries/features.rs"]
mod features;
#[path = "../../examples/libraries/pipeline.rs"]
mod pipeline;
mod plain;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Parser;
use cuda_await::Gpu;
use tokio::task::{JoinSet, spawn_blocking};
use workloads::meter::Stopwatch;

use crate::features::Sample;
use crate::pipeline::Pipeline;

const WARM_UP: Duration = Duration::from_millis(150);
const MEASURED: Duration = Duration::from_millis(600);

/// Prints requests a second and CPU, where 100% is one core. Every answer is checked.
#[derive(Parser)]
#[command(name = "libraries")]
struct Options {
    /// Samples in each of a request's 16 signals
    #[arg(default_values_t = [256, 1000, 8192])]
    lengths: Vec<usize>,

    /// Tasks that each make one request after another
    #[arg(long, num_args = 1.., default_values_t = [32, 1])]
    tasks: Vec<usize>,

    /// `cargo bench` passes this
    #[arg(long = "bench", hide = true)]
    _bench: bool,
}

enum Client {
    Ours(Arc<Pipeline>, usize),
    Plain(Box<plain::Client>),
}

impl Client {
    async fn serve(self, sample: &Arc<Sample>) -> Result<(Self, Vec<f32>)> {
        match self {
            Self::Ours(ref pipeline, number) => {
                let energies = pipeline.serve(number, &sample.signals).await?;
                Ok((self, energies))
            }
            Self::Plain(mut client) => {
                let sample = Arc::clone(sample);
                spawn_blocking(move || {
                    client
                        .serve(&sample.signals)
                        .map(|energies| (Self::Plain(client), energies))
                })
                .await?
            }
        }
    }
}

/// Keeps all clients busy for `time`, and returns them with the number of requests.
async fn load(
    clients: Vec<Client>,
    sample: &Arc<Sample>,
    time: Duration,
) -> Result<(Vec<Client>, usize)> {
    let end = Instant::now() + time;
    let mut tasks = JoinSet::new();
    for mut client in clients {
        let sample = Arc::clone(sample);
        tasks.spawn(async move {
            let mut served = 0;
            while served == 0 || Instant::now() < end {
                let energies;
                (client, energies) = client.serve(&sample).await?;
                sample.check(&energies)?;
                served += 1;
            }
            anyhow::Ok((client, served))
        });
    }
    let (clients, served): (_, Vec<usize>) =
        tasks.join_all().await.into_iter().collect::<Result<_>>()?;
    Ok((clients, served.iter().sum()))
}

async fn measure(clients: Vec<Client>, sample: &Arc<Sample>) -> Result<String> {
    let (clients, _) = load(clients, sample, Duration::ZERO).await?;
    let (clients, _) = load(clients, sample, WARM_UP).await?;
    let stopwatch = Stopwatch::start();
    let (_clients, served) = load(clients, sample, MEASURED).await?;
    let spent = stopwatch.stop();
    Ok(format!(
        "{:.0} / {:.0}%",
        served as f64 / spent.wall.as_secs_f64(),
        spent.cpu_pct()
    ))
}

#[tokio::main]
async fn main() -> Result<()> {
    let options = Options::parse();
    let gpu = Gpu::open(0).await?;
    println!("Running on: {}", gpu.name());
    // Both live to the end, so that no handle is being dropped while another way is measured.
    let with_graphs = Arc::new(Pipeline::new(&gpu, true).await?);
    let without = Arc::new(Pipeline::new(&gpu, false).await?);

    println!(
        "{:>8}{:>6}{:>18}{:>18}{:>18}",
        "samples", "tasks", "ours", "with no graphs", "cudarc"
    );
    for &len in &options.lengths {
        let sample = Arc::new(Sample::new(len));
        for &tasks in &options.tasks {
            let ours = |pipeline: &Arc<Pipeline>| {
                (0..tasks)
                    .map(|number| Client::Ours(Arc::clone(pipeline), number))
                    .collect()
            };
            let graphs = measure(ours(&with_graphs), &sample).await?;
            let no_graphs = measure(ours(&without), &sample).await?;
            let plain = plain::clients(tasks, len)?
                .into_iter()
                .map(|client| Client::Plain(client.into()));
            let plain = measure(plain.collect(), &sample).await?;
            println!("{len:>8}{tasks:>6}{graphs:>18}{no_graphs:>18}{plain:>18}");
        }
    }
    Ok(())
}
