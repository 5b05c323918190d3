//! Runs a job of three ranks: as tasks with a simulator each, or as processes on one GPU.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::future::{pending, poll_fn};
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use cuda_await::nccl::{Communicator, Id};
use cuda_await::{Gpu, Queue};
use futures::future::{Either, select, try_join_all};
use rustix::process::{Signal, getpid, kill_process};

use crate::rig::*;

pub const RANKS: usize = 3;
/// The only rank that may die.
pub const VICTIM: usize = 2;
const FOLDER: &str = "CUDA_AWAIT_TEST_FOLDER";

pub struct Node {
    pub rig: Rig,
    pub rank: usize,
    folder: PathBuf,
    joined: Cell<u32>,
    pub phase: Cell<&'static str>,
}

impl Node {
    /// All ranks below `ranks` call it.
    pub async fn join(&self, queue: &Queue, ranks: usize) -> Result<Communicator> {
        let file = self
            .folder
            .join(self.joined.replace(self.joined.get() + 1).to_string());
        self.phase.set("joining");
        let _then = scopeguard::guard((), |()| self.phase.set("connecting"));
        if self.rank == 0 {
            std::fs::write(&file, Id::new(&self.rig.gpu).await?.as_bytes())?;
        }
        loop {
            match Id::from_bytes(&std::fs::read(&file).unwrap_or_default()) {
                Ok(id) => return Ok(Communicator::join(queue, id, self.rank, ranks).await?),
                Err(_) => tokio::time::sleep(Duration::from_millis(1)).await,
            }
        }
    }

    /// Dies of `KILL` or `STOP`.
    pub async fn die(&self, signal: Signal, worlds: &[Communicator]) -> Result<()> {
        std::fs::write(self.folder.join("died"), "")?;
        for world in worlds {
            match &self.rig.simulator {
                Some(simulator) if signal == Signal::KILL => simulator.kill_rank(world),
                Some(simulator) => simulator.stop_rank(world),
                None => kill_process(getpid(), signal)?,
            }
        }
        if on_gpu() {
            pending::<()>().await;
        }
        worlds.iter().for_each(Communicator::abort);
        Ok(())
    }

    /// Awaits `future`. Once the victim has died, the simulator's clock races meanwhile.
    pub async fn through_deadlines<T>(&self, future: impl Future<Output = T>) -> T {
        let race = async {
            while let Some(simulator) = &self.rig.simulator {
                let has_died = self.folder.join("died").exists();
                simulator
                    .advance(Duration::from_secs(has_died.into()) / 4)
                    .await;
            }
            pending().await
        };
        select(pin!(future), pin!(race)).await.factor_first().0
    }
}

/// Prints the longest poll of `future` in each phase, once it has ended or is dropped.
async fn timed<T>(node: &Node, name: &str, future: impl Future<Output = T>) -> T {
    let print = |all| println!("longest polls of {name} {}: {all:.2?}", node.rank);
    let mut longest = scopeguard::guard(BTreeMap::<_, Duration>::new(), print);
    let mut future = pin!(future);
    let poll = poll_fn(|cx| {
        let longest = longest.entry(node.phase.get()).or_default();
        let started = Instant::now();
        let polled = future.as_mut().poll(cx);
        *longest = started.elapsed().max(*longest);
        polled
    });
    poll.await
}

async fn run_rank(
    rank: usize,
    folder: &Path,
    program: &impl AsyncFn(&Node) -> Result<()>,
) -> Result<()> {
    let node = Node {
        rig: Rig::with(Gpu::builder()).await,
        rank,
        folder: folder.into(),
        joined: Cell::new(0),
        phase: Cell::new("joining"),
    };
    let other = node.rig.another_queue().await;
    let bystander = async {
        loop {
            tokio::time::sleep(Duration::from_millis(1)).await;
            other.run(|s| node.rig.kernels.empty(s)).await?;
        }
    };
    let program = pin!(timed(&node, "rank", promptly(program(&node))));
    match select(
        program,
        pin!(timed(&node, "a launcher beside rank", bystander)),
    )
    .await
    {
        Either::Left((outcome, _)) | Either::Right((outcome, _)) => outcome?,
    }
    ensure!(node.rig.errors().is_empty(), "{:?}", node.rig.errors());
    Ok(())
}

/// NCCL lets two processes use one card if they seem to be on different hosts.
pub fn share_the_card(command: &mut std::process::Command, host: &str) {
    command.envs([
        ("NCCL_HOSTID", host),
        ("NCCL_SOCKET_IFNAME", "lo"),
        ("NCCL_IB_DISABLE", "1"),
        ("NCCL_RAS_ENABLE", "0"),
    ]);
}

/// Runs `program` on each rank. On a GPU, that is through the test in which `marker` was written.
pub async fn run(
    marker: impl Fn() + Copy,
    program: impl AsyncFn(&Node) -> Result<()>,
) -> Result<()> {
    if let Some(rank) = child_role() {
        let folder = PathBuf::from(std::env::var(FOLDER)?);
        return run_rank(rank.parse()?, &folder, &program).await;
    }
    let folder = tempfile::tempdir()?;
    if !on_gpu() {
        let ranks = (0..RANKS).map(|rank| run_rank(rank, folder.path(), &program));
        return try_join_all(ranks).await.map(drop);
    }

    let _turn = TURN.lock().await;
    let mut children = scopeguard::guard(Vec::<std::process::Child>::new(), |children| {
        for mut child in children {
            _ = (child.kill(), child.wait());
        }
    });
    for rank in (0..RANKS).map(|rank| rank.to_string()) {
        let mut command = child(marker, &rank);
        share_the_card(command.env(FOLDER, folder.path()), &rank);
        children.push(command.spawn()?);
    }
    for (rank, child) in children.iter_mut().enumerate() {
        if rank != VICTIM || !folder.path().join("died").exists() {
            ensure!(child.wait()?.success(), "rank {rank} failed");
        }
    }
    Ok(())
}
