//! Starts the engine, and turns prompts into requests and tokens into text.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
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
        let tokenizer =
            read_tokenizer(&folder.join("tokenizer.json")).map_err(|error| anyhow!(error));
        let tokenizer = Arc::new(tokenizer.with_context(|| cannot_use("tokenizer.json"))?);

        let kernels = Kernels::compile(gpu).await?;
        let prefill = gpu.queue_builder().name("prefill").create().await?;
        let decode = gpu
            .queue_builder()
            .name("decode")
            .priority(Priority::High)
            .create()
            .await?;
        let weights = Weights::load(
            &folder.join("model.safetensors"),
            &config,
            &prefill,
            &kernels.convert,
        )
        .await;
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

        let (Settings { batch, chunk, .. }, cache) = (settings, Cache::new(blocks));
        let scheduler = Scheduler {
            prefill: Lane::new(gpu, prefill, &model, chunk, 1).await?,
            decode: Lane::new(gpu, decode, &model, batch, batch).await?,
            cache: Arc::clone(&cache),
            chunk,
            batch,
        };
        let (cache_tokens, (requests, waiting)) =
            (blocks * BLOCK_TOKENS, mpsc::channel(settings.backlog));
        let engine = Self {
            config,
            tokenizer,
            cache,
            cache_tokens,
            requests,
        };
        Ok((engine, scheduler.run(waiting)))
    }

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
        let (prompt_tokens, (tokens, receiver)) = (prompt.len(), mpsc::unbounded_channel());
        match self.requests.try_send(Request {
            prompt,
            max_tokens,
            tokens,
        }) {
            Ok(()) => Ok(Completion::new(
                receiver,
                &self.tokenizer,
                self.config.end_token,
                prompt_tokens,
                max_tokens,
            )),
            Err(TrySendError::Full(_)) => Err(Refusal::Overloaded),
            Err(TrySendError::Closed(_)) => Err(Refusal::Stopped),
        }
    }

    fn check(&self, prompt: &[u32], max_tokens: usize) -> Result<()> {
        let (len, vocabulary) = (prompt.len(), self.config.vocabulary);
        anyhow::ensure!(len > 0, "the prompt is empty");
        anyhow::ensure!(max_tokens > 0, "max_tokens must be at least 1");
        for (what, most) in [
            ("model's context", self.config.context),
            ("cache", self.cache_tokens),
        ] {
            anyhow::ensure!(
                len.saturating_add(max_tokens) <= most,
                "the prompt's {len} tokens and {max_tokens} more do not fit in the {what} of {most}"
            );
        }
        match prompt.iter().find(|&&token| token as usize >= vocabulary) {
            Some(token) => Err(anyhow!(
                "the token {token} is past the vocabulary of {vocabulary}"
            )),
            None => Ok(()),
        }
    }
}

/// A tokenizer's file may ask for truncation or padding, which would change prompts silently.
fn read_tokenizer(path: &Path) -> tokenizers::Result<Tokenizer> {
    let mut tokenizer = Tokenizer::from_file(path)?;
    tokenizer.with_padding(None).with_truncation(None)?;
    Ok(tokenizer)
}
