//! Measures one task that moves a large amount again and again, and checks every byte afterwards.

use std::fs::File;
use std::io::Write;
use std::sync::LazyLock;

use anyhow::{Result, ensure};
use tokio::runtime::Runtime;
use workloads::row::{Metric, Metrics};

use crate::transfers::{Transfer, repeat};

/// The size of an owned transfer, a file or a checkpoint.
pub const LARGE: usize = 1 << 30;
/// The size of a scattered copy or a fill.
pub const MEDIUM: usize = LARGE / 4;
/// How much the rival reads from a file at a time, and how much is checked at a time.
pub const CHUNK: usize = LARGE / 16;
/// The value of a fill. Its halves differ, so no memset can write it.
pub const FILLER: f64 = std::f64::consts::PI;

/// What every source holds the start of. It is made once, as that takes longer than moving it.
pub static DATA: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut bytes = vec![0; LARGE];
    fastrand::Rng::with_seed(0xDA7A).fill(&mut bytes);
    bytes
});

/// A transfer whose target starts out without the bytes that it should get.
pub trait Checked: Transfer {
    /// How many bytes one round moves.
    fn bytes(&self) -> usize;
    /// Whether every byte of the target is right.
    fn is_intact(&mut self) -> impl Future<Output = Result<bool>>;
}

pub fn measure(
    runtime: &Runtime,
    mover: impl Checked,
    rounds: usize,
    bystander: bool,
) -> Result<Metrics> {
    let mut measured = repeat(runtime, mover, rounds, bystander)?;
    let (mut mover, _) = measured.output;
    let intact = runtime.block_on(mover.is_intact())?;
    ensure!(intact, "the bytes that arrived are not those sent");
    let rate = (rounds * mover.bytes()) as f64 / 1e9 / measured.seconds;
    measured.metrics.insert(Metric::GbPerS, rate);
    Ok(measured.metrics)
}

/// A nameless file that holds [`DATA`]. It has just been written, so it is cached.
pub fn cached_file() -> Result<File> {
    let mut file = tempfile::tempfile()?;
    file.write_all(&DATA)?;
    Ok(file)
}

/// What a fill should leave.
pub fn filled() -> Vec<u8> {
    FILLER.to_ne_bytes().repeat(MEDIUM / size_of::<f64>())
}
