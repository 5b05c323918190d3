//! Prints results while a kernel finds them, and stops the kernel once there are enough.
//!
//! `cargo run --release -p hashes -- PREFIX` searches for texts whose SHA-256 starts with
//! those digits. It runs on the first GPU, or on the simulator if there is none.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::{Parser, value_parser};
use cuda_await::sim::Simulator;
use cuda_await::{ErrorKind, Gpu, LaunchConfig};
use futures::TryStreamExt;
use indicatif::ProgressBar;
use sha2::{Digest, Sha256};

const WANTED: u64 = 10;

/// Searches for ten texts whose SHA-256 has a prefix.
#[derive(Parser)]
struct Options {
    /// From 1 to 16 hexadecimal digits [default: c0ffee0 on a GPU, abc on the simulator]
    #[arg(value_parser = parse_prefix)]
    prefix: Option<String>,

    /// Give up after this many seconds
    #[arg(long, default_value_t = 10, value_parser = value_parser!(u32).range(1..))]
    timeout: u32,
}

fn parse_prefix(text: &str) -> Result<String> {
    let bad = text.chars().find(|it| !it.is_ascii_hexdigit());
    if let Some(bad) = bad {
        anyhow::bail!("{bad:?} is not a hexadecimal digit (0-9, a-f)");
    }
    let digits = text.len();
    ensure!(
        (1..=16).contains(&digits),
        "it has {digits} digits, and needs from 1 to 16"
    );
    Ok(text.to_ascii_lowercase())
}

#[tokio::main]
async fn main() -> Result<()> {
    let options = Options::parse();
    let (gpu, default_prefix) = match Gpu::open(0).await {
        Err(error) if error.kind() == ErrorKind::Unavailable => {
            println!("No GPU: {error}");
            (Gpu::simulated(&simulator()).await?, "abc")
        }
        opened => (opened?, "c0ffee0"),
    };
    println!("Running on: {}", gpu.name());
    let search = gpu
        .load(include_str!("kernels.ptx"))
        .await?
        .kernel("search")?;

    let prefix = options.prefix.as_deref().unwrap_or(default_prefix);
    let unused_bits = 64 - 4 * prefix.len();
    let bits = u64::from_str_radix(prefix, 16)? << unused_bits;
    let mask = u64::MAX << unused_bits;
    let (sender, mut found) = gpu.channel::<u64>(64).await?;
    let work = gpu.submit(|s| {
        let seconds = options.timeout.saturating_add(2);
        let args = (bits, mask, seconds, sender, s.stop_token()?);
        // SAFETY: the kernel takes these, and touches no other memory.
        unsafe { s.launch(&search, LaunchConfig::new(512, 256), args) }
    });
    let work = work.await?;

    let bar = ProgressBar::new(WANTED);
    bar.tick();
    let print_all = async {
        for _ in 0..WANTED {
            let nonce = found.try_next().await?.context("the kernel gave up")?;
            let hash: String = sha256(nonce).map(|byte| format!("{byte:02x}")).concat();
            ensure!(
                hash.starts_with(prefix),
                "the CPU gets {hash} for {nonce:016x}"
            );
            bar.suspend(|| println!("sha256(\"{nonce:016x}\") = {hash}"));
            bar.inc(1);
        }
        Ok(())
    };
    let reason = tokio::select! {
        printed = print_all => printed.map(|()| "Done")?,
        () = tokio::time::sleep(Duration::from_secs(options.timeout.into())) => "Timed out",
        signal = tokio::signal::ctrl_c() => signal.map(|()| "Interrupted")?,
    };

    // Dropping the future stops the kernel, also on each early return above.
    let end = work.fence();
    let dropped = Instant::now();
    drop(work);
    end.await?;
    let took = dropped.elapsed();
    let count = bar.position();
    bar.finish_and_clear();
    println!("{reason}: found {count} of {WANTED}, each checked on the CPU.");
    println!("The device was free {took:.0?} after the future was dropped.");
    Ok(())
}

fn sha256(nonce: u64) -> [u8; 32] {
    Sha256::digest(format!("{nonce:016x}")).into()
}

/// A device with a host twin of the kernel. Each step checks the token and tries some nonces.
fn simulator() -> Simulator {
    const NONCES: u64 = 32;
    let simulator = Simulator::new();
    simulator.set_duration("search", Duration::ZERO);
    simulator.kernel("search", |launch| {
        if launch.should_stop(4)? {
            return Ok(());
        }
        let prefix: u64 = launch.value(0)?;
        let mask: u64 = launch.value(1)?;
        for nonce in launch.step() * NONCES..(launch.step() + 1) * NONCES {
            let start = *sha256(nonce).first_chunk().expect("it has 32 bytes");
            if u64::from_be_bytes(start) & mask == prefix {
                launch.try_send(3, nonce)?;
            }
        }
        launch.another_step();
        Ok(())
    });
    simulator
}
