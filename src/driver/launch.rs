//! What a kernel launch is made of: its shape and its parameters.

use std::any::{TypeId, type_name};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use smallvec::SmallVec;

use super::Address;

/// The size of a grid or a block. Converts from `x`, `(x, y)` and `(x, y, z)`.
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

/// The shape of a kernel launch.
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
    /// Whether the kernel may start before the one before it has ended.
    pub programmatic: bool,
}

impl LaunchConfig {
    /// A grid of blocks, with no dynamic shared memory.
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

    /// At least one thread for each of `count` elements, in one or more blocks of 256.
    pub fn for_elements(count: usize) -> Self {
        Self::new(blocks_for(count, 256), 256)
    }

    /// At least one thread for each cell of `width` by `height`, in blocks of 16 by 16.
    pub fn for_elements_2d(width: usize, height: usize) -> Self {
        Self::new((blocks_for(width, 16), blocks_for(height, 16)), (16, 16))
    }

    /// The blocks in the grid.
    pub(crate) fn blocks(&self) -> u64 {
        self.grid.count()
    }

    /// Whether it needs more than the driver's plain launch.
    pub(crate) fn has_attributes(&self) -> bool {
        self.cluster.is_some() || self.cooperative || self.programmatic
    }

    /// Gives each block `bytes` of dynamic shared memory, up to all that the device has.
    #[must_use]
    pub fn with_shared_memory(mut self, bytes: u32) -> Self {
        self.shared_memory = bytes;
        self
    }

    /// Groups the blocks into clusters, which run together and can use each other's shared memory.
    ///
    /// A cluster must divide the grid, and needs compute capability 9.0. It has at most 8 blocks,
    /// or 16 on a device that allows that, such as an H100.
    #[must_use]
    pub fn with_cluster(mut self, blocks: impl Into<Dim>) -> Self {
        self.cluster = Some(blocks.into());
        self
    }

    /// Runs all blocks at once, so that the grid can synchronize.
    ///
    /// There may be at most [`Kernel::resident_blocks`](crate::Kernel::resident_blocks).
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
    #[must_use]
    pub fn programmatic(mut self) -> Self {
        self.programmatic = true;
        self
    }
}

/// A grid too large for `u32` stays too large, and the launch refuses it.
fn blocks_for(count: usize, threads: usize) -> u32 {
    u32::try_from(count.div_ceil(threads).max(1)).unwrap_or(u32::MAX)
}

/// What the device has, and can do.
#[derive(Clone, Copy)]
pub(crate) struct Capabilities {
    /// Such as 90, for compute capability 9.0.
    pub(crate) version: u32,
    pub(crate) multiprocessors: u32,
    pub(crate) cooperative: bool,
    /// In bytes.
    pub(crate) memory: usize,
    /// Its memory is the host's, of which the system can free more on demand.
    pub(crate) shares_memory: bool,
}

/// A kernel of a loaded module, and what it accepts.
#[derive(Clone)]
pub(crate) struct Function {
    pub(crate) raw: usize,
    /// No other kernel ever has it.
    pub(crate) id: u64,
    /// Its code sets a cluster size, which a graph's node would not take over from it.
    pub(crate) has_cluster: bool,
    /// The stack that each of its threads needs.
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

/// Memory that a command reads, or reads and writes.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Extent {
    pub(crate) start: Address,
    pub(crate) bytes: usize,
    pub(crate) write: bool,
    /// The user vouches that it races with nothing, though no event says so.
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

#[derive(Clone, Copy)]
pub(crate) struct Param {
    first_word: usize,
    pub(crate) size: usize,
    /// The type of the value, or of the elements if it points to memory.
    pub(crate) tag: TypeTag,
    pub(crate) memory: Option<Extent>,
}

/// A copy of a launch's arguments.
#[derive(Clone)]
pub(crate) struct Params {
    words: SmallVec<[u64; 24]>,
    list: SmallVec<[Param; 16]>,
}

impl Params {
    /// Inlined, so that it is built in place: it is large.
    #[inline]
    pub(crate) fn new() -> Self {
        Self {
            words: SmallVec::new(),
            list: SmallVec::new(),
        }
    }

    /// Inlined, as the size is nearly always a constant of up to one word.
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

    /// Adds a struct of ours, which points to `memory`.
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

/// A launch's arguments, wherever they are kept.
#[derive(Clone, Copy)]
pub(crate) struct Arguments<'a> {
    bytes: &'a [u8],
    list: &'a [Param],
}

impl<'a> Arguments<'a> {
    /// If there is a `list`, both come from one `Params`, and the bytes are aligned as they are there.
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
