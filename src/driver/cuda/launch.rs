//! Launching one kernel: laying out its arguments, and choosing the driver's call.

use std::ffi::c_void;
use std::ptr;

use cudarc::driver::sys;
use smallvec::SmallVec;

use super::abi::{Attribute, Extended};
use super::library::Optional;
use super::status::{call, check};
use crate::Result;
use crate::driver::{Arguments, Dim, LaunchConfig, StreamRef};
use crate::error::code::NOT_SUPPORTED;

/// Part of an argument that needs more alignment than `Params` gives, as a tensor map does.
#[derive(Clone, Copy)]
#[repr(align(128))]
struct Aligned([u8; 128]);

/// A kernel with its shape and its arguments, as the driver takes them.
pub(super) struct KernelCall<'a> {
    pub(super) function: usize,
    pub(super) config: &'a LaunchConfig,
    /// A pointer to each argument. The values outlive `'a`.
    pub(super) arguments: &'a mut [*mut c_void],
}

impl KernelCall<'_> {
    /// Builds the call of a user's kernel, and passes it to `with`. The call points into locals of
    /// this function, so it cannot be returned.
    pub(super) fn lend<T>(
        function: usize,
        config: &LaunchConfig,
        arguments: Arguments<'_>,
        with: impl FnOnce(KernelCall<'_>) -> T,
    ) -> T {
        let mut pointers = SmallVec::<[*mut c_void; 16]>::new();
        let mut copies = Vec::new();
        for param in arguments.list() {
            let bytes = arguments.bytes(param);
            if param.tag.align <= 8 || param.memory.is_some() {
                pointers.push(bytes.as_ptr().cast_mut().cast());
                continue;
            }
            // `Params` aligns only to 8 bytes, so a value that needs more is copied.
            let mut copy = vec![Aligned([0; 128]); bytes.len().div_ceil(128)];
            for (to, from) in copy.iter_mut().zip(bytes.chunks(128)) {
                to.0[..from.len()].copy_from_slice(from);
            }
            pointers.push(copy.as_mut_ptr().cast());
            copies.push(copy);
        }
        with(KernelCall {
            function,
            config,
            arguments: &mut pointers,
        })
    }

    /// Enqueues the kernel on `stream`.
    ///
    /// # Safety
    ///
    /// The kernel, and all memory that its arguments point to, must stay valid until it has ended.
    pub(super) unsafe fn launch(self, optional: &Optional, stream: StreamRef<'_>) -> Result<()> {
        let f = self.function as _;
        let args = self.arguments.as_mut_ptr();
        let none = ptr::null_mut();
        let LaunchConfig {
            grid: g,
            block: b,
            shared_memory,
            ..
        } = *self.config;
        if !self.config.has_attributes() {
            let on = stream.0 as _;
            // SAFETY: the caller's promise. The driver only reads the arguments, before it returns.
            return unsafe {
                call!(cuLaunchKernel(
                    f,
                    g.x,
                    g.y,
                    g.z,
                    b.x,
                    b.y,
                    b.z,
                    shared_memory,
                    on,
                    args,
                    none
                ))
            };
        }
        let attributes = attributes(self.config);
        let extended = Extended {
            grid: [g.x, g.y, g.z],
            block: [b.x, b.y, b.z],
            shared_memory,
            stream: stream.0,
            attributes: attributes.as_ptr(),
            count: attributes.len() as u32,
        };
        // SAFETY: as above.
        let launch = optional
            .launch
            .map(|launch| unsafe { launch(&extended, f, args, none) });
        check("cuLaunchKernelEx", launch.unwrap_or(NOT_SUPPORTED))
    }
}

/// Returns the launch attributes that `config` asks for.
fn attributes(config: &LaunchConfig) -> SmallVec<[Attribute; 3]> {
    const COOPERATIVE: u32 = 2;
    const CLUSTER: u32 = 4;
    const PROGRAMMATIC: u32 = 6;
    let wanted = [
        config.cooperative.then_some((COOPERATIVE, [1, 0, 0])),
        config.cluster.map(|Dim { x, y, z }| (CLUSTER, [x, y, z])),
        config.programmatic.then_some((PROGRAMMATIC, [1, 0, 0])),
    ];
    let attribute = |(id, words): (u32, [u32; 3])| Attribute {
        id,
        padding: 0,
        value: std::array::from_fn(|index| words.get(index).copied().unwrap_or(0)),
    };
    wanted.into_iter().flatten().map(attribute).collect()
}
