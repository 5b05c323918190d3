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
use tokio::net::TcpListener;
use tokio::sync::mpsc;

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
}

/// Serves until `stop` resolves, and then finishes the requests that it has.
pub async fn serve(
    gpu: Gpu,
    vectors: Vectors,
    limits: Limits,
    listener: TcpListener,
    stop: impl Future<Output = ()> + Send + 'static,
) -> Result<()> {
    let (mut index, dimensions) = (Index::new(&gpu, &vectors).await?, vectors.dimensions);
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

    let deadline = Duration::from_millis(limits.deadline_ms.into());
    let app = monitored(
        Search {
            jobs,
            dimensions,
            deadline,
        },
        gpu.clone(),
    );
    let stop = stop.shared();
    tokio::select! {
        served = axum::serve(listener, app).with_graceful_shutdown(stop.clone()) => served?,
        () = stop.then(|()| tokio::time::sleep(deadline + PATIENCE)) => {}
    }
    println!("Stopped: {:?}", gpu.shutdown(PATIENCE).await);
    Ok(())
}

fn monitored(search: Search, gpu: Gpu) -> axum::Router {
    let recorder = Arc::new(PrometheusBuilder::new().build_recorder());
    let (counts, jobs, probed) = (Arc::clone(&recorder), search.jobs.clone(), gpu.clone());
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
    let health = async move || {
        probed
            .check_health()
            .await
            .map(|()| "ok")
            .map_err(Failure::from)
    };
    let page = async move || {
        metrics::with_local_recorder(&*recorder, || {
            gpu.publish_metrics();
            metrics::gauge!("search_waiting").set((jobs.max_capacity() - jobs.capacity()) as f64);
        });
        recorder.handle().render()
    };
    let counted = search.router().route_layer(middleware::from_fn(count));
    counted
        .route("/healthz", get(health))
        .route("/metrics", get(page))
}
