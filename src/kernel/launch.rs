//! A kernel's limits, and checking and enqueueing a launch.
//!
//! A launch may not reach the driver until its closure ends, and the driver's errors say little. So
//! everything that can be checked is checked here, where the error can name the kernel and the
//! cause.

use std::sync::Arc;

use super::args::ArgList;
use super::{Args, Kernel};
use crate::driver::Params;
use crate::encode::{Encoder, Traffic};
use crate::{Dim, Error, ErrorKind, LaunchConfig, Result};

/// The largest grid and block, by dimension. They are the same on every device that CUDA 12
/// supports.
const LARGEST_GRID: [u32; 3] = [i32::MAX as u32, 65_535, 65_535];
const LARGEST_BLOCK: [u32; 3] = [1024, 1024, 64];

/// The most blocks in a cluster on any device. Support for more than 8 depends on the device, and
/// is left for the driver to check.
const LARGEST_CLUSTER: u64 = 16;

impl Kernel {
    /// Returns the most threads that a block of this kernel may have.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// # let module = gpu.compile(r#"extern "C" __global__ void scale() {}"#).await?;
    /// # let kernel = module.kernel("scale")?;
    /// let block = kernel.max_threads().min(256);
    /// assert!(kernel.occupancy(cuda_await::LaunchConfig::new(1, block))? > 0);
    /// # Ok(()) }
    /// ```
    pub fn max_threads(&self) -> u32 {
        self.0.function.max_threads
    }

    /// Returns the most bytes of dynamic shared memory that a block of this kernel may have.
    ///
    /// # Examples
    ///
    /// ```
    /// use cuda_await::LaunchConfig;
    ///
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// # let module = gpu.compile(r#"extern "C" __global__ void scale() {}"#).await?;
    /// # let kernel = module.kernel("scale")?;
    /// let most = kernel.max_shared_memory();
    /// assert!(kernel.occupancy(LaunchConfig::new(1, 32).with_shared_memory(most)).is_ok());
    /// assert!(kernel.occupancy(LaunchConfig::new(1, 32).with_shared_memory(most + 1)).is_err());
    /// # Ok(()) }
    /// ```
    pub fn max_shared_memory(&self) -> u32 {
        self.0.function.max_shared_memory
    }

    /// Returns the number of registers that each thread of this kernel uses.
    pub fn registers(&self) -> u32 {
        self.0.function.registers
    }

    /// Returns how many blocks of this kernel fit on one multiprocessor at once.
    ///
    /// The result depends on the block size and the dynamic shared memory in `config`, and not on
    /// its grid. This makes no driver call.
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if `config` could not be
    /// launched: a dimension of its grid or block is zero or too large, or it exceeds
    /// [`max_threads`](Self::max_threads) or [`max_shared_memory`](Self::max_shared_memory).
    ///
    /// # Examples
    ///
    /// ```
    /// use cuda_await::LaunchConfig;
    ///
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// # let module = gpu.compile(r#"extern "C" __global__ void scale() {}"#).await?;
    /// # let kernel = module.kernel("scale")?;
    /// let small_blocks = kernel.occupancy(LaunchConfig::new(1, 128))?;
    /// let large_blocks = kernel.occupancy(LaunchConfig::new(1, 1024))?;
    /// assert!(small_blocks > large_blocks);
    /// # Ok(()) }
    /// ```
    pub fn occupancy(&self, config: impl Into<LaunchConfig>) -> Result<u32> {
        let config = config.into();
        self.check_shape(&config)?;
        Ok(self.blocks_that_fit(&config))
    }

    /// Returns the occupancy of one multiprocessor, for a `config` that has passed `check_shape`.
    fn blocks_that_fit(&self, config: &LaunchConfig) -> u32 {
        let occupancy = &self.0.function.occupancy;
        occupancy.blocks(config.block.count() as u32, config.shared_memory)
    }

    /// Returns how many blocks of this kernel fit on the whole device at once.
    ///
    /// This is the [`occupancy`](Self::occupancy) times the number of multiprocessors, and is the
    /// largest grid that a cooperative launch may have. For a queue in a partition, use
    /// [`Partition::resident_blocks`](crate::Partition::resident_blocks).
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if `config` could not be
    /// launched, as `occupancy` does.
    ///
    /// # Examples
    ///
    /// ```
    /// use cuda_await::LaunchConfig;
    ///
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// # let module = gpu.compile(r#"extern "C" __global__ void scale() {}"#).await?;
    /// # let kernel = module.kernel("scale")?;
    /// let blocks = kernel.resident_blocks(LaunchConfig::new(1, 256))?;
    /// let whole_device = LaunchConfig::new(blocks, 256).cooperative();
    /// assert!(blocks > kernel.occupancy(whole_device)?);
    /// # Ok(()) }
    /// ```
    pub fn resident_blocks(&self, config: impl Into<LaunchConfig>) -> Result<u32> {
        let device = self.0.code.engine().driver().capabilities();
        Ok(self.occupancy(config)? * device.multiprocessors)
    }

