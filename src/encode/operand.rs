//! Memory as commands see it, and claiming it for a command.
//!
//! To *claim* an [`Operand`] is to hold its memory, mark the use, and order the stream after
//! conflicting work. A claim returns the [`Extent`], the addresses to put in the command.

use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use super::encoder::Encoder;
use crate::driver::{Address, Extent};
use crate::runtime::Engine;
use crate::track::{Region, Tracked, Use, User, cast_len};
use crate::{Error, Result};

/// Other code's device memory, which nobody can write or free while a submission holds it.
pub(crate) trait ForeignMemory: Sync {
    /// Has the submission hold the memory and wait for its writers. Returns the memory's address.
    fn hold(&self, encoder: &Encoder) -> Result<Address>;
}

/// A range of a buffer or of foreign memory, as a command is given it.
///
/// A command writes an operand only if it came from a `&mut impl Target`, or belongs to a new
/// buffer.
#[derive(Clone, Copy)]
#[allow(missing_debug_implementations, reason = "users cannot name it")]
pub struct Operand<'a> {
    backing: Backing<'a>,
    /// Where the range starts in its backing memory, in bytes.
    offset: usize,
    pub(crate) bytes: usize,
    /// The length in elements.
    pub(crate) len: usize,
    /// Whether commands only hold the region, and neither mark it nor wait for its other users.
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

    /// Narrows the operand to a `range` of its elements, which are `T`s. Fails if the range is out
    /// of bounds.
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

    /// Views the memory as bytes.
    pub(crate) fn as_bytes(self) -> Self {
        let len = self.bytes;
        Self { len, ..self }
    }

    /// Views the memory as `T`s. Fails if its size or its alignment does not suit them.
    pub(crate) fn cast<T>(self) -> Result<Self> {
        let len = cast_len::<T>(self.address(), self.bytes)?;
        Ok(Self { len, ..self })
    }

    /// The start address. It is meaningless for foreign memory, whose address is known only once it
    /// is held.
    pub(crate) fn address(&self) -> Address {
        self.region().map_or(0, |region| region.address()) + self.offset as Address
    }

    pub(crate) fn region(&self) -> Option<&'a Arc<Region>> {
        match self.backing {
            Backing::Region(region) => Some(region),
            Backing::Foreign(_) => None,
        }
    }

    /// The engine of the `Gpu` that owns the memory, or `None` for foreign memory.
    pub(crate) fn engine(&self) -> Option<&'a Arc<Engine>> {
        self.region().map(|region| region.storage().engine())
    }

    /// The region, if the operand covers all of it and is not `unordered`.
    pub(crate) fn as_whole(&self) -> Option<&'a Arc<Region>> {
        self.region()
            .filter(|region| region.bytes() == self.bytes && !self.unordered)
    }

    /// Whether the memory is a module's global variable.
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

    /// Claims a kernel's argument. `module` is the kernel's module. If the argument is one of that
    /// module's own variables, the launch is not ordered with the module's other kernels.
    pub(crate) fn claim_argument(
        &self,
        operand: Operand<'_>,
        how: Use,
        module: Option<&dyn Tracked>,
    ) -> Result<Extent> {
        self.require_own_buffer(operand)?;
        self.claim_for(self.user(), operand, how, module)
    }

    /// Claims memory for other code, which may use it at any time until the closure ends, and not
    /// only in the next command.
    pub(crate) fn claim_until_closed(&self, operand: Operand<'_>, how: Use) -> Result<Extent> {
        self.require_own_buffer(operand)?;
        let user = User {
            command: u64::MAX,
            ..self.user()
        };
        self.claim_for(user, operand, how, None)
    }

    /// Claims `to`, which may belong to any `Gpu`, and has `command` write so many `bytes` of it.
    /// If that overwrites a whole region, the region no longer depends on its earlier contents'
    /// sources.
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
        // The region is renewed only after the driver has accepted the command, because a command
        // that is refused leaves the old contents.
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

    /// Claims memory of any `Gpu` for the command `user`. `running` is the module of the kernel
    /// that is being launched, if any.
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
                // Any kernel of a module may use its variables, and is marked as a reader of the
                // module. So a use of a variable is marked as a write of the module, which orders
                // it with all those kernels, while they never wait for each other.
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
