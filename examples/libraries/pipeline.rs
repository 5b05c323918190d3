//! The pipeline on this crate: cuRAND, cuFFT, two kernels of its own, and cuBLAS.

use std::sync::{Arc, Mutex};

use anyhow::ensure;
use cuda_await::{
    DeviceBuffer, Gpu, Graph, Kernel, LaunchConfig, Library, Queue, Result, Submission,
};
use cudarc::cublas::{CudaBlas, Gemm};
use cudarc::cufft::CudaFft;
use cudarc::cufft::sys::{cufftType::CUFFT_R2C, float2};
use cudarc::curand::CudaRng;
use futures::future::try_join_all;
use quick_cache::sync::Cache;

use crate::features::{self, BANDS, BATCH, NOISE, PTX};

/// Requests run side by side on this many queues. Each has its own handles, as a handle keeps to one stream.
const LANES: usize = 4;
/// How many lengths a lane is ready for. The least used one makes room for a new one.
pub const SHAPES: usize = 4;
/// With fewer samples a band would have too few frequencies. With more, a request would be over the 1 MiB
/// that a closure can upload from a plain slice.
const LENGTHS: std::ops::RangeInclusive<usize> = 128..=16_384;

pub struct Pipeline {
    lanes: Vec<Lane>,
}

struct Lane {
    queue: Queue,
    steps: Steps,
    random: Library<CudaRng>,
    shapes: Cache<usize, Arc<Shape>>,
    uses_graphs: bool,
}

/// What the steps after cuRAND need, whatever the length is.
#[derive(Clone)]
struct Steps {
    add_noise: Kernel,
    power: Kernel,
    blas: Library<CudaBlas>,
}

/// All that a lane keeps for one length. Dropping it frees the graph, the plan and the buffers once their
/// work is done, and holds no worker.
struct Shape {
    steps: Steps,
    graph: Option<Graph>,
    /// A queue's closures take turns, so this lock is never waited for.
    state: Mutex<State>,
}

/// A graph always uses the same buffers. Requests can share them, as a queue runs in order.
struct State {
    len: usize,
    plan: Library<CudaFft>,
    filters: DeviceBuffer<f32>,
    signals: DeviceBuffer<f32>,
    noise: DeviceBuffer<f32>,
    spectra: DeviceBuffer<[f32; 2]>,
    powers: DeviceBuffer<f32>,
    energies: DeviceBuffer<f32>,
}

impl Pipeline {
    pub async fn new(gpu: &Gpu, uses_graphs: bool) -> Result<Self> {
        let module = gpu.load(PTX).await?;
        let lane = async |seed| {
            let queue = gpu.queue().await?;
            let steps = Steps {
                add_noise: module.kernel("add_noise")?,
                power: module.kernel("power")?,
                blas: queue.library(CudaBlas::new).await?,
            };
            // cuRAND's handle is not `Send`.
            let random = queue
                .local_library(move |stream| CudaRng::new(seed, stream))
                .await?;
            Result::<_>::Ok(Lane {
                queue,
                steps,
                random,
                shapes: Cache::new(SHAPES),
                uses_graphs,
            })
        };
        Ok(Self {
            lanes: try_join_all((0..LANES as u64).map(lane)).await?,
        })
    }

    /// Gives the energy in each band of each signal. Requests of one `client` go to one lane.
    pub async fn serve(&self, client: usize, signals: Vec<f32>) -> anyhow::Result<Vec<f32>> {
        let len = signals.len() / BATCH;
        ensure!(
            signals.len() == len * BATCH && LENGTHS.contains(&len),
            "a request has {BATCH} signals of {LENGTHS:?} samples each, not {} samples in all",
            signals.len()
        );
        let lane = &self.lanes[client % LANES];
        let shape = lane
            .shapes
            .get_or_insert_async(&len, lane.prepare(len))
            .await?;
        let random = lane.random.clone();
        let request = lane.queue.offload(move |s| {
            let state = &mut *shape.state.lock().expect("no closure has panicked");
            s.copy(&s.upload(&signals)?, &mut state.signals)?;
            // A graph would repeat the same noise, so cuRAND stays outside it.
            state.draw_noise(s, &random)?;
            match &shape.graph {
                Some(graph) => s.replay(graph)?,
                None => state.transform(s, &shape.steps)?,
            }
            s.download_vec(&state.energies)
        });
        Ok(request.await?)
    }
}

impl Lane {
    /// Makes what a new length needs. Requests of other lengths go on meanwhile.
    async fn prepare(&self, len: usize) -> Result<Arc<Shape>> {
        let Self { queue, steps, .. } = self;
        let plan = move |stream| CudaFft::plan_1d(len as i32, CUFFT_R2C, BATCH as i32, stream);
        let frequencies = BATCH * features::frequencies(len);
        let mut state = State {
            len,
            plan: queue.library(plan).await?,
            filters: queue.upload(&features::filters(len)).await?,
            signals: queue.alloc_zeroed(BATCH * len).await?,
            noise: queue.alloc_zeroed(BATCH * len).await?,
            spectra: queue.alloc_zeroed(frequencies).await?,
            powers: queue.alloc_zeroed(frequencies).await?,
            energies: queue.alloc_zeroed(BATCH * BANDS).await?,
        };

        // Each library loads its kernels for a shape when that first runs.
        let (random, first_steps) = (self.random.clone(), steps.clone());
        let warm_up = queue.exclusive(move |s| {
            state.draw_noise(s, &random)?;
            state.transform(s, &first_steps)?;
            Ok(cuda_await::Owned::new(state))
        });
        let mut state = warm_up.await?;
        let mut graph = None;
        if self.uses_graphs {
            graph = Some(queue.capture(|s| state.transform(s, steps)).await?);
        }
        Ok(Arc::new(Shape {
            steps: steps.clone(),
            graph,
            state: state.into(),
        }))
    }
}

impl State {
    fn draw_noise(&mut self, s: &Submission, random: &Library<CudaRng>) -> Result<()> {
        let random = s.library(random)?;
        // SAFETY: cuRAND fills the buffer, and no more.
        unsafe {
            s.call("noise", (&mut self.noise,), |(mut noise,)| {
                random.fill_with_normal(&mut noise, 0.0, NOISE)
            })
        }
    }

    /// Enqueues all steps from the signals and the noise to the energies.
    fn transform(&mut self, s: &Submission, steps: &Steps) -> Result<()> {
        let Self {
            len,
            filters,
            signals,
            noise,
            spectra,
            powers,
            energies,
            ..
        } = self;
        let (plan, blas) = (s.library(&self.plan)?, s.library(&steps.blas)?);
        let (samples, frequencies) = (signals.len(), powers.len());
        // SAFETY: `prepare` sized the plan and every buffer for `len`. Each kernel is told its buffers' length.
        unsafe {
            s.launch(
                &steps.add_noise,
                LaunchConfig::for_elements(samples),
                (&mut *signals, &*noise, samples),
            )?;
            s.call("fft", (&*signals, &mut *spectra), |(signals, spectra)| {
                anyhow::Ok(plan.exec_r2c(&signals, &mut spectra.cast::<float2>()?)?)
            })?;
            s.launch(
                &steps.power,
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
