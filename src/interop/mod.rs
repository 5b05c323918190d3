//! All that meets cudarc's types, above the driver.

mod call;
mod convert;
mod gpu;
mod guard;
mod host_slice;
mod library;
mod signals;
mod slices;

pub use call::{CallArg, CallArgs};
pub use guard::{DeviceMut, DeviceRef};
pub use library::{Library, LibraryRef};
pub use signals::{RawEvent, RawStream};
