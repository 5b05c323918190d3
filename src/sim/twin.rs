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

/// One launch of a kernel, as its host twin sees it. Arguments are counted from 0.
///
/// An error from any method names what is wrong. Return it, and it reaches the test's `.await`.
pub struct Launch<'a> {
    config: &'a LaunchConfig,
    params: &'a Params,
    pub(super) step: &'a Step,
    device: &'a Weak<Device>,
    /// The memory that has been lent to the twin, and whether for writing.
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
    pub fn config(&self) -> LaunchConfig {
        *self.config
    }

    /// Returns an argument that was passed by value.
    pub fn value<T: CheckedBitPattern + 'static>(&self, index: usize) -> Result<T> {
        let (bytes, _) = self.argument::<T>(index, false)?;
        let value = bytemuck::checked::try_pod_read_unaligned(bytes);
        value.map_err(|error| Error::invalid(format!("argument {index}: {error}")))
    }

    /// Returns the elements of a buffer, view or slot. A null pointer has none.
    pub fn slice<T: Pod>(&self, index: usize) -> Result<&[T]> {
        let (start, len) = self.lend::<T>(index, false)?;
        // SAFETY: the memory is allocated while the launch runs, and is not lent for writing.
        Ok(unsafe { slice::from_raw_parts(start, len) })
    }

    /// Returns the elements of a buffer, view or slot that was passed as `&mut`. Ask only once.
    #[allow(clippy::mut_from_ref, reason = "borrows are checked at run time")]
    pub fn slice_mut<T: Pod>(&self, index: usize) -> Result<&mut [T]> {
        let (start, len) = self.lend::<T>(index, true)?;
        // SAFETY: the memory is allocated and busy while the launch runs, and is not lent.
        Ok(unsafe { slice::from_raw_parts_mut(start, len) })
    }

    /// Returns the elements of a [variable](super::Simulator::variable). Ask only once.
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

    fn lend<T: Pod>(&self, index: usize, write: bool) -> Result<(*mut T, usize)> {
        let extent = self.argument::<T>(index, true)?.1.expect("it is a pointer");
        if write && !extent.write {
            let message = format!("argument {index} was passed as `&`, so it must not be written");
            return Err(Error::invalid(message));
        }
        self.borrow(extent, write, format_args!("argument {index}"))
    }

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
