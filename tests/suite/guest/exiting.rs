//! A process may end at any moment, with work pending.
//!
//! `CUDA_AWAIT_TEST_EXITS` sets how many exits each test tries.

use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use anyhow::ensure;
use cuda_await::{Gpu, Owned, Result};

use crate::rig::kernels::{Kernels, PTX};
use crate::rig::*;

static KEPT: OnceLock<Rig> = OnceLock::new();

fn exits(default: usize) -> usize {
    std::env::var("CUDA_AWAIT_TEST_EXITS").map_or(default, |count| count.parse().unwrap())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn exits_with_work_pending_are_clean() -> Result<()> {
    let Some(role) = child_role() else {
        let _turn = Rig::new().await;
        let roles: Vec<_> = ["return", "exit", "static"]
            .into_iter()
            .cycle()
            .take(exits(6))
            .collect();
        for batch in roles.chunks(10) {
            std::thread::scope(|scope| {
                for role in batch {
                    scope.spawn(|| {
                        assert_eq!(String::from_utf8_lossy(&run_child(|| (), role).stderr), "")
                    });
                }
            });
        }
        return Ok(());
    };

    let rig = Rig::new().await;
    let busy = rig.another_queue().await;
    std::mem::forget(rig.hold(&rig.queue).await);
    let host = rig.gpu.host_buffer::<u8>(1).await?;
    tokio::spawn(
        rig.queue
            .try_submit(|s| Ok((s.alloc_zeroed::<u8>(1)?, Owned::new(host))))?,
    );
    // The poller, the memory thread and the cleanup thread are all in and out of the driver.
    for _ in 0..100 {
        drop(
            busy.submit(|s| Ok(Owned::new(s.alloc_zeroed::<u8>(1 << 16)?)))
                .await?,
        );
    }
    match &*role {
        "exit" => std::process::exit(0),
        "static" => assert!(KEPT.set(rig).is_ok()),
        _ => rig.drop_without_shutdown(),
    }
    Ok(())
}

/// Makes the test the child of this seed. Set it by hand to repeat one exit.
const SEED: &str = "CUDA_AWAIT_TEST_EXIT_SEED";
/// What a child prints just before it ends.
const LAST_WORDS: &str = "ending now";
const EXIT_STATUS: i32 = 42;

/// What the child is doing when it ends. NVRTC and the driver's own compiler each set up exit
/// handlers when they are first used, so a first use differs from later ones.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    Opening,
    FirstCompile,
    LaterCompile,
    FirstLoad,
    LaterLoad,
    Running,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    /// Drops its futures and handles, as after a timeout, and returns from `main`.
    Return,
    /// Returns from `main` with all of them alive.
    Forget,
    Exit,
}

#[derive(Debug)]
struct Ending {
    phase: Phase,
    /// From the start of the phase.
    after: Duration,
    way: Way,
}

