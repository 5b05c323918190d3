//! Starts the engine, and turns prompts into requests.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Error, Result, bail, ensure};
use clap::builder::RangedU64ValueParser;
use cuda_await::{Gpu, Priority};
use tokenizers::Tokenizer;
use tokio::sync::mpsc::{self, error::TrySendError};

use crate::cache::{BLOCK_TOKENS, Cache};
use crate::completion::Completion;
use crate::config::Config;
use crate::kernels::Kernels;
use crate::lane::Lane;
use crate::model::{MOST_ROWS, Model};
use crate::scheduler::{Request, Scheduler};
use crate::weights::Weights;

#[derive(Clone, Copy, clap::Args)]
pub struct Settings {
    /// The most requests that are decoded together
    #[arg(long, default_value_t = 64, value_parser = up_to(MOST_ROWS))]
    pub batch: usize,

    /// The most tokens of a prompt that are read in one pass
    #[arg(long, default_value_t = 256, value_parser = up_to(MOST_ROWS))]
    pub chunk: usize,

    /// Tokens that the cache holds, for all requests together
    #[arg(long, default_value_t = 32_768, value_parser = up_to(1 << 28))]
    pub cache_tokens: usize,

    /// Requests that may wait for the cache or the batch before more are refused
    #[arg(long, default_value_t = 256, value_parser = up_to(1 << 20))]
    pub backlog: usize,

    /// Multiprocessors that are kept for decoding, so that it never waits for a prompt's kernels
    /// [default: both use all]
    #[arg(long, value_name = "COUNT")]
    pub decode_multiprocessors: Option<u32>,
}

fn up_to(most: usize) -> RangedU64ValueParser<usize> {
    (1..=most as u64).into()
}

/// Takes requests. The scheduler ends once all clones are dropped, and it has answered.
#[derive(Clone)]
pub struct Engine {
    config: Config,
    tokenizer: Arc<Tokenizer>,
    cache: Arc<Cache>,
    cache_tokens: usize,
    requests: mpsc::Sender<Request>,
}

/// Why a request was not taken.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("{0}")]
    Invalid(String),
    #[error("too many requests are waiting; try again later")]
    Overloaded,
    #[error("the engine has stopped")]
    Stopped,
}

impl Engine {
    /// Loads a Hugging Face folder. Returns the scheduler too, for the caller to run.
    pub async fn start(
        gpu: &Gpu,
        folder: &Path,
        settings: Settings,
    ) -> Result<(Self, impl Future<Output = cuda_await::Result<()>> + use<>)> {
        let cannot_use = |name| format!("cannot use {:?}", folder.join(name));
        let config = Config::read(&folder.join("config.json"));
        let config = config.with_context(|| cannot_use("config.json"))?;
        let tokenizer = read_tokenizer(&folder.join("tokenizer.json")).map_err(Error::msg);
        let tokenizer = Arc::new(tokenizer.with_context(|| cannot_use("tokenizer.json"))?);

        let kernels = Kernels::compile(gpu).await?;
        let (decode, prefill) = match settings.decode_multiprocessors {
            Some(count) => {
                let (ours, rest) = gpu.partition(count).await?;
                (ours.queue_builder(), rest.queue_builder())
            }
            None => (gpu.queue_builder(), gpu.queue_builder()),
        };
        let prefill = prefill.name("prefill").create().await?;
        let decode = decode.name("decode").priority(Priority::High);
        let decode = decode.create().await?;
        let file = folder.join("model.safetensors");
        let weights = Weights::load(&file, &config, &prefill, &kernels.convert).await;
        let weights = weights.with_context(|| cannot_use("model.safetensors"))?;
        let blocks = settings.cache_tokens.div_ceil(BLOCK_TOKENS);
        let cache = prefill.alloc_zeroed(config.layers * blocks * BLOCK_TOKENS * 2 * config.width);
        let cache = cache
            .await
            .context("cannot make the cache; lower --cache-tokens")?;
        let model = Arc::new(Model {
            config,
            kernels,
            weights,
            cache,
        });

        let Settings { batch, chunk, .. } = settings;
        let cache = Cache::new(blocks);
        let scheduler = Scheduler {
            prefill: Lane::new(prefill, &model, chunk, 1).await?,
            decode: Lane::new(decode, &model, batch, batch).await?,
            cache: Arc::clone(&cache),
            chunk,
            batch,
        };
        let (requests, waiting) = mpsc::channel(settings.backlog);
        let engine = Self {
            config,
            tokenizer,
            cache,
            cache_tokens: blocks * BLOCK_TOKENS,
            requests,
        };
        Ok((engine, scheduler.run(waiting)))
    }

