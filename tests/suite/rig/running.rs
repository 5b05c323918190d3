//! The kernels of running.cu: their host twins, and safe ways to launch them.

use bytemuck::{Pod, Zeroable};
use cuda_await::sim::Launch;
use cuda_await::{
    DeviceBuffer, Gpu, Kernel, LaunchConfig, Module, Result, Sender, Slot, Submission,
};

use super::Rig;
use super::kernels::one;

/// What `until_stopped` sends.
pub const STARTED: u32 = 1;
pub const STOPPED: u32 = 2;

/// What one `glance` adds, unless it is stopped. It is more threads than a GPU holds at once.
pub const GLANCERS: u32 = 4096 * 128;

#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Item {
    pub thread: u32,
    pub index: u32,
    /// Depends on all bits of the others, so that a torn item shows.
    check: u64,
}

impl Item {
    pub fn new(thread: u32, index: u32) -> Self {
        let both = u64::from(thread) << 32 | u64::from(index);
        let check = (!both).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        Self {
            thread,
            index,
            check,
        }
    }
}

/// One launch of `send`.
#[derive(Clone, Copy)]
pub struct Batch {
    pub first_thread: u32,
    /// Up to 32, or a multiple of that.
    pub threads: u32,
    pub each: u32,
    /// For how long a thread on a GPU tries again. With 0 it ends at the first refusal.
    pub seconds: u32,
}

impl Batch {
    pub fn of(threads: u32, each: u32) -> Self {
        Self {
            first_thread: 0,
            threads,
            each,
            seconds: 10,
        }
    }

    pub fn numbered_from(mut self, first_thread: u32) -> Self {
        self.first_thread = first_thread;
        self
    }

    pub fn trying_for(mut self, seconds: u32) -> Self {
        self.seconds = seconds;
        self
    }
}

/// How many items were accepted, and how many threads saw the receiver gone.
pub type Counts = [u32; 2];

/// For [`Running::with_clock_masked`]: one that ticks every 18 minutes, and one that stays at zero.
pub const STILL_CLOCKS: [u64; 2] = [u64::MAX << 40, 0];

#[derive(Clone)]
pub struct Running {
    pub glance: Kernel,
    until_stopped: Kernel,
    send: Kernel,
}

impl Running {
    pub async fn load(rig: &Rig) -> Result<Self> {
        if let Some(simulator) = &rig.simulator {
            simulator
                .kernel("glance", glance)
                .kernel("until_stopped", until_stopped)
                .kernel("send", send);
        }
        Self::of(&rig.gpu.load(include_str!("running.ptx")).await?)
    }

    /// Compiles them with NVRTC, which finds the header by itself.
    pub async fn compile(gpu: &Gpu) -> Result<Self> {
        Self::of(&gpu.compile(include_str!("running.cu")).await?)
    }

    /// Compiles them with a header that claims to be of format 2.
    pub async fn of_another_format(gpu: &Gpu) -> Result<Self> {
        Self::with_header_changed(gpu, "unsigned format = 1;", "unsigned format = 2;").await
    }

    /// Compiles them with a header that sees only these `bits` of the device's clock.
    pub async fn with_clock_masked(gpu: &Gpu, bits: u64) -> Result<Self> {
        Self::with_header_changed(gpu, "return time;", &format!("return time & {bits}ull;")).await
    }

    async fn with_header_changed(gpu: &Gpu, from: &str, to: &str) -> Result<Self> {
        let header = include_str!("../../../include/cuda_await.cuh");
        let other = header.replace(from, to);
        assert!(other != header);
        Self::of(&gpu.compile(other + include_str!("running.cu")).await?)
    }

    pub fn of(module: &Module) -> Result<Self> {
        Ok(Self {
            glance: module.kernel("glance")?,
            until_stopped: module.kernel("until_stopped")?,
            send: module.kernel("send")?,
        })
    }

    /// Adds [`GLANCERS`] to the first value, unless the work was stopped.
    pub fn glance(&self, s: &Submission, ran: &mut DeviceBuffer<u32>) -> Result<()> {
        assert!(!ran.is_empty());
        let config = LaunchConfig::new(GLANCERS / 128, 128);
        // SAFETY: it changes one `u32`.
        unsafe { s.launch(&self.glance, config, (ran, s.stop_token()?)) }
    }

    /// Sends [`STARTED`], and [`STOPPED`] once its token is raised.
    pub fn until_stopped(&self, s: &Submission, news: Sender<u32>) -> Result<()> {
        // SAFETY: it takes these, and touches nothing else.
        unsafe { s.launch(&self.until_stopped, one(), (news, s.stop_token()?)) }
    }

    /// Sends [`Item`]s, whatever `T` is.
    pub fn send<T: Pod>(
        &self,
        s: &Submission,
        out: &Sender<T>,
        batch: Batch,
    ) -> Result<DeviceBuffer<Counts>> {
        let mut counts = s.alloc_zeroed(1)?;
        let config = LaunchConfig::new(batch.threads.div_ceil(32), batch.threads.min(32));
        let first = batch.first_thread;
        let each = batch.each;
        let seconds = batch.seconds;
        // SAFETY: it takes these, and changes two `u32`s.
        unsafe { s.launch(&self.send, config, (out, first, each, seconds, &mut counts)) }?;
        Ok(counts)
    }

    /// The same, with the counts as a result. It drops the sender.
    pub fn send_last<T: Pod>(
        &self,
        s: &Submission,
        out: Sender<T>,
        batch: Batch,
    ) -> Result<Slot<Counts>> {
        let mut counts = s.slot()?;
        s.copy(&self.send(s, &out, batch)?, &mut counts)?;
        Ok(counts)
    }
}

fn glance(launch: &Launch<'_>) -> Result<()> {
    if !launch.should_stop(1)? {
        launch.slice_mut::<u32>(0)?[0] += GLANCERS;
    }
    Ok(())
}

fn until_stopped(launch: &Launch<'_>) -> Result<()> {
    if launch.step() == 0 {
        launch.try_send(0, STARTED)?;
    }
    match launch.should_stop(1)? {
        true => _ = launch.try_send(0, STOPPED)?,
        false => launch.another_step(),
    }
    Ok(())
}

/// The threads take turns. A step ends when the ring is full.
fn send(launch: &Launch<'_>) -> Result<()> {
    let threads = launch.config().grid.x * launch.config().block.x;
    let (first, each): (u32, u32) = (launch.value(1)?, launch.value(2)?);
    let [accepted, saw_gone] = &mut launch.slice_mut::<Counts>(4)?[0];
    while *accepted < threads * each {
        let item = Item::new(first + *accepted % threads, *accepted / threads);
        if !launch.try_send(0, item)? {
            if launch.receiver_is_gone(0)? {
                *saw_gone = threads;
            } else if launch.value::<u32>(3)? > 0 {
                launch.another_step();
            }
            break;
        }
        *accepted += 1;
    }
    Ok(())
}
