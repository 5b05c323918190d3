//! The boundary to NCCL: one rank of a non-blocking communicator.

use bytemuck::{Pod, pod_read_unaligned};

use super::{Extent, StreamRef};
use crate::Result;

pub(crate) type IdBytes = [u8; 128];

/// How the ranks' elements are combined.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduce {
    /// Their sum. Integers wrap around.
    Sum = 0,
    /// Their product. Integers wrap around.
    Product = 1,
    /// The greatest.
    Max = 2,
    /// The least.
    Min = 3,
    /// Their sum, divided by the number of ranks.
    Average = 4,
}

/// A type that NCCL can [reduce](Reduce).
///
/// This trait is sealed. It covers integers of 8, 32 and 64 bits, `f32`, `f64`, and with the feature
/// `half`, `f16` and `bf16`.
pub trait Number: Pod {
    #[doc(hidden)]
    const TYPE: ElementType;
}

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

/// What the ranks do together. A number is the root, or the peer.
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

/// One call of NCCL's.
#[derive(Clone, Copy)]
pub(crate) struct Exchange {
    pub(crate) pattern: Pattern,
    pub(crate) element: ElementType,
    /// The elements of the smaller side.
    pub(crate) count: usize,
    /// A side that this rank does not use is the same as the other.
    pub(crate) from: Extent,
    pub(crate) to: Extent,
}

/// Any thread may use it, one at a time. A call that starts something returns at once, and no other
/// but `abort` may follow until `is_ready`.
pub(crate) trait Rank: Send {
    /// Whether all that was started has been done, or enqueued. It fails once NCCL has seen an error.
    fn is_ready(&mut self) -> Result<bool>;
    /// Starts to enqueue a group.
    ///
    /// # Safety
    ///
    /// The memory and the stream stay valid until the device has finished with them.
    unsafe fn issue(&mut self, group: &[Exchange], stream: StreamRef<'_>) -> Result<()>;
    /// Starts to send what is still buffered.
    fn finalize(&mut self) -> Result<()>;
    /// Follows `finalize`. *Stalls*, and first waits for the other ranks of this host to do the same.
    fn destroy(self: Box<Self>) -> Result<()>;
    /// Makes its kernels end, whatever they have, and enqueues no more. *Stalls.*
    fn abort(self: Box<Self>) -> Result<()>;
}
