//! Modules, kernels, and launching them.

mod args;
mod image;
mod launch;
mod module;

pub use args::{Arg, Args, ByValue};
pub use module::{Kernel, Module};
