//! What a kernel launch is made of: its shape and its parameters.

use std::any::{TypeId, type_name};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use smallvec::SmallVec;

use super::Address;

/// The size of a grid, a block or a cluster, in three dimensions.
///
/// It converts from `x`, `(x, y)` and `(x, y, z)`. A dimension that is left out is 1.
///
/// # Examples
///
/// ```
/// use cuda_await::Dim;
///
/// assert_eq!(Dim::from((16, 8)), Dim { x: 16, y: 8, z: 1 });
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Dim {
    /// The first dimension.
    pub x: u32,
    /// The second dimension.
    pub y: u32,
    /// The third dimension.
    pub z: u32,
}

impl Dim {
    /// Returns the product of the dimensions, saturating at `u64::MAX`.
    pub(crate) fn count(self) -> u64 {
        (u64::from(self.x) * u64::from(self.y)).saturating_mul(self.z.into())
    }
}

impl From<u32> for Dim {
    fn from(x: u32) -> Self {
        Self { x, y: 1, z: 1 }
    }
}

impl From<(u32, u32)> for Dim {
    fn from((x, y): (u32, u32)) -> Self {
        Self { x, y, z: 1 }
    }
}

impl From<(u32, u32, u32)> for Dim {
    fn from((x, y, z): (u32, u32, u32)) -> Self {
        Self { x, y, z }
    }
}

/// The shape of a kernel launch: its grid, its blocks, and how they are scheduled.
///
/// Making a shape checks nothing. [`Submission::launch`](crate::Submission::launch) checks it
/// against the kernel and the device. cudarc's `LaunchConfig` converts to this type.
///
/// # Examples
///
/// ```
/// use cuda_await::LaunchConfig;
///
/// let tiles = LaunchConfig::new((64, 48), (16, 16)).with_shared_memory(1024);
/// assert_eq!(tiles.grid.y, 48);
/// assert_eq!(LaunchConfig::for_elements(1000), LaunchConfig::new(4, 256));
/// assert_eq!(LaunchConfig::for_elements_2d(17, 0), LaunchConfig::new((2, 1), (16, 16)));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct LaunchConfig {
    /// Blocks in the grid.
    pub grid: Dim,
    /// Threads in a block.
    pub block: Dim,
    /// Bytes of dynamic shared memory for each block.
    pub shared_memory: u32,
    /// Blocks in a cluster, if the launch sets that.
    pub cluster: Option<Dim>,
    /// Whether all blocks run at once.
    pub cooperative: bool,
    /// Whether the kernel may start before the previous kernel on its queue has ended.
    pub programmatic: bool,
}

impl LaunchConfig {
    /// Makes a shape of `grid` blocks with `block` threads each, and no dynamic shared memory.
    ///
    /// This is CUDA's `<<<grid, block>>>`.
    ///
    /// # Examples
    ///
    /// ```
    /// let config = cuda_await::LaunchConfig::new((8, 4), 128);
    /// assert_eq!((config.grid.x, config.grid.y, config.block.x), (8, 4, 128));
    /// ```
    pub fn new(grid: impl Into<Dim>, block: impl Into<Dim>) -> Self {
        Self {
            grid: grid.into(),
            block: block.into(),
            shared_memory: 0,
            cluster: None,
            cooperative: false,
            programmatic: false,
        }
    }

    /// Makes a shape with at least one thread for each of `count` elements, in blocks of 256.
    ///
    /// The last block may have threads to spare, and a `count` of zero still gives one block. So
    /// the kernel must compare its index with `count`.
    ///
    /// # Examples
    ///
    /// ```
    /// let config = cuda_await::LaunchConfig::for_elements(1000);
    /// assert_eq!((config.grid.x, config.block.x), (4, 256));
    /// ```
    pub fn for_elements(count: usize) -> Self {
        Self::new(blocks_for(count, 256), 256)
    }

    /// Makes a shape with at least one thread for each cell of `width` by `height`, in blocks of 16
    /// by 16.
    ///
    /// Blocks at the edges may have threads to spare, so the kernel must check both of its indices.
    ///
    /// # Examples
    ///
    /// ```
    /// let config = cuda_await::LaunchConfig::for_elements_2d(1920, 1080);
    /// assert_eq!((config.grid.x, config.grid.y), (120, 68));
    /// ```
    pub fn for_elements_2d(width: usize, height: usize) -> Self {
        Self::new((blocks_for(width, 16), blocks_for(height, 16)), (16, 16))
    }

    /// The blocks in the grid.
    pub(crate) fn blocks(&self) -> u64 {
        self.grid.count()
    }

    /// Returns whether the launch needs `cuLaunchKernelEx`, as the plain call has no attributes.
    pub(crate) fn has_attributes(&self) -> bool {
        self.cluster.is_some() || self.cooperative || self.programmatic
    }

