//! The [`Driver`](super::Driver) for a real device.
//!
//! It calls cudarc's raw bindings in `sys`. cudarc's safe calls first return any error that an
//! earlier `Drop` stored, and skip their own work, so they could fail for reasons that have nothing
//! to do with the crate.
//!
//! Each file imports only from the rows below it, and from files to its right in its own row.
//!
//! | Files | Job |
//! |---|---|
//! | `calls` | The trait's methods. Short ones are written there, and the rest call the files below. |
//! | `issue`, `chain`, `peers` | Jobs that need the open context. |
//! | `context` | [`Cuda`] itself: opening a context, what is kept with it, and closing it. |
//! | `kernels`, `launch` | The crate's own copy and fill kernels, and launching any kernel. |
//! | `module`, `nvrtc`, `standard`, `headers`, `stack` | Loading and compiling code. |
//! | `graph`, `green`, `pinned`, `pool`, `pointer`, `nccl` | One feature of CUDA each. |
//! | `library`, `bindings`, `abi` | Finding the driver, and the functions and structs that cudarc may lack. |
//! | `status`, `log` | Turning status codes into errors. |
//! | `exit` | Keeping the crate's threads out of the driver while the process exits. |

mod abi;
mod bindings;
mod calls;
mod chain;
mod context;
mod exit;
mod graph;
mod green;
mod headers;
mod issue;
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
mod pointer;
mod pool;
mod stack;
mod standard;
mod status;

pub(crate) use context::{ContextSource, Cuda};
pub(crate) use exit::PendingCall;
