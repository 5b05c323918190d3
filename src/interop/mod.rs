//! Working together with cudarc, and with the libraries that it wraps.
//!
//! The crate knows which work uses which buffer, and cudarc's calls go straight to the driver. So
//! wherever memory crosses between the two, this folder orders the work on both sides and keeps the
//! memory alive.
//!
//! | File | What crosses |
//! |---|---|
//! | `gpu` | cudarc's contexts and functions, for the crate to use. |
//! | `signals` | cudarc's streams and events, and raw handles, for the crate to wait for. |
//! | `slices` | cudarc's device slices as operands, and conversions to and from buffers. |
//! | `guard` | The crate's device buffers and streams, lent to cudarc's calls. |
//! | `host_slice` | The crate's host buffers, as one side of cudarc's copies. |
//! | `call` | A call into a library, made with guards on a GPU and by a host twin on the simulator. |
//! | `library` | A library's handle, and where it is made and dropped. |
//! | `convert` | Errors and launch shapes. |
//! | `tensor_map` | A tensor map, as a kernel's argument. |

mod call;
mod convert;
mod gpu;
mod guard;
mod host_slice;
mod library;
mod signals;
mod slices;
mod tensor_map;

pub use call::{CallArg, CallArgs};
pub use guard::{DeviceMut, DeviceRef};
pub use library::{Library, LibraryRef};
pub use signals::{RawEvent, RawStream};