    /// Checks the launch, claims its arguments, and adds it to the open submission.
    ///
    /// The launch is also counted in the queue's `traffic`, which decides how `High` queues' copies
    /// are made. `has_token` says whether the submission has taken a stop token.
    ///
    /// # Safety
    ///
    /// See `Submission::launch`.
    pub(crate) unsafe fn launch(
        &self,
        encoder: &Encoder,
        config: &LaunchConfig,
        args: impl Args,
        traffic: &Arc<Traffic>,
        has_token: bool,
    ) -> Result<()> {
        let launch = || {
            encoder.require_own(self.0.code.engine(), "kernel")?;
            self.check_shape(config)?;
            self.check_features(config, encoder)?;
            let params = &mut Params::new();
            let mut list = ArgList::new(encoder, params);
            list.module = Some(&*self.0.code);
            encoder.track_module(&self.0.code, self.0.code.variables.have_buffers())?;
            args.lend(&mut list, |all: &mut ArgList<'_>| {
                self.check_params(all.params)?;
                // Such a kernel may run until the host tells it to end, so a copy must not count on
                // it to free a multiprocessor.
                if has_token || all.params.has_unordered_memory() {
                    encoder.count_stoppable(traffic, config.blocks());
                }
                if let waves @ 1.. = self.waves(encoder.timeline().multiprocessors(), config) {
                    encoder.note_fills_device(traffic, waves);
                }
                // SAFETY: the submission holds the code and the buffers. The caller vouches for the
                // kernel.
                unsafe { encoder.launch(&self.0.name, &self.0.function, config, all.params) }
            })
        };
        launch().map_err(|error| error.during(format_args!("launching {:?}", self.0.name)))
    }

    /// Returns how many times over the launch's blocks fill `multiprocessors`, rounded down.
    fn waves(&self, multiprocessors: u32, config: &LaunchConfig) -> u64 {
        match config.blocks() / u64::from(multiprocessors) {
            // With fewer blocks than multiprocessors, the occupancy need not be looked up.
            0 => 0,
            share => share / u64::from(self.blocks_that_fit(config).max(1)),
        }
    }

    /// Checks the grid, the block and the shared memory against CUDA's limits and the kernel's.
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
        let info = &self.0.function;
        let block = config.block;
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

    /// Checks that the device supports a cluster, programmatic or cooperative launch, and that the
    /// grid suits it.
    fn check_features(&self, config: &LaunchConfig, encoder: &Encoder) -> Result<()> {
        if !config.has_attributes() {
            return Ok(());
        }
        let device = self.0.code.engine().driver().capabilities();
        let grid = config.grid;
        let lacking = [
            (config.cluster.is_some() && device.version < 90, "clusters"),
            (
                config.programmatic && device.version < 90,
                "programmatic dependent launches",
            ),
            (
                config.cooperative && !device.cooperative,
                "cooperative launches",
            ),
        ];
        if let Some((_, feature)) = lacking.into_iter().find(|lacks| lacks.0) {
            let major = device.version / 10;
            let minor = device.version % 10;
            let message =
                format!("this device, of compute capability {major}.{minor}, has no {feature}");
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        if let Some(cluster @ Dim { x, y, z }) = config.cluster {
            let divides = [(grid.x, x), (grid.y, y), (grid.z, z)].map(|(a, b)| a.is_multiple_of(b));
            if divides.contains(&false) || cluster.count() > LARGEST_CLUSTER {
                return Err(Error::invalid(format!(
                    "the cluster of {x} x {y} x {z} must divide the grid of {} x {} x {}, and have at \
                     most {LARGEST_CLUSTER} blocks",
                    grid.x, grid.y, grid.z
                )));
            }
        }
        if !config.cooperative {
            return Ok(());
        }
        let multiprocessors = encoder.timeline().multiprocessors();
        let most = self.occupancy(*config)? * multiprocessors;
        if grid.count() > u64::from(most) {
            return Err(Error::invalid(format!(
                "the cooperative grid has {} blocks, and only {most} fit on the queue's \
                 {multiprocessors} multiprocessors at once",
                grid.count()
            )));
        }
        Ok(())
    }

    /// Checks the number and the sizes of the arguments, if the sizes of the kernel's parameters
    /// are known.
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
