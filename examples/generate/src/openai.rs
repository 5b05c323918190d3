//! The JSON of OpenAI's completions API.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::{Completion, Refusal};

#[derive(Deserialize)]
#[serde(expecting = "a JSON object")]
pub struct Options {
    /// It must be there, but may be null for the start of a document.
    #[serde(deserialize_with = "Option::deserialize")]
    pub prompt: Option<Prompt>,
    pub max_tokens: Option<usize>,
    pub stream: Option<bool>,
    pub stream_options: Option<StreamOptions>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Deserialize)]
#[serde(
    untagged,
    expecting = "the prompt must be one string, or one list of tokens"
)]
pub enum Prompt {
    Text(String),
    ListOfOne([String; 1]),
    Tokens(Vec<u32>),
    ListOfTokens([Vec<u32>; 1]),
}

#[derive(Deserialize)]
pub struct StreamOptions {
    pub include_usage: Option<bool>,
}

impl Options {
    /// Refuses any option that would change the answer, as sampling is greedy.
    pub fn parse(body: &[u8]) -> Result<Self, Refusal> {
        let invalid = |error| Refusal::Invalid(format!("the request is not valid: {error}"));
        let json: Value = serde_json::from_slice(body).map_err(|it| invalid(it.to_string()))?;
        let options: Self =
            serde_path_to_error::deserialize(json).map_err(|it| invalid(it.to_string()))?;
        for (name, value) in &options.others {
            let is_harmless = match name.as_str() {
                "model" | "user" | "seed" | "top_p" => true,
                "temperature" | "frequency_penalty" | "presence_penalty" => {
                    value.as_f64() == Some(0.0)
                }
                "n" | "best_of" => value == 1,
                _ => [json!(false), json!([]), json!({})].contains(value),
            };
            if !is_harmless && !value.is_null() {
                return Err(Refusal::Invalid(format!(
                    "the option {name:?} is not supported with this value; this server makes one \
                     greedy completion"
                )));
            }
        }
        Ok(options)
    }
}

/// What all parts of one answer have in common.
pub struct Envelope(Value);

impl Envelope {
    pub fn new(model: &str) -> Self {
        static ANSWERS: AtomicU64 = AtomicU64::new(0);
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self(json!({
            "id": format!("cmpl-{}-{}", now.as_secs(), ANSWERS.fetch_add(1, Relaxed)),
            "object": "text_completion",
            "created": now.as_secs(),
            "model": model,
            "choices": [],
        }))
    }

    /// In a stream that ends with the usage, each event before that has a null one.
    pub fn announce_usage(&mut self) {
        self.0["usage"] = Value::Null;
    }

    /// A whole answer, or one event of a stream.
    pub fn with(&self, completion: &Completion, text: Option<&str>, usage: bool) -> Value {
        let mut json = self.0.clone();
        if let Some(text) = text {
            json["choices"] = json!([
                {"text": text, "index": 0, "logprobs": null, "finish_reason": completion.finish}
            ]);
        }
        if usage {
            json["usage"] = json!({
                "prompt_tokens": completion.prompt_tokens,
                "completion_tokens": completion.tokens.len(),
                "total_tokens": completion.prompt_tokens + completion.tokens.len(),
            });
        }
        json
    }
}

/// An error, as OpenAI's clients expect it.
pub struct Failure(pub StatusCode, pub String);

impl Failure {
    pub fn json(&self) -> Value {
        let kind = if self.0.is_client_error() {
            "invalid_request_error"
        } else {
            "server_error"
        };
        json!({"error": {"message": self.1, "type": kind, "param": null, "code": null}})
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        let status = match refusal {
            Refusal::Invalid(_) => StatusCode::BAD_REQUEST,
            Refusal::Overloaded | Refusal::Stopped => StatusCode::SERVICE_UNAVAILABLE,
        };
        Self(status, refusal.to_string())
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self(StatusCode::INTERNAL_SERVER_ERROR, error.to_string())
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        (self.0, Json(self.json())).into_response()
    }
}
