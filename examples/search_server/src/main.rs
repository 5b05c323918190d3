//! A nearest-neighbour search service on loopback. It uses the first GPU, or else the simulator.
//!
//! `POST /search` takes `{"vector": [...], "k": 10}` and returns `{"ids": [...], "scores": [...]}`:
//! the rows with the highest cosine similarity, best first. There are also `/healthz` and
//! Prometheus `/metrics`. SIGINT and SIGTERM finish the requests under way, and then stop it.
//!
//! Connections that idle or stall are closed, and the memory that requests hold is bounded.
//! `--help` lists the limits.

use std::net::Ipv4Addr;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Parser;
use cuda_await::{ErrorKind, Gpu};
use search_server::vectors::Vectors;
use search_server::{server, twins};
use serving::stop_signal;
use tokio::net::TcpListener;

/// Serves nearest-neighbour searches.
#[derive(Parser)]
struct Options {
    /// The port on 127.0.0.1; 0 picks a free one
    #[arg(long, default_value_t = 8080)]
    port: u16,

    /// A .npy file of floats, rows by dimensions [default: random vectors of 128 dimensions]
    #[arg(long, value_name = "FILE")]
    vectors: Option<PathBuf>,

    #[command(flatten)]
    limits: server::Limits,
}

#[tokio::main]
async fn main() -> Result<()> {
    let options = Options::parse();
    tracing_subscriber::fmt().init();
    let from_file = options.vectors.as_deref().map(Vectors::read).transpose()?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, options.port)).await;
    let listener = listener.with_context(|| format!("cannot listen on port {}", options.port))?;

    let (gpu, rows) = match Gpu::open(0).await {
        Err(error) if error.kind() == ErrorKind::Unavailable => {
            println!("No GPU: {error}");
            (Gpu::simulated(&twins::simulator()).await?, 10_000)
        }
        opened => (opened?, 1_000_000),
    };
    println!("Running on: {}", gpu.name());
    let vectors = from_file.unwrap_or_else(|| Vectors::generate(rows, 128, 0));
    server::serve(gpu, vectors, options.limits, listener, stop_signal()?).await
}