    /// Gives each block `bytes` of dynamic shared memory, up to all that the device has.
    ///
    /// # Examples
    ///
    /// ```
    /// // One `f32` for each thread of a block.
    /// let config = cuda_await::LaunchConfig::new(32, 256).with_shared_memory(256 * 4);
    /// assert_eq!(config.shared_memory, 1024);
    /// ```
    #[must_use]
    pub fn with_shared_memory(mut self, bytes: u32) -> Self {
        self.shared_memory = bytes;
        self
    }

    /// Groups the blocks into clusters, which run together and can use each other's shared memory.
    ///
    /// A cluster must divide the grid, and needs compute capability 9.0. It has at most 8 blocks,
    /// or 16 on a device that allows that, such as an H100.
    ///
    /// # Examples
    ///
    /// ```
    /// let config = cuda_await::LaunchConfig::new(32, 256).with_cluster(4);
    /// assert_eq!(config.cluster, Some(4.into()));
    /// ```
    #[must_use]
    pub fn with_cluster(mut self, blocks: impl Into<Dim>) -> Self {
        self.cluster = Some(blocks.into());
        self
    }

    /// Makes this a cooperative launch, which runs all blocks at once so that the whole grid can
    /// synchronize.
    ///
    /// The grid may have at most [`Kernel::resident_blocks`](crate::Kernel::resident_blocks)
    /// blocks.
    ///
    /// # Examples
    ///
    /// ```
    /// # use cuda_await::LaunchConfig;
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = cuda_await::sim::Simulator::new();
    /// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
    /// # let kernel = gpu.compile("__global__ void relax();").await?.kernel("relax")?;
    /// let blocks = kernel.resident_blocks(LaunchConfig::new(1, 256))?;
    /// let config = LaunchConfig::new(blocks, 256).cooperative();
    /// assert!(config.cooperative);
    /// # Ok(()) }
    /// ```
    #[must_use]
    pub fn cooperative(mut self) -> Self {
        self.cooperative = true;
        self
    }

    /// Makes this a programmatic dependent launch, which may start before the kernel before it has
    /// ended. It needs compute capability 9.0.
    ///
    /// The kernel must call `cudaGridDependencySynchronize` before it touches any memory that
    /// earlier work on its queue uses, new buffers included.
    ///
    /// # Examples
    ///
    /// ```
    /// let config = cuda_await::LaunchConfig::for_elements(4096).programmatic();
    /// assert!(config.programmatic);
    /// ```
    #[must_use]
    pub fn programmatic(mut self) -> Self {
        self.programmatic = true;
        self
    }
}

/// Returns how many blocks of `threads` cover `count` elements, and at least one. A count beyond
/// `u32` saturates, so that the launch is refused instead of running a smaller grid.
fn blocks_for(count: usize, threads: usize) -> u32 {
    u32::try_from(count.div_ceil(threads).max(1)).unwrap_or(u32::MAX)
}

/// The device's size and features.
#[derive(Clone, Copy)]
pub(crate) struct Capabilities {
    /// The compute capability, such as 90 for 9.0.
    pub(crate) version: u32,
    pub(crate) multiprocessors: u32,
    pub(crate) cooperative: bool,
    /// The size of device memory, in bytes.
    pub(crate) memory: usize,
    /// Whether the device uses the host's memory, of which the system can free more on demand.
    pub(crate) shares_memory: bool,
}

/// A kernel of a loaded module, and what it accepts.
#[derive(Clone)]
pub(crate) struct Function {
    pub(crate) raw: usize,
    /// A number that no other kernel ever has, whereas the driver reuses `raw` after an unload.
    pub(crate) id: u64,
    /// Whether the kernel's code sets a cluster size. A graph's node would not take that size over.
    pub(crate) has_cluster: bool,
    /// The bytes of stack that each of the kernel's threads needs.
    pub(crate) stack_bytes: usize,
    /// The size of each parameter, where the driver can tell.
    pub(crate) param_sizes: Option<Vec<usize>>,
    pub(crate) registers: u32,
    pub(crate) max_threads: u32,
    pub(crate) max_shared_memory: u32,
    pub(crate) occupancy: Arc<super::Occupancy>,
}

impl Function {
    pub(super) fn new_id() -> u64 {
        static LAST: AtomicU64 = AtomicU64::new(0);
        LAST.fetch_add(1, Relaxed) + 1
    }
}

/// The Rust type of an argument, which the simulator checks for host twins.
#[derive(Clone, Copy)]
pub(crate) struct TypeTag {
    pub(crate) id: TypeId,
    pub(crate) name: &'static str,
    pub(crate) align: usize,
}

impl TypeTag {
    pub(crate) fn of<T: 'static>() -> Self {
        Self {
            id: TypeId::of::<T>(),
            name: type_name::<T>(),
            align: align_of::<T>(),
        }
    }
}

/// A range of memory that a command uses, and how it uses it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Extent {
    pub(crate) start: Address,
    pub(crate) bytes: usize,
    /// Whether the command may write the memory, and not only read it.
    pub(crate) write: bool,
    /// The memory is meant to be used concurrently, so the simulator does not check it for races.
    pub(crate) unordered: bool,
}

