//! Putting one command on a stream by itself: as a kernel, or as the driver's own copy or memset.

use cudarc::driver::sys;

use super::context::Cuda;
use super::kernels;
use super::launch::KernelCall;
use super::status::call;
use crate::Result;
use crate::driver::{Command, MemoryCalls, Operation, Route, StreamRef};

/// Enqueues one command on `stream`.
///
/// # Safety
///
/// The command's memory and kernel must stay valid until the device has finished with them.
pub(super) unsafe fn issue(cuda: &Cuda, command: Command<'_>, stream: StreamRef<'_>) -> Result<()> {
    // SAFETY: the caller's promise.
    let launch = |kernel: KernelCall<'_>| unsafe { kernel.launch(&cuda.optional, stream) };
    // SAFETY: the caller's promise.
    let copy = |to, from, bytes| unsafe { call!(cuMemcpyAsync(to, from, bytes, stream.0 as _)) };
    match (command.operation, cuda.kernels()) {
        (
            Operation::Launch {
                function, config, ..
            },
            _,
        ) => KernelCall::lend(function, &config, command.arguments, launch),
        (
            Operation::Copy {
                to,
                from,
                route: Route::Engine | Route::Either,
            },
            _,
        ) => copy(to.start, from.start, to.bytes),
        (_, Ok(kernels)) => kernels.of(command, launch),
        // The driver could not load our kernels, so its own calls do what they can.
        (Operation::Copy { to, from, .. }, Err(_))
            if cuda.is_device_memory(to.start)? || cuda.is_device_memory(from.start)? =>
        {
            copy(to.start, from.start, to.bytes)
        }
        (Operation::Fill { to }, Err(cause)) => {
            // SAFETY: the caller's promise.
            unsafe { kernels::memset(to, command.arguments.all_bytes(), stream) }
                .unwrap_or(Err(cause.clone()))
        }
        (_, Err(cause)) => Err(cause.clone()),
    }
}
