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
use tokio::sync::{mpsc, oneshot};

use crate::batcher::Job;
use crate::layout::{MOST_K, Matches, Query};
use crate::vectors::normalise;

const MOST_BODY_BYTES: usize = 1 << 20;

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

pub struct Failure(StatusCode, String);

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
        let Json(Request { mut vector, k }) =
            Json::from_bytes(body).map_err(|error| match error {
                JsonRejection::JsonSyntaxError(error) => {
                    format!("{} (JSON has no NaN)", error.body_text())
                }
                error => error.body_text(),
            })?;
        let (k, length, dimensions) = (k.unwrap_or(10), normalise(&mut vector), self.dimensions);
        if vector.len() != dimensions {
            Err(format!(
                "the vector has {} dimensions, and the index {dimensions}",
                vector.len()
            ))
        } else if !(length.is_finite() && length > 0.0) {
            Err("the vector must be finite as float32, and not all zeros".into())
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
    let unavailable = |why: &str| Failure(StatusCode::SERVICE_UNAVAILABLE, why.into());
    let (reply, answer) = oneshot::channel();
    if service.jobs.try_send((query, reply)).is_err() {
        return Err(unavailable("too many searches are waiting; try again"));
    }
    match tokio::time::timeout(service.deadline, answer).await {
        Ok(Ok(matches)) => Ok(Json(matches?)),
        Ok(Err(_)) => Err(unavailable("the server is stopping")),
        Err(_) => {
            let why = format!("the search took over {:?}", service.deadline);
            Err(Failure(StatusCode::GATEWAY_TIMEOUT, why))
        }
    }
}