impl Ending {
    fn of(seed: u64) -> Self {
        // Each phase, and about how many milliseconds it lasts on a GPU.
        let phases = [
            (Phase::Opening, 1500),
            (Phase::FirstCompile, 400),
            (Phase::LaterCompile, 100),
            (Phase::FirstLoad, 100),
            (Phase::LaterLoad, 50),
            (Phase::Running, 50),
            (Phase::FirstCompile, 60),
        ];
        let (phase, millis) = phases[seed as usize % phases.len()];
        let longest = Duration::from_millis(if on_gpu() { millis } else { 10 });
        Self {
            phase,
            after: longest.mul_f64(fastrand::Rng::with_seed(seed).f64()),
            way: [Way::Return, Way::Exit, Way::Forget][seed as usize % 3],
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn exits_at_random_moments_are_clean() -> Result<()> {
    const CHILDREN_AT_ONCE: usize = 10;
    if let Ok(seed) = std::env::var(SEED) {
        return work_and_end(Ending::of(seed.parse().unwrap())).await;
    }
    let _turn = Rig::new().await;
    let next = AtomicU64::new(0);
    let count = exits(14) as u64;
    let failures = Mutex::new(Vec::new());
    let supervise_some = || {
        let seeds = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
        for seed in seeds.take_while(|&seed| seed < count) {
            if let Err(error) = supervise(seed) {
                let failure = format!("seed {seed}, {:?}: {error}", Ending::of(seed));
                failures.lock().unwrap().push(failure);
            }
        }
    };
    std::thread::scope(|scope| (0..CHILDREN_AT_ONCE).for_each(|_| _ = scope.spawn(supervise_some)));
    let failures = failures.into_inner().unwrap();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

/// Runs the child of `seed`, and fails unless it ends in time, quietly and with its own status.
fn supervise(seed: u64) -> anyhow::Result<()> {
    const NAME: &str = "guest::exiting::exits_at_random_moments_are_clean";
    const PATIENCE: Duration = Duration::from_secs(30);
    let stdout = tempfile::NamedTempFile::new()?;
    let stderr = tempfile::NamedTempFile::new()?;
    let mut child = Command::new(std::env::current_exe()?)
        .args([NAME, "--exact", "--nocapture"])
        .env(SEED, seed.to_string())
        // Otherwise only the first child's loads would compile anything.
        .env("CUDA_CACHE_DISABLE", "1")
        .stdout(stdout.reopen()?)
        .stderr(stderr.reopen()?)
        .spawn()?;
    let start = Instant::now();
    while child.try_wait()?.is_none() && start.elapsed() < PATIENCE {
        std::thread::sleep(Duration::from_millis(10));
    }
    let hung = child.try_wait()?.is_none();
    if hung {
        child.kill()?;
    }
    let status = child.wait()?;
    let stdout = std::fs::read_to_string(stdout)?;
    let stderr = std::fs::read_to_string(stderr)?;
    ensure!(!hung, "it hung\n{stdout}{stderr}");
    let expected = match Ending::of(seed).way {
        Way::Exit => EXIT_STATUS,
        Way::Return | Way::Forget => 0,
    };
    ensure!(
        status.code() == Some(expected) && stdout.contains(LAST_WORDS) && stderr.is_empty(),
        "{status}\n{stdout}{stderr}"
    );
    Ok(())
}

/// The work and the exit share a thread, so only the crate's own threads can be in the driver.
async fn work_and_end(Ending { phase, after, way }: Ending) -> Result<()> {
    let simulator = (!on_gpu()).then(kernels::simulator);
    let open = async || match &simulator {
        Some(simulator) => Gpu::simulated(simulator).await,
        None => Gpu::open(0).await,
    };
    let (begin, begun) = tokio::sync::oneshot::channel();
    let mut work = Box::pin(async {
        let mut begin = Some(begin);
        let mut reach = |reached| _ = begin.take_if(|_| reached == phase).map(|it| it.send(()));
        reach(Phase::Opening);
        let gpu = open().await?;
        match phase {
            Phase::Running => run_for_ever(&gpu, || reach(Phase::Running)).await,
            Phase::FirstLoad | Phase::LaterLoad => {
                reach(Phase::FirstLoad);
                loop {
                    gpu.load(PTX).await?;
                    reach(Phase::LaterLoad);
                }
            }
            Phase::Opening | Phase::FirstCompile | Phase::LaterCompile => {
                reach(Phase::FirstCompile);
                loop {
                    gpu.compile(include_str!("../rig/kernels.cu")).await?;
                    reach(Phase::LaterCompile);
                }
            }
        }
    });
    tokio::select! {
        biased;
        () = async { _ = begun.await; tokio::time::sleep(after).await } => {}
        failed = &mut work => return failed,
    }
    println!("{LAST_WORDS}");
    match way {
        Way::Return => drop(work),
        Way::Forget => std::mem::forget(work),
        Way::Exit => std::process::exit(EXIT_STATUS),
    }
    Ok(())
}

/// Keeps each of the crate's threads going in and out of the driver.
async fn run_for_ever(gpu: &Gpu, begin: impl FnOnce()) -> Result<()> {
    let kernels = Kernels::of(gpu.load(PTX).await?)?;
    let queue = gpu.queue().await?;
    begin();
    loop {
        let its_kernels = kernels.clone();
        let host = gpu.host_buffer::<u32>(1 << 10).await?;
        drop(gpu.submit(|s| Ok(Owned::new(s.upload(&host)?))).await?);
        futures::try_join!(
            queue.offload(move |s| (0..100).try_for_each(|_| its_kernels.empty(s))),
            gpu.run(|s| kernels.echo(s, 7)),
            queue.upload(&[7_u8; 1 << 10]),
            gpu.queue(),
        )?;
        gpu.trim().await?;
    }
}
