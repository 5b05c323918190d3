//! Asking the driver what kind of memory an address points to.

use cudarc::driver::sys;

use super::status::call;
use crate::Result;
use crate::driver::Address;

/// The `CUmemorytype` of an address, or zero if the driver does not know it.
pub(super) fn memory_type(address: Address) -> Result<u32> {
    let mut name = sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
    let mut kind = 0_u32;
    let mut answer = (&raw mut kind).cast();
    // SAFETY: the attribute has 32 bits. The call for one attribute would refuse an unknown address.
    unsafe { call!(cuPointerGetAttributes(1, &mut name, &mut answer, address)) }.map(|()| kind)
}

/// Whether `range` lies in one allocation of pinned memory, which kernels reach at the same addresses.
pub(super) fn is_pinned(range: std::ops::Range<Address>) -> Result<bool> {
    use sys::CUpointer_attribute as Attribute;
    if memory_type(range.start)? != sys::CUmemorytype::CU_MEMORYTYPE_HOST as u32 {
        return Ok(false);
    }
    let mut names = [
        Attribute::CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
        Attribute::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        Attribute::CU_POINTER_ATTRIBUTE_RANGE_SIZE,
    ];
    let mut values = [0_u64; 3];
    let mut answers = values
        .each_mut()
        .map(|value| std::ptr::from_mut(value).cast());
    // SAFETY: each of the three attributes has 64 bits.
    unsafe {
        call!(cuPointerGetAttributes(
            3,
            names.as_mut_ptr(),
            answers.as_mut_ptr(),
            range.start
        ))
    }?;
    let [on_device, start, bytes] = values;
    Ok(on_device == range.start && range.end <= start + bytes)
}
