//! The vectors on the device, and searching them.

use cuda_await::{DeviceBuffer, Gpu, HostBuffer, Kernel, Priority, Queue, Result};

use crate::layout::{self, Batch, MOST_K, MOST_QUERIES, Matches, Query};
use crate::vectors::Vectors;

pub struct Index {
    queue: Queue,
    score: Kernel,
    pick: Kernel,
    rows: usize,
    dimensions: usize,
    tiles: DeviceBuffer<f32>,
    queries: DeviceBuffer<f32>,
    keys: [DeviceBuffer<u64>; 2],
    input: HostBuffer<f32>,
    output: HostBuffer<u64>,
}

impl Index {
    pub async fn new(gpu: &Gpu, vectors: &Vectors) -> Result<Self> {
        let module = gpu.load(layout::PTX).await?;
        // Someone is waiting for each search, whatever else comes to share the device.
        let queue = gpu.queue_builder().name("search").priority(Priority::High);
        let queue = queue.create().await?;
        let rows = vectors.rows();
        let dimensions = vectors.dimensions;
        let (input, output) = gpu
            .host_buffers((MOST_QUERIES * dimensions, MOST_QUERIES * MOST_K))
            .await?;
        let [first, second] = layout::scratch_lens(rows);
        let scratch = queue.run(|s| {
            let keys = [s.alloc_zeroed(first)?, s.alloc_zeroed(second)?];
            Ok((s.alloc_zeroed(input.len())?, keys))
        });
        let (queries, keys) = scratch.await?;
        Ok(Self {
            score: module.kernel("score")?,
            pick: module.kernel("pick")?,
            tiles: queue.upload_owned(layout::tiles(vectors)).await?.0,
            queue,
            rows,
            dimensions,
            queries,
            keys,
            input,
            output,
        })
    }

    /// Answers from 1 to `MOST_QUERIES` queries with one submission.
    pub async fn search(&mut self, queries: &[Query]) -> Result<Vec<Matches>> {
        let batch = Batch::pack(self.rows, queries, self.input.write().await?);
        let [rows, dimensions, count, k] =
            [self.rows, self.dimensions, batch.count, batch.k].map(|n| n as u32);
        let work = self.queue.run(|s| {
            let used = ..batch.count * self.dimensions;
            s.copy(&self.input.slice(used)?, &mut self.queries.slice_mut(used)?)?;
            let [mut keys, mut best] = self.keys.each_mut();
            let args = (
                &self.tiles,
                &self.queries,
                &mut *keys,
                rows,
                dimensions,
                count,
            );
            // SAFETY: the buffers have room for the largest batch, as `layout` sizes them.
            unsafe { s.launch(&self.score, batch.score_shape(), args) }?;
            for (shape, len) in batch.passes() {
                // SAFETY: as above.
                unsafe { s.launch(&self.pick, shape, (&*keys, &mut *best, len, k)) }?;
                (keys, best) = (best, keys);
            }
            s.download(&keys.slice(..batch.count * batch.k)?, &mut self.output)
        });
        Ok(batch.unpack(queries, work.label("search").await?))
    }
}
