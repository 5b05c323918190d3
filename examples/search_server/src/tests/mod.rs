//! The server, over real HTTP, on the simulator.

mod files;
mod messages;
mod slow_clients;

use std::time::{Duration, Instant};

use cuda_await::Gpu;
use cuda_await::sim::Simulator;
use futures::future::join_all;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use crate::layout::Matches;
use crate::server::{Limits, serve};
use crate::vectors::Vectors;

const DIMENSIONS: usize = 6;
const PATIENT: u32 = 60_000;

/// Limits that no test reaches by accident.
const LOOSE: Limits = Limits {
    deadline_ms: PATIENT,
    backlog: 99,
    idle_ms: PATIENT,
    body_ms: PATIENT,
    connections: 999,
};

struct Server {
    simulator: Simulator,
    client: reqwest::Client,
    url: String,
    stop: Option<oneshot::Sender<()>>,
    task: JoinHandle<anyhow::Result<()>>,
}

impl Server {
    async fn start(rows: usize, deadline_ms: u32, backlog: u32) -> Self {
        let limits = Limits {
            deadline_ms,
            backlog,
            ..LOOSE
        };
        let server = Self::with_limits(rows, limits).await;
        assert_eq!(server.get("/healthz").await.0, 200);
        server
    }

    async fn with_limits(rows: usize, limits: Limits) -> Self {
        let simulator = crate::twins::simulator();
        let gpu = Gpu::simulated(&simulator).await.unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let (stop, stopped) = oneshot::channel();
        let vectors = Vectors::generate(rows, DIMENSIONS, 0);
        let task = tokio::spawn(serve(gpu, vectors, limits, listener, async {
            _ = stopped.await
        }));
        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        Self {
            simulator,
            client,
            url,
            stop: Some(stop),
            task,
        }
    }

    async fn get(&self, path: &str) -> (u16, String) {
        let response = self
            .client
            .get(format!("{}{path}", self.url))
            .send()
            .await
            .unwrap();
        (response.status().as_u16(), response.text().await.unwrap())
    }

    fn post(&self, body: impl ToString) -> JoinHandle<(u16, Value)> {
        let request = self
            .client
            .post(format!("{}/search", self.url))
            .body(body.to_string());
        tokio::spawn(async {
            let response = request.send().await.unwrap();
            (response.status().as_u16(), response.json().await.unwrap())
        })
    }

    fn search(&self) -> JoinHandle<(u16, Value)> {
        self.post(json!({ "vector": vec![1; DIMENSIONS] }))
    }

    async fn until_metric(&self, line: &str) {
        let start = Instant::now();
        while !self
            .get("/metrics")
            .await
            .1
            .lines()
            .any(|other| other == line)
        {
            assert!(
                start.elapsed() < Duration::from_secs(60),
                "never saw {line}"
            );
        }
    }

    /// How many queries each batch had.
    fn batches(&self) -> Vec<u32> {
        let picks = self
            .simulator
            .launches()
            .into_iter()
            .filter(|launch| launch.kernel == "pick");
        picks.map(|launch| launch.config.grid.y).collect()
    }
}

#[tokio::test]
async fn answers_match_a_cpu_search() {
    // Too few rows for k, one segment, and several.
    for rows in [7, 4096, 9001] {
        let server = Server::start(rows, PATIENT, 99).await;
        let vectors = Vectors::generate(rows, DIMENSIONS, 0);
        let queries = Vectors::generate(12, DIMENSIONS, 1);
        let asked = queries
            .values
            .chunks(DIMENSIONS)
            .zip([1, 10, 100].into_iter().cycle());
        let asked = asked.map(|(query, k)| {
            let scaled: Vec<_> = query.iter().map(|x| x * 32.0).collect();
            (query, k, server.post(json!({ "vector": scaled, "k": k })))
        });
        for (query, k, answer) in asked.collect::<Vec<_>>() {
            let dot = |row: &[f32]| row.iter().zip(query).map(|(a, b)| f64::from(a * b)).sum();
            let mut expected: Vec<(f64, u32)> = vectors
                .values
                .chunks(DIMENSIONS)
                .map(dot)
                .zip(0..)
                .collect();
            expected.sort_by(|a, b| b.0.total_cmp(&a.0));
            let (scores, ids): (Vec<_>, Vec<_>) = expected.into_iter().take(k).unzip();
            let found: Matches = serde_json::from_value(answer.await.unwrap().1).unwrap();
            assert_eq!((found.ids, found.scores.len()), (ids, scores.len()));
            assert!(
                found
                    .scores
                    .iter()
                    .zip(scores)
                    .all(|(&a, b)| (f64::from(a) - b).abs() < 1e-5)
            );
        }
    }
}

