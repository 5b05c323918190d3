//! An error names its own cause, and no other.

use std::time::Duration;

use serde_json::json;
use tokio::net::TcpListener;
use tokio::sync::mpsc;

use super::{DIMENSIONS, PATIENT, Server};
use crate::search::Search;

#[tokio::test]
async fn a_bad_body_is_not_blamed_on_something_else() {
    let server = Server::start(10, PATIENT, 9).await;
    let mut wrong = Vec::new();
    for (body, cause, other_cause) in [
        ("", "the body is empty", "NaN"),
        (" \r\n", "the body is empty", "NaN"),
        (r#"{"vector": [1, 2"#, "EOF", "NaN"),
        (r#"{"vector": [1, 2,]}"#, "trailing comma", "NaN"),
        (r#"{"vector": [-Infinity]}"#, "no NaN or Infinity", "empty"),
        ("[1, 1, 1, 1, 1, 1]", "a JSON object", "expected a sequence"),
        (r#"{"vector": [0, 0, 0, 0, 0, 0]}"#, "zeros", "finite"),
        (r#"{"vector": [1e39, 1, 1, 1, 1, 1]}"#, "finite", "zeros"),
    ] {
        let (status, answer) = server.post(body).await.unwrap();
        let why = answer["error"].as_str().unwrap();
        if status != 400 || !why.contains(cause) || why.contains(other_cause) {
            wrong.push(format!("{body:?} got {status} {why}"));
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[tokio::test]
async fn a_dead_batcher_is_not_called_overload_and_turns_healthz_red() {
    let search = Search {
        jobs: mpsc::channel(1).0,
        dimensions: DIMENSIONS,
        deadline: Duration::from_secs(60),
    };
    let gpu = cuda_await::Gpu::simulated(&Default::default())
        .await
        .unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let app = crate::server::monitored(search, gpu, Duration::from_secs(60));
    tokio::spawn(axum::serve(listener, app).into_future());

    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let query = json!({ "vector": vec![1; DIMENSIONS] });
    for request in [
        client.post(format!("{url}/search")).json(&query),
        client.get(format!("{url}/healthz")),
    ] {
        let response = request.send().await.unwrap();
        let status = response.status();
        let why = response.text().await.unwrap();
        assert!(
            status == 503 && why.contains("restart the process"),
            "{status} {why}"
        );
    }
}
