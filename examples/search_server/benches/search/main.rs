//! Loads the search server from a second process, with this crate and with `spawn_blocking`.
//!
//! `cargo bench -p search_server`, on a GPU. Both servers share the example's handler, batcher and
//! kernels, and take turns.

mod baseline;
mod load;

use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::Parser;
use cuda_await::Gpu;
use rustix::process::{Resource, getrlimit, setrlimit};
use rustix::time::{ClockId, clock_gettime};
use search_server::vectors::Vectors;
use search_server::{batcher, index, search};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

const WAYS: [&str; 2] = ["ours", "spawn-blocking"];

#[derive(Parser)]
struct Options {
    /// The length of each measurement
    #[arg(long, default_value_t = 1500)]
    millis: u32,

    /// How many times to measure each; the table has the medians
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    repeats: u32,

    /// Be the server, waiting in this way
    #[arg(long, hide = true)]
    serve: Option<String>,

    /// `cargo bench` passes this
    #[arg(long = "bench", hide = true)]
    _bench: bool,
}

fn vectors() -> Vectors {
    Vectors::generate(1_000_000, 128, 0)
}

#[tokio::main(worker_threads = 4)]
async fn main() -> Result<()> {
    let options = Options::parse();
    let mut files = getrlimit(Resource::Nofile);
    files.current = files.maximum;
    setrlimit(Resource::Nofile, files)?;
    if let Some(way) = &options.serve {
        return serve(way).await;
    }

    let mut servers = [start(WAYS[0])?, start(WAYS[1])?];
    let cases = load::cases(&vectors());
    let mut urls = Vec::new();
    for server in &mut servers {
        let mut lines = BufReader::new(server.stdout.take().context("no pipe")?).lines();
        urls.push(lines.next_line().await?.context("a server did not start")?);
    }
    let client = reqwest::Client::builder()
        .no_proxy()
        .timeout(Duration::from_secs(20))
        .build()?;
    let length = Duration::from_millis(options.millis.into());

    let mut table = comfy_table::Table::new();
    table.set_header([
        "connections",
        "way",
        "requests/s",
        "CPU µs/request",
        "503 or 504",
    ]);
    for connections in [1, 64, 1024] {
        let mut samples = [Vec::new(), Vec::new()];
        for _ in 0..options.repeats {
            for (url, samples) in urls.iter().zip(&mut samples) {
                let cpu_seconds = async || {
                    client
                        .get(format!("{url}/cpu"))
                        .send()
                        .await?
                        .json::<f64>()
                        .await
                };
                load::apply(&client, url, &cases, connections, length / 5).await?;
                let cpu = cpu_seconds().await?;
                let start = Instant::now();
                let tally = load::apply(&client, url, &cases, connections, length).await?;
                let answered = f64::from(tally.answered);
                let seconds = start.elapsed().as_secs_f64();
                let cpu = (cpu_seconds().await? - cpu) * 1e6 / answered;
                samples.push([answered / seconds, cpu, tally.refused.into()]);
            }
        }
        for (way, mut samples) in WAYS.into_iter().zip(samples) {
            let medians = [0, 1, 2].map(|column| {
                samples.sort_by(|a, b| a[column].total_cmp(&b[column]));
                format!("{:.1}", samples[samples.len() / 2][column])
            });
            table.add_row(
                [connections.to_string(), way.into()]
                    .into_iter()
                    .chain(medians),
            );
        }
    }
    println!("{table}\nEvery answer matched the CPU's.");
    Ok(())
}

fn start(way: &str) -> Result<Child> {
    let mut command = Command::new(std::env::current_exe()?);
    Ok(command
        .args(["--serve", way])
        .stdout(Stdio::piped())
        .kill_on_drop(true)
        .spawn()?)
}

async fn serve(way: &str) -> Result<()> {
    let vectors = vectors();
    let (jobs, waiting) = tokio::sync::mpsc::channel(1024);
    if way == WAYS[0] {
        let mut index = index::Index::new(&Gpu::open(0).await?, &vectors).await?;
        tokio::spawn(batcher::run(waiting, async move |queries| {
            index.search(queries).await
        }));
    } else {
        let mut index = baseline::Baseline::new(&vectors)?;
        tokio::spawn(batcher::run(waiting, async move |queries| {
            index.search(queries).await
        }));
    }
    let dimensions = vectors.dimensions;
    let deadline = Duration::from_secs(1);
    let cpu = async || {
        let used = clock_gettime(ClockId::ProcessCPUTime);
        axum::Json(used.tv_sec as f64 + used.tv_nsec as f64 / 1e9)
    };
    let app = search::Search {
        jobs,
        dimensions,
        deadline,
    }
    .router();
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    println!("http://{}", listener.local_addr()?);
    Ok(axum::serve(listener, app.route("/cpu", axum::routing::get(cpu))).await?)
}