#[tokio::test]
async fn bad_requests_get_a_4xx_that_names_the_cause() {
    let server = Server::start(10, PATIENT, 9).await;
    let cases = [
        ("{".to_owned(), 400, "JSON"),
        (r#"{"k": 1}"#.into(), 400, "missing field `vector`"),
        (
            r#"{"vector": [1, 2]}"#.into(),
            400,
            "2 dimensions, and the index 6",
        ),
        (r#"{"vector": [NaN, 1, 1, 1, 1, 1]}"#.into(), 400, "NaN"),
        (r#"{"vector": [1e39, 1, 1, 1, 1, 1]}"#.into(), 400, "finite"),
        (r#"{"vector": [0, 0, 0, 0, 0, 0]}"#.into(), 400, "zeros"),
        (
            r#"{"vector": [1, 1, 1, 1, 1, 1], "k": 0}"#.into(),
            400,
            "from 1 to 100",
        ),
        (
            r#"{"vector": [1, 1, 1, 1, 1, 1], "k": 101}"#.into(),
            400,
            "from 1 to 100",
        ),
        (
            r#"{"vector": [1, 1, 1, 1, 1, 1], "k": -1}"#.into(),
            400,
            "k: invalid value",
        ),
        (" ".repeat((1 << 20) + 1), 413, "length limit"),
    ];
    for (body, status, words) in cases {
        let (got, answer) = server.post(body).await.unwrap();
        assert!(
            got == status && answer["error"].as_str().unwrap().contains(words),
            "{got} {answer}"
        );
    }
    assert_eq!(server.search().await.unwrap().0, 200);
}

#[tokio::test]
async fn a_search_past_its_deadline_gets_a_504() {
    let server = Server::start(10, 1, 9).await;
    let _hold = server.simulator.hold_all();
    assert_eq!(server.search().await.unwrap().0, 504);
    server
        .until_metric("search_requests_total{status=\"504\"} 1")
        .await;
}

#[tokio::test]
async fn overload_is_shed_and_the_backlog_becomes_one_batch() {
    let server = Server::start(10, PATIENT, 3).await;
    let hold = server.simulator.hold_all();
    let first = server.search();
    server.simulator.launched(2).await;
    let backlog = [server.search(), server.search(), server.search(), first];
    server.until_metric("search_waiting 3").await;
    server
        .until_metric("cuda_await_in_flight{gpu=\"simulator\"} 1")
        .await;
    assert_eq!(server.search().await.unwrap().0, 503);
    hold.release();
    assert!(
        join_all(backlog)
            .await
            .into_iter()
            .all(|answer| answer.unwrap().0 == 200)
    );
    assert_eq!(server.batches(), [1, 3]);
}

#[tokio::test]
async fn the_work_of_a_client_that_hung_up_is_dropped() {
    let server = Server::start(10, PATIENT, 9).await;
    let hold = server.simulator.hold_all();
    let first = server.search();
    server.simulator.launched(2).await;
    let leaver = server.search();
    let stayer = server.search();
    server.until_metric("search_waiting 2").await;
    leaver.abort();
    server
        .until_metric("search_requests_total{status=\"left\"} 1")
        .await;
    hold.release();
    assert_eq!(
        (first.await.unwrap().0, stayer.await.unwrap().0),
        (200, 200)
    );
    assert_eq!(server.batches(), [1, 1]);
}

#[tokio::test]
async fn a_fault_turns_healthz_red() {
    let server = Server::start(10, PATIENT, 9).await;
    server.simulator.fault();
    let (status, why) = server.get("/healthz").await;
    assert!(
        status == 503 && why.contains("restart the process"),
        "{why}"
    );
    assert_eq!(server.search().await.unwrap().0, 503);
}

#[tokio::test]
async fn stopping_finishes_the_requests_under_way() {
    let mut server = Server::start(10, PATIENT, 9).await;
    let hold = server.simulator.hold_all();
    let running = server.search();
    server.simulator.launched(2).await;
    let waiting = server.search();
    server.until_metric("search_waiting 1").await;
    server.stop = None;
    while tokio::net::TcpStream::connect(&server.url["http://".len()..])
        .await
        .is_ok()
    {}
    assert!(!server.task.is_finished());
    hold.release();
    assert_eq!(
        (running.await.unwrap().0, waiting.await.unwrap().0),
        (200, 200)
    );
    server.task.await.unwrap().unwrap();
}
