//! Launching the crate's own kernels, from `kernels.cu`.
//!
//! The driver's copy from host to host waits for the stream. Its fills repeat at most four bytes,
//! and in a graph each takes two places in the launch queue. Its scattered copies take a
//! command for each range, or block. Its copy engines ignore priority. A kernel has none of
//! these faults.

use std::ffi::{CStr, c_void};
use std::ptr;

use cudarc::driver::sys;

use super::call;
use super::library::Optional;
use super::module::{assemble, find, load, prepare};
use crate::Result;
use crate::driver::{
    Address, Extent, FILL_BYTES, Image, Module, OccupancyCache, Pitched, Span, StreamRef,
};

const BLOCK: u32 = 256;
/// Enough blocks to fill the bus, and few enough that users' kernels keep the device.
const BUS_BLOCKS: usize = 24;
/// Enough blocks to write at the speed of device memory.
const DEVICE_BLOCKS: usize = 1024;

pub(super) struct Kernels {
    pub(super) module: Module,
    copy: usize,
    copy_rows: usize,
    copy_spans: usize,
    fill: usize,
    repeat: usize,
}

impl Kernels {
    pub(super) fn load(optional: &Optional) -> Result<Self> {
        let image = Image::check(include_bytes!("kernels.ptx").into())?;
        let module = load(optional, assemble(optional, image)?)?;
        let ready = |name: &CStr| {
            let function = find(&module, name)?;
            // SAFETY: the function is of a module that is loaded.
            unsafe { prepare(optional, function, &mut OccupancyCache::default()) }.map(|it| it.raw)
        };
        Ok(Self {
            copy: ready(c"copy")?,
            copy_rows: ready(c"copy_rows")?,
            copy_spans: ready(c"copy_spans")?,
            fill: ready(c"fill")?,
            repeat: ready(c"repeat")?,
            module,
        })
    }

    /// # Safety
    ///
    /// As for `Driver::copy`.
    pub(super) unsafe fn copy(&self, to: Extent, from: Address, on: StreamRef<'_>) -> Result<()> {
        let args = [arg(&to.start), arg(&from), arg(&to.bytes)];
        // SAFETY: the caller's promise.
        unsafe { launch(self.copy, blocks(to.bytes, BUS_BLOCKS), args, on) }
    }

    /// # Safety
    ///
    /// As for `Driver::copy_rows`.
    pub(super) unsafe fn copy_rows(
        &self,
        to: Pitched,
        from: Pitched,
        [width, rows]: [usize; 2],
        on_host: bool,
        on: StreamRef<'_>,
    ) -> Result<()> {
        let target = to.extent.start;
        let source = from.extent.start;
        let args = [
            arg(&target),
            arg(&to.pitch),
            arg(&source),
            arg(&from.pitch),
            arg(&width),
            arg(&rows),
        ];
        // SAFETY: the caller's promise.
        unsafe {
            launch(
                self.copy_rows,
                blocks(width * rows, most_blocks(on_host)),
                args,
                on,
            )
        }
    }

    /// # Safety
    ///
    /// As for `Driver::copy_spans`.
    pub(super) unsafe fn copy_spans(
        &self,
        [to, from, table]: [Extent; 3],
        on_host: bool,
        on: StreamRef<'_>,
    ) -> Result<()> {
        const WARP: usize = 32;
        let count = table.bytes / size_of::<Span>();
        let blocks = (count * WARP)
            .div_ceil(BLOCK as usize)
            .min(most_blocks(on_host));
        let args = [
            arg(&to.start),
            arg(&from.start),
            arg(&table.start),
            arg(&count),
        ];
        // SAFETY: the caller's promise.
        unsafe { launch(self.copy_spans, blocks as u32, args, on) }
    }

    /// # Safety
    ///
    /// As for `Driver::fill`.
    pub(super) unsafe fn fill(&self, to: Extent, element: &[u8], on: StreamRef<'_>) -> Result<()> {
        let fill = |start: Address, bytes: usize, part: &[u8]| {
            let mut pattern = [0_u8; FILL_BYTES];
            let width = part.len();
            pattern[..width].copy_from_slice(part);
            let args = [arg(&start), arg(&bytes), arg(&width), arg(&pattern)];
            // SAFETY: the range is part of `to`.
            unsafe { launch(self.fill, blocks(bytes, DEVICE_BLOCKS), args, on) }
        };
        let width = element.len();
        if width <= FILL_BYTES {
            return fill(to.start, to.bytes, element);
        }
        // The first element is written a part at a time, and the others are copied from it.
        let mut next = to.start;
        for part in element.chunks(FILL_BYTES) {
            fill(next, part.len(), part)?;
            next += part.len() as Address;
        }
        let rest = to.bytes - width;
        let args = [arg(&next), arg(&rest), arg(&width)];
        // SAFETY: the range is the rest of `to`.
        unsafe { launch(self.repeat, blocks(rest, DEVICE_BLOCKS), args, on) }
    }
}

/// Fills with the driver's own call, if it has one for an element of this size.
///
/// # Safety
///
/// As for `Driver::fill`.
pub(super) unsafe fn memset(to: Extent, element: &[u8], on: StreamRef<'_>) -> Option<Result<()>> {
    let count = to.bytes / element.len();
    let on = on.0 as _;
    // SAFETY: the caller's promise.
    unsafe {
        Some(match *element {
            [byte] => call!(cuMemsetD8Async(to.start, byte, count, on)),
            [a, b] => call!(cuMemsetD16Async(
                to.start,
                u16::from_ne_bytes([a, b]),
                count,
                on
            )),
            [a, b, c, d] => call!(cuMemsetD32Async(
                to.start,
                u32::from_ne_bytes([a, b, c, d]),
                count,
                on
            )),
            _ => return None,
        })
    }
}

fn most_blocks(on_host: bool) -> usize {
    if on_host { BUS_BLOCKS } else { DEVICE_BLOCKS }
}

/// A thread for every 16 bytes, up to `most` blocks.
fn blocks(bytes: usize, most: usize) -> u32 {
    bytes.div_ceil(16 * BLOCK as usize).clamp(1, most) as u32
}

fn arg<T>(value: &T) -> *mut c_void {
    ptr::from_ref(value).cast_mut().cast()
}

/// # Safety
///
/// The arguments are those of the kernel, and the memory that they name stays valid.
unsafe fn launch<const N: usize>(
    kernel: usize,
    blocks: u32,
    mut args: [*mut c_void; N],
    stream: StreamRef<'_>,
) -> Result<()> {
    let f = kernel as _;
    let on = stream.0 as _;
    let args = args.as_mut_ptr();
    let none = ptr::null_mut();
    // SAFETY: the caller's promise. The driver reads the arguments before it returns.
    unsafe {
        call!(cuLaunchKernel(
            f, blocks, 1, 1, BLOCK, 1, 1, 0, on, args, none
        ))
    }
}

#[cfg(test)]
mod tests {

    #[test]
    fn they_load_on_the_oldest_device_that_cuda_12_supports() {
        assert!(include_str!("kernels.ptx").contains("\n.target sm_50\n"));
    }
}
