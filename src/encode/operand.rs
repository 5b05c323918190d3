//! Memory as commands see it.

use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use super::encoder::Encoder;
use crate::driver::{Address, Extent};
use crate::runtime::Engine;
use crate::timeline::Access;
use crate::track::{Region, cast_len};
use crate::{Error, Result};

/// Other code's device memory, which nobody can write or free while a submission holds it.
pub(crate) trait ForeignMemory: Sync {
    /// Has the submission hold it and wait for its writers, and returns its address.
    fn hold(&self, encoder: &Encoder) -> Result<Address>;
}

/// A range of memory. It is written only when it came from a `&mut impl Target`, or is
/// new.
#[derive(Clone, Copy)]
#[allow(missing_debug_implementations, reason = "users cannot name it")]
pub struct Operand<'a> {
    backing: Backing<'a>,
    offset: usize,
    pub(crate) bytes: usize,
    /// In elements.
    pub(crate) len: usize,
    /// Commands hold its region, but neither mark it nor wait for it.
    pub(crate) unordered: bool,
}

#[derive(Clone, Copy)]
enum Backing<'a> {
    Region(&'a Arc<Region>),
    Foreign(&'a dyn ForeignMemory),
}

impl<'a> Operand<'a> {
    pub(crate) fn whole(region: &'a Arc<Region>, len: usize) -> Self {
        Self {
            backing: Backing::Region(region),
            offset: 0,
            bytes: region.bytes(),
            len,
            unordered: false,
        }
    }

    pub(crate) fn foreign(memory: &'a dyn ForeignMemory, bytes: usize, len: usize) -> Self {
        Self {
            backing: Backing::Foreign(memory),
            offset: 0,
            bytes,
            len,
            unordered: false,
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

    /// The same memory, with `T`s as its elements.
    pub(crate) fn cast<T>(self) -> Result<Self> {
        let len = cast_len::<T>(self.address(), self.bytes)?;
        Ok(Self { len, ..self })
    }

    /// Where one of our own buffers or views starts.
    pub(crate) fn address(&self) -> Address {
        self.region().map_or(0, |region| region.address()) + self.offset as Address
    }

    pub(crate) fn region(&self) -> Option<&'a Arc<Region>> {
        match self.backing {
            Backing::Region(region) => Some(region),
            Backing::Foreign(_) => None,
        }
    }

    /// The engine of the `Gpu` that it belongs to, unless it is foreign.
    pub(super) fn engine(&self) -> Option<&'a Arc<Engine>> {
        self.region().map(|region| region.storage().engine())
    }

    pub(super) fn is_pinned(&self) -> bool {
        self.region().is_some_and(|it| it.storage().is_pinned())
    }
}

impl Encoder {
    /// Holds the memory, waits for the submissions that `access` conflicts with, and returns where
    /// the memory is.
    pub(crate) fn claim(&self, operand: Operand<'_>, access: Access) -> Result<Extent> {
        operand
            .engine()
            .map_or(Ok(()), |owner| self.require_own(owner, "buffer"))?;
        self.claim_of_any_gpu(operand, access)
    }

    pub(super) fn claim_of_any_gpu(&self, operand: Operand<'_>, access: Access) -> Result<Extent> {
        let start = match operand.backing {
            Backing::Region(region) => {
                match operand.unordered {
                    true => self.hold(region),
                    false => self.track(Arc::clone(region) as _, access)?,
                }
                region.address()
            }
            Backing::Foreign(memory) => memory.hold(self)?,
        };
        Ok(Extent {
            start: start + operand.offset as Address,
            bytes: operand.bytes,
            write: access == Access::Write,
            unordered: operand.unordered,
        })
    }
}
