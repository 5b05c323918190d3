//! Modules, kernels, and launching them.
//!
//! `load` turns source or an image into a [`Module`], and `module` finds the [`Kernel`]s in it.
//! Both handles share one `Code`, as does every submission that launches a kernel, so code is never
//! unloaded while it may run. `variable` exposes a module's global variables as buffers.
//!
//! The driver makes loading wait for an idle device, and stops every thread's launches meanwhile.
//! To keep that off the executor's threads, `loader` collects such calls, and makes them on its own
//! thread once the device has been drained. Growing the device's stack stalls in the same way, so
//! `stack` does it ahead of the launch that needs it.
//!
//! A launch is checked and enqueued by `launch`. Its arguments are converted by the traits in
//! `args`, from a tuple or from the run-time list in `dynamic`.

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
