//! Completes a prompt with GPT-2, or serves completions on loopback.

use std::io::Write;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Parser;
use cuda_await::{ErrorKind, Gpu};
use generate::{Engine, Settings, server, twins};
use tokio::net::TcpListener;
use tokio::time::timeout;

/// How long the end waits for work that is still on the device.
const GRACE: Duration = Duration::from_secs(5);

/// Completes a prompt with GPT-2, or serves OpenAI's POST /v1/completions on 127.0.0.1.
#[derive(Parser)]
struct Options {
    /// A Hugging Face folder, with config.json, tokenizer.json and model.safetensors
    #[arg(long, value_name = "DIR")]
    model: PathBuf,

    /// The text to complete [default: serve]
    prompt: Option<String>,

    /// The most tokens to add to the prompt
    #[arg(long, default_value_t = 32, requires = "prompt")]
    max_tokens: usize,

    /// The port to serve on; 0 picks a free one
    #[arg(long, default_value_t = 8080, conflicts_with = "prompt")]
    port: u16,

    /// Use the simulator, even if there is a GPU. It caps --batch, --chunk and --cache-tokens
    #[arg(long)]
    simulated: bool,

    #[command(flatten)]
    settings: Settings,
}

#[tokio::main]
async fn main() -> Result<()> {
    let Options {
        model,
        prompt,
        max_tokens,
        port,
        simulated,
        mut settings,
    } = Options::parse();
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .init();
    let gpu = open(simulated, &mut settings).await?;
    eprintln!("Running on: {}", gpu.name());

    if let Some(prompt) = prompt {
        settings.batch = 1;
        let (engine, scheduler) = Engine::start(&gpu, &model, settings).await?;
        let (ran, printed) = tokio::join!(scheduler, print(engine, prompt, max_tokens));
        ran?;
        printed?;
    } else {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await;
        let listener = listener.with_context(|| format!("cannot listen on port {port}"))?;
        let (engine, scheduler) = Engine::start(&gpu, &model, settings).await?;
        let scheduler = tokio::spawn(scheduler);
        let stop = serving::stop_signal()?;
        let folder = model.canonicalize()?;
        let name = folder.file_name().unwrap_or_default().display().to_string();
        eprintln!("Serving {name:?} at http://{}/v1", listener.local_addr()?);
        server::serve(engine, name, listener, stop).await;
        if let Ok(ran) = timeout(GRACE, scheduler).await {
            ran?.context("the engine has stopped")?;
        }
    }
    gpu.shutdown(GRACE).await;
    Ok(())
}

/// Opens the first GPU, or else the simulator, which computes on one core and so gets small sizes.
async fn open(simulated: bool, settings: &mut Settings) -> Result<Gpu> {
    let builder = Gpu::builder().pinned_reserve(8 << 20);
    if !simulated {
        match builder.clone().open(0).await {
            Err(error) if error.kind() == ErrorKind::Unavailable => eprintln!("No GPU: {error}"),
            opened => return Ok(opened?),
        }
    }
    (settings.batch, settings.chunk) = (settings.batch.min(4), settings.chunk.min(8));
    settings.cache_tokens = settings.cache_tokens.min(4096);
    Ok(builder.simulated(&twins::simulator()).await?)
}

async fn print(engine: Engine, prompt: String, max_tokens: usize) -> Result<()> {
    let mut completion = engine.complete(engine.encode(prompt.clone()).await?, max_tokens)?;
    let mut out = std::io::stdout();
    let mut piece = Some(prompt);
    while let Some(text) = piece {
        // The model could otherwise send commands to the terminal.
        let is_control = |it: char| it.is_control() && !matches!(it, '\n' | '\t');
        write!(out, "{}", text.replace(is_control, "\u{FFFD}")).and_then(|()| out.flush())?;
        piece = completion.next().await?;
    }
    Ok(writeln!(out)?)
}
