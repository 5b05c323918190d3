//! The commands that a simulated stream holds, and what each does to memory.

use std::cell::Cell;
use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use crate::Result;
use crate::driver::{Address, Extent, FILL_BYTES, LaunchConfig, Params, Pitched, Span};

/// A test's function of a launch. A `Twin<()>` does the kernel's work, and a `Twin<Duration>` says
/// how long the kernel takes.
pub(crate) type Twin<T = ()> =
    Arc<dyn Fn(&LaunchConfig, &Params, &Step) -> Result<T> + Send + Sync>;

/// One call of a launch's twin.
pub(crate) struct Step {
    /// How many times the twin has been called for this launch before.
    pub(crate) index: u64,
    /// The twin has asked to be called again.
    pub(crate) another: Cell<bool>,
}

impl Step {
    pub(super) fn new(index: u64) -> Self {
        let another = Cell::new(false);
        Self { index, another }
    }
}

/// A kernel that talks to other ranks. It takes two steps, and waits for them in between.
#[cfg(feature = "nccl")]
pub(crate) trait Collective: Send + Sync {
    /// Returns the memory that the kernel uses.
    fn extents(&self) -> SmallVec<[Extent; 16]>;
    /// Sends this rank's input to its peers.
    ///
    /// # Safety
    ///
    /// The memory in `extents` must be allocated.
    unsafe fn start(&self);
    /// Returns whether the peers' data has come, or never will because of an abort.
    fn can_finish(&self) -> bool;
    /// Writes this rank's output.
    ///
    /// # Safety
    ///
    /// The memory in `extents` must be allocated.
    unsafe fn finish(&self);
}

/// One entry of a simulated stream. Unlike a [`driver::Command`](crate::driver::Command) it owns
/// its arguments, and it also covers events, allocations and frees.
#[derive(Clone)]
#[allow(clippy::large_enum_variant, reason = "a launch must not allocate")]
pub(crate) enum Command {
    /// A launch of the kernel with this name.
    Launch(Arc<str>, LaunchConfig, Params),
    /// A copy by a copy engine, to the first extent from the second.
    Copy(Extent, Extent),
    /// A copy by a kernel, to the first extent from the second.
    CopyByKernel(Extent, Extent),
    CopyRows {
        to: Pitched,
        from: Pitched,
        width: usize,
        rows: usize,
    },
    CopySpans {
        to: Extent,
        from: Extent,
        table: Extent,
    },
    Fill(Extent, SmallVec<[u8; 16]>),
    /// A closure that stands in for a kernel of other code.
    Call(Arc<dyn Fn() + Send + Sync>),
    #[cfg(feature = "nccl")]
    Collective(Arc<dyn Collective>),
    /// The point from which a stream-ordered allocation exists.
    Allocate,
    /// The point at which a stream-ordered free takes effect.
    Free(Address),
    /// The record of an untimed event, which is how a submission ends.
    Record,
    /// The record of the timed event with this handle.
    Stamp(usize),
    /// A wait until the stream with this index has done so many commands.
    Wait(usize, u64),
}

impl Command {
    /// Returns the memory that the command reads or writes.
    pub(super) fn extents(&self) -> SmallVec<[Extent; 16]> {
        match *self {
            Self::Launch(_, _, ref params) => params
                .list()
                .iter()
                .filter_map(|param| param.memory)
                .collect(),
            Self::Copy(to, from) | Self::CopyByKernel(to, from) => smallvec![from, to],
            Self::CopyRows { to, from, .. } => smallvec![from.extent, to.extent],
            Self::CopySpans { to, from, table } => smallvec![table, from, to],
            Self::Fill(to, _) => smallvec![to],
            #[cfg(feature = "nccl")]
            Self::Collective(ref collective) => collective.extents(),
            _ => SmallVec::new(),
        }
    }

    /// Whether it is only the driver's bookkeeping, which no hold stops.
    pub(super) fn is_bookkeeping(&self) -> bool {
        matches!(self, Self::Allocate | Self::Free(_))
    }

    /// Returns how many places, or entries, the command would take in a real driver's launch queue.
    /// A place holds 4 KiB, so a launch with large arguments takes several.
    pub(super) fn places(&self) -> usize {
        match self {
            Self::Launch(_, _, params) => (params.size() + 2304).div_ceil(4096),
            Self::Fill(_, element) if element.len() > FILL_BYTES => {
                element.len().div_ceil(FILL_BYTES) + 1
            }
            Self::Copy(..)
            | Self::CopyByKernel(..)
            | Self::CopyRows { .. }
            | Self::CopySpans { .. }
            | Self::Fill(..)
            | Self::Stamp(_) => 1,
            #[cfg(feature = "nccl")]
            Self::Collective(_) => 1,
            _ => 0,
        }
    }

    /// Does what the command does to memory. For a launch, that is to call `twin`.
    ///
    /// # Safety
    ///
    /// Its extents are allocated.
    pub(super) unsafe fn execute(&self, twin: Option<Twin>, step: &Step) -> Result<()> {
        let copy = |to: &Extent, at: usize, from: &Extent, start: usize, bytes: usize| {
            assert!(at + bytes <= to.bytes && start + bytes <= from.bytes);
            // SAFETY: the caller's promise, and both ranges are within their extents.
            unsafe {
                (to.start as *mut u8)
                    .add(at)
                    .copy_from((from.start as *const u8).add(start), bytes)
            };
        };
        match self {
            Self::Launch(_, config, params) => {
                twin.map_or(Ok(()), |twin| twin(config, params, step))?
            }
            Self::Copy(to, from) | Self::CopyByKernel(to, from) => copy(to, 0, from, 0, to.bytes),
            Self::CopyRows {
                to,
                from,
                width,
                rows,
            } => {
                for row in 0..*rows {
                    copy(
                        &to.extent,
                        row * to.pitch,
                        &from.extent,
                        row * from.pitch,
                        *width,
                    );
                }
            }
            Self::CopySpans { to, from, table } => {
                let count = table.bytes / size_of::<Span>();
                // SAFETY: the caller's promise.
                for span in unsafe { std::slice::from_raw_parts(table.start as *const Span, count) }
                {
                    copy(
                        to,
                        span.to as usize,
                        from,
                        span.from as usize,
                        span.bytes as usize,
                    );
                }
            }
            Self::Fill(to, element) => {
                // SAFETY: the caller's promise.
                let to = unsafe { std::slice::from_raw_parts_mut(to.start as *mut u8, to.bytes) };
                to[..element.len()].copy_from_slice(element);
                // Double the filled part until it covers the target.
                let mut done = element.len();
                while done < to.len() {
                    let step = done.min(to.len() - done);
                    to.copy_within(..step, done);
                    done += step;
                }
            }
            Self::Call(call) => call(),
            #[cfg(feature = "nccl")]
            Self::Collective(collective) => {
                step.another.set(step.index == 0);
                // SAFETY: the caller's promise.
                unsafe {
                    match step.index {
                        0 => collective.start(),
                        _ => collective.finish(),
                    }
                }
            }
            _ => {}
        }
        Ok(())
    }
}
