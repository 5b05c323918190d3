//! Awaits an NCCL all-reduce with one rank. It needs a GPU and NCCL.
//!
//! A job that spans machines runs this in each process, with its own rank and with rank 0's `Id`.

use cuda_await::{Error, Gpu, Owned};
use cudarc::nccl::result::NcclError;
use cudarc::nccl::{Comm, Id, ReduceOp};

const RANK: usize = 0;
const RANKS: usize = 1;

struct Communicator(Comm);

// SAFETY: NCCL lets any thread use a communicator, one at a time.
unsafe impl Send for Communicator {}

fn failed(error: NcclError) -> Error {
    Error::other(format!("NCCL failed: {:?}", error.0))
}

#[tokio::main]
async fn main() -> cuda_await::Result<()> {
    let gpu = Gpu::open(0).await?;
    let queue = gpu.queue().await?;

    // Joining waits for every other rank.
    let id = Id::new().map_err(failed)?;
    let communicator = queue.offload(move |s| {
        let comm = Comm::from_rank(s.stream()?.clone(), RANK, RANKS, id).map_err(failed)?;
        Ok(Owned::new(Communicator(comm)))
    });
    let communicator = communicator.await?;

    // A collective may block as well, while it connects. Each rank must make its calls in the same
    // order, so spawn this if the task could be cancelled.
    let gradients = queue.upload(&[1.0_f32, 2.0, 3.0]).await?;
    let reduced = queue.offload(move |s| {
        let (Communicator(comm), communicator) = s.own(communicator);
        let mut sums = s.alloc_zeroed::<f32>(gradients.len())?;
        comm.all_reduce(
            &s.device_ref(&gradients)?,
            &mut s.device_mut(&mut sums)?,
            &ReduceOp::Sum,
        )
        .map_err(failed)?;
        Ok((sums, communicator))
    });
    let (sums, _communicator) = reduced.await?;

    let sums = queue.download(&sums).await?;
    println!("Summed over {RANKS} rank: {sums:?}");
    assert_eq!(sums, [1.0, 2.0, 3.0].map(|value| value * RANKS as f32));
    Ok(())
}
