//! The sizes and alignments of buffers.

use std::any::type_name;

use crate::driver::Address;
use crate::{Error, Result};

/// A host buffer of this size or more starts at a multiple of it, as `O_DIRECT` needs.
pub(crate) const PAGE: usize = 4096;
/// Every buffer that is not a part of another starts at a multiple of this.
pub(crate) const ALIGNMENT: usize = 256;

/// The size in bytes of `len` elements. Fails if that overflows, or if `T` needs more alignment
/// than buffers have.
pub(crate) fn byte_size<T>(len: usize) -> Result<usize> {
    let name = type_name::<T>();
    if align_of::<T>() > ALIGNMENT {
        return Err(Error::invalid(format!(
            "{name} needs an alignment above {ALIGNMENT} bytes, the most that buffers have"
        )));
    }
    len.checked_mul(size_of::<T>())
        .filter(|&bytes| bytes <= isize::MAX as usize - ALIGNMENT)
        .ok_or_else(|| Error::invalid(format!("the size of {len} elements of {name} overflows")))
}

/// How many `T`s the memory holds. Fails if its size or its alignment does not suit `T`.
pub(crate) fn cast_len<T>(address: Address, bytes: usize) -> Result<usize> {
    let name = type_name::<T>();
    let size = size_of::<T>();
    let align = align_of::<T>();
    byte_size::<T>(0)?;
    if size == 0 || !bytes.is_multiple_of(size) {
        let message = format!("{bytes} bytes are not a whole number of {name}, which has {size}");
        return Err(Error::invalid(message));
    }
    if !address.is_multiple_of(align as Address) {
        let message = format!("the memory is not aligned to {align} bytes, as {name} needs");
        return Err(Error::invalid(message));
    }
    Ok(bytes / size)
}
