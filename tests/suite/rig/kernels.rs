//! The kernels of kernels.cu: their host twins, and safe ways to launch them.

use cuda_await::sim::Simulator;
use cuda_await::{Error, Kernel, LaunchConfig, Module, Result, Slot, Source, Submission, Target};

pub const PTX: &str = include_str!("kernels.ptx");
pub const LARGE_PTX: &str = include_str!("large.ptx");

/// The first argument of large.cu's `add_last`.
pub type Table = [u32; 1022];

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Line {
    pub slope: f32,
    pub offset: f32,
    pub x: f32,
}

pub fn simulator() -> Simulator {
    let simulator = Simulator::new();
    simulator
        .kernel("empty", |_| Ok(()))
        .kernel("store", |launch| {
            launch.slice_mut::<u32>(0)?[0] = launch.value(1)?;
            Ok(())
        })
        .kernel("add", |launch| {
            let amount: u32 = launch.value(1)?;
            let values = launch.slice_mut::<u32>(0)?;
            values.iter_mut().for_each(|value| *value += amount);
            Ok(())
        })
        .kernel("sum", |launch| {
            launch.slice_mut::<u32>(2)?[0] = launch.slice::<u32>(0)?.iter().sum();
            Ok(())
        })
        .kernel("evaluate", |launch| {
            let (line, negate): (Line, bool) = (launch.value(0)?, launch.value(1)?);
            let y = line.slope * line.x + line.offset;
            launch.slice_mut::<f32>(2)?[0] = if negate { -y } else { y };
            Ok(())
        })
        .kernel("reverse", |launch| {
            let values = launch.slice_mut::<u32>(0)?;
            assert!(launch.config().shared_memory as usize >= size_of_val(values));
            values.reverse();
            Ok(())
        })
        .kernel("add_last", |launch| {
            let [.., last]: Table = launch.value(0)?;
            launch.slice_mut::<u32>(1)?[0] += last;
            Ok(())
        })
        .kernel("square", |launch| {
            launch.slice_mut::<u32>(0)?[0] = launch.value::<u32>(1)?.pow(2);
            Ok(())
        })
        .kernel("crash", |_| Err(Error::other("a write to address 0")));
    simulator
}

pub fn one() -> LaunchConfig {
    LaunchConfig::new(1, 1)
}

#[derive(Clone)]
pub struct Kernels {
    pub module: Module,
    pub empty: Kernel,
    pub store: Kernel,
    pub add: Kernel,
    pub sum: Kernel,
    crash: Kernel,
}

impl Kernels {
    pub fn of(module: Module) -> Result<Self> {
        Ok(Self {
            empty: module.kernel("empty")?,
            store: module.kernel("store")?,
            add: module.kernel("add")?,
            sum: module.kernel("sum")?,
            crash: module.kernel("crash")?,
            module,
        })
    }

    pub fn empty(&self, s: &Submission) -> Result<()> {
        // SAFETY: it takes no arguments.
        unsafe { s.launch(&self.empty, one(), ()) }
    }

    /// A slot that will hold `value`.
    pub fn echo(&self, s: &Submission, value: u32) -> Result<Slot<u32>> {
        let mut slot = s.slot()?;
        // SAFETY: it writes one `u32`.
        unsafe { s.launch(&self.store, one(), (&mut slot, value)) }?;
        Ok(slot)
    }

    /// The values must be `len` long.
    pub fn add(
        &self,
        s: &Submission,
        values: &mut impl Target<Element = u32>,
        len: usize,
        amount: u32,
    ) -> Result<()> {
        let config = LaunchConfig::for_elements(len);
        // SAFETY: it changes `len` values.
        unsafe { s.launch(&self.add, config, (values, amount, len as u32)) }
    }

    /// The values must be `len` long.
    pub fn sum(
        &self,
        s: &Submission,
        values: &impl Source<Element = u32>,
        len: usize,
    ) -> Result<Slot<u32>> {
        let mut total = s.slot()?;
        // SAFETY: it reads `len` values and writes one.
        unsafe { s.launch(&self.sum, one(), (values, len as u32, &mut total)) }?;
        Ok(total)
    }

    pub fn crash(&self, s: &Submission) -> Result<()> {
        // SAFETY: it kills the context, and touches no memory of the host's.
        unsafe { s.launch(&self.crash, one(), (0_u64,)) }
    }
}
