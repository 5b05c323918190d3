//! `POST /v1/completions`. A client that hangs up drops its `Completion`, which stops its work.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes, to_bytes};
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Json, Router};
use futures::{FutureExt, Stream, StreamExt, stream};
use serving::Connections;
use tokio::net::TcpListener;
use tokio::time::{sleep, timeout};

use crate::openai::{Envelope, Failure, Options, Prompt};
use crate::{Completion, Engine};

const MOST_CONNECTIONS: usize = 1024;
const LARGEST_BODY: usize = 256 << 10;
/// How long a client may idle, take over its request, or leave an answer unread.
const PATIENCE: Duration = Duration::from_secs(10);
/// How long a stop waits for the requests under way.
const DRAIN: Duration = Duration::from_secs(30);

/// Serves until `stop` resolves or the engine fails, and then finishes the requests that it has.
pub async fn serve(
    engine: Engine,
    model: String,
    listener: TcpListener,
    stop: impl Future<Output = ()>,
) {
    let stopped = engine.stopped();
    let stop = async {
        tokio::select! {
            () = stop => {}
            () = stopped => {}
        }
    };
    let only = async |status| Failure(status, "only POST /v1/completions is served".into());
    let app = Router::new()
        .route("/v1/completions", post(complete))
        .fallback(move || only(StatusCode::NOT_FOUND))
        .method_not_allowed_fallback(move || only(StatusCode::METHOD_NOT_ALLOWED));
    let app = app.with_state(Arc::new((engine, model)));
    let stop = stop.shared();
    tokio::select! {
        () = Connections::new(listener, MOST_CONNECTIONS, PATIENCE).serve(app, stop.clone()) => {}
        () = stop.then(|()| sleep(DRAIN)) => tracing::warn!("gave up on unfinished requests"),
    }
}

async fn complete(
    State(state): State<Arc<(Engine, String)>>,
    body: Body,
) -> Result<Response, Failure> {
    let engine = &state.0;
    let envelope = Envelope::new(&state.1);
    let options = Options::parse(&read(body).await?)?;
    let prompt = match options.prompt {
        Some(Prompt::Text(text) | Prompt::ListOfOne([text])) => engine.encode(text).await?,
        Some(Prompt::Tokens(tokens) | Prompt::ListOfTokens([tokens])) => tokens,
        None => Vec::new(),
    };
    let mut completion = engine.complete(prompt, options.max_tokens.unwrap_or(16))?;
    if options.stream == Some(true) {
        let usage = options.stream_options.and_then(|it| it.include_usage) == Some(true);
        return Ok(Sse::new(events(completion, envelope, usage)).into_response());
    }
    let text = completion.text().await?;
    Ok(Json(envelope.with(&completion, Some(&text), true)).into_response())
}

async fn read(body: Body) -> Result<Bytes, Failure> {
    let (status, message) = match timeout(PATIENCE, to_bytes(body, LARGEST_BODY)).await {
        Ok(Ok(bytes)) => return Ok(bytes),
        Ok(Err(_)) => (
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("the body is cut short, or has over {LARGEST_BODY} bytes"),
        ),
        Err(_) => (StatusCode::REQUEST_TIMEOUT, "the body took too long".into()),
    };
    Err(Failure(status, message))
}

/// An event for each piece of text, then one for the usage or an error, and then `[DONE]`.
fn events(
    completion: Completion,
    mut envelope: Envelope,
    usage: bool,
) -> impl Stream<Item = Result<Event, Infallible>> {
    if usage {
        envelope.announce_usage();
    }
    let parts = stream::unfold(Some((completion, envelope)), move |state| async move {
        let (mut completion, envelope) = state?;
        match completion.next().await {
            Ok(Some(text)) => Some((
                envelope.with(&completion, Some(&text), false),
                Some((completion, envelope)),
            )),
            Ok(None) => usage.then(|| (envelope.with(&completion, None, true), None)),
            Err(error) => Some((Failure::from(error).json(), None)),
        }
    });
    let data = parts
        .map(|json| json.to_string())
        .chain(stream::iter(["[DONE]".into()]));
    data.map(|data| Ok(Event::default().data(data)))
}
