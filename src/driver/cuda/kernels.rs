//! Launching the crate's own kernels, from `kernels.cu`.
//!
//! The driver's copy from host to host waits for the stream. Its fills repeat at most four bytes,
//! and in a graph each takes two places in the launch queue. A kernel has none of these faults.

use std::ffi::{CStr, c_void};
use std::ptr;

use cudarc::driver::sys;

use super::call;
use super::library::Optional;
use super::module::{find, load, prepare};
use crate::Result;
use crate::driver::{Address, Extent, FILL_BYTES, Image, Module, StreamRef};

const BLOCK: u32 = 256;
/// Enough blocks to fill the bus, and few enough that users' kernels keep the device.
const COPY_BLOCKS: usize = 16;
/// Enough blocks to write at the speed of device memory.
const FILL_BLOCKS: usize = 1024;

pub(super) struct Kernels {
    pub(super) module: Module,
    copy: usize,
    fill: usize,
    repeat: usize,
}

impl Kernels {
    pub(super) fn load(optional: &Optional) -> Result<Self> {
        let module = load(&Image::check(include_bytes!("kernels.ptx").into())?)?;
        // SAFETY: the function is of a module that is loaded.
        let ready = |name: &CStr| Ok(unsafe { prepare(optional, find(&module, name)?) }?.raw);
        let [copy, fill, repeat]: [Result<usize>; 3] = [c"copy", c"fill", c"repeat"].map(ready);
        Ok(Self {
            copy: copy?,
            fill: fill?,
            repeat: repeat?,
            module,
        })
    }

    /// # Safety
    ///
    /// As for `Driver::copy`.
    pub(super) unsafe fn copy(&self, to: Extent, from: Address, on: StreamRef<'_>) -> Result<()> {
        let args = [arg(&to.start), arg(&from), arg(&to.bytes)];
        // SAFETY: the caller's promise.
        unsafe { launch(self.copy, blocks(to.bytes, COPY_BLOCKS), args, on) }
    }

    /// # Safety
    ///
    /// As for `Driver::fill`.
    pub(super) unsafe fn fill(&self, to: Extent, element: &[u8], on: StreamRef<'_>) -> Result<()> {
        let fill = |start: Address, bytes: usize, part: &[u8]| {
            let (mut pattern, width) = ([0_u8; FILL_BYTES], part.len());
            pattern[..width].copy_from_slice(part);
            let args = [arg(&start), arg(&bytes), arg(&width), arg(&pattern)];
            // SAFETY: the range is part of `to`.
            unsafe { launch(self.fill, blocks(bytes, FILL_BLOCKS), args, on) }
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
        unsafe { launch(self.repeat, blocks(rest, FILL_BLOCKS), args, on) }
    }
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
    let (f, on, args, none) = (
        kernel as _,
        stream.0 as _,
        args.as_mut_ptr(),
        ptr::null_mut(),
    );
    // SAFETY: the caller's promise. The driver reads the arguments before it returns.
    unsafe {
        call!(cuLaunchKernel(
            f, blocks, 1, 1, BLOCK, 1, 1, 0, on, args, none
        ))
    }
}
