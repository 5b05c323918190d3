//! What a host twin sees of its launch.

use std::any::{TypeId, type_name};
use std::cell::RefCell;
use std::ptr::NonNull;
use std::sync::Weak;
use std::{fmt, slice};

use bytemuck::{CheckedBitPattern, Pod};
use smallvec::SmallVec;

use crate::driver::sim::{Device, Step};
use crate::driver::{Extent, Params};
use crate::{Error, LaunchConfig, Result};

/// One launch of a kernel, as its [host twin](super::Simulator::kernel) sees it.
///
/// Arguments are counted from 0, and are asked for with the type that they were passed as. An error
/// from any method says what is wrong. Return it from the twin: the device then faults, and the
/// message reaches the test's `.await`.
///
/// # Examples
///
/// ```
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// # let simulator = cuda_await::sim::Simulator::new();
/// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
/// # let queue = gpu.queue().await?;
/// # let scale = gpu.compile("__global__ void scale();").await?.kernel("scale")?;
/// # let config = cuda_await::LaunchConfig::new(1, 1);
/// simulator.kernel("scale", |launch| {
///     let (from, to) = (launch.slice::<f32>(0)?, launch.slice_mut::<f32>(1)?);
///     let factor = launch.value::<f32>(2)?;
///     to.iter_mut().zip(from).for_each(|(to, from)| *to = from * factor);
///     Ok(())
/// });
///
/// let x = queue.upload(&[1.0_f32, 2.0]).await?;
/// let mut y = queue.alloc_zeroed::<f32>(2).await?;
/// // SAFETY: the kernel keeps to the two buffers.
/// queue.run(|s| unsafe { s.launch(&scale, config, (&x, &mut y, 3.0_f32)) }).await?;
/// assert_eq!(queue.download(&y).await?, [3.0, 6.0]);
/// # Ok(()) }
/// ```
pub struct Launch<'a> {
    config: &'a LaunchConfig,
    params: &'a Params,
    pub(super) step: &'a Step,
    device: &'a Weak<Device>,
    /// The memory that the twin has slices of, and whether they are mutable. Two arguments may
    /// overlap, so Rust's rules for borrowing are checked against this list at run time.
    lent: RefCell<SmallVec<[Extent; 16]>>,
}

impl<'a> Launch<'a> {
    pub(super) fn new(
        config: &'a LaunchConfig,
        params: &'a Params,
        step: &'a Step,
        device: &'a Weak<Device>,
    ) -> Self {
        Self {
            config,
            params,
            step,
            device,
            lent: RefCell::default(),
        }
    }

    /// Returns the shape of the launch.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = cuda_await::sim::Simulator::new();
    /// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
    /// # let tick = gpu.compile("__global__ void tick();").await?.kernel("tick")?;
    /// simulator.kernel("tick", |launch| {
    ///     assert_eq!(launch.config().block.x, 128);
    ///     Ok(())
    /// });
    /// // SAFETY: the kernel takes no arguments.
    /// gpu.run(|s| unsafe { s.launch(&tick, cuda_await::LaunchConfig::new(4, 128), ()) }).await?;
    /// # Ok(()) }
    /// ```
    pub fn config(&self) -> LaunchConfig {
        *self.config
    }

