//! A data-parallel job that loses a rank, and goes on with the rest. It needs a GPU and NCCL.
//!
//! Each rank pulls the weights towards its own number, so they settle at the mean of the ranks that
//! are alive. Start one process for each rank, with a new folder that all share. With no rank given,
//! it starts three on one card.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use cuda_await::nccl::{Communicator, Id, Reduce};
use cuda_await::{DeviceBuffer, ErrorKind, Gpu, LaunchConfig, Queue};
use tokio::time::{sleep, timeout};
use tokio::{fs, process::Command};

const SOURCE: &str = r#"
__global__ void slope(const float *w, float *g, float goal) { g[threadIdx.x] = w[threadIdx.x] - goal; }
__global__ void descend(float *w, const float *g) { w[threadIdx.x] -= 0.5f * g[threadIdx.x]; }"#;
const WEIGHTS: usize = 256;
const STEPS: u32 = 40;
const DEADLINE: Duration = Duration::from_secs(3);

#[derive(Parser)]
struct Options {
    #[arg(long, env = "RANK")]
    rank: Option<usize>,
    #[arg(long, env = "WORLD_SIZE", default_value_t = 3)]
    ranks: usize,
    #[arg(long, env = "LOCAL_RANK", default_value_t = 0)]
    device: usize,
    /// An empty folder, in which the ranks meet
    #[arg(long)]
    folder: Option<PathBuf>,
    /// The rank that dies half way
    #[arg(long, default_value_t = 2)]
    lose: usize,
}

/// The first of the `members` makes an id, and leaves it in a file for the others.
async fn join(
    gpu: &Gpu,
    queue: &Queue,
    folder: &Path,
    members: &[usize],
    me: usize,
) -> Result<Communicator> {
    let rank = members
        .iter()
        .position(|&it| it == me)
        .context("this rank was left out")?;
    let file = folder.join(format!("id-of-{}", members.len()));
    if rank == 0 {
        fs::write(&file, Id::new(gpu).await?.as_bytes()).await?;
    }
    let joined = timeout(20 * DEADLINE, async {
        loop {
            match Id::from_bytes(&fs::read(&file).await.unwrap_or_default()) {
                Ok(id) => return Communicator::join(queue, id, rank, members.len()).await,
                Err(_) => sleep(Duration::from_millis(20)).await,
            }
        }
    });
    let world = joined.await.context("a rank did not come")??;
    world.set_deadline(DEADLINE);
    Ok(world)
}

/// Each survivor signs a list. All have noticed the loss within a deadline of each other.
async fn survivors(folder: &Path, members: &[usize], me: usize) -> Result<Vec<usize>> {
    let file = |rank| folder.join(format!("{rank}-survived-of-{}", members.len()));
    fs::write(file(me), "").await?;
    sleep(2 * DEADLINE).await;
    Ok(members
        .iter()
        .copied()
        .filter(|&rank| file(rank).exists())
        .collect())
}

async fn train(options: &Options, me: usize) -> Result<()> {
    let folder = options
        .folder
        .as_deref()
        .context("give all ranks one --folder")?;
    let gpu = Gpu::open(options.device).await?;
    let queue = gpu.queue().await?;
    let module = gpu.compile(SOURCE).await?;
    let [slope, descend] = [module.kernel("slope")?, module.kernel("descend")?];
    let config = LaunchConfig::new(1, WEIGHTS as u32);
    let mut weights: DeviceBuffer<f32> = queue.alloc_zeroed(WEIGHTS).await?;
    let mut members: Vec<_> = (0..options.ranks).collect();
    let mut step = 0;

    while step < STEPS {
        let world = join(&gpu, &queue, folder, &members, me).await?;
        let steps = async {
            // Ranks may have failed in different steps, so all take the first one's state. It goes
            // through copies, as a collective that fails spoils its output.
            let mut state = (
                queue.run(|s| s.upload(&weights)).await?,
                queue.upload(&[step]).await?,
            );
            let shared = world.group(|group| {
                group.broadcast(&mut state.0, 0);
                group.broadcast(&mut state.1, 0);
            });
            shared.await?;
            (weights, step) = (state.0, queue.download(&state.1).await?[0]);
            while step < STEPS {
                if me == options.lose && step == STEPS / 2 {
                    std::process::exit(0);
                }
                let gradients = queue.run(|s| {
                    let mut gradients = s.alloc_zeroed::<f32>(WEIGHTS)?;
                    // SAFETY: there is one thread for each weight.
                    unsafe { s.launch(&slope, config, (&weights, &mut gradients, me as f32)) }?;
                    Ok(gradients)
                });
                let mut gradients = gradients.await?;
                world.all_reduce(&mut gradients, Reduce::Average).await?;
                let descent = queue.run(|s| {
                    // SAFETY: as above.
                    unsafe { s.launch(&descend, config, (&mut weights, &gradients)) }
                });
                descent.await?;
                step += 1;
            }
            cuda_await::Result::<()>::Ok(())
        };
        match steps.await.and(world.close().await) {
            Err(error) if error.kind() == ErrorKind::Aborted => {
                let left = survivors(folder, &members, me).await?;
                ensure!(left.len() < members.len(), error);
                println!("At step {step}, {error}. Going on with {left:?}.");
                members = left;
            }
            outcome => outcome?,
        }
    }

    let weight = queue.download(&weights).await?[0];
    let mean = members.iter().sum::<usize>() as f32 / members.len() as f32;
    println!("Rank {me} ends with a weight of {weight:.3}, and the mean of {members:?} is {mean}.");
    ensure!((weight - mean).abs() < 1e-3, "the weights are wrong");
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    let options = Options::parse();
    if let Some(rank) = options.rank {
        return train(&options, rank).await;
    }
    let folder = tempfile::tempdir()?;
    let mut ranks = Vec::new();
    for rank in 0..options.ranks {
        let mut command = Command::new(std::env::current_exe()?);
        command
            .args(std::env::args_os().skip(1))
            .arg("--folder")
            .arg(folder.path());
        // NCCL lets ranks share a card only if they seem to be on different hosts.
        command.envs(["RANK", "NCCL_HOSTID"].map(|name| (name, rank.to_string())));
        command.envs([
            ("NCCL_SOCKET_IFNAME", "lo"),
            ("NCCL_IB_DISABLE", "1"),
            ("NCCL_RAS_ENABLE", "0"),
        ]);
        ranks.push(command.kill_on_drop(true).spawn()?);
    }
    for mut rank in ranks {
        ensure!(rank.wait().await?.success(), "a rank failed");
    }
    Ok(())
}
