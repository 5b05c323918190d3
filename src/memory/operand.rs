//! Memory as commands see it.

use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use bytemuck::Pod;

use super::allocation::{Allocation, Home};
use super::slices::SharedSlice;
use crate::driver::Address;
use crate::poller::{Access, Work};
use crate::{Error, Result};

/// Memory that the device can read.
///
/// This trait is sealed. It covers [`DeviceBuffer`](crate::DeviceBuffer),
/// [`HostBuffer`](crate::HostBuffer), [`View`](crate::View), [`ViewMut`](crate::ViewMut),
/// [`Slot`](crate::Slot), references and `Arc`s of these, and cudarc's `Arc<CudaSlice<T>>`.
#[diagnostic::on_unimplemented(
    message = "the device cannot safely read `{Self}`",
    note = "copy a plain slice with `Queue::upload`; put a `CudaSlice` in an `Arc`, \
            or convert it with `Gpu::adopt_slice`"
)]
pub trait Source {
    /// The type of its elements.
    type Element: Pod;

    #[doc(hidden)]
    fn operand(&self) -> Operand<'_>;
}

/// Memory that the device can write.
///
/// This trait is sealed. It covers [`DeviceBuffer`](crate::DeviceBuffer),
/// [`HostBuffer`](crate::HostBuffer), [`ViewMut`](crate::ViewMut), [`Slot`](crate::Slot), and
/// mutable references to these.
#[diagnostic::on_unimplemented(
    message = "the device cannot safely write `{Self}`",
    note = "fill a plain slice with `Queue::download_into`; \
            convert a `CudaSlice` with `Gpu::adopt_slice`"
)]
pub trait Target: Source {}

impl<S: Source> Source for &S {
    type Element = S::Element;

    fn operand(&self) -> Operand<'_> {
        S::operand(self)
    }
}

impl<S: Source> Source for &mut S {
    type Element = S::Element;

    fn operand(&self) -> Operand<'_> {
        S::operand(self)
    }
}

impl<S: Source> Source for Arc<S> {
    type Element = S::Element;

    fn operand(&self) -> Operand<'_> {
        S::operand(self)
    }
}

impl<S: Target> Target for &mut S {}

/// A range of memory. It is written only when it came from a `&mut impl Target`.
#[derive(Clone, Copy)]
#[allow(missing_debug_implementations, reason = "users cannot name it")]
pub struct Operand<'a> {
    backing: Backing<'a>,
    offset: usize,
    pub(crate) bytes: usize,
    /// In elements.
    pub(crate) len: usize,
}

#[derive(Clone, Copy)]
enum Backing<'a> {
    Ours(&'a Arc<Allocation>),
    Cudarc(&'a dyn SharedSlice),
}

impl<'a> Operand<'a> {
    pub(crate) fn whole(allocation: &'a Arc<Allocation>, len: usize) -> Self {
        Self {
            backing: Backing::Ours(allocation),
            offset: 0,
            bytes: allocation.bytes(),
            len,
        }
    }

    pub(super) fn cudarc(slice: &'a dyn SharedSlice, bytes: usize, len: usize) -> Self {
        Self {
            backing: Backing::Cudarc(slice),
            offset: 0,
            bytes,
            len,
        }
    }

    /// A range of the elements, which are `T`s.
    pub(crate) fn slice<T>(self, range: impl RangeBounds<usize>) -> Result<Self> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start as u128,
            Bound::Excluded(&before) => before as u128 + 1,
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last as u128 + 1,
            Bound::Excluded(&end) => end as u128,
            Bound::Unbounded => self.len as u128,
        };
        if start > end || end > self.len as u128 {
            return Err(Error::invalid(format!(
                "the range {start}..{end} is outside a buffer of {} elements",
                self.len
            )));
        }
        let len = (end - start) as usize;
        Ok(Self {
            offset: self.offset + start as usize * size_of::<T>(),
            bytes: len * size_of::<T>(),
            len,
            ..self
        })
    }

    /// The same memory, with bytes as its elements.
    pub(crate) fn as_bytes(self) -> Self {
        let len = self.bytes;
        Self { len, ..self }
    }

    /// Has `work` hold the memory and wait for its other users, and returns its address.
    pub(crate) fn bind(&self, work: &Work, access: Access) -> Result<Address> {
        let start = match self.backing {
            Backing::Ours(allocation) => {
                work.refuse_foreign(allocation.engine(), "buffer")?;
                if !matches!(allocation.home(), Home::Device(_)) {
                    // A replay could write it while the host has a slice of it.
                    work.refuse_in_graph("pinned memory")?;
                }
                work.touch(Arc::clone(allocation) as _, access)?;
                allocation.address()
            }
            Backing::Cudarc(slice) => slice.bind(work)?,
        };
        Ok(start + self.offset as Address)
    }
}
