//! `POST /search`.

use std::time::Duration;

use axum::body::Bytes;
use axum::extract::rejection::{BytesRejection, JsonRejection};
use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::{Json, Router, routing::post};
use cuda_await::ErrorKind;
use serde::Deserialize;
use tokio::sync::mpsc::error::TrySendError;
use tokio::sync::{mpsc, oneshot};

use crate::batcher::Job;
use crate::layout::{MOST_K, Matches, Query};
use crate::vectors::normalise;

pub const MOST_BODY_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub struct Search {
    /// Requests are shed when it is full.
    pub jobs: mpsc::Sender<Job>,
    pub dimensions: usize,
    pub deadline: Duration,
}

#[derive(Deserialize)]
struct Request {
    vector: Vec<f32>,
    k: Option<usize>,
}

impl Request {
    fn parse(body: &[u8]) -> Result<Self, String> {
        const SHAPE: &str = r#"a JSON object such as {"vector": [0.5, 1], "k": 10}"#;
        match body.trim_ascii_start().first() {
            None => return Err(format!("the body is empty; send {SHAPE}")),
            Some(b'{') => {}
            Some(_) => return Err(format!("the body must be {SHAPE}")),
        }
        // Python writes these words by default, and the parser says only that it expected a value.
        let has = |word: &str| String::from_utf8_lossy(body).contains(word);
        match Json::from_bytes(body) {
            Ok(Json(request)) => Ok(request),
            Err(JsonRejection::JsonSyntaxError(error)) if has("NaN") || has("Infinity") => Err(
                format!("{} (JSON has no NaN or Infinity)", error.body_text()),
            ),
            Err(error) => Err(error.body_text()),
        }
    }
}

pub struct Failure(pub StatusCode, pub String);

impl Failure {
    /// The batcher outlives every request, unless it panics.
    pub fn batcher_died() -> Self {
        let why = "the task that runs searches has died; restart the process";
        Self(StatusCode::SERVICE_UNAVAILABLE, why.into())
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        (self.0, Json(serde_json::json!({ "error": self.1 }))).into_response()
    }
}

impl From<cuda_await::Error> for Failure {
    fn from(error: cuda_await::Error) -> Self {
        let status = match error.kind() {
            ErrorKind::Faulted | ErrorKind::Full | ErrorKind::Shutdown => {
                StatusCode::SERVICE_UNAVAILABLE
            }
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self(status, error.to_string())
    }
}

impl Search {
    pub fn router(self) -> Router {
        let route = post(search).layer(DefaultBodyLimit::max(MOST_BODY_BYTES));
        Router::new().route("/search", route).with_state(self)
    }

    fn parse(&self, body: &[u8]) -> Result<Query, String> {
        let Request { mut vector, k } = Request::parse(body)?;
        let k = k.unwrap_or(10);
        let length = normalise(&mut vector);
        let dimensions = self.dimensions;
        if vector.len() != dimensions {
            Err(format!(
                "the vector has {} dimensions, and the index {dimensions}",
                vector.len()
            ))
        } else if !length.is_finite() {
            Err("the vector must be finite as float32".into())
        } else if length == 0.0 {
            Err("the vector is all zeros as float32, so it has no direction".into())
        } else if !(1..=MOST_K).contains(&k) {
            Err(format!("k must be from 1 to {MOST_K}, not {k}"))
        } else {
            Ok(Query { vector, k })
        }
    }
}

/// When the client leaves or the deadline passes, this drops `answer`, which withdraws the job.
async fn search(
    State(service): State<Search>,
    body: Result<Bytes, BytesRejection>,
) -> Result<Json<Matches>, Failure> {
    let body = body.map_err(|error| Failure(error.status(), error.body_text()))?;
    let query = service
        .parse(&body)
        .map_err(|why| Failure(StatusCode::BAD_REQUEST, why))?;
    let (reply, answer) = oneshot::channel();
    match service.jobs.try_send((query, reply)) {
        Ok(()) => {}
        Err(TrySendError::Closed(_)) => return Err(Failure::batcher_died()),
        Err(TrySendError::Full(_)) => {
            let why = "too many searches are waiting; try again";
            return Err(Failure(StatusCode::SERVICE_UNAVAILABLE, why.into()));
        }
    }
    match tokio::time::timeout(service.deadline, answer).await {
        Ok(Ok(matches)) => Ok(Json(matches?)),
        Ok(Err(_)) => Err(Failure::batcher_died()),
        Err(_) => {
            let why = format!("the search took over {:?}", service.deadline);
            Err(Failure(StatusCode::GATEWAY_TIMEOUT, why))
        }
    }
}
