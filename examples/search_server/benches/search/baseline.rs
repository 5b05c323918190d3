//! The same search in plain cudarc, waited for with `spawn_blocking` and `synchronize`.

use std::sync::Arc;

use cuda_await::{Error, LaunchConfig, Result};
use cudarc::driver::{CudaContext, CudaFunction, CudaSlice, CudaStream, PushKernelArg, result};
use search_server::layout::{self, Batch, MOST_K, MOST_QUERIES, Matches, Query};
use search_server::vectors::Vectors;

pub struct Baseline {
    stream: Arc<CudaStream>,
    score: CudaFunction,
    pick: CudaFunction,
    rows: usize,
    dimensions: usize,
    tiles: CudaSlice<f32>,
    queries: CudaSlice<f32>,
    keys: [CudaSlice<u64>; 2],
    input: &'static mut [f32],
    output: &'static mut [u64],
}

/// cudarc's own pinned slices are write-combined, which would make reading them unfairly slow.
fn pinned<T: bytemuck::Pod>(len: usize) -> Result<&'static mut [T]> {
    // SAFETY: the memory is zeroed before use, and never freed.
    unsafe {
        let start = result::malloc_host(len * size_of::<T>(), 0)?.cast::<T>();
        start.write_bytes(0, len);
        Ok(std::slice::from_raw_parts_mut(start, len))
    }
}

fn convert(LaunchConfig { grid, block, .. }: LaunchConfig) -> cudarc::driver::LaunchConfig {
    cudarc::driver::LaunchConfig {
        grid_dim: (grid.x, grid.y, grid.z),
        block_dim: (block.x, block.y, block.z),
        shared_mem_bytes: 0,
    }
}

impl Baseline {
    pub fn new(vectors: &Vectors) -> Result<Self> {
        let context = CudaContext::new(0)?;
        // SAFETY: there is one stream. Tracking would only add driver calls.
        unsafe { context.disable_event_tracking() };
        let module = context.load_module(layout::PTX.into())?;
        let stream = context.new_stream()?;
        let rows = vectors.rows();
        let dimensions = vectors.dimensions;
        let [first, second] = layout::scratch_lens(rows);
        Ok(Self {
            score: module.load_function("score")?,
            pick: module.load_function("pick")?,
            tiles: stream.clone_htod(&layout::tiles(vectors))?,
            queries: stream.alloc_zeros(MOST_QUERIES * dimensions)?,
            keys: [stream.alloc_zeros(first)?, stream.alloc_zeros(second)?],
            input: pinned(MOST_QUERIES * dimensions)?,
            output: pinned(MOST_QUERIES * MOST_K)?,
            stream,
            rows,
            dimensions,
        })
    }

    pub async fn search(&mut self, queries: &[Query]) -> Result<Vec<Matches>> {
        let batch = Batch::pack(self.rows, queries, self.input);
        self.enqueue(batch)?;
        let stream = Arc::clone(&self.stream);
        let waited = tokio::task::spawn_blocking(move || stream.synchronize());
        waited.await.map_err(Error::other)??;
        Ok(batch.unpack(queries, self.output))
    }

    fn enqueue(&mut self, batch: Batch) -> Result<()> {
        let sizes = [self.rows, self.dimensions, batch.count, batch.k].map(|n| n as u32);
        let stream = &self.stream;
        let [rows, dimensions, count, k] = &sizes;
        stream.memcpy_htod(
            &self.input[..batch.count * self.dimensions],
            &mut self.queries,
        )?;
        let [mut keys, mut best] = self.keys.each_mut();
        let mut launch = stream.launch_builder(&self.score);
        launch.arg(&self.tiles).arg(&self.queries).arg(&mut *keys);
        launch.arg(rows).arg(dimensions).arg(count);
        // SAFETY: the buffers have room for the largest batch, as `layout` sizes them.
        unsafe { launch.launch(convert(batch.score_shape())) }?;
        for (shape, len) in batch.passes() {
            let mut launch = stream.launch_builder(&self.pick);
            launch.arg(&*keys).arg(&mut *best).arg(&len).arg(k);
            // SAFETY: as above.
            unsafe { launch.launch(convert(shape)) }?;
            (keys, best) = (best, keys);
        }
        let used = ..batch.count * batch.k;
        Ok(stream.memcpy_dtoh(&keys.slice(used), &mut self.output[used])?)
    }
}
