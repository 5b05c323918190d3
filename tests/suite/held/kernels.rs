//! Kernels with large arguments or a large stack, and their host twins.

use cuda_await::sim::Launch;
use cuda_await::{Kernel, Module, Result};
use cudarc::driver::sys::CUlimit;

use crate::rig::device::DEVICE;
use crate::rig::running::Running;
use crate::rig::{Rig, on_gpu};

pub const WORDS_4K: usize = 1022;
pub const WORDS_32K: usize = 8188;

/// Over 4 KiB of arguments need PTX 8.1, which is newer than what is checked in.
const LAST_OF_32K: &str = r#"
    __constant__ unsigned setting, late_setting;
    struct Words { unsigned at[8188]; };
    extern "C" __global__ void last_of_32k(unsigned *target, Words words) {
        *target = words.at[8187];
    }"#;

/// Each writes one `u32` through its first argument: the last word of its second.
#[derive(Clone)]
pub struct Demanding {
    pub last_of_4k: Kernel,
    pub last_of_32k: Kernel,
    pub stacks: [Kernel; 2],
    /// It has the variables `setting` and `late_setting`.
    pub module: Module,
    /// The kernels that take a sender or a token, which are loaded along with these.
    pub running: Running,
}

impl Demanding {
    /// Launches none of them, so that the first launch is made while the device is held.
    pub async fn load(rig: &Rig) -> Result<Self> {
        if !on_gpu() {
            rig.sim()
                .kernel("last_of_4k", last_of::<WORDS_4K>)
                .kernel("last_of_32k", last_of::<WORDS_32K>)
                .kernel("stack_2k", store)
                .kernel("stack_6k", store)
                .kernel("clear", clear)
                .variable("setting", &[0_u32])
                .variable("late_setting", &[0_u32]);
        }
        let module = rig.gpu.load(include_str!("kernels.ptx")).await?;
        let compiled = rig.gpu.compile(LAST_OF_32K).await?;
        Ok(Self {
            last_of_4k: module.kernel("last_of_4k")?,
            last_of_32k: compiled.kernel("last_of_32k")?,
            stacks: [module.kernel("stack_2k")?, module.kernel("stack_6k")?],
            module: compiled,
            running: Running::load(rig).await?,
        })
    }
}

/// A context's stack only grows, and the tests share one context. This undoes the growth, so that
/// the next `Gpu` has to grow it again.
pub fn shrink_stack() -> Result<()> {
    const DEFAULT_BYTES: usize = 1024;
    if on_gpu() {
        let limit = CUlimit::CU_LIMIT_STACK_SIZE;
        DEVICE.context.set_limit(limit, DEFAULT_BYTES)?;
    }
    Ok(())
}

fn last_of<const WORDS: usize>(launch: &Launch<'_>) -> Result<()> {
    launch.slice_mut::<u32>(0)?[0] = launch.value::<[u32; WORDS]>(1)?[WORDS - 1];
    Ok(())
}

fn clear(launch: &Launch<'_>) -> Result<()> {
    launch.slice_mut::<u32>(0)?.fill(0);
    Ok(())
}

fn store(launch: &Launch<'_>) -> Result<()> {
    launch.slice_mut::<u32>(0)?[0] = launch.value(1)?;
    Ok(())
}
