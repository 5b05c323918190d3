//! The sizes, times and contents that both ways use.

use std::fs::File;
use std::io::Write;
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Result, ensure};
use workloads::durations::{MS, US};
use workloads::workload::Batch;

pub const REQUEST_PERIOD: Duration = Duration::from_millis(2);
pub const REQUEST_BYTES: usize = 64 << 10;
/// A request downloads from this offset to the start of the buffer that it uploaded. With no
/// offset, the buffer would hold the right bytes even if nothing came back.
pub const SHIFT: usize = 256;
/// How many requests run, one by one and unmeasured, before the batch starts.
pub const WARM_UP_REQUESTS: usize = 100;

pub const KERNEL_NANOS: u64 = 2 * MS;
pub const MANY_QUEUES: usize = 24;
pub const ROOMY_QUEUES: usize = 4;
pub const LARGE_ROOM: usize = 512;

/// The size of the batch's copies, and of its file.
pub const BULK_BYTES: usize = 256 << 20;
pub const COPY_DEPTH: usize = 4;
/// How many tasks read the file, or take pinned memory.
pub const TASKS: usize = 8;
pub const HELD_BYTES: usize = 250 << 20;
pub const HELD_NANOS: u64 = 50 * MS;

pub const COMPILE_PERIOD: Duration = Duration::from_millis(500);
pub const COMPILE_DEPTH: usize = (250 * MS / KERNEL_NANOS) as usize;

pub const URGENT_MULTIPROCESSORS: u32 = 8;
pub const BLOCK_THREADS: u32 = 1024;
pub const FULL_DEPTH: usize = 4;

/// For a kernel that fills the device for 20 ms: how many times it has the blocks that fit on the
/// whole device at once, and how long each takes.
pub fn waves(batch: Batch) -> (u32, u64) {
    match batch {
        Batch::Blocks => (10, 2 * MS),
        _ => (100, 200 * US),
    }
}

/// What a request uploads. It differs from its neighbours', so that stale bytes are noticed.
pub fn contents(request: usize) -> &'static [u8] {
    static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| random_bytes(2 * REQUEST_BYTES));
    &BYTES[request % REQUEST_BYTES..][..REQUEST_BYTES]
}

pub fn check(request: usize, received: &[u8]) -> Result<()> {
    let intact = received == &contents(request)[SHIFT..];
    ensure!(intact, "request {request} got back the wrong bytes");
    Ok(())
}

/// A nameless file of [`BULK_BYTES`]. It has just been written, so it is cached.
pub fn cached_file() -> Result<File> {
    let piece = random_bytes(1 << 20);
    let mut file = tempfile::tempfile()?;
    for _ in 0..BULK_BYTES / piece.len() {
        file.write_all(&piece)?;
    }
    Ok(file)
}

/// CUDA C that no cache has seen. Its kernel, `fresh`, does nothing if given a null pointer.
pub fn fresh_source() -> String {
    let value = fastrand::u32(..);
    format!(r#"extern "C" __global__ void fresh(unsigned *out) {{ if (out) *out = {value}u; }}"#)
}

fn random_bytes(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(0xDA7A).fill(&mut bytes);
    bytes
}
