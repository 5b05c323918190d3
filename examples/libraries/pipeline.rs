//! The pipeline on this crate: cuRAND, cuFFT, two kernels of its own, and cuBLAS.

use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::ensure;
use cuda_await::{
    DeviceBuffer, DownloadVec, Gpu, Graph, HostBuffer, Kernel, LaunchConfig, Library, Owned, Queue,
    Result, Submission,
};
use cudarc::cublas::{CudaBlas, Gemm};
use cudarc::cufft::CudaFft;
use cudarc::cufft::sys::{cufftType::CUFFT_R2C, float2};
use cudarc::curand::CudaRng;
use futures::future::try_join_all;
use quick_cache::sync::Cache;

use crate::features::{self, BANDS, BATCH, NOISE, NOISE_LEN, PTX};

/// Requests run side by side on this many queues. Each has its own handles, as a handle keeps to one stream.
const LANES: usize = 4;
/// How many lengths a lane is ready for. The least used one makes room for a new one.
pub const SHAPES: usize = 4;
/// With fewer samples a band would have too few frequencies. The most keeps a request to 1 MiB.
const LENGTHS: std::ops::RangeInclusive<usize> = 128..=16_384;

pub struct Pipeline {
    lanes: Vec<Lane>,
}

struct Lane {
    queue: Queue,
    add_noise: Kernel,
    power: Kernel,
    blas: Library<CudaBlas>,
    noise: Arc<Mutex<Noise>>,
    shapes: Cache<usize, Arc<Mutex<Shape>>>,
    uses_graphs: bool,
}

/// Noise for the next requests. cuRAND's handle is not `Send`, so it works only on the queue's own thread.
/// Drawing for many requests at once spares most of them that detour.
struct Noise {
    random: Library<CudaRng>,
    values: DeviceBuffer<f32>,
    used: usize,
}

/// All that a lane keeps for one length. A graph always uses the same buffers, and requests can share them
/// because a queue runs in order. Dropping it frees everything once its work is done, and holds no worker.
struct Shape {
    len: usize,
    graph: Option<Graph>,
    plan: Library<CudaFft>,
    power: Kernel,
    blas: Library<CudaBlas>,
    filters: DeviceBuffer<f32>,
    signals: DeviceBuffer<f32>,
    spectra: DeviceBuffer<[f32; 2]>,
    powers: DeviceBuffer<f32>,
    energies: DeviceBuffer<f32>,
}

impl Pipeline {
    pub async fn new(gpu: &Gpu, uses_graphs: bool) -> Result<Self> {
        let module = gpu.load(PTX).await?;
        let lane = async |seed| {
            let queue = gpu.queue().await?;
            let mut noise = Noise {
                random: queue
                    .local_library(move |stream| CudaRng::new(seed, stream))
                    .await?,
                values: queue.alloc_zeroed(NOISE_LEN).await?,
                used: 0,
            };
            // The first draw loads cuRAND's kernels.
            let noise = queue
                .exclusive(move |s| noise.draw(s).map(|()| Owned::new(noise)))
                .await?;
            Result::<_>::Ok(Lane {
                add_noise: module.kernel("add_noise")?,
                power: module.kernel("power")?,
                blas: queue.library(CudaBlas::new).await?,
                noise: Arc::new(noise.into()),
                shapes: Cache::new(SHAPES),
                uses_graphs,
                queue,
            })
        };
        Ok(Self {
            lanes: try_join_all((0..LANES as u64).map(lane)).await?,
        })
    }

    /// Gives the energy in each band of each signal. Requests of one `client` go to one lane.
    pub async fn serve(&self, client: usize, signals: &[f32]) -> anyhow::Result<Vec<f32>> {
        let (samples, len) = (signals.len(), signals.len() / BATCH);
        ensure!(
            samples == len * BATCH && LENGTHS.contains(&len),
            "a request has {BATCH} signals of {LENGTHS:?} samples each, not {samples} samples in all"
        );
        let lane = &self.lanes[client % LANES];
        let shape = lane
            .shapes
            .get_or_insert_async(&len, lane.prepare(len))
            .await?;
        // The first kernel reads this pinned memory itself, which spares a copy.
        let mut input = lane.queue.host_buffer(samples).await?;
        input.try_write()?.copy_from_slice(signals);
        loop {
            match lane
                .queue
                .run(|s| lane.enqueue(s, &mut lock(&shape), &input))
                .await?
            {
                Some(energies) => return Ok(energies),
                None => lane.draw_noise(samples).await?,
            }
        }
    }
}

