//! Receives request bodies, within a time limit and a bound on memory.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::middleware::Next;
use axum::response::Response;
use futures::TryStreamExt;
use tokio::sync::{Semaphore, SemaphorePermit};
use tower_http::timeout::{DeadlineBody, TimeoutError};

use crate::search::{Failure, MOST_BODY_BYTES};

/// How many bodies may be larger than a query needs to be, at one time.
pub const MOST_LARGE_BODIES: usize = 32;

/// Only large bodies share a quota, so clients that stall in them cannot keep ordinary searches
/// out. The limit on connections bounds the memory of the others.
pub struct Bodies {
    timeout: Duration,
    ordinary_bytes: usize,
    large: Semaphore,
}

impl Bodies {
    pub fn new(timeout: Duration, dimensions: usize) -> Arc<Self> {
        Arc::new(Self {
            timeout,
            // Enough for each number to have all of a float64's digits, on an indented line.
            ordinary_bytes: 4096 + 40 * dimensions,
            large: Semaphore::new(MOST_LARGE_BODIES),
        })
    }

    /// Gives the whole body, and its place in the quota if it is large.
    async fn read(&self, body: Body) -> Result<(Vec<u8>, Option<SemaphorePermit<'_>>), Failure> {
        let mut chunks = Body::new(DeadlineBody::new(self.timeout, body)).into_data_stream();
        let mut bytes = Vec::new();
        let mut place = None;
        while let Some(chunk) = chunks
            .try_next()
            .await
            .map_err(|error| self.explain(error))?
        {
            let length = bytes.len() + chunk.len();
            if length > MOST_BODY_BYTES {
                let why = format!("the body is over the length limit of {MOST_BODY_BYTES} bytes");
                return Err(Failure(StatusCode::PAYLOAD_TOO_LARGE, why));
            }
            if length > self.ordinary_bytes && place.is_none() {
                place = Some(self.admit_large()?);
            }
            // Copied, since a chunk of even one byte keeps a whole read buffer alive.
            bytes.extend_from_slice(&chunk);
        }
        Ok((bytes, place))
    }

    fn admit_large(&self) -> Result<SemaphorePermit<'_>, Failure> {
        self.large.try_acquire().map_err(|_| {
            let most = self.ordinary_bytes;
            let why =
                format!("too many large bodies at once; try again, or send at most {most} bytes");
            Failure(StatusCode::SERVICE_UNAVAILABLE, why)
        })
    }

    fn explain(&self, error: axum::Error) -> Failure {
        let error = anyhow::Error::new(error);
        let cause = error.root_cause();
        if cause.is::<TimeoutError>() {
            let why = format!("the body took over {:?} to arrive", self.timeout);
            Failure(StatusCode::REQUEST_TIMEOUT, why)
        } else {
            Failure(
                StatusCode::BAD_REQUEST,
                format!("cannot read the body: {cause}"),
            )
        }
    }
}

/// Middleware that passes a request on once its whole body is in memory.
pub async fn receive(
    State(bodies): State<Arc<Bodies>>,
    request: Request,
    next: Next,
) -> Result<Response, Failure> {
    let (head, body) = request.into_parts();
    let (bytes, _held_until_answered) = bodies.read(body).await?;
    Ok(next.run(Request::from_parts(head, bytes.into())).await)
}