impl Extent {
    pub(crate) fn new(start: Address, bytes: usize, write: bool) -> Self {
        let unordered = false;
        Self {
            start,
            bytes,
            write,
            unordered,
        }
    }

    pub(crate) fn end(&self) -> Address {
        self.start + self.bytes as Address
    }
}

/// One side of a copy of rows. The pitch is in bytes.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Pitched {
    pub(crate) extent: Extent,
    pub(crate) pitch: usize,
}

/// One entry in the table of a scattered copy. It has offsets into the two sides.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Span {
    pub(crate) to: u64,
    pub(crate) from: u64,
    pub(crate) bytes: u64,
}

/// Describes one argument in a [`Params`].
#[derive(Clone, Copy)]
pub(crate) struct Param {
    /// Where the argument starts, in units of 8 bytes.
    first_word: usize,
    pub(crate) size: usize,
    /// The type of the value, or of the elements if it points to memory.
    pub(crate) tag: TypeTag,
    /// The memory that the argument points to, or `None` if it is a plain value.
    pub(crate) memory: Option<Extent>,
}

/// An owned copy of a launch's arguments, each of which starts on a multiple of 8 bytes. A typical
/// launch fits without allocating.
#[derive(Clone)]
pub(crate) struct Params {
    words: SmallVec<[u64; 24]>,
    list: SmallVec<[Param; 16]>,
}

impl Params {
    /// Makes an empty list. It is inlined so that this large value is built in place.
    #[inline]
    pub(crate) fn new() -> Self {
        Self {
            words: SmallVec::new(),
            list: SmallVec::new(),
        }
    }

    /// Adds an argument. It is inlined because the size is nearly always a constant of up to one
    /// word, which leaves only the first branch.
    #[inline(always)]
    pub(crate) fn push(&mut self, bytes: &[u8], tag: TypeTag, memory: Option<Extent>) {
        // Padded as the driver will, so that `size` is at least what the driver takes.
        let first_word = self.words.len().next_multiple_of(tag.align.div_ceil(8));
        let size = bytes.len();
        if (1..=8).contains(&size) && tag.align <= 8 {
            let mut word = [0; 8];
            word[..size].copy_from_slice(bytes);
            self.words.push(u64::from_ne_bytes(word));
        } else {
            self.words.resize(first_word + size.div_ceil(8), 0);
            bytemuck::cast_slice_mut(&mut self.words[first_word..])[..size].copy_from_slice(bytes);
        }
        self.list.push(Param {
            first_word,
            size,
            tag,
            memory,
        });
    }

    /// Adds one of the crate's own structs, such as a stop token, which points to `memory`.
    pub(crate) fn push_pointing<T: bytemuck::Pod>(&mut self, value: &T, memory: Extent) {
        self.push(bytemuck::bytes_of(value), TypeTag::of::<T>(), Some(memory));
    }

    /// The size of all arguments, each padded to 8 bytes.
    pub(crate) fn size(&self) -> usize {
        self.words.len() * 8
    }

    /// Whether the host or other work can reach the kernel while it runs, as through a channel.
    pub(crate) fn has_unordered_memory(&self) -> bool {
        let mut memory = self.list.iter().filter_map(|param| param.memory);
        memory.any(|extent| extent.unordered)
    }

    pub(crate) fn list(&self) -> &[Param] {
        &self.list
    }

    pub(crate) fn bytes(&self, param: &Param) -> &[u8] {
        self.arguments().bytes(param)
    }

    pub(crate) fn arguments(&self) -> Arguments<'_> {
        Arguments::new(bytemuck::cast_slice(&self.words), &self.list)
    }
}

impl From<Arguments<'_>> for Params {
    fn from(arguments: Arguments<'_>) -> Self {
        let words = arguments.bytes.chunks_exact(8);
        Self {
            words: words.map(bytemuck::pod_read_unaligned::<u64>).collect(),
            list: arguments.list.into(),
        }
    }
}

/// A borrowed view of a launch's arguments, or of a fill's element.
#[derive(Clone, Copy)]
pub(crate) struct Arguments<'a> {
    bytes: &'a [u8],
    list: &'a [Param],
}

impl<'a> Arguments<'a> {
    /// Unless `list` is empty, both slices must come from one [`Params`], and `bytes` must be
    /// aligned as it is there.
    pub(crate) fn new(bytes: &'a [u8], list: &'a [Param]) -> Self {
        Self { bytes, list }
    }

    pub(crate) fn all_bytes(self) -> &'a [u8] {
        self.bytes
    }

    pub(crate) fn list(self) -> &'a [Param] {
        self.list
    }

    pub(crate) fn bytes(self, param: &Param) -> &'a [u8] {
        &self.bytes[param.first_word * 8..][..param.size]
    }
}
