//! Measures the engine on the first GPU, and prints JSON for compare.py.

use std::path::PathBuf;
use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Parser;
use cuda_await::Gpu;
use futures::future::{poll_fn, try_join_all};
use generate::{Completion, Engine, Settings};
use serde_json::{Value, json};
use tokio::task::JoinHandle;

/// The lengths of the requests that are timed, as in compare.py.
const PROMPT: usize = 32;
const NEW_TOKENS: usize = 128;

static LONGEST_POLL_MICROS: AtomicU64 = AtomicU64::new(0);

#[derive(Parser)]
struct Options {
    /// A folder with a GPT-2 of full size
    #[arg(long)]
    model: PathBuf,

    #[command(flatten)]
    settings: Settings,

    /// `cargo bench` passes this
    #[arg(long = "bench", hide = true)]
    _bench: bool,
}

#[tokio::main(worker_threads = 4)]
async fn main() -> Result<()> {
    let options = Options::parse();
    let gpu = Gpu::builder().pinned_reserve(8 << 20).open(0).await?;
    let (engine, scheduler) = Engine::start(&gpu, &options.model, options.settings).await?;
    let scheduler = spawn_timed(scheduler);
    let all_blocks = engine.free_blocks();

    let mixed = mixed(&engine).await?;
    let cold_poll = LONGEST_POLL_MICROS.swap(0, Relaxed);
    let report = json!({
        "mixed": mixed,
        "batch_1": median(async || rate(&engine, 1).await).await?,
        "batch_32": median(async || rate(&engine, 32).await).await?,
        "beside_prefills": median(async || rate_beside_prefills(&engine).await).await?,
        "longest_first_poll_us": cold_poll,
        "longest_poll_us": LONGEST_POLL_MICROS.load(Relaxed),
    });
    start(&engine, 1, 1)?.text().await?;
    ensure!(
        engine.free_blocks() == all_blocks,
        "some blocks were never freed"
    );
    drop(engine);
    scheduler.await??;
    println!("{report}");
    Ok(())
}

fn spawn_timed<T: Send + 'static>(task: impl Future<Output = T> + Send + 'static) -> JoinHandle<T> {
    tokio::spawn(async move {
        let mut task = pin!(task);
        poll_fn(|cx| {
            let start = Instant::now();
            let polled = task.as_mut().poll(cx);
            LONGEST_POLL_MICROS.fetch_max(start.elapsed().as_micros() as u64, Relaxed);
            polled
        })
        .await
    })
}

async fn median(measure: impl AsyncFn() -> Result<f64>) -> Result<f64> {
    let mut all = Vec::new();
    for _ in 0..5 {
        all.push(measure().await?);
    }
    all.sort_by(f64::total_cmp);
    Ok(all[2])
}

fn prompt(rng: &mut fastrand::Rng, len: usize) -> Vec<u32> {
    (0..len).map(|_| rng.u32(..50_000)).collect()
}

fn start(engine: &Engine, len: usize, max_tokens: usize) -> Result<Completion> {
    Ok(engine.complete(prompt(&mut fastrand::Rng::new(), len), max_tokens)?)
}

/// Returns how many tokens came from now on.
async fn finish(completions: Vec<Completion>) -> Result<usize> {
    let tasks = completions.into_iter().map(|mut completion| {
        let before = completion.tokens.len();
        spawn_timed(async move {
            completion
                .text()
                .await
                .map(|_| completion.tokens.len() - before)
        })
    });
    try_join_all(tasks).await?.into_iter().sum()
}

/// 64 requests at once, of which every fourth leaves early. Returns their prompts and tokens.
async fn mixed(engine: &Engine) -> Result<Vec<Value>> {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut tasks = Vec::new();
    for index in 0..64 {
        let len = rng.usize(1..700);
        let max_tokens = rng.usize(1..300);
        let wanted = if index % 4 == 0 {
            rng.usize(..max_tokens)
        } else {
            max_tokens
        };
        let prompt = prompt(&mut rng, len);
        let mut completion = engine.complete(prompt.clone(), max_tokens)?;
        tasks.push(spawn_timed(async move {
            while completion.tokens.len() < wanted && completion.next().await?.is_some() {}
            Ok(json!({"prompt": prompt, "tokens": completion.tokens}))
        }));
    }
    try_join_all(tasks).await?.into_iter().collect()
}

/// Tokens a second, with the prompts' time included.
async fn rate(engine: &Engine, batch: usize) -> Result<f64> {
    let began = Instant::now();
    let completions = (0..batch).map(|_| start(engine, PROMPT, NEW_TOKENS));
    Ok(finish(completions.collect::<Result<_>>()?).await? as f64 / began.elapsed().as_secs_f64())
}

/// Tokens a second of a batch of 32, while another prompt of 256 tokens is always waiting.
async fn rate_beside_prefills(engine: &Engine) -> Result<f64> {
    let began = Instant::now();
    let completions = (0..32).map(|_| start(engine, PROMPT, 4 * NEW_TOKENS));
    let decoding = finish(completions.collect::<Result<_>>()?);
    let prefills = async {
        let mut earlier = start(engine, 256, 1)?;
        loop {
            std::mem::replace(&mut earlier, start(engine, 256, 1)?)
                .text()
                .await?;
        }
    };
    tokio::select! {
        tokens = decoding => Ok(tokens? as f64 / began.elapsed().as_secs_f64()),
        failed = prefills => failed,
    }
}
