//! Checks a launch, and enqueues it.

use super::args::ArgList;
use super::{Args, Kernel};
use crate::driver::Params;
use crate::encode::Encoder;
use crate::{Dim, Error, LaunchConfig, Result};

/// The same on every device that CUDA 12 supports.
const LARGEST_GRID: [u32; 3] = [i32::MAX as u32, 65_535, 65_535];
const LARGEST_BLOCK: [u32; 3] = [1024, 1024, 64];

impl Kernel {
    /// # Safety
    ///
    /// See `Submission::launch`.
    pub(crate) unsafe fn launch(
        &self,
        encoder: &Encoder,
        config: &LaunchConfig,
        args: impl Args,
    ) -> Result<()> {
        let launch = || {
            encoder.require_own(&self.0.code.engine, "kernel")?;
            self.check_shape(config)?;
            let params = &mut Params::new();
            args.lend(&mut ArgList { encoder, params }, |all: &mut ArgList<'_>| {
                self.check_params(all.params)?;
                encoder.hold(&self.0);
                // SAFETY: the submission holds the code and the buffers. The caller vouches for the
                // kernel.
                unsafe { encoder.launch(&self.0.function, config, all.params) }
            })
        };
        launch().map_err(|error| error.during(format_args!("launching {:?}", self.0.name)))
    }

    fn check_shape(&self, config: &LaunchConfig) -> Result<()> {
        let check = |what: &str, Dim { x, y, z }: Dim, [most_x, most_y, most_z]: [u32; 3]| {
            if x.min(y).min(z) > 0 && x <= most_x && y <= most_y && z <= most_z {
                return Ok(());
            }
            Err(Error::invalid(format!(
                "the {what} is {x} x {y} x {z}, and must be from 1 x 1 x 1 \
                 to {most_x} x {most_y} x {most_z}"
            )))
        };
        check("grid", config.grid, LARGEST_GRID)?;
        check("block", config.block, LARGEST_BLOCK)?;
        let (info, block) = (&self.0.function, config.block);
        let threads = block.x * block.y * block.z;
        if threads > info.max_threads {
            return Err(Error::invalid(format!(
                "the block has {threads} threads, and this kernel allows {}",
                info.max_threads
            )));
        }
        if config.shared_memory > info.max_shared_memory {
            return Err(Error::invalid(format!(
                "{} bytes of dynamic shared memory were asked for, and this kernel allows {}",
                config.shared_memory, info.max_shared_memory
            )));
        }
        Ok(())
    }

    fn check_params(&self, params: &Params) -> Result<()> {
        let (Some(sizes), given) = (&self.0.function.param_sizes, params.list()) else {
            return Ok(());
        };
        if sizes.len() != given.len() {
            return Err(Error::invalid(format!(
                "it takes {} arguments, and was given {}",
                sizes.len(),
                given.len()
            )));
        }
        let mut pairs = sizes.iter().zip(given).enumerate();
        match pairs.find(|(_, (size, param))| **size != param.size) {
            None => Ok(()),
            Some((index, (size, param))) => Err(Error::invalid(format!(
                "argument {index} (counted from 0) must have {size} bytes, and {}{} has {}",
                param.memory.map_or("", |_| "a pointer to "),
                param.tag.name,
                param.size
            ))),
        }
    }
}