    /// Returns an argument that was passed by value.
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if there is no such argument, if
    /// it is a buffer, or if it is not a `T`.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = cuda_await::sim::Simulator::new();
    /// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
    /// # let seed = gpu.compile("__global__ void seed();").await?.kernel("seed")?;
    /// # let config = cuda_await::LaunchConfig::new(1, 1);
    /// simulator.kernel("seed", |launch| {
    ///     assert_eq!(launch.value::<u64>(0)?, 42);
    ///     Ok(())
    /// });
    /// // SAFETY: the kernel takes one 64-bit integer.
    /// gpu.run(|s| unsafe { s.launch(&seed, config, (42_u64,)) }).await?;
    /// # Ok(()) }
    /// ```
    pub fn value<T: CheckedBitPattern + 'static>(&self, index: usize) -> Result<T> {
        let (bytes, _) = self.argument::<T>(index, false)?;
        let value = bytemuck::checked::try_pod_read_unaligned(bytes);
        value.map_err(|error| Error::invalid(format!("argument {index}: {error}")))
    }

    /// Returns the elements of an argument that is a buffer, a view or a slot, for reading.
    ///
    /// A null pointer gives an empty slice.
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if there is no such argument, if
    /// it is not a buffer of `T`, or if the twin already has a mutable slice of the same memory.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = cuda_await::sim::Simulator::new();
    /// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
    /// # let queue = gpu.queue().await?;
    /// # let inspect = gpu.compile("__global__ void inspect();").await?.kernel("inspect")?;
    /// # let config = cuda_await::LaunchConfig::new(1, 1);
    /// simulator.kernel("inspect", |launch| {
    ///     assert_eq!(launch.slice::<i32>(0)?, [1, 2, 3]);
    ///     Ok(())
    /// });
    /// let x = queue.upload(&[1, 2, 3]).await?;
    /// // SAFETY: the kernel only reads `x`.
    /// queue.run(|s| unsafe { s.launch(&inspect, config, (&x,)) }).await?;
    /// # Ok(()) }
    /// ```
    pub fn slice<T: Pod>(&self, index: usize) -> Result<&[T]> {
        let (start, len) = self.lend::<T>(index, false)?;
        // SAFETY: the memory is allocated while the launch runs, and is not lent for writing.
        Ok(unsafe { slice::from_raw_parts(start, len) })
    }

    /// Returns the elements of a buffer, a view or a slot that was passed as `&mut`, for writing.
    ///
    /// The memory counts as borrowed until the twin returns, so ask once and keep the slice.
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if there is no such argument, if
    /// it is not a buffer of `T`, if it was passed as `&`, or if the twin already has a slice of
    /// the same memory.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = cuda_await::sim::Simulator::new();
    /// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
    /// # let queue = gpu.queue().await?;
    /// # let reverse = gpu.compile("__global__ void reverse();").await?.kernel("reverse")?;
    /// # let config = cuda_await::LaunchConfig::new(1, 1);
    /// simulator.kernel("reverse", |launch| {
    ///     launch.slice_mut::<i32>(0)?.reverse();
    ///     Ok(())
    /// });
    /// let mut x = queue.upload(&[1, 2, 3]).await?;
    /// // SAFETY: the kernel keeps to `x`.
    /// queue.run(|s| unsafe { s.launch(&reverse, config, (&mut x,)) }).await?;
    /// assert_eq!(queue.download(&x).await?, [3, 2, 1]);
    /// # Ok(()) }
    /// ```
    #[allow(clippy::mut_from_ref, reason = "borrows are checked at run time")]
    pub fn slice_mut<T: Pod>(&self, index: usize) -> Result<&mut [T]> {
        let (start, len) = self.lend::<T>(index, true)?;
        // SAFETY: the memory is allocated and busy while the launch runs, and is not lent.
        Ok(unsafe { slice::from_raw_parts_mut(start, len) })
    }

    /// Returns the elements of a variable that was declared with
    /// [`Simulator::variable`](super::Simulator::variable).
    ///
    /// The variable counts as borrowed until the twin returns, so ask once and keep the slice.
    ///
    /// # Errors
    ///
    /// Fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if there is no such variable, if
    /// its size or alignment does not suit `T`, or if the twin already has a slice of it.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = cuda_await::sim::Simulator::new();
    /// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
    /// # let queue = gpu.queue().await?;
    /// # let config = cuda_await::LaunchConfig::new(1, 1);
    /// simulator.variable("hits", &[0_u32]).kernel("hit", |launch| {
    ///     launch.variable::<u32>("hits")?[0] += 1;
    ///     Ok(())
    /// });
    ///
    /// let module = gpu.compile("__device__ unsigned hits; __global__ void hit() { hits++; }").await?;
    /// let (hit, hits) = (module.kernel("hit")?, module.variable::<u32>("hits").await?);
    /// // SAFETY: the kernel takes no arguments.
    /// queue.run(|s| unsafe { s.launch(&hit, config, ()) }).await?;
    /// assert_eq!(queue.download(&hits).await?, [1]);
    /// # Ok(()) }
    /// ```
    #[allow(clippy::mut_from_ref, reason = "borrows are checked at run time")]
    pub fn variable<T: Pod>(&self, name: &str) -> Result<&mut [T]> {
        let extent = self
            .device
            .upgrade()
            .and_then(|device| device.variable(name));
        let extent =
            extent.ok_or_else(|| Error::invalid(format!("there is no variable {name:?}")))?;
        crate::track::cast_len::<T>(extent.start, extent.bytes)?;
        let (start, len) = self.borrow(extent, true, format_args!("the variable {name:?}"))?;
        // SAFETY: the variable lives as long as the device, is aligned, and is not lent.
        Ok(unsafe { slice::from_raw_parts_mut(start, len) })
    }

    /// Returns an argument's bytes, and the memory that it points to. It must be of type `T`, and
    /// must point to memory exactly if `pointer` is set.
    pub(super) fn argument<T: 'static>(
        &self,
        index: usize,
        pointer: bool,
    ) -> Result<(&[u8], Option<Extent>)> {
        let list = self.params.list();
        let Some(param) = list.get(index) else {
            let message = format!(
                "there is no argument {index}: the launch has {}",
                list.len()
            );
            return Err(Error::invalid(message));
        };
        if param.tag.id != TypeId::of::<T>() || param.memory.is_some() != pointer {
            let form = |pointer| if pointer { "a buffer of" } else { "a value of" };
            return Err(Error::invalid(format!(
                "argument {index} is {} {}, not {} {}",
                form(param.memory.is_some()),
                param.tag.name,
                form(pointer),
                type_name::<T>()
            )));
        }
        Ok((self.params.bytes(param), param.memory))
    }

    /// Borrows the memory of a buffer argument, and returns its start and its length in elements.
    fn lend<T: Pod>(&self, index: usize, write: bool) -> Result<(*mut T, usize)> {
        let extent = self.argument::<T>(index, true)?.1.expect("it is a pointer");
        if write && !extent.write {
            let message = format!("argument {index} was passed as `&`, so it must not be written");
            return Err(Error::invalid(message));
        }
        self.borrow(extent, write, format_args!("argument {index}"))
    }

    /// Adds `extent` to the memory that is lent, unless that would alias a mutable slice. `what`
    /// names the memory in the error.
    fn borrow<T>(
        &self,
        extent: Extent,
        write: bool,
        what: fmt::Arguments<'_>,
    ) -> Result<(*mut T, usize)> {
        let clashes = |other: &Extent| {
            (write || other.write) && other.start < extent.end() && extent.start < other.end()
        };
        let mut lent = self.lent.borrow_mut();
        if lent.iter().any(clashes) {
            let message = format!("{what} is already borrowed; keep the first slice");
            return Err(Error::invalid(message));
        }
        lent.push(Extent { write, ..extent });
        let start = NonNull::new(extent.start as *mut T).unwrap_or(NonNull::dangling());
        Ok((start.as_ptr(), extent.bytes / size_of::<T>().max(1)))
    }
}

impl fmt::Debug for Launch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Launch")
            .field("config", self.config)
            .finish_non_exhaustive()
    }
}
