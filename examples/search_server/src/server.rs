//! Puts the parts together, and adds `/healthz` and `/metrics`.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use axum::extract::Request;
use axum::middleware::{self, Next};
use axum::routing::get;
use cuda_await::Gpu;
use futures::FutureExt;
use metrics_exporter_prometheus::PrometheusBuilder;
use serving::Connections;
use tokio::net::TcpListener;
use tokio::sync::mpsc;

use crate::body::{self, Bodies};
use crate::index::Index;
use crate::search::{Failure, Search};
use crate::vectors::Vectors;

/// How long a stop waits for slow clients, beyond the deadline, and then for the device.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, clap::Args)]
pub struct Limits {
    /// Milliseconds that a search may take before it gets a 504
    #[arg(long, default_value_t = 1000)]
    pub deadline_ms: u32,

    /// Searches that may wait for the device before more get a 503
    #[arg(long, default_value_t = 1024, value_parser = clap::value_parser!(u32).range(1..))]
    pub backlog: u32,

    /// Milliseconds that a connection may take over a request's headers, sit idle between requests,
    /// or leave a response unread, before it is closed
    #[arg(long, default_value_t = 5000, value_parser = clap::value_parser!(u32).range(1..))]
    pub idle_ms: u32,

    /// Milliseconds that a request's whole body may take to arrive before it gets a 408
    #[arg(long, default_value_t = 5000, value_parser = clap::value_parser!(u32).range(1..))]
    pub body_ms: u32,

    /// Connections that may be open before more wait to be accepted
    #[arg(long, default_value_t = 4096, value_parser = clap::value_parser!(u32).range(1..))]
    pub connections: u32,
}

/// Serves until `stop` resolves, and then finishes the requests that it has.
pub async fn serve(
    gpu: Gpu,
    vectors: Vectors,
    limits: Limits,
    listener: TcpListener,
    stop: impl Future<Output = ()> + Send + 'static,
) -> Result<()> {
    let mut index = Index::new(&gpu, &vectors).await?;
    let dimensions = vectors.dimensions;
    println!(
        "Searching {} x {dimensions} at http://{}",
        vectors.rows(),
        listener.local_addr()?
    );
    drop(vectors);
    let (jobs, waiting) = mpsc::channel(limits.backlog as usize);
    tokio::spawn(crate::batcher::run(waiting, async move |queries| {
        index.search(queries).await
    }));

    let millis = |count: u32| Duration::from_millis(count.into());
    let deadline = millis(limits.deadline_ms);
    let app = monitored(
        Search {
            jobs,
            dimensions,
            deadline,
        },
        gpu.clone(),
        millis(limits.body_ms),
    );
    let connections = Connections::new(
        listener,
        limits.connections as usize,
        millis(limits.idle_ms),
    );
    let stop = stop.shared();
    tokio::select! {
        () = connections.serve(app, stop.clone()) => {}
        () = stop.then(|()| tokio::time::sleep(deadline + PATIENCE)) => {}
    }
    println!("Stopped: {:?}", gpu.shutdown(PATIENCE).await);
    Ok(())
}

pub fn monitored(search: Search, gpu: Gpu, body_timeout: Duration) -> axum::Router {
    let recorder = Arc::new(PrometheusBuilder::new().build_recorder());
    let counts = Arc::clone(&recorder);
    let jobs = search.jobs.clone();
    let probed = gpu.clone();
    let count = move |request: Request, next: Next| {
        let counts = Arc::clone(&counts);
        // A client that hangs up drops the request, and with it this guard, before any response.
        let mut status = scopeguard::guard("left".to_owned(), move |status| {
            let counter = || metrics::counter!("search_requests_total", "status" => status);
            metrics::with_local_recorder(&*counts, counter).increment(1);
        });
        next.run(request)
            .inspect(move |response| *status = response.status().as_str().into())
    };
    let batcher = jobs.clone();
    let health = async move || {
        probed.check_health().await?;
        if batcher.is_closed() {
            return Err(Failure::batcher_died());
        }
        Ok("ok")
    };
    let page = async move || {
        metrics::with_local_recorder(&*recorder, || {
            gpu.publish_metrics();
            metrics::gauge!("search_waiting").set((jobs.max_capacity() - jobs.capacity()) as f64);
        });
        recorder.handle().render()
    };
    let bodies = Bodies::new(body_timeout, search.dimensions);
    search
        .router()
        .route_layer(middleware::from_fn_with_state(bodies, body::receive))
        .route_layer(middleware::from_fn(count))
        .route("/healthz", get(health))
        .route("/metrics", get(page))
}