    /// Resolves if the scheduler ends early, as when the device fails.
    pub fn stopped(&self) -> impl Future<Output = ()> + use<> {
        let requests = self.requests.clone();
        async move { requests.closed().await }
    }

    /// The blocks of the cache that no request has, or is in line for.
    pub fn free_blocks(&self) -> usize {
        self.cache.free_blocks()
    }

    /// A long text takes milliseconds, so this is done off the workers.
    pub async fn encode(&self, text: String) -> Result<Vec<u32>, Refusal> {
        let tokenizer = Arc::clone(&self.tokenizer);
        let encoded = tokio::task::spawn_blocking(move || tokenizer.encode_fast(text, true));
        match encoded.await.map_err(|_| Refusal::Stopped)? {
            Ok(encoding) => Ok(encoding.get_ids().into()),
            Err(error) => Err(Refusal::Invalid(format!(
                "cannot tokenize the prompt: {error}"
            ))),
        }
    }

    /// Starts to complete `prompt`, unless too many requests are waiting.
    pub fn complete(&self, mut prompt: Vec<u32>, max_tokens: usize) -> Result<Completion, Refusal> {
        if prompt.is_empty() {
            // GPT-2 begins a document with the token that ends one.
            prompt.extend(self.config.end_token);
        }
        self.check(&prompt, max_tokens)
            .map_err(|error| Refusal::Invalid(error.to_string()))?;
        let place = self.requests.try_reserve().map_err(|error| match error {
            TrySendError::Full(()) => Refusal::Overloaded,
            TrySendError::Closed(()) => Refusal::Stopped,
        })?;
        let (tokens, arriving) = mpsc::unbounded_channel();
        let tokenizer = &self.tokenizer;
        let end = self.config.end_token;
        let completion = Completion::new(arriving, tokenizer, end, prompt.len(), max_tokens);
        place.send(Request {
            prompt,
            max_tokens,
            tokens,
        });
        // A scheduler that failed just now has not seen this request, and would never drop it.
        match self.requests.is_closed() {
            true => Err(Refusal::Stopped),
            false => Ok(completion),
        }
    }

    fn check(&self, prompt: &[u32], max_tokens: usize) -> Result<()> {
        let len = prompt.len();
        let vocabulary = self.config.vocabulary;
        ensure!(len > 0, "the prompt is empty");
        ensure!(max_tokens > 0, "max_tokens must be at least 1");
        for (what, most) in [
            ("model's context", self.config.context),
            ("cache", self.cache_tokens),
        ] {
            ensure!(
                len.saturating_add(max_tokens) <= most,
                "the prompt's {len} tokens and {max_tokens} more do not fit in the {what} of {most}"
            );
        }
        if let Some(token) = prompt.iter().find(|&&it| it as usize >= vocabulary) {
            bail!("the token {token} is past the vocabulary of {vocabulary}");
        }
        Ok(())
    }
}

fn read_tokenizer(path: &Path) -> tokenizers::Result<Tokenizer> {
    // `Tokenizer::from_file` panics on JSON that breaks off inside the decoder.
    let json: serde_json::Value = serde_json::from_slice(&std::fs::read(path)?)?;
    let mut tokenizer: Tokenizer = json.to_string().parse()?;
    // The file may ask for truncation or padding, which would change prompts silently.
    tokenizer.with_padding(None).with_truncation(None)?;
    Ok(tokenizer)
}
