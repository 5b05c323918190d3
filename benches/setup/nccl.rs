//! One rank that joins, and sends 4 KiB to itself.

use std::any::Any;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use cuda_await::Gpu;
use cuda_await::nccl::{Communicator, Id};
use cudarc::driver::{CudaContext, DevicePtr};
use libloading::Library;

const BYTES: usize = 4096;

/// Gives the time of each call, and the communicator.
pub async fn ours(gpu: &Gpu, calls: usize) -> Result<(Vec<Duration>, Box<dyn Any>)> {
    let queue = gpu.queue().await?;
    let world = Communicator::join(&queue, Id::new(gpu).await?, 0, 1).await?;
    let from = queue.alloc_zeroed::<u8>(BYTES).await?;
    let mut to = queue.alloc_zeroed::<u8>(BYTES).await?;
    let mut times = Vec::new();
    for _ in 0..calls {
        let start = Instant::now();
        let to_self = world.group(|group| {
            group.send(&from, 0);
            group.recv(&mut to, 0);
        });
        to_self.await?;
        times.push(start.elapsed());
    }
    Ok((times, Box::new(world)))
}

/// The same with NCCL's own non-blocking calls, which cudarc does not wrap.
pub fn plain(context: &Arc<CudaContext>, calls: usize) -> Result<Vec<Duration>> {
    #[repr(C)]
    struct UniqueId([u8; 128]);
    /// The first form of `ncclConfig_t`: its size, magic number, version, and `blocking`.
    #[repr(C)]
    struct Config(usize, u32, u32, i32, i32);
    type Join = extern "C" fn(&mut usize, i32, UniqueId, i32, &Config) -> u32;
    type Transfer = extern "C" fn(u64, usize, u32, i32, usize, usize) -> u32;
    const IN_PROGRESS: u32 = 7;

    let stream = context.new_stream()?;
    let memory = stream.alloc_zeros::<u8>(2 * BYTES)?;
    let (from, _use) = memory.device_ptr(&stream);
    let on = stream.cu_stream() as usize;
    // SAFETY: these are the functions' signatures, and the library is never closed. The two halves of
    // the memory outlive each call.
    unsafe {
        let library = Box::leak(Box::new(Library::new("libnccl.so.2")?));
        let status =
            library.get::<extern "C" fn(usize, &mut u32) -> u32>("ncclCommGetAsyncError")?;
        let begin = library.get::<extern "C" fn() -> u32>("ncclGroupStart")?;
        let end = library.get::<extern "C" fn() -> u32>("ncclGroupEnd")?;
        let send = library.get::<Transfer>("ncclSend")?;
        let receive = library.get::<Transfer>("ncclRecv")?;
        let (mut id, mut comm) = (UniqueId([0; 128]), 0);
        library.get::<extern "C" fn(&mut UniqueId) -> u32>("ncclGetUniqueId")?(&mut id);
        let config = Config(size_of::<Config>(), 0xcafe_beef, 21_400, 0, i32::MIN);
        library.get::<Join>("ncclCommInitRankConfig")?(&mut comm, 1, id, 0, &config);
        let wait = || {
            let mut state = IN_PROGRESS;
            while state == IN_PROGRESS && status(comm, &mut state) == 0 {}
            ensure!(state == 0, "NCCL error {state}");
            Ok(())
        };
        wait()?;
        let call = |_| {
            let start = Instant::now();
            begin();
            send(from, BYTES, 0, 0, comm, on);
            receive(from + BYTES as u64, BYTES, 0, 0, comm, on);
            end();
            wait()?;
            stream.synchronize()?;
            Ok(start.elapsed())
        };
        (0..calls).map(call).collect()
    }
}