/// A queue's closures take turns, so a lock that only they take is never waited for.
fn lock<T>(state: &Mutex<T>) -> MutexGuard<'_, T> {
    state.lock().expect("no closure has panicked")
}

impl Lane {
    /// Enqueues a whole request, unless the noise has run out.
    fn enqueue(
        &self,
        s: &Submission,
        shape: &mut Shape,
        input: &HostBuffer<f32>,
    ) -> Result<Option<DownloadVec<f32>>> {
        let Noise { values, used, .. } = &mut *lock(&self.noise);
        let samples = input.len();
        if *used + samples > NOISE_LEN {
            return Ok(None);
        }
        let arguments = (
            input,
            values.slice(*used..*used + samples)?,
            &mut shape.signals,
            samples,
        );
        *used += samples;
        // SAFETY: all three buffers have that many samples.
        unsafe {
            s.launch(
                &self.add_noise,
                LaunchConfig::for_elements(samples),
                arguments,
            )
        }?;
        match &shape.graph {
            Some(graph) => s.replay(graph)?,
            None => shape.transform(s)?,
        }
        s.download_vec(&shape.energies).map(Some)
    }

    /// Draws new noise, unless another request has just done so, and there is enough for so many `samples`.
    async fn draw_noise(&self, samples: usize) -> Result<()> {
        let noise = Arc::clone(&self.noise);
        let draw = move |s: &Submission| {
            let mut noise = lock(&noise);
            if noise.used + samples > NOISE_LEN {
                noise.draw(s)
            } else {
                Ok(())
            }
        };
        self.queue.offload(draw).await
    }
    /// Makes what a new length needs. Requests of other lengths go on meanwhile.
    async fn prepare(&self, len: usize) -> Result<Arc<Mutex<Shape>>> {
        let queue = &self.queue;
        let plan = move |stream| CudaFft::plan_1d(len as i32, CUFFT_R2C, BATCH as i32, stream);
        let frequencies = BATCH * features::frequencies(len);
        let mut shape = Shape {
            len,
            graph: None,
            plan: queue.library(plan).await?,
            power: self.power.clone(),
            blas: self.blas.clone(),
            filters: queue.upload(&features::filters(len)).await?,
            signals: queue.alloc_zeroed(BATCH * len).await?,
            spectra: queue.alloc_zeroed(frequencies).await?,
            powers: queue.alloc_zeroed(frequencies).await?,
            energies: queue.alloc_zeroed(BATCH * BANDS).await?,
        };
        // A library loads its kernels for a shape when that first runs.
        let mut shape = queue
            .exclusive(move |s| shape.transform(s).map(|()| Owned::new(shape)))
            .await?;
        if self.uses_graphs {
            shape.graph = Some(queue.capture(|s| shape.transform(s)).await?);
        }
        Ok(Arc::new(shape.into()))
    }
}

impl Noise {
    fn draw(&mut self, s: &Submission) -> Result<()> {
        let random = s.library(&self.random)?;
        // SAFETY: cuRAND fills the buffer, and no more.
        unsafe {
            s.call("noise", (&mut self.values,), |(mut values,)| {
                random.fill_with_normal(&mut values, 0.0, NOISE)
            })
        }?;
        self.used = 0;
        Ok(())
    }
}

impl Shape {
    /// Enqueues all steps from the noisy signals to the energies.
    fn transform(&mut self, s: &Submission) -> Result<()> {
        let (plan, blas) = (s.library(&self.plan)?, s.library(&self.blas)?);
        let Self {
            len,
            power,
            filters,
            signals,
            spectra,
            powers,
            energies,
            ..
        } = self;
        let frequencies = powers.len();
        // SAFETY: `prepare` sized the plan and every buffer for `len`, and the kernel is told its buffers' length.
        unsafe {
            s.call("fft", (&*signals, &mut *spectra), |(signals, spectra)| {
                anyhow::Ok(plan.exec_r2c(&signals, &mut spectra.cast::<float2>()?)?)
            })?;
            s.launch(
                power,
                LaunchConfig::for_elements(frequencies),
                (&*spectra, &mut *powers, frequencies),
            )?;
            s.call(
                "bands",
                (&*filters, &*powers, energies),
                |(filters, powers, mut energies)| {
                    blas.gemm(features::product(*len), &filters, &powers, &mut energies)
                },
            )
        }
    }
}
