//! Memory as commands see it.

use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use super::encoder::Encoder;
use crate::driver::{Address, Extent};
use crate::runtime::Engine;
use crate::track::{Region, Tracked, Use, User, cast_len};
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
    pub(crate) fn engine(&self) -> Option<&'a Arc<Engine>> {
        self.region().map(|region| region.storage().engine())
    }

    /// The region, if this is all of it and its uses are ordered.
    pub(crate) fn as_whole(&self) -> Option<&'a Arc<Region>> {
        self.region()
            .filter(|region| region.bytes() == self.bytes && !self.unordered)
    }

    pub(super) fn is_variable(&self) -> bool {
        self.region()
            .is_some_and(|region| region.storage().module().is_some())
    }

    pub(crate) fn is_pinned(&self) -> bool {
        self.region()
            .is_some_and(|region| region.storage().is_pinned())
    }
}

impl Encoder {
    /// Holds the memory for the next command, waits for the submissions that this conflicts with,
    /// and returns where the memory is.
    pub(crate) fn claim(&self, operand: Operand<'_>, how: Use) -> Result<Extent> {
        self.claim_argument(operand, how, None)
    }

    /// Like `claim`, for a kernel. Its own `module`'s variables do not order it with that module's
    /// other kernels.
    pub(crate) fn claim_argument(
        &self,
        operand: Operand<'_>,
        how: Use,
        module: Option<&dyn Tracked>,
    ) -> Result<Extent> {
        self.require_own_buffer(operand)?;
        self.claim_for(self.user(), operand, how, module)
    }

    /// Like `claim`, for other code, which may use the memory at any time until the closure ends.
    pub(crate) fn claim_until_closed(&self, operand: Operand<'_>, how: Use) -> Result<Extent> {
        self.require_own_buffer(operand)?;
        let user = User {
            command: u64::MAX,
            ..self.user()
        };
        self.claim_for(user, operand, how, None)
    }

    /// Claims `to`, which may be of any `Gpu`, and has `command` write so many `bytes` of it.
    pub(super) fn write(
        &self,
        to: Operand<'_>,
        bytes: usize,
        command: impl FnOnce(Extent) -> Result<()>,
    ) -> Result<()> {
        let whole = to.as_whole().filter(|_| bytes == to.bytes);
        let how = whole.map_or(Use::Write, |_| Use::Overwrite);
        let target = self.claim_for(self.user(), to, how, None)?;
        if bytes == 0 {
            return Ok(());
        }
        command(target)?;
        // Only now, as a command that is refused leaves the contents as they were.
        match (whole, self.captured()) {
            (Some(region), Some(captured)) => captured.borrow_mut().renew(region),
            (Some(region), None) if region.needs_renewal() => {
                self.flush()?;
                region.renew();
            }
            _ => {}
        }
        Ok(())
    }

    pub(super) fn require_own_buffer(&self, operand: Operand<'_>) -> Result<()> {
        match operand.engine() {
            Some(owner) => self.require_own(owner, "buffer"),
            None => Ok(()),
        }
    }

    pub(super) fn claim_for(
        &self,
        user: User<'_>,
        operand: Operand<'_>,
        how: Use,
        running: Option<&dyn Tracked>,
    ) -> Result<Extent> {
        let start = match operand.backing {
            Backing::Region(region) if operand.unordered => {
                self.hold(region);
                region.address()
            }
            Backing::Region(region)
                if region.marks().is_ready_for(self.id, how) && !operand.is_variable() =>
            {
                region.address()
            }
            Backing::Region(region) => {
                // Kernels count as readers of their module, so they never wait for each other.
                let is_running = |module: &Arc<dyn Tracked>| {
                    running.is_some_and(|running| std::ptr::addr_eq(running, Arc::as_ptr(module)))
                };
                if let Some(module) = region
                    .storage()
                    .module()
                    .filter(|module| !is_running(module))
                {
                    self.track_for(user, module, Use::Write)?;
                }
                self.track_for(user, Arc::clone(region) as _, how)?;
                region.address()
            }
            Backing::Foreign(memory) => memory.hold(self)?,
        };
        Ok(Extent {
            start: start + operand.offset as Address,
            bytes: operand.bytes,
            write: how != Use::Read,
            unordered: operand.unordered,
        })
    }
}
