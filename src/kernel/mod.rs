//! Modules, kernels, and launching them.

mod args;
mod launch;
mod module;

pub use args::{Arg, Args, ByValue};
pub(crate) use args::{ArgList, Rest};
pub use module::{Kernel, Module};
