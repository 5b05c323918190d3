//! The boundary to NCCL: one rank of a non-blocking communicator.

use bytemuck::{Pod, pod_read_unaligned};

use super::{Extent, StreamRef};
use crate::Result;

/// An `ncclUniqueId`, which names a communicator to all of its ranks.
pub(crate) type IdBytes = [u8; 128];

/// How a reduction combines the ranks' elements.
///
/// # Examples
///
/// ```
/// use cuda_await::nccl::{Communicator, Id, Reduce};
///
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// # let simulator = cuda_await::sim::Simulator::new();
/// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
/// # let (queue, other) = (gpu.queue().await?, cuda_await::Gpu::simulated(&simulator).await?.queue().await?);
/// # let id = Id::new(&gpu).await?;
/// # let (first, second) = futures::try_join!(Communicator::join(&queue, id, 0, 2), Communicator::join(&other, id, 1, 2))?;
/// let (mut a, mut b) = (queue.upload(&[1, 8]).await?, other.upload(&[5, 2]).await?);
/// futures::try_join!(first.all_reduce(&mut a, Reduce::Max), second.all_reduce(&mut b, Reduce::Max))?;
/// assert_eq!(queue.download(&a).await?, [5, 8]);
/// # Ok(()) }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduce {
    /// The sum of the elements. Integers wrap around.
    Sum = 0,
    /// The product of the elements. Integers wrap around.
    Product = 1,
    /// The greatest element.
    Max = 2,
    /// The least element.
    Min = 3,
    /// The sum of the elements, divided by the number of ranks.
    Average = 4,
}

/// A type that NCCL can [reduce](Reduce).
///
/// This trait is sealed. It covers integers of 8, 32 and 64 bits, `f32`, `f64`, and with the feature
/// `half`, `f16` and `bf16`.
///
/// # Examples
///
/// ```
/// use cuda_await::nccl::{Communicator, Number, Reduce};
/// use cuda_await::{DeviceBuffer, Result};
///
/// async fn sum<T: Number>(world: &Communicator, values: &mut DeviceBuffer<T>) -> Result<()> {
///     world.all_reduce(values, Reduce::Sum).await
/// }
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// # let simulator = cuda_await::sim::Simulator::new();
/// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
/// # let queue = gpu.queue().await?;
/// # let world = Communicator::join(&queue, cuda_await::nccl::Id::new(&gpu).await?, 0, 1).await?;
/// # let mut values = queue.upload(&[1.5_f32]).await?;
/// # sum(&world, &mut values).await?;
/// # assert_eq!(queue.download(&values).await?, [1.5]);
/// # Ok(()) }
/// ```
pub trait Number: Pod {
    #[doc(hidden)]
    const TYPE: ElementType;
}

/// A [`Number`] with its Rust type erased. Users cannot name it, which seals that trait.
#[derive(Clone, Copy)]
#[allow(missing_debug_implementations, reason = "users cannot name it")]
pub struct ElementType {
    /// The `ncclDataType_t`.
    pub(crate) code: u32,
    pub(crate) size: usize,
    /// For the simulator: reduces one element of each rank.
    pub(super) reduce: fn(Reduce, &[&[u8]]) -> Vec<u8>,
}

macro_rules! numbers {
    ($add:expr, $multiply:expr, $of_count:expr; $($type:ty = $code:literal),*) => {$(
        impl Number for $type {
            const TYPE: ElementType = ElementType {
                code: $code,
                size: size_of::<Self>(),
                reduce: |how, elements| {
                    let combine: fn(Self, Self) -> Self = match how {
                        Reduce::Sum | Reduce::Average => $add,
                        Reduce::Product => $multiply,
                        Reduce::Max => Self::max,
                        Reduce::Min => Self::min,
                    };
                    let values = elements.iter().map(|bytes| pod_read_unaligned(bytes));
                    let mut all = values.reduce(combine).unwrap_or_default();
                    if how == Reduce::Average {
                        let of_count: fn(usize) -> Self = $of_count;
                        all /= of_count(elements.len());
                    }
                    bytemuck::bytes_of(&all).into()
                },
            };
        }
    )*};
}
numbers!(
    Self::wrapping_add, Self::wrapping_mul, |count| count.try_into().unwrap_or(Self::MAX);
    i8 = 0, u8 = 1, i32 = 2, u32 = 3, i64 = 4, u64 = 5
);
numbers!(|a, b| a + b, |a, b| a * b, |count| count as Self; f32 = 7, f64 = 8);
#[cfg(feature = "half")]
numbers!(
    |a, b| a + b, |a, b| a * b, |count| Self::from_f32(count as f32);
    half::f16 = 6, half::bf16 = 9
);

/// What the ranks do together. The `usize` is the root's rank, or the peer's for a send or a
/// receive.
#[derive(Clone, Copy)]
pub(crate) enum Pattern {
    AllReduce(Reduce),
    Broadcast(usize),
    Reduce(Reduce, usize),
    AllGather,
    ReduceScatter(Reduce),
    Send(usize),
    Receive(usize),
}

/// One collective, send or receive, with this rank's buffers.
#[derive(Clone, Copy)]
pub(crate) struct Exchange {
    pub(crate) pattern: Pattern,
    pub(crate) element: ElementType,
    /// The number of elements in the smaller of the two buffers.
    pub(crate) count: usize,
    /// This rank's input. If the rank has only an input or only an output, `from` and `to` are
    /// equal.
    pub(crate) from: Extent,
    pub(crate) to: Extent,
}

/// One rank of a non-blocking communicator.
///
/// Any thread may use it, but only one at a time. A call that starts something returns at once.
/// Until `is_ready` then returns `true`, the only other call allowed is `abort`.
pub(crate) trait Rank: Send {
    /// Returns whether all that was started has been done, or enqueued. It fails once NCCL has seen
    /// an error.
    fn is_ready(&mut self) -> Result<bool>;
    /// Starts to enqueue a group.
    ///
    /// # Safety
    ///
    /// The memory and the stream stay valid until the device has finished with them.
    unsafe fn issue(&mut self, group: &[Exchange], stream: StreamRef<'_>) -> Result<()>;
    /// Starts to send what is still buffered.
    fn finalize(&mut self) -> Result<()>;
    /// Frees the communicator after `finalize` has ended. *Stalls*, and first waits for the other
    /// ranks on this host to make the same call.
    fn destroy(self: Box<Self>) -> Result<()>;
    /// Frees the communicator, and makes its kernels end whether or not their data has come.
    /// *Stalls.*
    fn abort(self: Box<Self>) -> Result<()>;
}
