//! A deep stack for NVIDIA's compilers.
//!
//! NVRTC and the driver's compiler recurse as deeply as the code nests, by 1.6 KiB for each
//! `else if`, and an overflow aborts the process.

use crate::{Error, Result};

/// Only the pages that a compiler touches take memory.
const STACK_BYTES: usize = 256 << 20;

/// Runs `call` on a new thread with a deep stack, and waits for it.
pub(super) fn with_deep_stack<T: Send>(call: impl FnOnce() -> T + Send) -> Result<T> {
    let mut call = Some(call);
    let mut value = None;
    let started = run(&mut || value = call.take().map(|call| call()));
    started.map_err(|error| Error::other(error).during("starting a compiler's thread"))?;
    value.ok_or_else(|| Error::other("a compiler's thread panicked"))
}

/// Runs `call` on a thread whose stack is mapped by hand.
///
/// After `mlockall`, Linux would fill and lock all of an ordinary thread's stack. This stack is
/// mapped with no access and unlocked first, so it stays empty.
#[cfg(target_os = "linux")]
fn run(mut call: &mut (dyn FnMut() + Send)) -> std::io::Result<()> {
    use std::ffi::c_void;
    use std::{io, mem, ptr};

    /// A multiple of every page size.
    const GUARD_BYTES: usize = 64 << 10;

    extern "C" fn start(call: *mut c_void) -> *mut c_void {
        // SAFETY: `run` passes its own argument, and joins this thread before it returns.
        crate::sync::contain(unsafe { &mut **call.cast::<&mut (dyn FnMut() + Send)>() });
        ptr::null_mut()
    }

    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | libc::MAP_STACK;
    let bytes = GUARD_BYTES + STACK_BYTES;
    // SAFETY: the mapping is ours, and is unmapped only after the thread that ran on it is joined.
    unsafe {
        let mapping = libc::mmap(ptr::null_mut(), bytes, libc::PROT_NONE, flags, -1, 0);
        if mapping == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        libc::munlock(mapping, bytes);
        let stack = mapping.byte_add(GUARD_BYTES);
        let mut attributes = mem::zeroed();
        let mut thread = mem::zeroed();
        libc::pthread_attr_init(&mut attributes);
        libc::pthread_attr_setstack(&mut attributes, stack, STACK_BYTES);
        let code = match libc::mprotect(stack, STACK_BYTES, libc::PROT_READ | libc::PROT_WRITE) {
            0 => libc::pthread_create(&mut thread, &attributes, start, (&raw mut call).cast()),
            _ => libc::ENOMEM,
        };
        if code == 0 {
            libc::pthread_join(thread, ptr::null_mut());
        }
        libc::pthread_attr_destroy(&mut attributes);
        libc::munmap(mapping, bytes);
        match code {
            0 => Ok(()),
            code => Err(io::Error::from_raw_os_error(code)),
        }
    }
}

#[cfg(not(target_os = "linux"))]
fn run(call: &mut (dyn FnMut() + Send)) -> std::io::Result<()> {
    let builder = std::thread::Builder::new().stack_size(STACK_BYTES);
    std::thread::scope(|scope| {
        builder
            .spawn_scoped(scope, call)
            .map(|thread| _ = thread.join())
    })
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use super::with_deep_stack;

    #[test]
    fn it_has_room_for_far_more_than_an_ordinary_thread() {
        fn descend(depth: usize) -> usize {
            let frame = black_box([1_u8; 4096]);
            depth.checked_sub(1).map_or(0, |depth| {
                descend(depth) + usize::from(black_box(&frame)[0])
            })
        }
        assert_eq!(with_deep_stack(|| descend(4096)).unwrap(), 4096);
    }
}
