//! The real device, through cudarc's raw bindings.
//!
//! cudarc's safe calls first return any error that an earlier `Drop` stored, and skip their own
//! work, so ours go through `sys`.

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
