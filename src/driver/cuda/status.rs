//! Turning the driver's status codes into errors.

use super::log;
use crate::{Error, Result};

/// Calls a function of cudarc's `sys`, which must be in scope, and names the function in any error.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::driver::cuda::status::check(stringify!($function), sys::$function($($argument),*) as u32)
    };
}
pub(super) use call;

/// Turns the status `code` that `function` returned into a `Result`.
#[inline]
pub(super) fn check(function: &str, code: u32) -> Result<()> {
    match code {
        0 => Ok(()),
        _ => Err(refusal(function, code)),
    }
}

/// Makes the error for a failed call, with the reason from the driver's log if there is one.
#[cold]
fn refusal(function: &str, code: u32) -> Error {
    let error = Error::driver(function, code);
    match log::reason(function, code) {
        Some(reason) => error.with_detail(format_args!("the driver says: {reason}")),
        None => error,
    }
}
