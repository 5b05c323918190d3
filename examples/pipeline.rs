//! Overlaps upload, compute and download over a stream of chunks. It needs a GPU and NVRTC.

use std::time::{Duration, Instant};

use cuda_await::{DeviceBuffer, Gpu, HostBuffer, Kernel, LaunchConfig, Queue, Result, Submission};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};

const SOURCE: &str = r#"
extern "C" __global__ void scramble(unsigned *values, unsigned rounds) {
    unsigned *value = values + blockIdx.x * blockDim.x + threadIdx.x, x = *value;
    for (unsigned i = 0; i < rounds; i++) x = (x ^ (x >> 7)) * 1664525u + 1u;
    *value = x;
}"#;

const CHUNKS: usize = 32;
/// 16 MiB, and a whole number of blocks.
const CHUNK_LEN: usize = 4 << 20;

struct Pipeline {
    up: Queue,
    compute: Queue,
    down: Queue,
    scramble: Kernel,
    rounds: u32,
}

impl Pipeline {
    /// Each stage has its own queue. The buffer orders the three on the device, so only the last
    /// is awaited.
    async fn process(&self, mut chunk: HostBuffer<u32>) -> Result<HostBuffer<u32>> {
        let uploaded = self.up.submit(|s| s.upload(&chunk));
        let uploaded = uploaded.await?;
        let computed = self.compute.submit(|s| {
            let mut values = s.chain(uploaded)?;
            self.launch(s, &mut values).map(|()| values)
        });
        let computed = computed.await?;
        let downloaded = self.down.run(|s| {
            s.copy(&s.chain(computed)?, &mut chunk)?;
            Ok(chunk)
        });
        downloaded.await
    }

    fn launch(&self, s: &Submission, values: &mut DeviceBuffer<u32>) -> Result<()> {
        let config = LaunchConfig::for_elements(values.len());
        // SAFETY: there is one thread for each value.
        unsafe { s.launch(&self.scramble, config, (values, self.rounds)) }
    }

    /// How long the device takes for each stage by itself.
    async fn stage_times(&self, chunk: &mut HostBuffer<u32>) -> Result<[Duration; 3]> {
        let mut values = self.up.run(|s| s.alloc_zeroed(chunk.len())).await?;
        let up = self
            .up
            .run(|s| Ok((s.time()?, s.copy(chunk, &mut values)?)))
            .await?;
        let compute = self
            .up
            .run(|s| Ok((s.time()?, self.launch(s, &mut values)?)))
            .await?;
        let down = self
            .up
            .run(|s| Ok((s.time()?, s.copy(&values, chunk)?)))
            .await?;
        Ok([up.0, compute.0, down.0])
    }

    /// How long the bus takes for all uploads and downloads at once, which no pipeline can beat.
    async fn bus_time(&self, gpu: &Gpu) -> Result<Duration> {
        let (from, mut to) = gpu
            .host_buffers::<(HostBuffer<u32>, HostBuffer<u32>)>((CHUNK_LEN, CHUNK_LEN))
            .await?;
        let mut up = self.up.alloc_zeroed(CHUNK_LEN).await?;
        let down = self.up.alloc_zeroed(CHUNK_LEN).await?;
        let start = Instant::now();
        futures::try_join!(
            self.up
                .run(|s| (0..CHUNKS).try_for_each(|_| s.copy(&from, &mut up))),
            self.down
                .run(|s| (0..CHUNKS).try_for_each(|_| s.copy(&down, &mut to))),
        )?;
        Ok(start.elapsed())
    }

    /// Runs all chunks, with `depth` of them in flight, and checks a sample of each.
    async fn run(&self, gpu: &Gpu, depth: usize) -> Result<Duration> {
        let mut chunks = try_join_all((0..CHUNKS).map(|_| gpu.host_buffer(CHUNK_LEN))).await?;
        for (chunk, first) in chunks.iter_mut().zip(0..) {
            let values = chunk.write().await?.iter_mut();
            values
                .zip(first..)
                .for_each(|(value, input)| *value = input);
        }

        let start = Instant::now();
        let results = stream::iter(chunks).map(|chunk| self.process(chunk));
        let chunks: Vec<_> = results.buffered(depth).try_collect().await?;
        let took = start.elapsed();

        let step = |x: u32, _| (x ^ (x >> 7)).wrapping_mul(1_664_525).wrapping_add(1);
        for (chunk, first) in chunks.iter().zip(0..) {
            for (&value, input) in chunk.read().await?.iter().zip(first..).step_by(4099) {
                assert_eq!(value, (0..self.rounds).fold(input, step));
            }
        }
        Ok(took)
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let gpu = Gpu::open(0).await?;
    let mut pipeline = Pipeline {
        up: gpu.queue().await?,
        compute: gpu.queue().await?,
        down: gpu.queue().await?,
        scramble: gpu.compile(SOURCE).await?.kernel("scramble")?,
        rounds: 500,
    };

    // Makes the computation about as long as a copy, on whatever device this is.
    let mut chunk = gpu.host_buffer(CHUNK_LEN).await?;
    for _ in 0..3 {
        let [up, compute, _] = pipeline.stage_times(&mut chunk).await?;
        pipeline.rounds = (f64::from(pipeline.rounds) * up.div_duration_f64(compute)).ceil() as u32;
    }
    println!(
        "Upload, compute, download: {:.0?}",
        pipeline.stage_times(&mut chunk).await?
    );

    // The first run grows the pools.
    pipeline.run(&gpu, 6).await?;
    let in_turn = pipeline.run(&gpu, 1).await?;
    let overlapped = pipeline.run(&gpu, 6).await?;
    let ratio = in_turn.div_duration_f64(overlapped);
    println!("In turn: {in_turn:.1?}. Overlapped: {overlapped:.1?}, {ratio:.2}x as fast.");
    let bus = pipeline.bus_time(&gpu).await?;
    println!("The copies alone, both ways at once: {bus:.1?}.");
    Ok(())
}
