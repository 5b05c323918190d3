//! The crate's own copy and fill kernels, from `kernels.cu`.
//!
//! A kernel avoids these drawbacks of the driver's own calls:
//!
//! - A copy from host to host makes the calling thread wait for the stream.
//! - A memset repeats at most four bytes, and in a graph takes two entries of the launch queue.
//! - A scattered copy takes a command for each range, or blocks.
//! - The copy engines ignore stream priority.

use std::ffi::{CStr, c_void};
use std::ptr;

use cudarc::driver::sys;

use super::launch::KernelCall;
use super::library::Optional;
use super::module::{assemble, find, load, prepare};
use super::status::call;
use crate::Result;
use crate::driver::{
    Address, Command, Extent, FILL_BYTES, Image, LaunchConfig, Module, OccupancyCache, Operation,
    Span, StreamRef,
};

const BLOCK: u32 = 256;
/// Enough blocks to fill the bus, and few enough that users' kernels keep the device.
const BUS_BLOCKS: usize = 24;
/// Enough blocks to write at the speed of device memory.
const DEVICE_BLOCKS: usize = 1024;

/// The loaded module, and the `CUfunction` of each of its kernels.
pub(super) struct Kernels {
    pub(super) module: Module,
    copy: usize,
    copy_rows: usize,
    copy_spans: usize,
    fill: usize,
    fill_bytes: usize,
    repeat: usize,
    nothing: usize,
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
        let names = [
            c"copy",
            c"copy_rows",
            c"copy_spans",
            c"fill",
            c"fill_bytes",
            c"repeat",
            c"nothing",
        ];
        let mut functions = [0; 7];
        let readied = names
            .iter()
            .zip(&mut functions)
            .try_for_each(|(name, function)| ready(name).map(|raw| *function = raw));
        if let Err(error) = readied {
            _ = super::module::unload(optional, module.library);
            return Err(error);
        }
        let [
            copy,
            copy_rows,
            copy_spans,
            fill,
            fill_bytes,
            repeat,
            nothing,
        ] = functions;
        Ok(Self {
            copy,
            copy_rows,
            copy_spans,
            fill,
            fill_bytes,
            repeat,
            nothing,
            module,
        })
    }

    /// Calls `each` with the kernels that carry out `command`, in order. There is exactly one if
    /// [`Command::fits_in_node`] holds.
    pub(super) fn of(
        &self,
        command: Command<'_>,
        mut each: impl FnMut(KernelCall<'_>) -> Result<()>,
    ) -> Result<()> {
        let mut call = |function, blocks: u32, arguments: &mut [*mut c_void]| {
            each(KernelCall {
                function,
                config: &LaunchConfig::new(blocks, BLOCK),
                arguments,
            })
        };
        match command.operation {
            Operation::Launch {
                function, config, ..
            } => KernelCall::lend(function, &config, command.arguments, each),
            Operation::Copy { to, from, .. } => {
                let arguments = &mut [arg(&to.start), arg(&from.start), arg(&to.bytes)];
                call(self.copy, blocks(to.bytes, BUS_BLOCKS), arguments)
            }
            Operation::CopyRows {
                to,
                from,
                width,
                rows,
                on_host,
            } => {
                let arguments = &mut [
                    arg(&to.extent.start),
                    arg(&to.pitch),
                    arg(&from.extent.start),
                    arg(&from.pitch),
                    arg(&width),
                    arg(&rows),
                ];
                call(
                    self.copy_rows,
                    blocks(width * rows, most_blocks(on_host)),
                    arguments,
                )
            }
            Operation::CopySpans {
                to,
                from,
                table,
                on_host,
            } => {
                const WARP: usize = 32;
                let count = table.bytes / size_of::<Span>();
                let blocks = (count * WARP)
                    .div_ceil(BLOCK as usize)
                    .min(most_blocks(on_host));
                let arguments = &mut [
                    arg(&to.start),
                    arg(&from.start),
                    arg(&table.start),
                    arg(&count),
                ];
                call(self.copy_spans, blocks as u32, arguments)
            }
            Operation::Fill { to } => self.of_fill(to, command.arguments.all_bytes(), call),
        }
    }

    /// Calls `call` with the function, block count and arguments of each kernel of a fill.
    fn of_fill(
        &self,
        to: Extent,
        element: &[u8],
        mut call: impl FnMut(usize, u32, &mut [*mut c_void]) -> Result<()>,
    ) -> Result<()> {
        if let &[byte] = element {
            let value = u32::from(byte);
            let arguments = &mut [arg(&to.start), arg(&to.bytes), arg(&value)];
            return call(self.fill_bytes, blocks(to.bytes, DEVICE_BLOCKS), arguments);
        }
        let mut fill = |start: Address, bytes: usize, part: &[u8]| {
            let mut pattern = [0_u8; FILL_BYTES];
            let width = part.len();
            pattern[..width].copy_from_slice(part);
            let arguments = &mut [arg(&start), arg(&bytes), arg(&width), arg(&pattern)];
            call(self.fill, blocks(bytes, DEVICE_BLOCKS), arguments)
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
        call(
            self.repeat,
            blocks(rest, DEVICE_BLOCKS),
            &mut [arg(&next), arg(&rest), arg(&width)],
        )
    }

    /// Gives `with` a kernel that does nothing.
    pub(super) fn nothing<T>(&self, with: impl FnOnce(KernelCall<'_>) -> T) -> T {
        with(KernelCall {
            function: self.nothing,
            config: &LaunchConfig::new(1, 1),
            arguments: &mut [],
        })
    }
}

/// Fills with the driver's own call, if it has one for an element of this size.
///
/// # Safety
///
/// As for `Driver::issue`.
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

/// Returns enough blocks to give each thread 16 bytes, but no more than `most`.
fn blocks(bytes: usize, most: usize) -> u32 {
    bytes.div_ceil(16 * BLOCK as usize).clamp(1, most) as u32
}

fn arg<T>(value: &T) -> *mut c_void {
    ptr::from_ref(value).cast_mut().cast()
}

#[cfg(test)]
mod tests {

    #[test]
    fn they_load_on_the_oldest_device_that_cuda_12_supports() {
        assert!(include_str!("kernels.ptx").contains("\n.target sm_50\n"));
    }
}
