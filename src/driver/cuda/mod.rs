//! The real device, through cudarc's raw bindings.
//!
//! cudarc's safe calls first return any error that an earlier `Drop` stored, and skip their own
//! work, so ours go through `sys`.

mod bindings;
mod calls;
mod chain;
mod context;
mod exit;
mod graph;
mod green;
mod headers;
mod kernels;
mod launch;
mod library;
mod log;
mod module;
#[cfg(feature = "nccl")]
mod nccl;
mod nvrtc;
mod peers;
mod pinned;
mod pool;
mod stack;
mod standard;

pub(crate) use context::{ContextSource, Cuda};
pub(crate) use exit::PendingCall;

use cudarc::driver::sys;

use super::Address;
use crate::{Error, Result};

/// Calls a driver function, and names it in the error.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::driver::cuda::check(stringify!($function), sys::$function($($argument),*) as u32)
    };
}
use call;

#[inline]
fn check(function: &str, code: u32) -> Result<()> {
    match code {
        0 => Ok(()),
        _ => Err(refusal(function, code)),
    }
}

#[cold]
fn refusal(function: &str, code: u32) -> Error {
    let error = Error::driver(function, code);
    match log::reason(function, code) {
        Some(reason) => error.with_detail(format_args!("the driver says: {reason}")),
        None => error,
    }
}

/// The `CUmemorytype` of an address, or zero if the driver does not know it.
fn memory_type(address: Address) -> Result<u32> {
    let mut name = sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
    let mut kind = 0_u32;
    let mut answer = (&raw mut kind).cast();
    // SAFETY: the attribute has 32 bits. The call for one attribute would refuse an unknown address.
    unsafe { call!(cuPointerGetAttributes(1, &mut name, &mut answer, address)) }.map(|()| kind)
}
