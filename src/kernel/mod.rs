//! Modules, kernels, and launching them.

mod args;
mod dynamic;
mod launch;
mod load;
mod loader;
mod module;
mod stack;
mod variable;

pub use args::{Arg, Args, ByValue};
pub(crate) use args::{ArgList, Rest};
pub use dynamic::DynArgs;
pub(crate) use loader::Loader;
pub use module::{Kernel, Module};
