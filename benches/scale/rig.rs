//! What every case starts with: a device with default settings, a queue and a kernel.

use std::sync::Arc;
use std::time::{Duration, Instant};

use cuda_await::sim::{Hold, Simulator};
use cuda_await::{DeviceBuffer, Fence, Gpu, Kernel, LaunchConfig, Queue, Result, Submission};
use workloads::bridge::PTX;

pub struct Rig {
    pub gpu: Gpu,
    pub queue: Queue,
    pub simulator: Option<Simulator>,
    spin: Kernel,
}

impl Rig {
    pub async fn open(simulated: bool) -> Result<Arc<Self>> {
        let simulator = simulated.then(Simulator::new);
        let gpu = match &simulator {
            Some(simulator) => Gpu::simulated(simulator.kernel("spin", |_launch| Ok(()))).await?,
            None => Gpu::open(0).await?,
        };
        Ok(Arc::new(Self {
            spin: gpu.load(PTX).await?.kernel("spin")?,
            queue: gpu.queue().await?,
            gpu,
            simulator,
        }))
    }

    /// Launches a kernel that returns at once.
    pub fn launch(&self, s: &Submission) -> Result<()> {
        self.spin(s, Duration::ZERO)
    }

    fn spin(&self, s: &Submission, time: Duration) -> Result<()> {
        let nanos = time.as_nanos() as u64;
        // SAFETY: the kernel takes one `u64` and touches no memory.
        unsafe { s.launch(&self.spin, LaunchConfig::new(1, 1), (nanos,)) }
    }

    /// Allocates `count` buffers of 256 bytes.
    pub async fn small_buffers(&self, count: usize) -> Result<Vec<DeviceBuffer<u32>>> {
        let mut buffers = Vec::with_capacity(count);
        while buffers.len() < count {
            // A closure may hold only so many commands.
            let batch = 0..(count - buffers.len()).min(50);
            let allocate = |s: &Submission| {
                batch
                    .map(|_| s.alloc_zeroed(64))
                    .collect::<Result<Vec<_>>>()
            };
            buffers.extend(self.queue.run(allocate).await?);
        }
        Ok(buffers)
    }

    /// Drops `things` and waits for the background threads, whose work would slow the next run.
    pub async fn free<T>(&self, things: T) -> Result<()> {
        drop(things);
        self.gpu.trim().await
    }

    /// Starts work that stays pending: on a GPU for `time`, and on the simulator until it is ended.
    ///
    /// A kernel that waited to be told would never end if a call under test waited for the device.
    pub async fn stall(&self, time: Duration) -> Result<Stall> {
        let hold = self.simulator.as_ref().map(|sim| sim.hold(&self.queue));
        let until = Instant::now() + time;
        let fence = self
            .queue
            .submit(|s| self.spin(s, time))
            .await?
            .into_fence();
        Ok(Stall { fence, hold, until })
    }
}

pub struct Stall {
    pub fence: Fence,
    hold: Option<Hold>,
    until: Instant,
}

impl Stall {
    /// Lets the work finish, and gives the moment from which to time what follows it. On a GPU that
    /// may be still to come.
    pub fn end(self) -> Instant {
        let now = Instant::now();
        match self.hold {
            Some(_released) => now,
            None => now.max(self.until),
        }
    }
}
