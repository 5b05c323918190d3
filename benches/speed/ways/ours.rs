//! This crate, through its public interface.

use std::time::Duration;

use anyhow::Result;
use cuda_await::sim::{Hold, Simulator};
use cuda_await::{ErrorKind, Gpu, GpuBuilder, GpuFuture, Kernel, LaunchConfig, Queue, Submission};
use futures::executor::block_on;
use futures::future::select_all;
use workloads::bridge::{Bridge, PTX, STREAMS, Spin, Spinner};
use workloads::requests::KERNELS;

/// Says whether there is a GPU, and prints why not.
pub fn finds_gpu() -> Result<bool> {
    match block_on(Gpu::open(0)) {
        Ok(_) => Ok(true),
        Err(error) if error.kind() == ErrorKind::Unavailable => {
            eprintln!("No GPU: {error}");
            Ok(false)
        }
        Err(error) => Err(error.into()),
    }
}

pub struct Ours {
    pub gpu: Gpu,
    pub queues: Vec<Queue>,
    pub store: Kernel,
    pub compute: Kernel,
    pub adders: Vec<Kernel>,
    spin: Kernel,
    pub other_spin: Kernel,
    simulator: Option<Simulator>,
}

impl Ours {
    pub async fn open(builder: GpuBuilder, simulated: bool) -> Result<Self> {
        let simulator = simulated.then(simulator);
        let gpu = match &simulator {
            Some(simulator) => builder.simulated(simulator).await?,
            None => builder.open(0).await?,
        };
        let module = gpu.load(PTX).await?;
        let mut queues = Vec::new();
        for _ in 0..STREAMS {
            queues.push(gpu.queue().await?);
        }
        Ok(Self {
            gpu,
            queues,
            store: module.kernel("store")?,
            compute: module.kernel("compute")?,
            adders: KERNELS
                .iter()
                .map(|name| module.kernel(name))
                .collect::<Result<_, _>>()?,
            spin: module.kernel("spin")?,
            other_spin: module.kernel("other_spin")?,
            simulator,
        })
    }

    /// The crate's own future for one launch, with nothing wrapped around it.
    pub fn launch(
        &self,
        stream: usize,
        spin: Spin,
    ) -> impl Future<Output = cuda_await::Result<()>> + Send {
        self.queues[stream].run(move |s| self.enqueue(s, spin))
    }

    pub fn enqueue(&self, s: &Submission, spin: Spin) -> cuda_await::Result<()> {
        let kernel = match spin.kernel {
            Spinner::Main => &self.spin,
            Spinner::Other => &self.other_spin,
        };
        // SAFETY: both kernels take one `u64` and touch no memory.
        unsafe { s.launch(kernel, LaunchConfig::new(1, 1), (spin.nanos,)) }
    }

    /// Keeps every queue from finishing anything: a GPU for `duration`, the simulator until told.
    pub async fn stall(&self, duration: Duration) -> Result<Stall> {
        if let Some(simulator) = &self.simulator {
            return Ok(Stall::Held(simulator.hold_all()));
        }
        let spin = Spin {
            kernel: Spinner::Other,
            nanos: duration.as_nanos().try_into()?,
        };
        let mut kernels = Vec::new();
        for queue in &self.queues {
            kernels.push(queue.submit(|s| self.enqueue(s, spin)).await?);
        }
        Ok(Stall::Spinning(kernels))
    }
}

impl Bridge for Ours {
    async fn spin(&self, stream: usize, spin: Spin) -> Result<()> {
        Ok(self.launch(stream, spin).await?)
    }
}

pub enum Stall {
    Held(Hold),
    Spinning(Vec<GpuFuture<()>>),
}

impl Stall {
    /// Resolves as soon as any queue moves again.
    pub async fn end(self) -> Result<()> {
        match self {
            Self::Held(hold) => hold.release(),
            Self::Spinning(kernels) => select_all(kernels).await.0?,
        }
        Ok(())
    }
}

/// A simulator on which only the kernels of requests do anything, and only `other_spin` takes any time.
fn simulator() -> Simulator {
    let simulator = Simulator::new();
    for name in ["spin", "other_spin", "store", "compute", "fresh"] {
        simulator.kernel(name, |_launch| Ok(()));
    }
    for name in KERNELS {
        simulator.kernel(name, |launch| {
            let k: f32 = launch.value(2)?;
            for (target, source) in launch
                .slice_mut::<f32>(0)?
                .iter_mut()
                .zip(launch.slice::<f32>(1)?)
            {
                *target = source + k;
            }
            Ok(())
        });
    }
    simulator.set_duration_with("other_spin", |launch| {
        launch.value(0).map(Duration::from_nanos)
    });
    simulator
}
